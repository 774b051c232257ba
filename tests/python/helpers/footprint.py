"""What one daemon has on the host, and namespaces in which a test may mount and listen."""

import ctypes
import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import Daemon

KINDS = ("processes", "cgroups", "mounts", "loop devices", "descriptors", "files")
#: How many there are of each kind and name. Names have their ids and numbers taken out.
Footprint = Counter[tuple[str, str]]

_libc = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    state: str


def process(pid: int) -> Process | None:
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except OSError:
        return None
    state, parent = tail.split()[:2]
    return Process(pid, int(parent), head.partition("(")[2], state)


def descendants(ancestor: int) -> list[Process]:
    """Parents first."""
    everyone = [it for name in os.listdir("/proc") if name.isdigit() and (it := process(int(name)))]
    found = [it for it in everyone if it.parent == ancestor]
    for parent in found:
        found.extend(it for it in everyone if it.parent == parent.pid)
    return found


class Watched(Daemon):
    """A daemon that is seen from outside."""

    def __init__(self, directory: Path, config: str, *flags: str) -> None:
        super().__init__(directory, config, *flags)
        self.state = directory / "state"
        self._trees: set[str] = set()

    @property
    def exit_code(self) -> int | None:
        """Set if it has ended by itself."""
        return self._process.poll() if self._process else None

    def start(self) -> None:
        self.note_cgroups()
        super().start()
        self.note_cgroups()

    def note_cgroups(self) -> None:
        """Each start makes a new tree."""
        with suppress(FileNotFoundError):
            self._trees.update((self.state / "cgroups").read_text().splitlines())

    def launchers(self) -> list[Process]:
        def is_launcher(it: Process) -> bool:
            with suppress(OSError):
                return b"__launcher" in Path(f"/proc/{it.pid}/cmdline").read_bytes()
            return False

        return [it for it in descendants(self.pid or -1) if it.parent == self.pid and is_launcher(it)]

    def inits(self) -> list[Process]:
        below = [(launcher, it) for launcher in self.launchers() for it in descendants(launcher.pid)]
        return [it for launcher, it in below if it.parent == launcher.pid and it.state != "Z"]

    def parked_children(self) -> list[Process]:
        return [it for it in descendants(self.pid or -1) if it.name == "waiting" and it.state != "Z"]

    def descriptors(self) -> list[str]:
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir() if self.pid else ():
            with suppress(OSError):
                targets.append(os.readlink(link))
        return targets

    def loop_devices(self) -> list[str]:
        backing = []
        for file in Path("/sys/block").glob("loop*/loop/backing_file"):
            with suppress(OSError):
                backing.append(file.read_text().strip())
        return [path for path in backing if path.startswith(f"{self.directory}/")]

    def footprint(self, ancestor: int) -> Footprint:
        """Its processes are the descendants of `ancestor`. The database's files come and go with its connections."""
        mounts = Path(f"/proc/{self.pid or 'self'}/mountinfo").read_text().splitlines()
        names = (
            [it.name for it in descendants(ancestor)],
            [group for tree in self._trees for group, _, _ in os.walk(tree)],
            [line.split()[4] for line in mounts if str(self.directory) in line],
            self.loop_devices(),
            self.descriptors(),
            [f"{folder}/{name}" for folder, folders, files in os.walk(self.state) for name in folders + files],
        )
        return Counter(
            (kind, re.sub(r"[0-9a-f-]{8,}|\d+|(?<=\.tmp)\w+", "*", name.replace(f"{self.directory}/", "")))
            for kind, some in zip(KINDS, names, strict=True)
            for name in some
            if not name.startswith(f"{self.state}/database/")
        )


def adopt_orphans() -> None:
    """Whatever outlives a daemon then stays a descendant of this process."""
    child_subreaper = 36
    _check(_libc.prctl(child_subreaper, 1, 0, 0, 0))


def leave_the_mounts() -> None:
    """Gives this thread, and what it starts from now on, a mount namespace of its own."""
    _check(_libc.unshare(0x0002_0000))
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def leave_the_network() -> None:
    """The same for the network, which then has only loopback."""
    _check(_libc.unshare(0x4000_0000))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
