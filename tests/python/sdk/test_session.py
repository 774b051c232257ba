"""Commands and files, through the blocking client."""

import os
import re
import signal
import subprocess
import sys

import pytest

import sandboxd
from harness import ENABLED, REPOSITORY, until
from sandboxd import errors

LIMITS = '[profiles.default.limits]\noutput = "64KiB"\nmemory = "128MiB"\nfile_size = "16MiB"\n'


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(f'{ENABLED}publish_files = "enabled"\nreset_workspace = "enabled"\n{LIMITS}')


@pytest.fixture
def session(client, request):
    session = client.open(request.node.name)
    yield session
    session.delete()


def test_the_readme_opens_stages_runs_and_fetches(daemon, tmp_path):
    code = re.search(r"```python\n(.*?)```", (REPOSITORY / "sdk/python/README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=daemon.env(), text=True)
    assert printed.startswith("Exit code 0.\n[stdout]\n12 sales")
    assert "4,996.60" in (tmp_path / "report.md").read_text()


def test_a_command_gets_its_options_and_gives_exact_bytes(session):
    result = session.run('cat; pwd; printf "$X\\377" >&2; exit 3', cwd="/tmp", env={"X": "é"}, stdin=b"\0", reason="r")
    assert (result.outcome, result.exit_code, result.signal, result.ok) == ("exited", 3, None, False)
    assert (result.stdout, result.stderr) == (b"\0/tmp\n", "é".encode() + b"\xff")
    assert result.call.command.reason == "r"
    assert session.run(["echo", "$HOME"]).stdout == b"$HOME\n"


def test_signals_and_limits_are_results_that_say_what_to_do(session):
    assert session.run("kill -9 $$").render() == "Killed by signal 9."
    slow = session.run("sleep 1000", timeout=0.1)
    assert slow.outcome == "timed_out" and "Limit hit: timeout. Ask for a longer timeout" in slow.render()
    large = session.run(["python3", "-c", "b'x' * (1 << 30)"])
    assert large.outcome == "out_of_memory" and "memory" in large.limits_hit


def test_a_render_has_head_tail_limits_denials_and_changes(session):
    result = session.run("getent hosts denied.test; touch new; sleep 1000 & seq 100000", list_changes=True)
    assert result.ok and result.truncated
    for budget in (1000, 1_000_000):
        text = result.render(budget)
        assert len(text.encode()) <= budget
        head, omitted, tail = re.search(r"\[stdout]\n(.*)\n\[\.\.\. (\d+) .*?]\n(.*100000\n)", text, re.DOTALL).groups()
        assert head.startswith("1\n2\n") and len(head) + int(omitted) + len(tail) == result.call.result.stdout_bytes
        for note in ("Limit hit: output", "denied.test (not allowed)", "created: /workspace/new", "Left running"):
            assert note in text


def test_a_request_id_runs_once(session):
    first, again = (session.run("echo x >>log; cat log", request_id="once") for _ in range(2))
    assert (again.call.id, again.stdout) == (first.call.id, b"x\n")
    with pytest.raises(errors.RequestIdReused):
        session.run("true", request_id="once")


def test_large_stdin_is_safe_to_repeat_and_leaves_no_file(session):
    first, again = (session.run("wc -c", stdin=bytes(5 << 20), request_id="large") for _ in range(2))
    assert (again.call.id, again.stdout) == (first.call.id, b"5242880\n")
    assert session.list_files("/tmp") == []


def test_ctrl_c_cancels_a_command_unless_the_caller_chose_its_id(daemon, session):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    for request_id in (None, "mine"):
        with pytest.raises(KeyboardInterrupt):
            session.run("echo started; sleep 1000", on_output=interrupt, request_id=request_id)
    mine, other = daemon.json(f"calls list -c {session.info.conversation}")
    assert (mine["state"], other["outcome"]) == ("running", "cancelled")


def test_threads_share_a_session(session, background):
    waiting = background.submit(session.run, "until [ -e go ]; do sleep 0.02; done; cat go")
    until("it runs", lambda: b"until" in session.run(["ps", "ax"]).stdout)
    session.stage({"go": "now"})
    assert waiting.result().stdout == b"now"


def test_files_and_folders_go_in_and_come_out(session, tmp_path):
    data = os.urandom(9 << 20)
    (tmp_path / "in/empty").mkdir(parents=True)
    (tmp_path / "in/data").write_bytes(data)
    (tmp_path / "in/tool").write_text("#!/bin/sh\necho ran")
    (tmp_path / "in/tool").chmod(0o755)
    (tmp_path / "in/link").symlink_to("tool")
    session.stage({"tree": tmp_path / "in", "text": "é", "nothing": b""})
    assert session.run("tree/link; readlink tree/link; ls -d tree/empty").stdout == b"ran\ntool\ntree/empty\n"
    assert (session.read("text"), session.read("nothing")) == ("é".encode(), b"")
    assert session.read("tree/data", offset=5, length=7) == data[5:12]
    session.move("tree/data", "moved")
    session.fetch("moved", tmp_path / "out")
    session.remove("tree", recursive=True)
    with pytest.raises(errors.FileNotFound):
        session.fetch("tree/tool", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == data and sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_a_listing_has_every_page(session):
    session.run("seq 2100 | xargs touch")
    assert len({file.path for file in session.list_files()}) == 2100


def test_a_failed_upload_stages_nothing_and_says_why(session, tmp_path):
    with pytest.raises(FileNotFoundError):
        session.stage({"first": bytes(3 << 20), "second": tmp_path / "missing"})
    with pytest.raises(ValueError, match="empty"):
        session.stage({"first": "a", "": "b"})
    with pytest.raises(errors.TransferLimit) as refused:
        session.stage({"huge": bytes(64 << 20)})
    assert refused.value.metadata["limit"] == "file_size"
    assert session.list_files() == []


def test_an_error_has_its_reason_and_advice(session):
    with pytest.raises(errors.CommandNotFound) as raised:
        session.run(["no-such-program"])
    error = raised.value
    assert (error.reason, error.retry, error.recoverable) == ("COMMAND_NOT_FOUND", "new_id", False)
    assert error.render() == f"COMMAND_NOT_FOUND: {error}\nNext: {error.advice}"
    with pytest.raises(errors.IsADirectory):
        session.read("/tmp")
    with pytest.raises(errors.InvalidArgument):
        session.run([])


def test_every_documented_reason_has_an_exception():
    documented = re.findall(r"^\| `([A-Z_]+)` \| [A-Z_]+ \|", (REPOSITORY / "docs/api.md").read_text(), re.MULTILINE)
    known = {kind.reason for kind in errors.SandboxError.__subclasses__()}
    assert known == {*documented, "APPROVAL_PENDING", "UNAVAILABLE"}


def test_the_blocking_classes_have_every_method():
    for blocking, asynchronous in ((sandboxd.Client, sandboxd.AsyncClient), (sandboxd.Session, sandboxd.AsyncSession)):
        assert {name for name in dir(asynchronous) if name[0] != "_"} <= set(dir(blocking))


def test_a_reset_by_another_is_raised_once(client, session):
    session.stage({"input": "a"})
    other = client.open(session.info.conversation)
    other.reset()
    assert other.run("true").ok
    for stale in (session, client.open(session.info.conversation, generation=1)):
        with pytest.raises(errors.WorkspaceReset) as raised:
            stale.run("cat input")
        assert raised.value.lost_files == ["/workspace/input"] and "Lost: /workspace/input" in raised.value.render()
        assert stale.generation == 2 and stale.run("true").ok


def test_an_artifact_outlives_its_workspace(session):
    session.stage({"a.txt": "a"})
    with pytest.raises(errors.PartialPublish) as partial:
        session.publish("a.txt", "missing")
    assert sorted(file.HasField("error") for file in partial.value.call.published) == [False, True]
    [artifact] = session.publish("a.txt")
    session.delete()
    assert session.read_artifact(artifact.id) == b"a"
    with pytest.raises(errors.ConversationDeleted):
        session.run("true")
