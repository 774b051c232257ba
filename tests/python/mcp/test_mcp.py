"""The daemon's MCP server, as the official client sees it."""

import base64
import json
import subprocess
import uuid
from contextlib import ExitStack
from http.client import HTTPConnection

import jsonschema
import pytest
from mcp import MCPError
from mcp.types import ElicitResult

from harness import BINARY, PATIENCE, REPOSITORY, until
from mcp_client import HTTP, connect, text

BUDGET = 16 << 10
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
CONFIG = f"""{HTTP}
[orgs.default.agents.default]
[orgs.default.agents.trusted.functions]
run_command = "enabled"
stage_files = "enabled"
read_file = "enabled"
list_files = "enabled"
move_file = "enabled"
remove_file = "enabled"
reset_workspace = "enabled"
[orgs.default.agents.watched.functions]
stage_files = "enabled"
read_file = "confirm"
list_files = "confirm"
list_artifacts = "confirm"
move_file = "confirm"
run_command = "disabled"
"""
RECORDS = {"get_tool_call", "list_tool_calls"}
DECISIONS = {
    "approve_tool_call",
    "reject_tool_call",
    "read_review_file",
    "list_grants",
    "revoke_grant",
    "rehearse_tool_call",
}
both_transports = pytest.mark.parametrize("transport", ["stdio", "http"])


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CONFIG)


@pytest.fixture(scope="module")
def tokens(daemon):
    return {role: daemon.token(f"the-{role}", role) for role in ("runtime", "approver", "operator")}


@pytest.fixture
def conversation():
    return uuid.uuid4().hex


@pytest.fixture
def join(daemon, tokens, conversation):
    with ExitStack() as stack:

        def join(transport="http", options=None, **whose):
            whose = {"conversation": conversation, "wait": "50ms"} | whose
            return stack.enter_context(connect(daemon, tokens["runtime"], transport, options, **whose))

        yield join


@pytest.fixture
def trusted(join):
    return join(agent="trusted", wait="2m")


@pytest.fixture(scope="module")
def approver(daemon, tokens):
    with connect(daemon, tokens["approver"]) as approver:
        yield approver


def approve(approver, call):
    approver.call("approve_tool_call", id=call, digest=approver.call("get_tool_call", id=call)["review"]["digest"])


def calls(daemon, conversation):
    return daemon.json(f"calls list -c {conversation}")


@both_transports
@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_the_main_job(daemon, join, approver, conversation, transport, mode, version):
    model = join(transport, {"mode": mode}, user="user-17")
    assert model.client.protocol_version == version and "approval" in model.client.instructions
    for name in ("sales.csv", "report.py"):
        model.resume(model.call("write_file", path=name, content=(REPOSITORY / "examples" / name).read_text())["id"])
    run = model.pending("run_command", command="python3 report.py sales.csv", reason="The report")
    review = approver.call("get_tool_call", id=run)["review"]
    assert (review["conversation"], review["user"]) == (conversation, "user-17")
    assert [file["path"] for file in review["files"]] == ["/workspace/report.py", "/workspace/sales.csv"]
    approve(approver, run)
    report = model.resume(run).structured_content
    assert report["exit_code"] == 0 and "wrote report.md" in report["stdout"]
    content = model.call("read_file", path="report.md")["content"]
    assert content.startswith("# Sales report")

    publish = model.pending("publish_files", paths=["report.md"])
    assert approver.call("read_review_file", id=publish, path="/workspace/report.md")["content"] == content
    approve(approver, publish)
    [artifact] = model.resume(publish).structured_content["files"]
    assert model.call("list_artifacts")["files"] == [artifact]
    assert daemon.cli(f"artifacts get -c {conversation} {artifact['id']} -").stdout == content


@both_transports
def test_a_client_that_confirms_everything_is_still_paused(daemon, join, conversation, transport):
    async def agree(context, params):
        return ElicitResult(action="accept", content={})

    model = join(transport, {"elicitation_callback": agree})
    run = model.pending("run_command", command="touch ran")
    digest = daemon.json(f"calls show {run}")["review"]["digest"]
    with pytest.raises(MCPError, match="no tool"):
        model.result("approve_tool_call", id=run, digest=digest)
    assert model.reason("run_command", command="touch ran", approved=True) == "INVALID_ARGUMENT"
    assert model.call("get_tool_call", id=run)["state"] == "pending"
    assert model.call("list_files")["files"] == []


