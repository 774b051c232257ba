"""A client that has no stubs and no .proto files, only what the daemon's reflection service tells it."""

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import PATIENCE


class Reflected:
    def __init__(self, channel):
        self._channel = channel
        self.database = ProtoReflectionDescriptorDatabase(channel)
        # A pool of its own, which has none of the descriptors that the SDK has imported.
        self._pool = DescriptorPool(self.database)

    def decode(self, type_name, data):
        return GetMessageClass(self._pool.FindMessageTypeByName(type_name)).FromString(data)

    def call(self, name, **fields):
        """Calls a method of `sandboxd.v1.Sandbox`. If its answer is a stream, this gives an iterator."""
        service = self._pool.FindServiceByName("sandboxd.v1.Sandbox")
        method = service.methods_by_name[name]
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        stub = kind(f"/{service.full_name}/{name}", request.SerializeToString, response.FromString)
        return stub(request(**fields), timeout=PATIENCE)


@pytest.fixture
def api(daemon):
    with grpc.insecure_channel(daemon.addr, [("grpc.default_authority", "localhost")]) as channel:
        yield Reflected(channel)


def test_reflection_lists_every_service(api):
    own = {name for name in api.database.get_services() if name.startswith("sandboxd.")}
    assert own == {"sandboxd.v1.Admin", "sandboxd.v1.Sandbox", "sandboxd.v1.ToolCalls"}


def test_reflected_descriptors_are_enough_to_run_a_command(api):
    opened = api.call("OpenSession", conversation="c")
    session = {"conversation": opened.conversation, "generation": opened.generation}
    events = list(api.call("RunCommand", session=session, request_id="run", command={"shell": "echo hello; exit 3"}))
    assert b"".join(event.output.data for event in events) == b"hello\n"
    assert events[-1].call.result.exit_code == 3


def test_reflected_descriptors_are_enough_to_read_an_errors_reason(api):
    api.call("OpenSession", conversation="c", user="one")
    with pytest.raises(grpc.RpcError) as refused:
        api.call("OpenSession", conversation="c", user="another")
    status = api.decode("google.rpc.Status", dict(refused.value.trailing_metadata())["grpc-status-details-bin"])
    details = {detail.type_url.rpartition("/")[2]: detail.value for detail in status.details}
    info = api.decode("google.rpc.ErrorInfo", details["google.rpc.ErrorInfo"])
    assert (info.domain, info.reason) == ("sandboxd", "SESSION_MISMATCH")
