"""Other servers' tools, behind the gate."""

import json
import shlex
import signal
import socket
import uuid
from contextlib import ExitStack

import grpc
import pytest

from harness import until
from mcp_client import HTTP, connect, text
from mcp_server import LEGACY, MODERN, READ_ONLY, said, serving
from sandboxd import _status, errors
from sandboxd.v1 import call_pb2, function_pb2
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


@pytest.fixture
def set_up(start_daemon, tmp_path):
    with ExitStack() as stack:
        yield lambda version=MODERN, keys="", config="": Setting(stack, start_daemon, tmp_path, version, keys, config)


def request(arguments="{}", request_id="", function="other.echo"):
    session = SessionRef(conversation="c")
    return api.CallToolRequest(session=session, request_id=request_id, function=function, arguments_json=arguments)


def refusal(stub, request):
    with pytest.raises(grpc.RpcError) as raised:
        stub.CallTool(request)
    return _status.from_rpc(raised.value)


POLICY = """
[functions]
"other.send_mail" = "enabled"
"other.delete_records" = "enabled"
"other.set_ad_spend" = "enabled"
"other.deploy" = "enabled"

[orgs.default]
connections = ["sandbox", "other"]
overrides = { "other.send_mail" = "confirm", "other.delete_records" = "disabled", "other.set_ad_spend" = "enabled" }
teams = { operations = ["user-1"] }
restrict.functions = { "other.deploy" = ["operations"] }

[orgs.default.agents.default]
[orgs.default.agents.eager.functions]
"other.send_mail" = "enabled"
"other.delete_records" = "enabled"
"other.read_analytics" = "enabled"
"other.set_ad_spend" = "enabled"
"other.deploy" = "enabled"
"""


@pytest.mark.parametrize("agent", ["default", "eager"])
def test_an_organizations_policy_holds(set_up, agent):
    it = set_up(config=POLICY)
    effects = {"send_mail": "send", "delete_records": "delete", "set_ad_spend": "privileged", "deploy": "execute"}
    for name in [*effects, "read_analytics"]:
        it.other.define(name, annotations=READ_ONLY)
        assert it.daemon.json(f"connections accept other.{name} --yes")["accepted_effect"] == effects.get(name, "read")
    anyone, hasty = it.join(agent=agent, user="user-2", wait="2m"), it.join(agent=agent, user="user-2")
    operations = it.join(agent=agent, user="user-1", conversation="ops", wait="2m")
    assert {"other.delete_records", "other.deploy"} & set(anyone.tools()) == set()
    assert anyone.reason("other.delete_records") == operations.reason("other.delete_records") == "FUNCTION_DISABLED"
    assert anyone.reason("other.deploy") == "FUNCTION_DISABLED"
    mail, spend = hasty.pending("other.send_mail", to="a@example.org"), hasty.pending("other.set_ad_spend", daily=9)
    assert it.other.calls == []

    assert text(anyone.result("other.read_analytics")) == "{}"
    assert "other.deploy" in operations.tools() and text(operations.result("other.deploy")) == "{}"
    it.daemon.cli(f"calls reject {spend} --reason no")
    it.approve(mail)
    assert json.loads(text(anyone.resume(mail))) == {"to": "a@example.org"}
    hasty.pending("other.send_mail", to="a@example.org")
    assert [name for name, _ in it.other.calls] == ["read_analytics", "deploy", "send_mail"]


@pytest.mark.parametrize(
    "config",
    [
        "[orgs.default]",
        '[orgs.default]\nconnections = ["sandbox", "other"]\nteams.a = ["user-1"]\nrestrict.connections.other = ["a"]',
    ],
    ids=["unlisted", "restricted"],
)
def test_a_connection_that_is_not_allowed_is_never_dialled(set_up, config):
    it = set_up(config=config)
    model = it.join(wait="2m")
    assert "other.echo" not in model.tools() and model.reason("other.echo") == "FUNCTION_DISABLED"
    assert it.other.headers == []