def test_root_with_no_token_gets_only_an_agents_tools(daemon, conversation):
    with connect(daemon, None, "stdio", conversation=conversation) as model:
        assert "run_command" in model.tools() and not DECISIONS & set(model.tools())


def test_each_role_has_its_own_tools(daemon, tokens, approver, join):
    assert set(approver.tools()) == RECORDS | DECISIONS
    with connect(daemon, tokens["operator"], "stdio") as operator:
        assert set(operator.tools()) == RECORDS
        assert operator.call("get_tool_call", id=join().pending("run_command", command="true"))["review"]
        with pytest.raises(MCPError, match="no tool"):
            operator.result("reject_tool_call", id="x", reason="x")
    with pytest.raises(MCPError, match="no tool"):
        approver.result("run_command", command="true")


def test_tools_have_schemas_and_the_annotations_of_their_effects(join, approver):
    hints = {}
    for name, tool in (join().tools() | approver.tools()).items():
        assert tool.description
        for schema in filter(None, (tool.input_schema, tool.output_schema)):
            jsonschema.Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object"
        assert not {"conversation", "user", "agent", "org"} & set(tool.input_schema.get("properties", {}))
        it = tool.annotations
        hints.setdefault((it.read_only_hint, it.destructive_hint, it.idempotent_hint), set()).add(name)
    reads = {"read_file", "search_files", "list_files", "list_artifacts", "read_review_file", "list_grants"}
    changes = {"write_file", "edit_file", "move_file", "remove_file", "reset_workspace", "cancel_tool_call"}
    changes |= {"create_snapshot", "restore_snapshot", "delete_snapshot", "fork_session"}
    assert hints == {
        (True, False, True): {*reads, "list_snapshots", *RECORDS},
        (False, False, False): {"reject_tool_call", "rehearse_tool_call"},
        (False, True, False): {"run_command", "publish_files", "approve_tool_call", "revoke_grant", *changes},
    }


def test_a_disabled_function_is_not_listed_and_its_use_is_recorded(daemon, join, conversation):
    model = join(agent="watched", wait="2m")
    assert not {"run_command", "publish_files", "remove_file"} & set(model.tools())
    assert model.reason("run_command", command="true") == "FUNCTION_DISABLED"
    assert [call["function"] for call in calls(daemon, conversation)] == ["run_command"]


@pytest.mark.parametrize("name", ["conversation", "user", "agent", "org"])
def test_identity_is_no_argument(daemon, trusted, conversation, name):
    assert trusted.reason("run_command", command="true", **{name: "other"}) == "INVALID_ARGUMENT"
    assert calls(daemon, conversation) == []


def test_a_token_for_one_agent_names_it(daemon, conversation):
    token = daemon.cli("tokens create narrow --role runtime --org default --agent watched").stdout.strip()
    with connect(daemon, token, conversation=conversation) as model:
        assert "run_command" not in model.tools()
    with connect(daemon, token, conversation=f"{conversation}-2", agent="trusted") as model, pytest.raises(MCPError):
        model.tools()


def test_another_conversations_call_is_invisible(join):
    mine, theirs = join(), join(conversation=uuid.uuid4().hex)
    call = theirs.pending("run_command", command="true")
    assert mine.reason("get_tool_call", id=call) == mine.reason("cancel_tool_call", id=call) == "CALL_NOT_FOUND"
    assert mine.call("list_tool_calls")["calls"] == []
    assert [it["id"] for it in theirs.call("list_tool_calls", pending=True)["calls"]] == [call]


def test_a_command_takes_its_options_and_its_exit_code_is_no_error(trusted):
    report = trusted.call("run_command", command="cat; pwd; echo $X >&2; exit 3", cwd="/tmp", env={"X": "é"}, stdin="a")
    assert (report["exit_code"], report["stdout"], report["stderr"]) == (3, "a/tmp\n", "é\n")


