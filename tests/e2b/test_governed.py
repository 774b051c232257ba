"""Policy, approval and tokens, as a program meets them."""

import json
import signal
import time

import httpx
import pytest
from e2b import AuthenticationException, CommandExitException, PtySize, Sandbox, SandboxException, TimeoutException

from door import envelope, inside
from harness import until


def test_policy_sees_the_real_line(door, watched):
    for line in ("ls", "sh -lc 'ls -a'"):
        watched.commands.run(line)
    assert [call["command"]["shell"] for call in door.calls(watched.sandbox_id)] == ["ls -a", "ls"]
    with pytest.raises(CommandExitException, match=r"commands\.deny") as raised:
        watched.commands.run("true; shred file")
    assert raised.value.exit_code == 126


def test_no_profile_file_runs(sandbox):
    files = dict.fromkeys((".bash_profile", ".bash_login", ".profile", ".bashrc", ".bash_logout"), "touch ~/ran\n")
    files[".inputrc"] = '"x": "; touch ~/ran; ex"\n'
    sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    for line in ("true", "sh -lc true", "bash -lc 'true; exit'"):
        sandbox.commands.run(line)
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"echo x; exit\n")
    terminal.wait()
    assert not sandbox.files.exists("ran")
    sandbox.commands.run("true && bash -l </dev/null")
    assert sandbox.files.exists("ran")


def test_an_approval_binds_the_files_in_the_home(door, watched, background):
    watched.files.write("job.sh", "echo shown")
    result = background.submit(watched.commands.run, "sh job.sh")
    shown = door.pending(watched.sandbox_id)
    [file] = door.json(f"calls show {shown['id']}")["files"]
    assert file["path"] == "/home/user/job.sh" and "binding" in file["marks"]
    watched.files.write("job.sh", "echo changed")
    door.approve(shown)
    current = door.pending(watched.sandbox_id)
    assert current["review"]["digest"] != shown["review"]["digest"]
    door.approve(current)
    assert result.result().stdout == "changed\n"


def test_a_rejection_reaches_the_program_with_its_reason(door, watched):
    waiting = watched.commands.run("touch ran", background=True)
    assert [it.pid for it in watched.commands.list()] == [waiting.pid]
    door.reject(door.pending(watched.sandbox_id), "Use the staging copy")
    with pytest.raises(CommandExitException, match="Use the staging copy"):
        waiting.wait()
    assert watched.commands.run("touch ran", background=True).kill()
    assert not door.calls(watched.sandbox_id, "--pending") and not watched.files.exists("ran")


def test_a_paused_command_keeps_its_stream_alive(door, watched):
    headers = inside(watched) | {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "1"}
    with door.opened("/process.Process/Start", headers, envelope({"process": {"cmd": "true"}})) as stream:

        def event():
            return json.loads(stream.read(int.from_bytes(stream.read(5)[1:])))["event"]

        assert [*event(), *event(), *event()] == ["start", "keepalive", "keepalive"]
        door.approve(door.pending(watched.sandbox_id))
        assert until("its end", lambda: event().get("end"))["exitCode"] == 0


@pytest.mark.parametrize("crashes", [False, True])
def test_a_command_never_runs_after_its_deadline(door, watched, crashes):
    waiting = watched.commands.run("touch late", background=True, timeout=4)
    deadline, call = time.monotonic() + 4, door.pending(watched.sandbox_id)
    if crashes:
        door.restart(signal.SIGKILL)
        waiting.disconnect()
    else:
        with pytest.raises(TimeoutException):
            waiting.wait()
    until("its deadline has passed", lambda: time.monotonic() > deadline)
    door.approve(call)
    assert until("it has ended", lambda: door.calls(watched.sandbox_id, "--outcome approval_expired"))
    assert not watched.files.exists("late")


def test_a_file_call_waits_for_approval_and_is_cancelled_when_it_is_given_up(door, background):
    with Sandbox.create(api_key=door.key("watched"), metadata={"sandboxd_agent": "strict"}) as sandbox:
        with door.approver(lambda _: None):
            sandbox.files.write("file", "approved")
            assert sandbox.files.read("file") == "approved"
        rejected = background.submit(sandbox.files.write, "file", "rejected")
        door.reject(door.pending(sandbox.sandbox_id), "Not that one")
        with pytest.raises(SandboxException, match="Not that one"):
            rejected.result()
        with pytest.raises((TimeoutException, httpx.TimeoutException)):
            sandbox.files.write("late", "", request_timeout=2)
        until("it has been cancelled", lambda: door.calls(sandbox.sandbox_id, "--outcome cancelled"))


def test_an_access_token_reaches_its_own_sandbox_alone_and_ends_with_its_key(door, sandbox):
    key = door.json("tokens create short --role runtime --org free --e2b")
    own = Sandbox.create(api_key=key["secret"])
    token = own._envd_access_token
    assert Sandbox.connect(own.sandbox_id, api_key=key["secret"])._envd_access_token == token
    assert door.ask("/health", inside(own))[0] == 204
    assert door.ask("/health", inside(sandbox) | {"X-Access-Token": token})[0] == 502
    assert door.ask("/health", {"E2b-Sandbox-Id": own.sandbox_id})[0] == 401
    assert door.ask("/v2/sandboxes", {"X-API-KEY": token})[0] == 401
    door.cli(f"tokens revoke {key['token']['id']}")
    with pytest.raises(AuthenticationException):
        own.commands.run("true")
    assert Sandbox.kill(own.sandbox_id)
