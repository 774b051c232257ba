"""The real daemon, in a directory of its own."""

import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

HELPERS = Path(__file__).resolve().parent
REPOSITORY = HELPERS.parents[2]
BINARY = Path(os.environ.get("SANDBOXD_BINARY") or REPOSITORY / "target/debug/sandboxd").resolve()
#: A configuration under which commands need no approval.
ENABLED = '[functions]\nrun_command = "enabled"\n'
#: Seconds after which a wait counts as a hang.
PATIENCE = 120

T = TypeVar("T")
#: Passes the delegated cgroup on to pytest's workers.
_DELEGATED = "TESTS_CGROUP"
_started = itertools.count()


def until(what: str, condition: Callable[[], T]) -> T:
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


class Daemon:
    def __init__(self, directory: Path, config: str, *flags: str) -> None:
        """`flags` go to `sandboxd serve`. Relative paths in them and in `config` are in `directory`."""
        self.directory = directory
        self.addr = f"unix:{directory / 'socket'}"
        self._flags = flags
        self._process: subprocess.Popen[bytes] | None = None
        (directory / "config.toml").write_text(config)

    def start(self) -> None:
        """Starts it, on the state that it had if it has run before."""
        assert self._process is None
        serve = [str(BINARY), "serve", "--config", "config.toml", "--state-dir", "state", "--socket", "socket"]
        with (self.directory / "log").open("ab") as log:
            command = _in_own_cgroup([*serve, *self._flags])
            self._process = process = subprocess.Popen(command, cwd=self.directory, env=self.env(), stderr=log)

        def listens() -> bool:
            assert process.poll() is None, f"the daemon did not start:\n{self.log()}"
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(self.directory / "socket")) == 0

        until("the daemon listens", listens)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns its exit code."""
        assert self._process is not None
        process, self._process = self._process, None
        process.send_signal(how)
        try:
            return process.wait(PATIENCE)
        finally:
            process.kill()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.stop(how)
        self.start()

    def close(self) -> None:
        """Stops it cleanly. One that was killed is started first, to clear up after itself."""
        if self._process is None:
            self.start()
        assert self.stop() == 0, f"the daemon did not stop cleanly:\n{self.log()}"

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def memory(self, field: str = "RssAnon") -> int:
        """A field of its status, in bytes."""
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) << 10

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def port(self, service: str) -> int:
        """The port that the system gave to a service, such as `grpc` or `console`."""
        mark = f'listening service="{service}"'
        lines = until(f"{service} listens", lambda: [line for line in self.log().splitlines() if mark in line])
        return int(lines[-1].rsplit(":", 1)[1])

    def env(self, token: str | None = None) -> dict[str, str]:
        """The environment of a client of this daemon."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SANDBOXD_")}
        return inherited | {"SANDBOXD_ADDR": self.addr} | ({"SANDBOXD_TOKEN": token} if token else {})

    def cli(self, line: str, *, token: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs the command line, given as the words after `sandboxd`, in the daemon's directory."""
        done = subprocess.run(
            [BINARY, *shlex.split(line)],
            cwd=self.directory,
            env=self.env(token),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert not check or done.returncode == 0, f"sandboxd {line}: {done.stdout}{done.stderr}"
        return done

    def json(self, line: str, *, token: str | None = None) -> Any:
        return json.loads(self.cli(f"--json {line}", token=token).stdout)

    def token(self, principal: str, role: str, org: str | None = "default") -> str:
        """The secret of a new token. An admin's has no organization."""
        return self.cli(f"tokens create {principal} --role {role} {f'--org {org}' if org else ''}").stdout.strip()


def _in_own_cgroup(command: list[str]) -> list[str]:
    if not (parent := delegated_cgroup()):
        return command
    own = parent / f"{os.getpid()}-{next(_started)}"
    own.mkdir()
    return ["/bin/sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', str(own), *command]


@cache
def delegated_cgroup() -> Path | None:
    """On cgroup v2 a daemon needs a group to itself. If the tests are alone in theirs, they make those beneath it."""
    if inherited := os.environ.get(_DELEGATED):
        return Path(inherited)
    membership = Path("/proc/self/cgroup").read_text()
    if not membership.startswith("0::/"):
        return None
    group = Path("/sys/fs/cgroup") / membership.removeprefix("0::/").strip()
    try:
        members = (group / "cgroup.procs").read_text().split()
        if not all(_is_ours(int(pid)) for pid in members):
            return None
        (group / "tests").mkdir()
        for pid in members:
            (group / "tests/cgroup.procs").write_text(pid)
        (group / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    except OSError:
        return None
    os.environ[_DELEGATED] = str(group)
    return group


def _is_ours(pid: int) -> bool:
    while pid not in (0, os.getpid()):
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid != 0