def test_a_background_job_has_its_later_output_read_and_its_end_told_once(daemon, trusted):
    started = trusted.call("run_command", command="(until [ -e go ]; do sleep 0.05; done; echo later; sleep 600) &")
    assert started["left_running"] and started["left_running_until"]
    trusted.call("run_command", command="touch go")
    until("its output is there", lambda: trusted.call("get_tool_call", id=started["id"]).get("stdout") == "later\n")
    daemon.cli(f"calls cancel {started['id']}")
    [told] = trusted.call("run_command", command="true")["ended_jobs"]
    assert "cancelled" in told and "ended_jobs" not in trusted.call("run_command", command="true")


def test_failures_are_tool_errors_that_say_what_to_do(trusted):
    assert trusted.reason("read_file", path="missing") == "FILE_NOT_FOUND"
    assert trusted.reason("write_file", path="/usr/x", content="") == "FILE_ACCESS_DENIED"
    assert trusted.reason("write_file", path="x", content="?", base64=True) == "INVALID_ARGUMENT"
    assert trusted.reason("run_command") == "INVALID_ARGUMENT"
    assert trusted.reason("run_command", command="echo ghp_" + "a" * 36) == "CREDENTIAL_DETECTED"
    assert trusted.failure("run_command", command="sleep 600", timeout_seconds=1)["outcome"] == "timed_out"


def test_long_output_fits_the_budget_and_its_pages_add_up(trusted):
    whole = "".join(f"é{n}\n" for n in range(1, 10_001))
    first = trusted.call("run_command", command="seq -f é%g 10000 | tee /dev/stderr")
    for stream in ("stdout", "stderr"):
        assert len(first[stream].encode()) < BUDGET + 100
        assert first[stream].startswith("é1\n") and first[stream].endswith("é10000\n")
        joined, offset = "", 0
        while offset is not None:
            page = trusted.call("get_tool_call", id=first["id"], **{f"{stream}_offset": offset})
            assert len(page[stream].encode()) <= BUDGET
            joined, offset = joined + page[stream], page.get(f"next_{stream}_offset")
        assert joined == whole


def test_a_file_and_a_listing_are_paged(trusted):
    whole, joined, offset = "aé€" * 10_000, "", 0
    trusted.call("write_file", path="long", content=whole)
    while offset is not None:
        page = trusted.call("read_file", path="long", offset=offset)
        assert len(page["content"].encode()) <= BUDGET
        joined, offset = joined + page["content"], page.get("next_offset")
    assert joined == whole

    trusted.call("run_command", command="mkdir d; touch d/{100..249}")
    first = trusted.call("list_files", path="d")
    last = trusted.call("list_files", path="d", page_token=first["next_page_token"])
    assert [it["path"] for it in first["files"] + last["files"]] == [f"/workspace/d/{n}" for n in range(100, 250)]
    assert "next_page_token" not in last


def test_files_are_written_moved_and_removed(trusted):
    trusted.call("write_file", path="bin/a", content="#!/bin/sh\necho hi\n" + "#" * (3 << 20), executable=True)
    trusted.call("write_file", path="empty", content="")
    assert trusted.call("read_file", path="empty")["content"] == ""
    assert trusted.reason("move_file", path="bin/a", destination="empty") == "FILE_EXISTS"
    trusted.call("move_file", path="bin/a", destination="empty", overwrite=True)
    assert trusted.call("run_command", command="./empty")["stdout"] == "hi\n"
    trusted.call("remove_file", path="empty")
    assert [it["path"] for it in trusted.call("list_files", recursive=True)["files"]] == ["/workspace/bin"]


def test_an_image_comes_back_as_an_image_and_other_bytes_do_not(trusted):
    trusted.call("write_file", path="dot.png", content=PNG, base64=True)
    image = trusted.result("read_file", path="dot.png").content[0]
    assert (image.type, image.mime_type, base64.b64decode(image.data)) == ("image", "image/png", base64.b64decode(PNG))
    trusted.call("run_command", command="cp dot.png dot.bin; cp dot.png big.png; truncate -s 5M big.png")
    for path in ("dot.bin", "big.png"):
        result = trusted.result("read_file", path=path)
        assert [block.type for block in result.content] == ["text"] and "Convert it" in text(result)


