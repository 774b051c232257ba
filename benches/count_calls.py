"""Counts the system calls that one `true` in a live session costs the daemon and its sandbox. It needs root and strace.

    SANDBOXD_BINARY=$PWD/target/release/sandboxd PYTHONPATH=tests/python/helpers \\
        target/python/bin/python benches/count_calls.py

The program's own calls are left out, and so are those of an idle daemon.
"""

import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from footprint import Watched
from harness import ENABLED, until
from sandboxd import Client

COMMANDS = 50


def trace(daemon: Watched, work: Callable[[], object]) -> tuple[Counter[str], int]:
    """The calls by name, and how often the daemon's fastest timer fired. Load slows it, so seconds would mislead."""
    log = daemon.directory / "trace"
    pids = [daemon.pid, *(init.pid for init in daemon.inits())]
    with subprocess.Popen(["strace", "-fqq", "-o", log, *(f"--attach={pid}" for pid in pids)]) as strace:
        until("it is traced", lambda: "TracerPid:\t0" not in Path(f"/proc/{pids[-1]}/status").read_text())
        work()
        strace.send_signal(signal.SIGINT)
    text, calls, programs = log.read_text(errors="replace"), Counter[str](), set[str]()
    for pid, name in re.findall(r"^(\d+) +(\w+)\(", text, re.MULTILINE):
        calls[name] += pid not in programs
        if name == "execve":
            programs.add(pid)
    return calls, text.count('"/proc/net/sockstat"')


def main(directory: Path) -> None:
    daemon = Watched(directory, f"lifecycle.spare_sandboxes = 0\n{ENABLED}")
    daemon.start()
    try:
        with Client(daemon.addr) as client:
            session = client.open("count")
            busy, busy_ticks = trace(daemon, lambda: [session.run(["/bin/true"]) for _ in range(COMMANDS)])
            idle, idle_ticks = trace(daemon, lambda: time.sleep(10))
    finally:
        daemon.close()
    calls = busy - Counter({name: count * busy_ticks // idle_ticks for name, count in idle.items()})
    print(f"{calls.total() / COMMANDS:.0f} system calls for each command")
    print(", ".join(f"{name} {count / COMMANDS:.1f}" for name, count in calls.most_common(25)))


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
