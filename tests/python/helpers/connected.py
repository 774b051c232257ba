"""A daemon that has another server as a connection."""

import json

import grpc
import pytest

from mcp_client import HTTP, connect
from mcp_server import LEGACY, MODERN, READ_ONLY, serving
from sandboxd import _status
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1.sandbox_pb2_grpc import SandboxStub
from sandboxd.v1.session_pb2 import SessionRef

CREDENTIAL = "correct-horse-battery"
AWS_KEY = "AKIA" + "A" * 16
both_versions = pytest.mark.parametrize("version", [LEGACY, MODERN])


class Setting:
    """A daemon with the connection "other", and a model that uses it."""

    def __init__(self, stack, start_daemon, directory, version, keys, config):
        self.stack, self.other = stack, stack.enter_context(serving(version))
        self.other.define("echo", annotations=READ_ONLY)
        (directory / "credential").write_text(CREDENTIAL + "\n")
        connection = f'url = "{self.other.url}"\ncredential_file = "{directory}/credential"\n{keys}'
        self.daemon = start_daemon(f"{HTTP}[connections.other]\n{connection}\n{config}")
        self.token = self.daemon.token("backend", "runtime")

    def join(self, transport="http", **whose):
        whose = {"conversation": "c", "wait": "50ms"} | whose
        return self.stack.enter_context(connect(self.daemon, self.token, transport, **whose))

    def accept(self, tool="echo", effect="read"):
        self.daemon.cli(f"connections accept other.{tool} --effect {effect} --yes")

    def ready(self):
        """A model that may use other.echo freely."""
        self.accept()
        return self.join(wait="2m")

    def approve(self, call):
        self.daemon.cli(f"calls approve {call} --yes")

    def states(self):
        return {tool["function"]: tool["state"] for tool in self.daemon.json("connections list")[0]["tools"]}

    def audit(self):
        entries = [json.loads(line) for line in self.daemon.cli("audit export").stdout.splitlines()]
        return [entry for entry in entries if entry["action"].startswith("tool.")]

    def stub(self):
        channel = grpc.insecure_channel(self.daemon.addr, [("grpc.default_authority", "localhost")])
        stub = SandboxStub(self.stack.enter_context(channel))
        stub.OpenSession(api.OpenSessionRequest(conversation="c"))
        return stub


def request(arguments="{}", request_id="", function="other.echo"):
    session = SessionRef(conversation="c")
    return api.CallToolRequest(session=session, request_id=request_id, function=function, arguments_json=arguments)


def refusal(stub, request):
    with pytest.raises(grpc.RpcError) as raised:
        stub.CallTool(request)
    return _status.from_rpc(raised.value)