@both_transports
def test_a_wait_for_approval_reports_progress_and_ends_with_the_result(join, approver, background, transport):
    seen = []

    async def note(progress, total, message):
        seen.append((progress, message))

    run = background.submit(join(transport, wait="2m").result, "run_command", progress=note, command="echo done")
    [message] = until("it is said to be pending", lambda: {said for _, said in seen if said.endswith("is pending")})
    approve(approver, message.split()[0])
    assert run.result().structured_content["stdout"] == "done\n"
    steps = [step for step, _ in seen]
    assert steps == sorted(set(steps))


def test_resuming_a_command_never_runs_it_twice(join, approver):
    run = join().pending("run_command", command="echo once >>count; cat count")
    approve(approver, run)
    for model in (join(), join("stdio")):
        assert model.resume(run).structured_content["stdout"] == "once\n"
    assert join().call("read_file", path="count")["content"] == "once\n"


def test_resuming_other_functions_gives_their_results_and_makes_no_call(daemon, join, approver, conversation):
    model = join(agent="watched")
    model.resume(model.call("write_file", path="d/a", content="hello")["id"])
    file = {"path": "/workspace/d/a", "kind": "file", "size": 5, "id": None}
    for name, arguments, key, value in [
        ("read_file", {"path": "d/a", "offset": 1}, "content", "ello"),
        ("list_files", {"path": "d", "recursive": True}, "files", [file]),
        ("list_artifacts", {}, "files", []),
        ("move_file", {"path": "d/a", "destination": "b"}, "outcome", "succeeded"),
    ]:
        approve(approver, call := model.pending(name, **arguments))
        assert [model.resume(call).structured_content[key] for _ in range(2)] == [value, value]
    assert len(calls(daemon, conversation)) == 5


def test_approving_needs_the_digest_of_the_review_as_it_is(join, approver):
    model = join()
    run = model.pending("run_command", command="sh script", stdin="input")
    stale = approver.call("get_tool_call", id=run)["review"]["digest"]
    assert approver.call("read_review_file", id=run, offset=2)["content"] == "put"
    model.resume(model.call("write_file", path="script", content="cat")["id"])
    assert approver.reason("approve_tool_call", id=run) == "INVALID_ARGUMENT"
    assert approver.reason("approve_tool_call", id=run, digest="") == "INVALID_ARGUMENT"
    until("the review changes", lambda: approver.call("get_tool_call", id=run)["review"]["digest"] != stale)
    assert approver.reason("approve_tool_call", id=run, digest=stale) == "REVIEW_CHANGED"
    approve(approver, run)
    assert model.resume(run).structured_content["stdout"] == "input"
    assert approver.call("get_tool_call", id=run)["stdout"] == "input"


def test_an_approver_pages_through_a_reviews_files(daemon, join, approver, conversation, tmp_path):
    for n in range(150):
        (tmp_path / str(n)).touch()
    daemon.cli(f"files put -c {conversation} {tmp_path} d")
    run = join().pending("run_command", command="true")
    first = approver.call("get_tool_call", id=run)
    last = approver.call("get_tool_call", id=run, page_token=first["next_page_token"])
    paths = {file["path"] for page in (first, last) for file in page["review"]["files"]}
    assert len(paths) == first["review"]["file_count"] >= 150 and "next_page_token" not in last


def test_a_rejection_and_a_cancellation_reach_the_model(join, approver):
    model = join()
    rejected, cancelled = (model.pending("run_command", command="true") for _ in range(2))
    approver.call("reject_tool_call", id=rejected, reason="Use the cached copy")
    assert "Use the cached copy" in model.failure("get_tool_call", id=rejected)["error"]["message"]
    assert model.call("cancel_tool_call", id=cancelled)["outcome"] == "cancelled"
    assert model.reason("get_tool_call", id=cancelled) == "CANCELLED"


