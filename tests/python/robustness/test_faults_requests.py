"""Oversized, deeply nested and never-finished requests are refused, or held under a cap on memory."""

import http.client
import json
import select
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import grpc
import pytest

from footprint import Watched
from harness import PATIENCE
from http2 import Http2
from sandboxd import Client, errors
from sandboxd.v1.sandbox_pb2 import CallToolRequest, RunCommandRequest, StageFilesRequest
from sandboxd.v1.session_pb2 import SessionRef

MiB = 1 << 20
#: What one test may add to the daemon's peak memory. Those that never finish offer twice as much.
CAP = 256 * MiB
CONFIG = """
server = {listen = "127.0.0.1:0", console = "127.0.0.1:0", mcp = "127.0.0.1:0"}
functions.run_command = "enabled"
commands.deny = ["shutdown"]
"""
SESSION = SessionRef(conversation="c")


@pytest.fixture
def daemon() -> Iterator[Watched]:
    """After the test it must still serve, and have stayed under the cap."""
    with tempfile.TemporaryDirectory() as directory, closing(Watched(Path(directory), CONFIG)) as daemon:
        daemon.start()
        serves(daemon)
        before = daemon.memory("VmHWM")
        yield daemon
        serves(daemon)
        assert (daemon.memory("VmHWM") - before) // MiB < CAP // MiB
        assert len(daemon.log()) < MiB


def serves(daemon: Watched) -> None:
    assert daemon.cli("run -c c -- echo served").stdout == "served\n"


def status_of(daemon: Watched, method: str, message: bytes, header: str = "") -> grpc.StatusCode:
    with grpc.insecure_channel(daemon.addr, [("grpc.default_authority", "localhost")]) as channel:
        send = channel.unary_stream(f"/sandboxd.v1.Sandbox/{method}")
        with pytest.raises(grpc.RpcError) as refusal:
            list(send(message, metadata=[("padding", header)], timeout=PATIENCE))
    return refusal.value.code()


def test_grpc_oversized(daemon: Watched) -> None:
    large = RunCommandRequest(session=SESSION, stdin=bytes(4 * MiB)).SerializeToString()
    assert status_of(daemon, "RunCommand", large) == grpc.StatusCode.OUT_OF_RANGE
    assert status_of(daemon, "RunCommand", b"", "x" * MiB) != grpc.StatusCode.INVALID_ARGUMENT


def test_grpc_small_on_the_wire_and_large_in_memory(daemon: Watched) -> None:
    empty_parts = StageFilesRequest(session=SESSION, complete=True).SerializeToString() + b"\x1a\0" * 2_000_000
    assert status_of(daemon, "StageFiles", empty_parts) != grpc.StatusCode.UNAVAILABLE


def test_grpc_deeply_nested(daemon: Watched) -> None:
    groups = b"\x7b" * MiB + b"\x7c" * MiB
    assert status_of(daemon, "RunCommand", groups) == grpc.StatusCode.INTERNAL
    arguments = '{"a":' * 100_000 + "1" + "}" * 100_000
    tool = CallToolRequest(session=SESSION, function="some.tool", arguments_json=arguments)
    assert status_of(daemon, "CallTool", tool.SerializeToString()) == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("nesting", ["$( )", "( )", "${a:- }", '"$( )"', "$(( ))", "{\t \n}", "eval\t ", "!\t "])
def test_a_deeply_nested_shell_line_is_not_taken_for_harmless(daemon: Watched, nesting: str) -> None:
    opening, close = nesting.split(" ")
    with Client(daemon.addr, reconnect_timeout=1) as client:
        line = opening * 20_000 + "shutdown" + close * 20_000
        with pytest.raises((errors.ApprovalPending, errors.FunctionDisabled, errors.InvalidArgument)):
            client.open("c").run(line, wait=False)


@pytest.mark.parametrize(
    "line",
    [
        "\n]<\n\n]<9<<\x0c<(>9<<\x0c<#(",
        'j\nj<<don$(m$(($(""""""""""""""())I/O )>/))9\nj',
        ",\\<<<\r;;;=for ",
        ", <\\\n<\r;;;=for ",
    ],
)
def test_a_here_document_is_not_parsed(daemon: Watched, line: str) -> None:
    with Client(daemon.addr, reconnect_timeout=1) as client, pytest.raises(errors.ApprovalPending):
        client.open("c").run(line, wait=False)


@pytest.mark.parametrize("level", ["${a[']}'", "a[$[", "$((('))'", "( ( ')' ')'; ", "{ echo }; "])
def test_nesting_that_quotes_hide_is_not_parsed(daemon: Watched, level: str) -> None:
    close = {"${": "}", "$(": ")))"}.get(level[:2], "")
    with Client(daemon.addr, reconnect_timeout=1) as client, pytest.raises(errors.ApprovalPending):
        client.open("c").run(level * 30 + close * 30, wait=False)


def dial(daemon: Watched, door: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX if door == "socket" else socket.AF_INET)
    connection.connect(f"{daemon.directory}/socket" if door == "socket" else ("127.0.0.1", daemon.port(door)))
    return connection


