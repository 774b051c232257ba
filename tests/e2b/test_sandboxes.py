"""Making, finding, keeping and ending sandboxes."""

import http.client
import os
import signal
import uuid
from contextlib import closing
from datetime import UTC, datetime

import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from harness import until


def every(pages):
    found = []
    while pages.has_next:
        found += pages.next_items()
    return found


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_sandbox_is_a_conversation_of_the_user_that_its_metadata_names(door):
    metadata = {"sandboxd_user": "user-17", "task": "a&b=č"}
    with Sandbox.create("small", timeout=1000, metadata=metadata, envs={"A": "1", "B": "2"}) as sandbox:
        info = sandbox.get_info()
        assert (info.template_id, info.metadata, info.memory_mb) == ("small", metadata, 256)
        assert info.state == SandboxState.RUNNING and sandbox.is_running()
        assert round((info.end_at - info.started_at).total_seconds()) == 1000
        assert Sandbox.connect(sandbox.sandbox_id).commands.run("echo $A$B", envs={"B": "3"}).stdout == "13\n"
        [call] = door.calls(sandbox.sandbox_id)
        assert (call["user"], call["principal"], call["command"]["env"]) == ("user-17", "program", {"A": "1", "B": "3"})


def test_killing_ends_all_of_it(door):
    sandbox = Sandbox.create()
    running = sandbox.commands.run("sleep 1000", background=True)
    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    for attempt in (running.wait, lambda: sandbox.commands.run("true"), lambda: sandbox.files.read("a")):
        with pytest.raises(TimeoutException, match="was not found"):
            attempt()
    for attempt in (sandbox.get_info, sandbox.connect, sandbox.pause, lambda: sandbox.set_timeout(5)):
        with pytest.raises(NotFoundException):
            attempt()
    assert not Sandbox.kill("unknown")


def test_a_refusal_that_leaves_the_body_unread_says_that_the_connection_ends(door):
    def headers_of(request, key):
        with closing(http.client.HTTPConnection(os.environ["E2B_API_URL"].removeprefix("http://"))) as connection:
            connection.request("POST", "/sandboxes", request, {"X-API-Key": key, "Content-Length": "2"})
            return connection.getresponse().headers

    assert headers_of(None, "unknown")["connection"] == "close"
    assert headers_of("[[", os.environ["E2B_API_KEY"])["connection"] is None


def test_a_timeout_is_set_and_only_lengthened_by_connecting_and_ends_the_sandbox(door, sandbox):
    sandbox.set_timeout(2000)
    sandbox.connect(timeout=1000)
    assert 1800 < seconds_left(sandbox) <= 2000
    sandbox.connect(timeout=3000)
    assert seconds_left(sandbox) > 2800
    sandbox.set_timeout(1)
    until("it has ended", lambda: not sandbox.is_running())
    assert not sandbox.kill()


def test_a_pause_keeps_files_and_no_process(door, sandbox):
    sandbox.commands.run("echo kept >file; sleep 1000 >/dev/null 2>&1 &")
    running = sandbox.commands.run("sleep 1000", background=True)
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    assert sandbox.get_info().state == SandboxState.PAUSED
    for attempt in (running.wait, lambda: sandbox.files.read("file")):
        with pytest.raises(TimeoutException, match="paused"):
            attempt()
    assert sandbox.connect().commands.run("cat file; pgrep -c sleep || true").stdout == "kept\n0\n"


