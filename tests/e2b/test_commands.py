"""Commands and terminals."""

import pytest
from e2b import (
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from harness import until


def test_commands_run_as_user_in_that_user_s_home(sandbox):
    result = sandbox.commands.run("whoami; id -gn; pwd; echo ~ ~user $USER; touch ~/a /workspace/a; echo oops >&2")
    assert (result.stdout.split(), result.stderr) == (["user"] * 2 + ["/home/user"] * 3 + ["user"], "oops\n")
    assert (result.exit_code, sandbox.commands.run("pwd", cwd="/tmp", user="user").stdout) == (0, "/tmp\n")
    assert sandbox.commands.run("").exit_code == 0
    with pytest.raises(InvalidArgumentException, match="missing"):
        sandbox.commands.run("true", cwd="missing")


def test_a_failure_raises_with_its_output_and_its_causes(sandbox):
    seen = []
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("echo žluť; getent hosts denied.invalid; exit 3", on_stdout=seen.append)
    assert (raised.value.exit_code, raised.value.stdout, seen) == (3, "žluť\n", ["žluť\n"])
    assert "sandboxd: the network does not allow denied.invalid" in raised.value.stderr


def test_stdout_that_is_not_whole_is_never_a_success(door):
    with Sandbox.create("small") as sandbox:
        assert "bytes of stderr were dropped here" in sandbox.commands.run("seq 100000 >&2").stderr
        with pytest.raises(SandboxException, match="part of its stdout was dropped"):
            sandbox.commands.run("seq 100000")


def test_a_timeout_kills_the_command_and_spares_what_another_left_running(sandbox):
    sandbox.commands.run("sleep 2000 >/dev/null 2>&1 &", timeout=2)
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=2)
    until("it has been killed", lambda: not sandbox.commands.list())
    assert sandbox.commands.run("pgrep -a sleep").stdout.split()[1:] == ["sleep", "2000"]


def test_a_background_command_is_listed_written_to_and_found_again(sandbox):
    first = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "1"})
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.cmd, listed.args) == (first.pid, "/bin/bash", ["-l", "-c", "cat"])
    assert (listed.envs, listed.cwd) == ({"A": "1"}, "/home/user")
    sandbox.commands.send_stdin(first.pid, "early\n")
    assert next(iter(first))[0] == "early\n"
    first.disconnect()

    second = Sandbox.connect(sandbox.sandbox_id).commands.connect(first.pid)
    sandbox.commands.send_stdin(first.pid, "late\n")
    sandbox.commands.close_stdin(first.pid)
    assert second.wait().stdout == "late\n"
    assert sandbox.commands.list() == []
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(first.pid)


def test_a_command_is_killed(sandbox):
    running = sandbox.commands.run("sleep 1000", background=True)
    assert running.kill()
    with pytest.raises(CommandExitException) as raised:
        running.wait()
    assert (raised.value.exit_code, raised.value.error) == (-1, "signal: killed")
    assert not sandbox.commands.kill(running.pid)


def test_a_terminal_is_typed_in_resized_found_again_and_killed(sandbox):
    def read_until(events, text):
        screen = b""
        while text not in screen:
            screen += next(events)[2]

    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "one"})
    events = iter(terminal)
    sandbox.pty.send_stdin(terminal.pid, b"echo $A $TERM $(stty size)\n")
    read_until(events, b"one xterm-256color 24 80")
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    read_until(iter(again), b"50 132")
    assert sandbox.pty.kill(terminal.pid)
    until("it has ended", lambda: not sandbox.pty.kill(terminal.pid))


def test_root_needs_a_writable_root_and_nobody_else_is_offered(door, sandbox):
    with pytest.raises(SandboxException, match="writable"):
        sandbox.commands.run("true", user="root")
    with pytest.raises(SandboxException, match="does not offer commands as anyone but"):
        sandbox.commands.run("true", user="nobody")
    door.approve_tiny_image()
    with Sandbox.create("rooted") as rooted:
        assert rooted.commands.run("whoami; sed -i '$a new:x:7:7::/:' /etc/passwd", user="root").stdout == "root\n"
        rooted.pause()
        assert rooted.connect().commands.run("whoami; id -u new").stdout == "user\n7\n"
