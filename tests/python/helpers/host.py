"""A daemon on a host of its own making, whose disks and network a test may break."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import pytest

from footprint import Watched, leave_the_mounts, leave_the_network
from harness import until
from sandboxd import Client, Session

T = TypeVar("T")
MiB = 1 << 20
CONFIG = """
functions = {run_command = "enabled", publish_files = "enabled"}
storage.min_free = "1MiB"
profiles.default.limits.disk = "16MiB"
"""


class Host:
    """A daemon with mounts and a network of its own. One thread is in those namespaces, so that gRPC's stay out."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        self.inside(leave_the_mounts)
        self.inside(leave_the_network)
        self._root = f"/proc/{self.inside(threading.get_native_id)}/root"

    def inside(self, work: Callable[[], T]) -> T:
        return self._thread.submit(work).result()

    def start(self, config: str = "", base: str = CONFIG) -> Client:
        self.daemon = daemon = Watched(self.directory, base + config)
        self.inside(daemon.start)
        self._stack.callback(lambda: print(f"the end of the daemon's log:\n{daemon.log()[-4000:]}"))
        self._stack.callback(self.inside, daemon.close)
        return self._stack.enter_context(Client(daemon.addr, reconnect_timeout=5))

    def mount(self, name: str, options: str) -> None:
        """A tmpfs."""
        self._mount(name, "-t", "tmpfs", "-o", f"mode=700,{options}", "small")

    def mount_disk(self, name: str, size: int) -> None:
        """An ext4, which keeps no blocks back for root."""
        image = self.directory / f"{name}.ext4"
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-b", "4096", image, f"{size >> 10}k"], check=True)
        self._mount(name, "-o", "loop", str(image))

    def _mount(self, name: str, *arguments: str) -> None:
        self.inside(partial((self.directory / name).mkdir, exist_ok=True))
        self.inside(lambda: subprocess.run(["mount", *arguments, self.directory / name], check=True))

    def path(self, name: str) -> Path:
        """As the daemon sees it."""
        return Path(f"{self._root}{self.directory}/{name}")

    def free(self) -> int:
        """The bytes that are free on the state's file system."""
        disk = os.statvfs(self.path("state"))
        return disk.f_bavail * disk.f_frsize

    def fill(self) -> Path:
        """Takes all the room on the state's file system, with the file that it returns."""
        ballast = self.path("state/ballast")
        with ballast.open("ab", buffering=0) as file:
            for piece in (MiB, 4096):
                with pytest.raises(OSError, match="No space"):
                    for _ in range(10_000):
                        file.write(bytes(piece))
                with suppress(OSError):
                    os.fsync(file.fileno())
        return ballast

    def until_no_disk_is_attached(self) -> None:
        until("the disks are let go", lambda: not any("/sessions/" in it for it in self.daemon.loop_devices()))


def works(session: Session) -> None:
    """It can stage, run, read and publish."""
    session.stage({"proof": "staged"})
    assert session.run("cat proof; cp proof copy").stdout == b"staged"
    assert session.read("copy") == b"staged"
    [artifact] = session.publish("copy")
    assert session.read_artifact(artifact.id) == b"staged"
