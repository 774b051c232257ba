"""Connections whose servers fail, stall or restart, and a daemon that restarts during a call."""

import signal
import socket
import uuid

import pytest

from connected import both_versions, refusal, request
from harness import until
from mcp_client import text
from mcp_server import LEGACY, said
from sandboxd.v1 import sandbox_pb2 as api

FAULTS = {
    "hangs up": lambda asked: None,
    "fails": lambda asked: asked.send(503),
    "forgets the session": lambda asked: asked.send(404),
    "redirects": lambda asked: asked.send(307, Location=asked.other.url),
    "not JSON": lambda asked: asked.send(200, "{"),
    "a web page": lambda asked: asked.send(200, "<p>", "text/html"),
    "an empty stream": lambda asked: asked.send(200, "id: 1\nretry: 1\ndata:\n\n", "text/event-stream"),
    "another result": lambda asked: asked.send(200, asked.message(result={"content": 1, "tools": 1})),
    "an error": lambda asked: asked.send(200, asked.message(error={"code": -32603, "message": "broken"})),
    "too long": lambda asked: asked.send(200, asked.message(result=said("a" * (5 << 20)))),
    "too long an event": lambda asked: asked.send(200, f"data: {'a' * (5 << 20)}\n\n", "text/event-stream"),
    "slow": lambda asked: asked.hang(),
}


@both_versions
@pytest.mark.parametrize("fault", FAULTS)
def test_a_call_that_may_have_arrived_is_never_repeated(set_up, version, fault):
    it = set_up(version, 'timeout = "1s"' if fault == "slow" else "")
    # On a busy machine, a sound answer can miss that limit too.
    until("it is accepted", lambda: not it.daemon.cli("connections accept other.echo -y", check=False).returncode)
    stub = it.stub()
    it.other.faults["tools/call"] = FAULTS[fault]
    until("it starts", lambda: refusal(stub, request(request_id="first")).started)
    it.other.faults.clear()
    error = refusal(stub, request(request_id="first"))
    assert (error.reason, error.recoverable, error.retry) == ("PROVIDER_ERROR", True, "new_id"), error
    assert len(it.other.calls) == 1
    until("a new call succeeds", lambda: stub.CallTool.future(request()).exception() is None)


def test_a_model_is_told_that_a_failed_call_may_have_run(set_up):
    it = set_up()
    model = it.ready()
    it.other.faults["tools/call"] = FAULTS["hangs up"]
    report = model.failure("other.echo")
    assert report["error"]["reason"] == "PROVIDER_ERROR" and "may have" in report["next"]


def test_a_slow_tool_is_handed_back_after_the_wait_and_can_be_cancelled(set_up):
    it = set_up(keys='timeout = "1h"')
    it.accept()
    it.other.faults["tools/call"] = FAULTS["slow"]
    model = it.join()
    call = model.call("other.echo")["id"]
    until("it arrives", lambda: it.other.calls)
    model.call("cancel_tool_call", id=call)
    assert model.resume(call).structured_content["outcome"] == "cancelled" and len(it.other.calls) == 1


def test_a_broken_list_leaves_the_other_tools_and_the_request_id(set_up):
    it = set_up()
    model, stub, echo = it.ready(), it.stub(), it.other.tools["echo"]

    def listing(**result):
        return lambda asked: asked.send(200, asked.message(result={"resultType": "complete", **result}))

    endless, twice = listing(tools=[], nextCursor="again"), listing(tools=[echo, echo])
    many = listing(tools=[echo | {"name": f"t{n}"} for n in range(1001)])
    for fault in (FAULTS["fails"], FAULTS["another result"], twice, many):
        it.other.faults["tools/list"] = fault
        assert "run_command" in model.tools() and "other__echo" not in model.tools()
        error = refusal(stub, request(request_id="same"))
        assert (error.reason, error.started, error.retry) == ("PROVIDER_ERROR", False, "same_id"), error
    it.other.faults["tools/list"] = endless
    assert "1000 pages" in it.daemon.json("connections list")[0]["error"]["message"]
    it.other.faults.clear()
    assert stub.CallTool(request(request_id="same")).result_json and len(it.other.calls) == 1


def test_a_schema_that_is_no_objects_does_not_break_the_list(set_up):
    it = set_up()
    it.other.define("odd", inputSchema={"type": "string"})
    it.other.define("untyped", inputSchema={})
    for mode in ("legacy", "auto"):
        assert {"run_command", "other__echo"} <= set(it.join(options={"mode": mode}).tools())


@pytest.mark.parametrize(
    "answer",
    [
        lambda asked: asked.send(400, '{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"No session"}}'),
        lambda asked: asked.send(400, "Bad Request", "text/plain"),
        lambda asked: asked.send(200, asked.message(error={"code": -32602, "message": "Invalid request"})),
    ],
    ids=["no id", "plain text", "invalid"],
)
def test_an_older_server_may_refuse_discovery_in_any_way(set_up, answer):
    it = set_up(LEGACY)
    it.other.faults["server/discover"] = answer
    assert text(it.ready().result("other.echo")) == "{}"


def test_a_server_that_is_down_or_silent(set_up):
    with socket.socket() as down, socket.create_server(("127.0.0.1", 0)) as silent:
        down.bind(("127.0.0.1", 0))
        config = "".join(
            f'[connections.{name}]\nurl = "http://127.0.0.1:{at.getsockname()[1]}/?key=hidden"\ntimeout = "300ms"\n'
            for name, at in {"down": down, "silent": silent}.items()
        )
        it = set_up(config=config)
        model = it.join(wait="2m")
        assert "other__echo" in model.tools()
        for name in ("down", "silent"):
            error = model.failure(f"{name}.anything")["error"]
            assert error["reason"] == "PROVIDER_ERROR" and error["recoverable"] and "hidden" not in error["message"]
        assert len(it.stub().ListFunctions(api.ListFunctionsRequest(conversation="c")).errors) == 2
        assert 'the connection "down" failed' in it.daemon.cli("connections list").stderr


def test_a_server_that_restarts_is_greeted_again_and_conversations_share_no_session(set_up):
    it = set_up(LEGACY)
    model = it.ready()
    until("the inspection's session ends", lambda: not it.other.sessions)
    model.result("other.echo")
    it.other.sessions.clear()
    assert text(model.result("other.echo")) == "{}" and len(it.other.calls) == 2
    it.join(conversation=uuid.uuid4().hex).tools()
    assert len(it.other.sessions) == 2
    it.daemon.cli("sessions delete c")
    until("the conversation's session ends", lambda: len(it.other.sessions) == 1)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_pending_call_survives_a_restart_and_a_running_one_is_not_repeated(set_up, how):
    it = set_up()
    model = it.join()
    running, waiting = model.pending("other.echo", n=1), model.pending("other.echo", n=2)
    it.other.faults["tools/call"] = FAULTS["slow"]
    it.approve(running)
    until("it arrives", lambda: it.other.calls)
    it.other.faults.clear()
    it.daemon.restart(how)
    model = it.join("stdio")
    assert model.reason("get_tool_call", id=running) == "INTERRUPTED"
    it.approve(waiting)
    assert text(model.resume(waiting)) == '{"n": 2}'
    assert it.other.calls == [("echo", {"n": 1}), ("echo", {"n": 2})]