def test_a_timeout_can_pause_and_use_can_resume(door):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.files.write("file", "kept")
        sandbox.set_timeout(2)
        until("it is paused", lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert sandbox.files.read("file") == "kept"
        actions = [entry["action"] for entry in door.json("audit list") if entry["subject"] == sandbox.sandbox_id]
        assert {"session.paused", "session.resumed"} <= set(actions)


def test_a_listing_is_filtered_and_paged(door):
    batch = {"batch": f"{uuid.uuid4()} %41&="}
    made = [Sandbox.create(metadata=batch if wanted else {}) for wanted in (1, 0, 1, 0, 1)]
    made[0].pause()
    ids = [sandbox.sandbox_id for sandbox in made[::-2]]
    pages = Sandbox.list(SandboxQuery(metadata=batch), limit=2)
    assert [[it.sandbox_id for it in pages.next_items()] for _ in range(2)] == [ids[:2], ids[2:]]
    assert not pages.has_next
    [paused] = every(Sandbox.list(SandboxQuery(metadata=batch, state=[SandboxState.PAUSED])))
    assert paused.sandbox_id == made[0].sandbox_id
    assert every(Sandbox.list(SandboxQuery(metadata=batch), api_key=door.key("watched"))) == []
    assert all(sandbox.kill() for sandbox in made)


def test_a_snapshot_outlives_its_sandbox_and_is_a_template(door):
    with Sandbox.create(envs={"A": "1"}, metadata={"sandboxd_user": "maker"}) as sandbox:
        sandbox.files.write("file", "first")
        plain = sandbox.create_snapshot()
        sandbox.create_snapshot("named")
        sandbox.files.write("file", "second")
        named = sandbox.create_snapshot("named")
        assert [it.snapshot_id for it in every(sandbox.list_snapshots(limit=1))] == ["named:default", plain.snapshot_id]
    assert every(Sandbox.list()) == []
    for template, content in ((plain.snapshot_id, "first"), (named.snapshot_id, "second"), ("named", "second")):
        with Sandbox.create(template) as copy:
            assert copy.commands.run("cat file; echo $A $USER; rm file").stdout == f"{content}1 user\n"
            assert door.calls(copy.sandbox_id)[0]["user"] == "default"
    until("no snapshot is awake", lambda: "live" not in [it["state"] for it in door.json("sessions list --org free")])
    with pytest.raises(NotFoundException):
        Sandbox.connect(plain.snapshot_id)
    for snapshot in (plain, named):
        assert Sandbox.delete_snapshot(snapshot.snapshot_id) and not Sandbox.delete_snapshot(snapshot.snapshot_id)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "unknown"}, "no snapshot, and no profile"),
        ({"template": "code-interpreter-v1"}, "does not offer the code interpreter"),
        ({"network": {"allow_out": ["more.invalid"]}}, "network is its profile's"),
        ({"template": "online", "allow_internet_access": False}, "closing a profile's network"),
        ({"volume_mounts": {"/data": "volume"}}, "does not offer volumes"),
        ({"mcp": {"server": {}}}, "does not offer the MCP gateway"),
        ({"envs": {"KEY": f"sbxd_{uuid.uuid4().hex * 2}"}}, "bind a secret"),
        ({"envs": {"A=B": "1"}}, "a variable's name"),
        ({"metadata": {"large": "x" * 40_000}}, "32 KiB"),
    ],
)
def test_what_would_not_hold_is_refused_and_leaves_nothing(door, options, words):
    with pytest.raises(SandboxException, match=words):
        Sandbox.create(**options)
    assert every(Sandbox.list()) == []


def test_other_requests_are_refused_by_name(door, sandbox):
    for attempt in (sandbox.get_metrics, lambda: sandbox.update_network({"allow_out": ["more.invalid"]})):
        with pytest.raises(SandboxException, match="sandboxd does not offer"):
            attempt()
    assert "does not offer signed URLs" in door.ask(sandbox.download_url("file").removeprefix(door.url), {})[1]
    key = {"X-API-KEY": door.key("free")}
    assert "does not offer building templates" in door.ask("/v3/templates", key, b"{}")[1]
    assert "unknown field `gpu`" in door.ask("/v2/sandboxes", key, b'{"templateID": "base", "gpu": 1}')[1]


def test_a_key_must_be_a_runtime_s_and_reaches_its_own_organization(door, sandbox):
    operator = door.token("operator", "operator", "free")
    for key in (f"e2b_{'0' * 40}", operator):
        with pytest.raises(AuthenticationException):
            Sandbox.create(api_key=key)
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=door.key("watched"))
    assert not Sandbox.kill(sandbox.sandbox_id, api_key=door.key("watched"))


def test_a_sandbox_outlasts_a_crash_of_the_daemon(door, sandbox):
    sandbox.files.write("file", "kept")
    door.restart(signal.SIGKILL)
    assert sandbox.commands.run("cat file; whoami").stdout == "keptuser\n"