def test_a_long_command_is_handed_back_with_its_output_so_far(join):
    model = join(agent="trusted")
    run = model.call("run_command", command="echo started; sleep 600")["id"]
    until("it has started", lambda: model.call("get_tool_call", id=run).get("stdout") == "started\n")
    assert model.call("get_tool_call", id=run)["state"] == "running"
    model.call("cancel_tool_call", id=run)
    assert model.resume(run).structured_content["outcome"] == "cancelled"


@both_transports
def test_a_reset_is_told_once_unless_the_model_asked_for_it(daemon, join, conversation, transport):
    model = join(transport, agent="trusted", wait="2m")
    model.call("write_file", path="lost.txt", content="")
    daemon.cli(f"sessions reset {conversation} --yes")
    report = model.failure("run_command", command="true")
    assert report["error"]["reason"] == "WORKSPACE_RESET" and report["error"]["recoverable"]
    assert model.call("list_files")["files"] == []
    model.call("reset_workspace")
    assert model.call("list_files")["files"] == []
    assert "lost.txt" in json.dumps(report)


def test_reading_an_old_reset_does_not_hide_a_later_one(daemon, trusted, conversation):
    own = trusted.call("reset_workspace")["id"]
    daemon.cli(f"sessions reset {conversation} --yes")
    trusted.call("get_tool_call", id=own)
    assert trusted.reason("list_files") == "WORKSPACE_RESET"


@pytest.mark.parametrize(
    ("changed", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:{port}", "Origin": "http://localhost:{port}"}, 200),
        ({"Authorization": None}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Basic {token}"}, 401),
        ({"Host": "other.example:{port}"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sandboxd-Conversation": None}, 400),
        ({"Sandboxd-Wait": "soon"}, 400),
        ({"Sandboxd-Wait": "2h"}, 400),
    ],
    ids=str,
)
def test_http_checks_the_token_host_and_origin(daemon, tokens, changed, status):
    response = ping(daemon, tokens["runtime"], changed)
    assert response.status == status
    assert response.getheader("WWW-Authenticate") == ("Bearer" if status == 401 else None)


def test_a_revoked_token_is_refused(daemon):
    made = daemon.json("tokens create brief --role runtime --org default")
    assert ping(daemon, made["secret"], {}).status == 200
    daemon.cli(f"tokens revoke {made['token']['id']}")
    assert ping(daemon, made["secret"], {}).status == 401


def ping(daemon, token, changed):
    port = daemon.port("mcp")
    headers = {
        "Authorization": "Bearer {token}",
        "Sandboxd-Conversation": "ping",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
    }
    headers = {name: value.format(port=port, token=token) for name, value in (headers | changed).items() if value}
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("POST", "/mcp", '{"jsonrpc": "2.0", "id": 1, "method": "ping"}', headers)
    response = connection.getresponse()
    response.read()
    connection.close()
    return response


def test_stdio_explains_a_missing_conversation_on_stderr(daemon):
    done = daemon.cli("mcp", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "name the conversation" in done.stderr


def test_stdio_ends_with_its_input_and_leaves_the_call_pending(daemon, conversation):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "run_command", "arguments": {"command": "true"}}},
    ]
    command = [BINARY, "mcp", "-c", conversation, "--wait", "1h"]
    with subprocess.Popen(command, env=daemon.env(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            server.stdin.write("".join(json.dumps({"jsonrpc": "2.0", **it}) + "\n" for it in messages).encode())
            server.stdin.flush()
            until("the call is pending", lambda: daemon.json(f"calls list --pending -c {conversation}"))
            server.communicate(timeout=PATIENCE)
        finally:
            server.kill()
    assert server.returncode == 0 and calls(daemon, conversation)[0]["state"] == "pending"


def test_stdio_outlasts_a_restart_of_the_daemon(start_daemon):
    daemon = start_daemon()
    with connect(daemon, None, "stdio", conversation="c", wait="50ms") as model:
        run = model.pending("run_command", command="echo done")
        daemon.stop()
        assert model.failure("get_tool_call", id=run)["error"]["recoverable"]
        daemon.start()
        daemon.cli(f"calls approve {run} --yes")
        assert model.resume(run).structured_content["stdout"] == "done\n"
