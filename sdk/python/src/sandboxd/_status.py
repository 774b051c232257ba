"""Turns the API's errors into exceptions."""

from typing import Any

import grpc
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from . import errors
from .v1.call_pb2 import ToolCall

_BY_REASON = {kind.reason: kind for kind in errors.SandboxError.__subclasses__()}
# How gRPC reports a connection that could not be made, or that broke.
_BROKEN = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN}


def from_rpc(error: grpc.RpcError) -> errors.SandboxError:
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "grpc-status-details-bin":
            return _from_status(Status.FromString(value))
    if error.code() in _BROKEN:
        return unavailable(error.details() or error.code().name)
    return errors.SandboxError(f"{error.code().name}: {error.details()}")


def from_call(call: ToolCall) -> errors.SandboxError:
    error = _from_status(call.error)
    error.call = call
    return error


def unavailable(cause: str) -> errors.Unavailable:
    advice = "Check that the daemon runs, then repeat the request with the same id."
    metadata = {"recoverable": "true", "started": "true", "retry": "same_id", "advice": advice}
    return errors.Unavailable(f"no answer from the daemon: {cause}", metadata)


def _from_status(status: Status) -> errors.SandboxError:
    info, retry = ErrorInfo(), RetryInfo()
    for detail in status.details:
        # Each leaves its argument alone if the detail is of another type.
        detail.Unpack(info)
        detail.Unpack(retry)
    error = _BY_REASON.get(info.reason, errors.SandboxError)(status.message, info.metadata)
    error.reason = info.reason or error.reason
    if retry.HasField("retry_delay"):
        error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return error
