"""Other servers' tools, behind the gate."""

import json
import shlex

import pytest

from connected import AWS_KEY, CREDENTIAL, both_versions, refusal, request
from harness import until
from mcp_client import text
from mcp_server import READ_ONLY, said
from sandboxd import errors
from sandboxd.v1 import call_pb2, function_pb2
from sandboxd.v1 import sandbox_pb2 as api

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
    assert {"other__delete_records", "other__deploy"} & set(anyone.tools()) == set()
    assert anyone.reason("other.delete_records") == operations.reason("other.delete_records") == "FUNCTION_DISABLED"
    assert anyone.reason("other.deploy") == "FUNCTION_DISABLED"
    mail, spend = hasty.pending("other.send_mail", to="a@example.org"), hasty.pending("other.set_ad_spend", daily=9)
    assert it.other.calls == []

    assert text(anyone.result("other.read_analytics")) == "{}"
    assert "other__deploy" in operations.tools() and text(operations.result("other.deploy")) == "{}"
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
    assert "other__echo" not in model.tools() and model.reason("other.echo") == "FUNCTION_DISABLED"
    assert it.other.headers == []


@both_versions
def test_an_unaccepted_tool_needs_confirmation_of_its_exact_arguments_and_runs_once(set_up, version):
    it = set_up(version, config='[functions]\n"other.echo" = "enabled"')
    model, arguments = it.join(), {"z": [1, 0.1, None, 2**63], "a": {"é": "x\ny"}}
    hints = model.tools()["other__echo"].annotations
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
    assert model.tools()["other__echo"].annotations.read_only_hint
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
    assert "other__echo" not in model.tools() and model.reason("other.echo") == "FUNCTION_DISABLED"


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
        return {name.removeprefix("other__") for name in model.tools() if "__" in name}

    assert listed() == {"echo", "a", "b_c_ec7d4ec2", "d-e", "f"}
    del it.other.tools["a"]
    it.other.define("g")
    assert listed() == {"echo", "b_c_ec7d4ec2", "d-e", "f", "g"}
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
    [AWS_KEY, {"nested": [f"The key:\n{AWS_KEY}"]}, {AWS_KEY: 1}, f'aws_secret_access_key = "{"aB" * 20}"'],
    ids=["plain", "after a newline", "as a key", "in quotes"],
)
def test_a_credential_in_the_arguments_is_refused_and_masked(set_up, value):
    it = set_up()
    assert it.ready().reason("other.echo", value=value) == "CREDENTIAL_DETECTED"
    [record] = it.daemon.json("calls list")
    shown = it.daemon.cli(f"calls show {record['id']}").stdout
    assert it.other.calls == [] and AWS_KEY not in shown and "aB" * 20 not in shown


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
    it.other.results["echo"] = {"content": [image, *said("A chart")["content"]], "structuredContent": {"n": 1}}
    result = model.result("other.echo")
    assert result.content[0].data == "AAAA" and result.structured_content is None
    assert [block.text for block in result.content[1:]] == ["A chart", '{"n":1}']

    it.other.results["echo"] = said(long := "aé" * 30_000)
    cut = text(model.result("other.echo"))
    [call, _], joined, offset = model.call("list_tool_calls")["calls"], "", 0
    assert len(cut.encode()) < 33 << 10 and call["id"] in cut
    while offset is not None:
        page = model.call("get_tool_call", id=call["id"], stdout_offset=offset)
        joined, offset = joined + page["stdout"], page.get("next_stdout_offset")
    assert json.loads(joined)["content"][0]["text"] == long and len(it.other.calls) == 2


def test_an_argument_goes_in_a_header_too_where_the_server_asks(set_up):
    it = set_up()
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    it.other.define("echo", inputSchema=schema)
    model = it.ready()
    assert not model.result("other__echo", region="north").is_error
    assert it.other.headers[-1]["Mcp-Param-Region"] == "north"
    # The daemon would have to check that header, if it asked its own clients for it.
    assert model.tools()["other__echo"].input_schema["properties"] == {"region": {"type": "string"}}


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
