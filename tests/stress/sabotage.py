"""A run in which every promise is really broken, to show that each check can fail."""

import asyncio
import sqlite3
import subprocess
import time
from contextlib import closing

from harness import PATIENCE
from sandboxd.v1.sandbox_pb2 import FilePart, RemoveFileRequest, RunCommandRequest, StageFilesRequest
from sandboxd.v1.session_pb2 import Lease, SessionRef

from .hoarder import Hoarder
from .ledger import CHECKS, LIMITS, Conversation
from .renter import Renter
from .runtime import Runtime
from .sharer import Sharer
from .trial import Trial
from .undoer import SESSION, Undoer

#: Python's SQLite may be too old for the index that the trigger keeps.
FORGERY = """
    DROP TRIGGER forget_command_text;
    DELETE FROM audit WHERE action = 'call.approved';
    DELETE FROM tool_calls WHERE outcome = 'exited';
"""


class Careless(Runtime):
    async def repeat(self, conversation: Conversation) -> None:
        """Retries without its request id."""
        if conversation.runs:
            again = RunCommandRequest(session=conversation.ref(), command=conversation.runs[-1].command)
            await self.line.ask(lambda: self._read_events(self.line.sandbox.RunCommand(again)))

    async def stage(self, conversation: Conversation) -> None:
        """Loses a file, which a publish does not expect either."""
        await super().stage(conversation)
        if self.random.random() < 0.3 and conversation.files:
            request = RemoveFileRequest(session=conversation.ref(), path=list(conversation.files)[-1])
            await self.line.ask(lambda: self.line.sandbox.RemoveFile(request))


class Partial(Undoer):
    async def keep(self) -> None:
        """Rewrites only one file."""
        request = StageFilesRequest(session=SESSION, parts=[FilePart(path="1", data=b"other")], complete=True)
        await self.line.ask(lambda: self.line.sandbox.StageFiles(iter([request])))


class Forgetful(Sharer):
    """Takes nothing back."""

    async def revoke_grants(self) -> None:
        pass

    async def revoke_link(self, link_id: str) -> None:
        pass


class Restless(Renter):
    async def update(self, session: SessionRef, *, paused: bool, lease: Lease | None = None) -> None:
        """Never pauses."""
        await super().update(session, paused=False, lease=lease)


class Sabotaged(Trial):
    leak_patience = 0.0
    runtime = Careless
    tenants = (Hoarder, Partial, Forgetful, Restless)

    def config(self, limits: dict[str, int] = LIMITS, run_command: str = "confirm") -> str:
        return super().config({name: limit * 30 for name, limit in limits.items()}, "enabled")

    async def run(self, kills: int) -> None:
        self._stray = self.site.directory / "0/stray"
        try:
            await super().run(kills)
        finally:
            if self._stray.is_mount():
                subprocess.run(["umount", self._stray], check=True)

    async def disturb(self, kills: int) -> None:
        """Waits until the work has done all the harm that it can."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and not self._is_harmed():
            await asyncio.sleep(0.1)

    def _is_harmed(self) -> bool:
        peaks, ledger = self.witness.peaks(), self.ledger
        broken = {*ledger.failures, *(f"limit on {name}" for name in peaks if peaks[name] > LIMITS[name])}
        limits = (it for it in CHECKS if it.startswith("limit"))
        promises = ("at most once", "approval", "files", "all or nothing", "grants", "links", "leases", "answers")
        wanted = {*promises, *limits}
        return wanted <= broken and any(not conversation.purged for conversation, _ in ledger.artifacts.values())

    async def finish(self, runtime: Runtime) -> None:
        await super().finish(runtime)
        state = self.site.daemons[0].state
        for artifact in (state / "artifacts").iterdir():
            artifact.write_bytes(b"?" * artifact.stat().st_size)
        with closing(sqlite3.connect(state / "database/sandboxd.sqlite", timeout=PATIENCE)) as database:
            database.executescript(FORGERY)

    async def check(self) -> None:
        await super().check()
        self._stray.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "stray", self._stray], check=True)
        # Sessions that nobody deletes stand for leaked ones. They outnumber any spares.
        for number in range(8):
            self.site.daemons[0].cli(f"run -c stray-{number} -- 'sleep 100 &'")