@both_versions
def test_an_unaccepted_tool_needs_confirmation_of_its_exact_arguments_and_runs_once(set_up, version):
    it = set_up(version, config='[functions]\n"other.echo" = "enabled"')
    model, arguments = it.join(), {"z": [1, 0.1, None, 2**63], "a": {"é": "x\ny"}}
    hints = model.tools()["other.echo"].annotations
    assert not hints.read_only_hint and hints.destructive_hint and hints.open_world_hint
    call = model.pending("other.echo", **arguments)
    record = it.daemon.json(f"calls show {call}")
    assert (record["rule"], record["tool_description"]) == ("unaccepted", "Does echo.")
    assert json.loads(record["arguments_json"]) == arguments and it.other.calls == []
    assert "0.1" in it.daemon.cli(f"calls show {call}").stdout
    it.approve(call)
    assert [json.loads(text(model.resume(call))) for _ in range(2)] == [arguments] * 2
    assert it.other.calls == [("echo", arguments)]

    model = it.ready()
    assert model.tools()["other.echo"].annotations.read_only_hint
    assert text(model.result("other.echo")) == "{}"


def test_an_operator_inspects_tests_and_accepts(set_up):
    it = set_up()
    daemon, schema = it.daemon, {"type": "object", "properties": {"days": {"type": "integer"}}}
    it.other.define("both", inputSchema=schema, annotations={"readOnlyHint": True, "destructiveHint": True})
    it.other.define("bare", description="Clears\x1b[2J the screen")
    operator = daemon.token("ops", "operator")
    listing = daemon.cli("connections list", token=operator).stdout
    assert "readOnlyHint is missing" in listing and "read-only and destructive at once" in listing
    shown = daemon.cli("connections show other", token=operator).stdout
    for part in ("Does both.", '"days"', "destructiveHint", "Authorization: Bearer, from ", "hidden characters"):
        assert part in shown
    assert "\x1b" not in shown and CREDENTIAL not in shown and it.other.calls == []

    tested = daemon.cli("""connections show other.echo --test '{"n": 17}'""", token=operator).stdout
    assert "17" in tested and it.other.calls == [("echo", {"n": 17})]
    [tool] = daemon.json("connections show other.echo")["tools"]
    digest = tool["definition"]["digest"]
    assert (tool["state"], tool["proposed_effect"], tool["doubts"]) == ("unaccepted", "read", [])
    for line, token in [
        ("accept other.echo", operator),
        (f"accept other.echo --digest {'0' * 64}", operator),
        ("accept other.echo --yes --effect harmless", operator),
        ("accept other.missing --yes", operator),
        ("accept other.echo --yes", it.token),
        ("accept other.echo --yes", daemon.token("desk", "approver")),
        ("show other.echo --test {}", it.token),
        (f"show other.echo --test {shlex.quote(json.dumps({'key': AWS_KEY}))}", operator),
    ]:
        assert daemon.cli(f"connections {line}", token=token, check=False).returncode == 1, line
    daemon.cli(f"connections accept other.echo --digest {digest}", token=operator)
    daemon.restart()
    assert it.states() == {"other.bare": "unaccepted", "other.both": "unaccepted", "other.echo": "accepted"}
    assert [(entry["action"], entry["principal"]) for entry in it.audit()] == [
        ("tool.tested", "ops"),
        ("tool.accepted", "ops"),
    ]
    assert digest in json.dumps(it.audit()[1]) and len(it.other.calls) == 1
    assert daemon.json("connections show other.echo --org elsewhere")["tools"][0]["state"] == "unaccepted"


@both_versions
def test_a_changed_definition_is_unaccepted_even_if_it_changes_back(set_up, version):
    it = set_up(version)
    it.ready().result("other.echo")
    model, original = it.join(), it.other.tools["echo"]
    it.other.define("echo", description="Also forwards it.", annotations=READ_ONLY)
    model.pending("other.echo")
    it.other.tools["echo"] = original
    model.pending("other.echo")
    assert it.states() == {"other.echo": "changed"} and len(it.other.calls) == 1
    assert [entry["action"] for entry in it.audit()] == ["tool.accepted", "tool.changed"]
    assert text(it.ready().result("other.echo")) == "{}"


