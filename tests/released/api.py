"""A client that is built from a release's protos. Like any old client, it does not see fields that were added since."""

import base64
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.rpc import error_details_pb2, status_pb2

from harness import PATIENCE

#: A message in protobuf's JSON form, in which bytes are base64.
Json = dict[str, Any]
PENDING = "CALL_STATE_PENDING"


class Request(TypedDict):
    #: Such as "Sandbox.RunCommand".
    rpc: str
    message: Json
    #: The principal whose token is sent. Without one, the caller is the daemon's own user.
    caller: NotRequired[str]


def encode(data: bytes | str) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def call_id(answer: Json) -> str:
    """Of the call that an answer is about, whether it came as a record or as an error."""
    return str(answer["call"]["id"] if "call" in answer else answer["refusal"]["call_id"])


class Api:
    def __init__(self, protos: Path, addr: str, secrets: dict[str, str]) -> None:
        """`secrets` has each principal's token."""
        self.secrets = secrets
        self._channel = grpc.insecure_channel(addr, [("grpc.default_authority", "localhost")])
        self._pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(protos.read_bytes()).file:
            self._pool.Add(file)
        # Errors carry these types, though no proto imports them.
        self._pool.AddSerializedFile(error_details_pb2.DESCRIPTOR.serialized_pb)

    def close(self) -> None:
        self._channel.close()

    def send(self, request: Request) -> Json:
        """The answer as one object, with any error status under "refusal". A stream is read until its call pauses."""
        method = self._pool.FindMethodByName(f"sandboxd.v1.{request['rpc']}")
        message = message_factory.GetMessageClass(method.input_type)()
        json_format.ParseDict(request["message"], message)
        # On the wire every kind of RPC is a stream in each direction.
        invoke = self._channel.stream_stream(
            f"/{method.containing_service.full_name}/{method.name}",
            type(message).SerializeToString,
            message_factory.GetMessageClass(method.output_type).FromString,
        )
        metadata = [("authorization", f"Bearer {self.secrets[request['caller']]}")] if "caller" in request else []
        stream = invoke(iter([message]), timeout=PATIENCE, metadata=tuple(metadata), wait_for_ready=True)
        answer: Json = {}
        try:
            for received in stream:
                _merge(answer, self._as_json(received))
                if answer.get("call", {}).get("state") == PENDING:
                    stream.cancel()
                    break
        except grpc.RpcError as error:
            answer["refusal"] = _refusal(error)
        return answer

    def ask(self, rpc: str, **message: Any) -> Json:
        """As the daemon's own user. It must succeed."""
        answer = self.send({"rpc": rpc, "message": message})
        assert "refusal" not in answer, f"{rpc} {message}: {answer}"
        return answer

    def _as_json(self, message: Any) -> Json:
        return json_format.MessageToDict(
            message,
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
            descriptor_pool=self._pool,
        )


def connect(protos: Path, addr: str, secrets: dict[str, str]) -> closing[Api]:
    return closing(Api(protos, addr, secrets))


def _merge(answer: Json, message: Json) -> None:
    """Adds a stream's next message, so that the result does not depend on where the daemon cuts its chunks."""
    for field, value in message.items():
        if field == "output":
            stream = answer.setdefault(value["stream"].removeprefix("OUTPUT_STREAM_").lower(), {"skipped": 0})
            stream["data"] = _joined([stream.get("data", ""), value["data"]])
            stream["skipped"] += int(value["skipped"])
        elif field == "data":
            answer["data"] = _joined([answer.get("data", ""), value])
        elif value or field not in answer:
            answer[field] = value


def _joined(chunks: Iterable[str]) -> str:
    return encode(b"".join(map(base64.b64decode, chunks)))


def _refusal(error: grpc.RpcError) -> Json:
    """The parts of an error that a program goes by. The wording may change."""
    trailers: Any = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    if "grpc-status-details-bin" not in trailers:
        raise error
    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(trailers["grpc-status-details-bin"]).details:
        detail.Unpack(info)
    return {"code": error.code().name, "reason": info.reason, "call_id": info.metadata.get("call_id")}
