"""One run: a baseline, the work with its kills, and the checks."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

from footprint import Footprint
from sandboxd.v1.sandbox_pb2 import ListSessionsRequest
from sandboxd.v1.session_pb2 import SESSION_STATE_LIVE

from . import checks, hoarder, renter, sharer, undoer
from .approver import Approver
from .killer import HostKiller, Killer
from .ledger import LIMITS, Ledger
from .line import Line
from .runtime import Conversations, Runtime
from .sites import Site
from .witness import HOST, Witness

RUNTIMES = 12
APPROVERS = 2
Step = Callable[[], Awaitable[None]]


class Trial:
    #: Seconds for which what is being cleared away may linger.
    leak_patience = 20.0
    runtime = Runtime
    #: The tenants that work beside the runtimes, each in an organization of its own.
    tenants: tuple[Any, ...] = (hoarder.Hoarder, undoer.Undoer, sharer.Sharer, renter.Renter)

    def __init__(self, site: Site, seed: int) -> None:
        self.site, self.seed, self.ledger = site, seed, Ledger()
        self.witness, self.shared = Witness(self.ledger), Conversations(self.ledger)

    def config(self, limits: dict[str, int] = LIMITS, run_command: str = "confirm") -> str:
        def table(*names: str) -> str:
            return "{" + ", ".join(f"{name} = {limits[name]}" for name in names) + "}"

        return f"""
            concurrency = {table("commands_per_user", "commands_per_host", "sessions_per_user")}
            functions = {{run_command = "{run_command}", reset_workspace = "enabled"}}
            lifecycle = {{suspend_after = "100ms", spare_sandboxes = {checks.SPARES}}}
            network.hosts = {{"{HOST}" = "{self.site.loopback}"}}
            [profiles.default]
            limits = {table("memory", "disk", "output")}
            network = {{allow = ["{HOST}:{self.witness.port}"], allow_private = ["{self.site.loopback}/32"]}}
            [orgs.default]
            {hoarder.config(limits)}
            {undoer.CONFIG}
            {sharer.CONFIG}
            {renter.CONFIG}
        """

    async def run(self, kills: int) -> None:
        await self.witness.listen()
        self.killer = Killer(self.site, self.ledger, self._random("killer"))
        try:
            self.site.start(self.config())
            async with asyncio.TaskGroup() as tasks:
                reaper = tasks.create_task(self.killer.reap())
                baseline = await self._warm_up()
                await self._work(kills)
                await self.check()
                await checks.check_leaks(self.killer, baseline, "with every session deleted", self.leak_patience)
                reaper.cancel()
        finally:
            self.witness.close()
            self.site.stop()
        await checks.check_leaks(self.killer, checks.lasting(baseline), "after a clean stop", self.leak_patience)
        self.ledger.expect("answers", "panicked" not in self.site.log(), "the daemon's log has a panic")

    async def disturb(self, kills: int) -> None:
        """The work goes on until this returns."""
        await self.killer.run(kills)

    async def finish(self, runtime: Runtime) -> None:
        """Reads every workspace back, and deletes it."""
        await runtime.list_all_but(None)
        # Those that are live come first, to make room for the others.
        line, listing = runtime.line, ListSessionsRequest(state=SESSION_STATE_LIVE)
        live = {it.conversation for it in (await line.ask(lambda: line.sandbox.ListSessions(listing))).sessions}
        for conversation in sorted(self.shared.live, key=lambda it: it.name not in live):
            if conversation.generation:
                await runtime.verify(conversation, whole=True, insist=True)
            await runtime.erase(conversation, purge=False)

    async def _warm_up(self) -> Footprint:
        """A first session makes whatever the daemon makes only once."""
        async with self._line("first", drop_rate=0) as line:
            runtime, first = self._runtime("first", line), self.shared.live[0]
            for action in (runtime.open, runtime.stage, runtime.delete):
                await action(first)
        return await checks.settled(self.killer)

    async def _work(self, kills: int) -> None:
        async def keep(name: str, step_of: Callable[[str, Line], Step], until: asyncio.Event) -> None:
            async with self._line(name) as line:
                step = step_of(name, line)
                while not until.is_set():
                    await step()

        def runtime(name: str, line: Line) -> Step:
            return self._runtime(name, line).step

        def tenant(kind: Any) -> Callable[[str, Line], Step]:
            return lambda name, line: kind(line, self._random(name)).step

        disturbed, idle = asyncio.Event(), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            runtimes = [tasks.create_task(keep(f"r{at}", runtime, disturbed)) for at in range(RUNTIMES)]
            runtimes += [tasks.create_task(keep(kind.__name__, tenant(kind), disturbed)) for kind in self.tenants]
            for at in range(APPROVERS):
                tasks.create_task(keep(f"a{at}", tenant(Approver), idle))
            await self.disturb(kills)
            disturbed.set()
            await asyncio.wait(runtimes)
            idle.set()

    async def check(self) -> None:
        async with self._line("last", drop_rate=0) as line:
            for session in (hoarder.SESSION, undoer.SESSION, sharer.SESSION):
                await line.delete(session)
            await self.finish(self._runtime("last", line))
            await checks.check_records(line, self.witness)
            await checks.check_artifacts(line)
        checks.check_peaks(self.ledger, self.witness, self.site.nodes)
        self.ledger.counts["acknowledged/decisions"] = len(self.ledger.decisions)
        self.ledger.counts["acknowledged/artifacts"] = len(self.ledger.artifacts)
        self.ledger.counts["witnessed/commands"] = len(self.witness.visits)

    def _random(self, name: str) -> Random:
        return Random(f"{self.seed} {name}")

    def _line(self, name: str, drop_rate: float = 0.1) -> Line:
        return Line(self.site, name, self.ledger, self._random(f"line of {name}"), drop_rate)

    def _runtime(self, name: str, line: Line) -> Runtime:
        return self.runtime(name, line, self._random(name), self.shared, self.witness)


class HostCrashes(Trial):
    """The runtimes alone keep an emulated machine busy. What is in it cannot be seen, so leaks go unchecked."""

    tenants = ()

    async def run(self, kills: int) -> None:
        await self.witness.listen()
        self.killer = HostKiller(self.site, self.ledger, self._random("killer"))
        self.site.start(self.config())
        try:
            await self._work(kills)
            await self.check()
        finally:
            self.witness.close()
            self.site.stop()
        self.ledger.expect("answers", "panicked" not in self.site.log(), "the daemon's log has a panic")
