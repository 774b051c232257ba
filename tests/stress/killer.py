"""`kill -9` of the daemon, its launcher, its inits and their parked children, or of a whole guest."""

import asyncio
import os
import signal
import time
from contextlib import ExitStack, suppress
from random import Random

from footprint import Process, descendants, process
from harness import PATIENCE

from .ledger import Ledger
from .line import Stuck
from .sites import Guest, Site

VICTIMS = ("daemon", "launcher", "init", "parked child", "daemon and launcher", "daemon, starting")


class Killer:
    #: Between two kills.
    most_calls = 60

    def __init__(self, site: Site, ledger: Ledger, random: Random) -> None:
        self.site, self.ledger, self.random = site, ledger, random

    def plan(self, kills: int) -> list[str]:
        """The last tenth spare the daemon, since its death would hide the descriptors that it has leaked."""
        last = (kills + 5) // 10
        deck = [*VICTIMS, "daemon", "init"] * kills
        first = self.random.sample(deck[: kills - last], kills - last)
        return first + self.random.choices(["launcher", "init"], k=last)

    async def run(self, kills: int) -> None:
        for victim in self.plan(kills):
            await self._let_work(self.random.randint(1, self.most_calls))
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
        daemon = self.random.choice(self.site.daemons)
        if victim in ("launcher", "init", "parked child", "daemon and launcher"):
            find = {"init": daemon.inits, "parked child": daemon.parked_children}.get(victim, daemon.launchers)
            # A dead launcher is replaced when the next sandbox starts.
            while not ((found := find()) and _kill_unless_gone(self.random.choice(found))):
                await self._let_work(1)
        if victim.startswith("daemon"):
            daemon.kill()
            if victim == "daemon, starting":
                starting = asyncio.create_task(asyncio.to_thread(daemon.start))
                while not daemon.pid:
                    await asyncio.sleep(0.001)
                await asyncio.sleep(10 ** self.random.uniform(-2, -0.5))
                daemon.kill()
                with suppress(AssertionError):
                    await starting
            await asyncio.to_thread(daemon.start)

    async def reap(self) -> None:
        """Does for adopted orphans what the host's init would, and notices if the daemon dies by itself."""
        while all(daemon.exit_code is None for daemon in self.site.daemons):
            self.reap_now()
            await asyncio.sleep(0.25)
        raise Stuck(f"a daemon ended by itself: {[daemon.exit_code for daemon in self.site.daemons]}")

    def reap_now(self) -> None:
        daemons = {daemon.pid for daemon in self.site.daemons}
        for it in descendants(os.getpid()):
            if it.parent == os.getpid() and it.state == "Z" and it.pid not in daemons:
                with suppress(ChildProcessError):
                    os.waitpid(it.pid, os.WNOHANG)


class HostKiller(Killer):
    site: Guest

    def plan(self, kills: int) -> list[str]:
        return ["host"] * kills

    async def _kill(self, victim: str) -> None:
        self.ledger.note_host_crash()
        await asyncio.to_thread(self.site.crash)


def _kill_unless_gone(victim: Process) -> bool:
    """Through a pidfd, so that it cannot hit a stranger who has been given the pid."""
    with suppress(ProcessLookupError), ExitStack() as stack:
        stack.callback(os.close, handle := os.pidfd_open(victim.pid))
        if (now := process(victim.pid)) and now.parent == victim.parent:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            return True
    return False
