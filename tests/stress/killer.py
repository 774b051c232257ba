"""`kill -9` of the daemon, its launcher and its inits."""

import asyncio
import os
import signal
import time
from contextlib import ExitStack, suppress
from random import Random

from footprint import Process, Watched, descendants, process
from harness import PATIENCE

from .ledger import Ledger
from .line import Stuck

VICTIMS = ("daemon", "launcher", "init", "daemon and launcher", "daemon, starting")


class Killer:
    def __init__(self, daemon: Watched, ledger: Ledger, random: Random) -> None:
        self.daemon, self.ledger, self.random = daemon, ledger, random

    def plan(self, kills: int) -> list[str]:
        """The last tenth spare the daemon, since its death would hide the descriptors that it has leaked."""
        last = (kills + 5) // 10
        deck = [*VICTIMS, "daemon", "init"] * kills
        first = self.random.sample(deck[: kills - last], kills - last)
        return first + self.random.choices(["launcher", "init"], k=last)

    async def run(self, kills: int) -> None:
        for victim in self.plan(kills):
            await self._let_work(self.random.randint(1, 60))
            await self._kill(victim)
            self.ledger.counts[f"kills/{victim}"] += 1
        await self._let_work(60)

    async def _let_work(self, calls: int) -> None:
        """Counts calls and not time, so that a slow machine does as much between kills."""
        goal, deadline = len(self.ledger.finished) + calls, time.monotonic() + PATIENCE
        while len(self.ledger.finished) < goal:
            if time.monotonic() > deadline:
                raise Stuck(f"{calls} calls did not finish in {PATIENCE} s")
            await asyncio.sleep(0.05)
        await asyncio.sleep(self.random.uniform(0, 0.05))

    async def _kill(self, victim: str) -> None:
        if victim in ("launcher", "init", "daemon and launcher"):
            find = self.daemon.inits if victim == "init" else self.daemon.launchers
            # A dead launcher is replaced when the next sandbox starts.
            while not ((found := find()) and _kill_unless_gone(self.random.choice(found))):
                await self._let_work(1)
        if victim.startswith("daemon"):
            self.daemon.kill()
            if victim == "daemon, starting":
                starting = asyncio.create_task(asyncio.to_thread(self.daemon.start))
                while not self.daemon.pid:
                    await asyncio.sleep(0.001)
                await asyncio.sleep(10 ** self.random.uniform(-2, -0.5))
                self.daemon.kill()
                with suppress(AssertionError):
                    await starting
            await asyncio.to_thread(self.daemon.start)

    async def reap(self) -> None:
        """Does for adopted orphans what the host's init would, and notices if the daemon dies by itself."""
        while self.daemon.exit_code is None:
            self.reap_now()
            await asyncio.sleep(0.25)
        raise Stuck(f"the daemon ended by itself, with {self.daemon.exit_code}")

    def reap_now(self) -> None:
        for it in descendants(os.getpid()):
            if it.parent == os.getpid() and it.state == "Z" and it.pid != self.daemon.pid:
                with suppress(ChildProcessError):
                    os.waitpid(it.pid, os.WNOHANG)


def _kill_unless_gone(victim: Process) -> bool:
    """Through a pidfd, so that it cannot hit a stranger who has been given the pid."""
    with suppress(ProcessLookupError), ExitStack() as stack:
        stack.callback(os.close, handle := os.pidfd_open(victim.pid))
        if (now := process(victim.pid)) and now.parent == victim.parent:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            return True
    return False