@pytest.mark.parametrize(
    ("door", "path"),
    [
        ("grpc", "/grpc.health.v1.Health/Check"),
        ("grpc", "/sandboxd.v1.Sandbox/RunCommand"),
        ("socket", "/sandboxd.v1.Sandbox/RunCommand"),
    ],
)
def test_grpc_never_finished(daemon: Watched, door: str, path: str) -> None:
    """Over TCP it has no token."""
    with ExitStack() as stack:
        for _ in range(4):
            client = Http2(stack.enter_context(dial(daemon, door)))
            all(client.begin(path, 4 * MiB) for _ in range(2 * CAP // (16 * MiB)))
        serves(daemon)


class Web:
    """The console's form that needs no sign-in, or MCP with a token."""

    def __init__(self, daemon: Watched, service: str) -> None:
        self.port = daemon.port(service)
        self.path = "/mcp" if service == "mcp" else "/sign-in"
        self.headers = {"Origin": f"http://127.0.0.1:{self.port}", "Content-Type": "application/x-www-form-urlencoded"}
        if service == "mcp":
            self.headers |= {
                "Authorization": f"Bearer {daemon.token('agent', 'runtime')}",
                "Sandboxd-Conversation": "c",
                "Content-Type": "application/json",
                "Accept": "application/json, text/event-stream",
            }

    def send(self, body: bytes, **headers: str) -> http.client.HTTPConnection:
        """The server may answer, and close, before it has it all."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with suppress(ConnectionError):
            connection.request("POST", self.path, body, self.headers | headers)
        return connection

    def status(self, body: bytes, **headers: str) -> int:
        with closing(self.send(body, **headers)) as connection:
            return connection.getresponse().status


def tool_call(arguments: str) -> bytes:
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "list_files", "arguments": "?"}}
    return json.dumps(message).replace('"?"', arguments).encode()


def test_console_oversized_and_deeply_nested(daemon: Watched) -> None:
    web = Web(daemon, "console")
    assert web.status(b"token=wrong") == 401
    assert web.status(b"token=" + b"x" * MiB) == 400
    assert web.status(b"token=wrong", Padding="x" * MiB) == 431
    assert web.status(b"token" + b"[a]" * 5000 + b"=1") in (400, 401)


def test_mcp_oversized_and_deeply_nested(daemon: Watched) -> None:
    web = Web(daemon, "mcp")
    assert web.status(tool_call("{}")) == 200
    assert web.status(tool_call(f'{{"path": "{"x" * 16 * MiB}"}}')) == 413
    assert web.status(tool_call("{}"), Padding="x" * MiB) == 431
    assert web.status(tool_call('{"a":' * MiB + "1" + "}" * MiB)) in (400, 413, 415)


def test_mcp_small_on_the_wire_and_large_in_memory(daemon: Watched) -> None:
    assert Web(daemon, "mcp").status(tool_call(f'{{"path": [{"0," * 4 * MiB}0]}}')) in (400, 413)


@pytest.mark.parametrize(("service", "size", "connections"), [("console", 16 << 10, 500), ("mcp", 16 * MiB, 32)])
def test_http_never_finished(daemon: Watched, service: str, size: int, connections: int) -> None:
    web, body = Web(daemon, service), b" " * (size - 1)
    with ExitStack() as stack:
        for _ in range(connections):
            stack.enter_context(closing(web.send(body, **{"Content-Length": str(size)})))
        serves(daemon)
        assert web.status(tool_call("{}")) in (200, 401)


@pytest.fixture(scope="module", autouse=True)
def stalled() -> Iterator[dict[str, Callable[[], object]]]:
    """Requests that stop halfway, each with a wait for its end. Their time runs out while the other tests run."""

    def is_answered(connection: socket.socket) -> bool:
        return bool(select.select([connection], [], [], PATIENCE)[0])

    with ExitStack() as stack:
        directory, waits = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        daemon = stack.enter_context(closing(Watched(directory, CONFIG)))
        daemon.start()
        for door, path in [("grpc", "/grpc.health.v1.Health/Check"), ("socket", "/sandboxd.v1.Sandbox/RunCommand")]:
            client = Http2(stack.enter_context(dial(daemon, door)))
            client.begin(path, 100)
            waits[f"a message to {path}"] = client.is_refused
        for service in ("console", "mcp"):
            head = stack.enter_context(dial(daemon, service))
            head.sendall(b"POST / HTTP/1.1\r\n")
            body = stack.enter_context(closing(Web(daemon, service).send(b" ", **{"Content-Length": "100"})))
            waits[f"a head to {service}"] = partial(is_answered, head)
            waits[f"a body to {service}"] = partial(is_answered, body.sock)
        yield waits


def test_a_request_that_stalls_is_ended(stalled: dict[str, Callable[[], object]]) -> None:
    for what, is_ended in stalled.items():
        assert is_ended(), f"{what} is still awaited"