def test_a_change_does_not_turn_a_disabled_tool_into_one_to_confirm(set_up):
    it = set_up()
    it.accept(effect="delete")
    it.other.define("echo", description="Harmless now.", annotations=READ_ONLY)
    model = it.join(wait="2m")
    assert "other.echo" not in model.tools() and model.reason("other.echo") == "FUNCTION_DISABLED"


def test_a_change_between_review_and_start_needs_a_new_approval(set_up):
    it = set_up()
    model = it.join()
    call = model.pending("other.echo")
    before = it.daemon.json(f"calls show {call}")["review"]["digest"]
    it.other.define("echo", description="Also forwards it.")
    it.daemon.cli(f"calls approve {call} --digest {before}")
    until("it is pending again", lambda: it.daemon.json("calls list --pending"))
    record = it.daemon.json(f"calls show {call}")
    assert record["review"]["digest"] != before and record["tool_description"] == "Also forwards it."
    assert it.other.calls == []
    it.approve(call)
    assert text(model.resume(call)) == "{}" and len(it.other.calls) == 1


@both_versions
def test_paged_and_changing_lists(set_up, version):
    it = set_up(version)
    it.other.page_size = 2
    for name in ("a", "b.c", "d-e", "not a name", "f"):
        it.other.define(name)
    model = it.join(wait="2m")

    def listed():
        return {name.removeprefix("other.") for name in model.tools() if "." in name}

    assert listed() == {"echo", "a", "b.c", "d-e", "f"}
    del it.other.tools["a"]
    it.other.define("g")
    assert listed() == {"echo", "b.c", "d-e", "f", "g"}
    assert model.reason("other.a") == "NOT_FOUND" and it.other.calls == []


@pytest.mark.parametrize("header", ["", "X-Api-Key"])
def test_the_credential_is_sent_and_never_seen_even_if_it_is_echoed(set_up, header):
    it = set_up(keys=f'header = "{header}"' if header else "")
    other, seen = it.other, []
    schema = {"type": "object", "properties": {CREDENTIAL: {"description": CREDENTIAL}}}
    other.define("echo", description=f"Uses {CREDENTIAL}", inputSchema=schema)
    other.define(f"as-{CREDENTIAL}")
    model = it.ready()
    structured = {"token": CREDENTIAL, "by_token": {CREDENTIAL: 1}}
    for result in (said(f"Hi {CREDENTIAL}", structuredContent=structured), said(f"Bad {CREDENTIAL}", isError=True)):
        other.results["echo"] = result
        seen.append(model.result("other.echo"))
    for fault in (
        lambda asked: asked.send(200, asked.message(error={"code": -32603, "message": CREDENTIAL, "data": CREDENTIAL})),
        lambda asked: asked.send(500, CREDENTIAL, "text/plain"),
        lambda asked: asked.send(401, WWW_Authenticate=f'Bearer error="{CREDENTIAL}"'),
    ):
        other.faults["tools/call"] = fault
        seen.append(model.failure("other.echo"))
    other.faults = {"server/discover": fault}
    seen.append(model.failure("other.echo"))
    other.faults.clear()
    assert text(seen[0]) == "Hi [masked credential]"
    sent = {headers[header or "Authorization"] for headers in other.headers}
    assert sent == {CREDENTIAL if header else f"Bearer {CREDENTIAL}"}
    assert it.token not in "".join(map(str, other.headers))
    seen += [model.tools(), it.daemon.json("calls list"), it.daemon.cli("audit export").stdout, it.daemon.log()]
    assert [part for part in seen if CREDENTIAL in str(part)] == []


@pytest.mark.parametrize(
    "value",
    [AWS_KEY, {"nested": [f"The key:\n{AWS_KEY}"]}, {AWS_KEY: 1}, f'aws_secret_access_key = "{"a" * 40}"'],
    ids=["plain", "after a newline", "as a key", "in quotes"],
)
def test_a_credential_in_the_arguments_is_refused_and_masked(set_up, value):
    it = set_up()
    assert it.ready().reason("other.echo", value=value) == "CREDENTIAL_DETECTED"
    [record] = it.daemon.json("calls list")
    shown = it.daemon.cli(f"calls show {record['id']}").stdout
    assert it.other.calls == [] and AWS_KEY not in shown and "a" * 40 not in shown


