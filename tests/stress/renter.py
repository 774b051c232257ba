"""A tenant whose sessions have leases, as those of E2B's SDKs do. A pause must hold, and a lease must end."""

import asyncio
import itertools
from random import Random

from sandboxd import errors
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1.session_pb2 import Lease, SessionRef

from .line import Line
from .runtime import EXPECTED

ORG = "renter"
CONFIG = f"""
    [orgs.{ORG}.agents.default]
    profile = "default"
    functions = {{list_files = "enabled"}}
"""


class Renter:
    def __init__(self, line: Line, random: Random) -> None:
        self.line, self.ledger, self.random = line, line.ledger, random
        self._names = (f"rent-{number}" for number in itertools.count())

    async def step(self) -> None:
        session = SessionRef(org=ORG, conversation=next(self._names))
        opening = api.OpenSessionRequest(org=ORG, conversation=session.conversation, works_in_home=True)
        try:
            await self.line.ask(lambda: self.line.sandbox.OpenSession(opening))
            await self.update(session, paused=True)
            await asyncio.sleep(self.random.uniform(0, 1))
            is_paused = isinstance(await self._refusal(session), errors.SessionPaused)
            self.ledger.expect("leases", is_paused, f"{session.conversation} worked while it was paused")
            await self.update(session, paused=False, lease=Lease(duration={"seconds": 1}))
            await self._await_end(session)
            self.ledger.counts["rented/sessions"] += 1
        except errors.SandboxError as error:
            self.ledger.expect("answers", isinstance(error, EXPECTED), f"the renter: {error.reason}: {error}")
        await self.line.delete(session)

    async def update(self, session: SessionRef, *, paused: bool, lease: Lease | None = None) -> None:
        request = api.UpdateSessionRequest(org=ORG, conversation=session.conversation, paused=paused, lease=lease)
        await self.line.ask(lambda: self.line.sandbox.UpdateSession(request))

    async def _await_end(self, session: SessionRef) -> None:
        """It counts answers and not time, since the daemon may be down."""
        for _ in range(120):
            if isinstance(await self._refusal(session), errors.ConversationDeleted):
                return
            await asyncio.sleep(0.25)
        self.ledger.expect("leases", False, f"{session.conversation} outlived its lease")

    async def _refusal(self, session: SessionRef) -> errors.SandboxError | None:
        try:
            await self.line.ask(lambda: self.line.sandbox.ListFiles(api.ListFilesRequest(session=session)), insist=True)
        except errors.SandboxError as error:
            return error
        return None
