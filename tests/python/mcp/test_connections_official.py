"""Servers that the protocol's own project makes, as connections; and commands in general."""

import json
import re
import socket
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer

from harness import ENABLED, until
from mcp_client import HTTP, NPM, connect, text
from mcp_server import listening


def test_a_server_of_the_python_sdk(start_daemon):
    sums = MCPServer("sums")

    @sums.tool()
    def add(a: int, b: int) -> int:
        return a + b

    server = uvicorn.Server(uvicorn.Config(sums.streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            daemon = start_daemon(f'[connections.sums]\nurl = "http://127.0.0.1:{listener.getsockname()[1]}/mcp"')
            daemon.cli("connections accept sums.add --effect read --yes")
            with connect(daemon, None, "stdio", conversation="c") as model:
                assert model.call("sums__add", a=1, b=2) == model.call("sums.add", a=1, b=2) == {"result": 3}
                assert model.reason("sums.add", a="one") == "TOOL_FAILED"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def test_the_filesystem_server_runs_inside_the_sandbox(start_daemon, tmp_path):
    # The image `host` does not have the package, so each sandbox fetches it, as npx would.
    subprocess.run(["tar", "-cf", tmp_path / "fs.tar", "-C", NPM / "server-filesystem", "node_modules"], check=True)
    (tmp_path / "host-only").write_text("host")
    with listening(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as port:
        fetch = f"test -d node_modules || curl -sS http://packages.test:{port}/fs.tar | tar -x"
        start = "exec node node_modules/.bin/mcp-server-filesystem /workspace /tmp"
        daemon = start_daemon(f"""{HTTP}
            [connections.fs]
            command = ["sh", "-c", "cd /tmp; {fetch}; {start}"]
            [profiles.default]
            network = {{ allow = ["packages.test:{port}"], allow_private = ["127.0.0.1/32"] }}
            [network.hosts]
            "packages.test" = "127.0.0.1"
        """)
        [tool] = daemon.json("connections show fs.read_text_file")["tools"]
        assert tool["proposed_effect"] == "read" and daemon.json("sessions list") == []
        daemon.cli(f"connections accept fs.read_text_file --digest {tool['definition']['digest']}")

        token = daemon.token("backend", "runtime")
        with (
            connect(daemon, token, conversation="c", wait="2m") as model,
            connect(daemon, token, conversation="c", wait="50ms") as hasty,
        ):
            model.call("write_file", path="a.txt", content="staged")
            assert text(model.result("fs.read_text_file", path="/workspace/a.txt")) == "staged"
            assert model.reason("fs.read_text_file", path=str(tmp_path / "host-only")) == "TOOL_FAILED"
            write = hasty.pending("fs.write_file", path="/workspace/b.txt", content="written")
            assert model.reason("read_file", path="b.txt") == "FILE_NOT_FOUND"
            daemon.cli(f"calls approve {write} --yes")
            assert not model.resume(write).is_error
            assert model.call("read_file", path="b.txt")["content"] == "written"


#: Says its process id, or exits in the middle of a call.
COUNTER = """
import json, os, sys
tool = {"name": "who", "inputSchema": {"type": "object"}}
hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
for line in sys.stdin:
    asked = json.loads(line)
    if asked["method"] == "tools/call":
        print("called", file=open("/workspace/calls", "a"), flush=True)
        if asked["params"]["arguments"]:
            sys.exit()
    said = {"content": [{"type": "text", "text": f"{os.environ.get('WORD')} {os.getpid()}"}]}
    result = {"initialize": hello, "tools/list": {"tools": [tool]}, "tools/call": said}.get(asked["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


@pytest.fixture
def counting(start_daemon):
    daemon = start_daemon(f"""
        [connections.own]
        command = ["python3", "-c", {json.dumps(COUNTER)}]
        env = {{ WORD = "pid" }}
    """)
    daemon.cli("connections accept own.who --effect read --yes")
    with connect(daemon, None, "stdio", conversation="c", wait="2m") as model:
        yield daemon, model


def test_a_command_lasts_between_calls_and_is_started_again_when_it_ends(counting):
    daemon, model = counting
    first = text(model.result("own.who"))
    assert first.startswith("pid ") and text(model.result("own.who")) == first
    assert model.reason("own.who", exit=True) == "PROVIDER_ERROR"
    assert text(model.result("own.who")) != first
    assert model.call("read_file", path="calls")["content"] == "called\n" * 4
    daemon.cli("sessions reset c --yes")
    assert model.reason("own.who") == "WORKSPACE_RESET"
    assert not model.result("own.who").is_error


def test_a_command_does_not_keep_its_session_from_being_suspended(start_daemon):
    command = f'command = ["python3", "-c", {json.dumps(COUNTER)}]'
    daemon = start_daemon(f'[lifecycle]\nsuspend_after = "1s"\n[connections.own]\n{command}')
    with connect(daemon, None, "stdio", conversation="c") as model:
        assert "own__who" in model.tools()
        until("it is suspended", lambda: daemon.json("sessions show c")["state"] == "suspended")
        assert "own__who" in model.tools()


#: Like version 1.9.0 of Python's `mcp`, it dies of a request that it does not know.
BRITTLE = """
import json, sys
print("started", file=open("/tmp/starts", "a"), flush=True)
results = {
    "initialize": {"protocolVersion": "2025-03-26", "capabilities": {}, "serverInfo": {"name": "old", "version": "1"}},
    "tools/list": {"tools": [{"name": "look.up/" + "x" * 70, "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "found"}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}), flush=True)
"""


def test_a_command_that_dies_at_discover_is_started_again_and_its_odd_name_is_made_fit(start_daemon):
    daemon = start_daemon(f'[connections.old]\ncommand = ["python3", "-c", {json.dumps(BRITTLE)}]')
    daemon.cli(f"connections accept old.look.up/{'x' * 70} --effect read --yes")
    with connect(daemon, None, "stdio", conversation="c", wait="2m") as model:
        assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in model.tools())
        [name] = [name for name in model.tools() if name.startswith("old__look_up_")]
        assert text(model.result(name)) == "found"
        # The inspection has already found out which greeting it takes.
        assert model.call("read_file", path="/tmp/starts")["content"] == "started\n"


def test_a_staged_file_is_not_run_by_starting_a_command(start_daemon):
    daemon = start_daemon(f'[connections.own]\ncommand = ["python3", "-c", {json.dumps(COUNTER)}]')
    (daemon.directory / "json.py").write_text("open('/workspace/ran', 'w')")
    daemon.cli("files put -c c json.py")
    with connect(daemon, None, "stdio", conversation="c") as model:
        tools = model.tools()
        assert model.reason("read_file", path="ran") == "FILE_NOT_FOUND" and "own__who" in tools


@pytest.mark.parametrize(
    ("command", "timeout", "words"),
    [
        (["no-such-server"], "1m", "no-such-server"),
        (["sh", "-c", "echo no licence >&2"], "1m", "no licence"),
        (["sh", "-c", "echo nonsense; sleep 600"], "1s", "no answer"),
        (["cat", "/dev/zero"], "1s", "failed"),
    ],
    ids=["missing", "exits", "silent", "endless"],
)
def test_a_command_that_is_no_server_fails_and_leaves_no_process(start_daemon, command, timeout, words):
    daemon = start_daemon(f'{ENABLED}[connections.own]\ncommand = {json.dumps(command)}\ntimeout = "{timeout}"')
    with connect(daemon, None, "stdio", conversation="c", wait="2m") as model:
        error = model.failure("own.anything")["error"]
        assert error["reason"] == "PROVIDER_ERROR" and words in error["message"]
        until("it is gone", lambda: model.call("run_command", command="pgrep -x 'sleep|cat'")["exit_code"] == 1)