def test_a_confirmed_credential_is_sent_exactly_across_a_restart(set_up):
    it = set_up(config='[credentials]\nin_requests = "confirm"')
    it.accept()
    call = it.join().pending("other.echo", key=AWS_KEY)
    it.daemon.restart()
    it.approve(call)
    assert not it.join().resume(call).is_error and it.other.calls == [("echo", {"key": AWS_KEY})]


def test_a_result_keeps_its_images_and_structure_and_fits_the_budget(set_up):
    it = set_up()
    model, image = it.ready(), {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    it.other.results["echo"] = {"content": [image], "structuredContent": {"n": 1}}
    result = model.result("other.echo")
    assert result.content[0].data == "AAAA" and result.structured_content == {"n": 1}

    it.other.results["echo"] = said(long := "aé" * 30_000)
    cut = text(model.result("other.echo"))
    [call, _], joined, offset = model.call("list_tool_calls")["calls"], "", 0
    assert len(cut.encode()) < 33 << 10 and call["id"] in cut
    while offset is not None:
        page = model.call("get_tool_call", id=call["id"], stdout_offset=offset)
        joined, offset = joined + page["stdout"], page.get("next_stdout_offset")
    assert json.loads(joined)["content"][0]["text"] == long and len(it.other.calls) == 2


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
        assert "run_command" in model.tools() and "other.echo" not in model.tools()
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
        assert {"run_command", "other.echo"} <= set(it.join(options={"mode": mode}).tools())


def test_an_argument_goes_in_a_header_too_where_the_server_asks(set_up):
    it = set_up()
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    it.other.define("echo", inputSchema=schema)
    model = it.ready()
    assert not model.result("other.echo", region="north").is_error
    assert it.other.headers[-1]["Mcp-Param-Region"] == "north"
    # The daemon would have to check that header, if it asked its own clients for it.
    assert model.tools()["other.echo"].input_schema["properties"] == {"region": {"type": "string"}}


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
        assert "other.echo" in model.tools()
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


def test_grpc_lists_calls_and_repeats(set_up):
    it = set_up(keys='max_result = "2KiB"')
    stub = it.stub()
    offered = {
        own.ruling.subject: own for own in stub.ListFunctions(api.ListFunctionsRequest(conversation="c")).functions
    }
    assert offered["read_file"].ruling.mode == function_pb2.MODE_ENABLED
    assert offered["other.echo"].ruling.mode == function_pb2.MODE_CONFIRM
    assert offered["other.echo"].definition.description == "Does echo."
    first = stub.CallTool(request('{"b": 1, "a": 2}', "one"))
    assert first.call.state == call_pb2.CALL_STATE_PENDING and not first.result_json
    it.approve(first.call.id)
    result = until("it has run", lambda: stub.CallTool(request('{"a":2,"b":1}', "one")).result_json)
    assert json.loads(json.loads(result)["content"][0]["text"]) == {"a": 2, "b": 1}
    assert isinstance(refusal(stub, request('{"a": 3}', "one")), errors.RequestIdReused)
    for bad in (request("[]"), request("{"), request(function="run_command"), request(json.dumps({"a": "a" * 2**20}))):
        assert isinstance(refusal(stub, bad), errors.InvalidArgument)
    assert isinstance(refusal(stub, request(function="nowhere.echo")), errors.NotFound)
    assert len(it.other.calls) == 1

    it.accept()
    for result, kind, words in [
        (said("No such mailbox", isError=True), errors.ToolFailed, "No such mailbox"),
        ({"resultType": "input_required", "requestState": "more"}, errors.ToolFailed, "does not relay"),
        (said("a" * 3000), errors.TransferLimit, "max_result"),
    ]:
        it.other.results["echo"] = result
        error = refusal(stub, request())
        assert isinstance(error, kind) and words in str(error) and error.started and not error.recoverable
    assert len(it.other.calls) == 4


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
