"""What the tenants that work in one conversation have in common."""

from collections.abc import Awaitable, Callable
from random import Random

from sandboxd import errors
from sandboxd.v1.sandbox_pb2 import OpenSessionRequest
from sandboxd.v1.session_pb2 import SessionRef

from .line import Line


class Tenant:
    session: SessionRef
    #: The errors that a race or a kill explains.
    expected: tuple[type[errors.SandboxError], ...]
    #: The heading under which the report counts its actions.
    heading: str

    def __init__(self, line: Line, random: Random) -> None:
        self.line, self.ledger, self.random = line, line.ledger, random

    async def perform(self, action: Callable[[], Awaitable[None]]) -> None:
        """Opens the session, acts, and checks."""
        opening = OpenSessionRequest(org=self.session.org, conversation=self.session.conversation)
        try:
            await self.line.ask(lambda: self.line.sandbox.OpenSession(opening))
            await action()
            self.ledger.counts[f"{self.heading}/{action.__name__}"] += 1
            await self.check_after_action()
        except errors.SandboxError as error:
            what = f"the {self.session.org}'s {action.__name__}: {error.reason}: {error}"
            self.ledger.expect("answers", isinstance(error, self.expected), what)

    async def check_after_action(self) -> None:
        """Most actions check themselves."""
