"""A server on loopback to which every command reports, so that what ran is known without the daemon's word."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from .ledger import Ledger

HOST = "witness.test"
#: Each command also adds its name to this file, which holds even if the daemon dies before the report is carried.
DIARY = "/home/sandbox/ran"
_ROUND = 0.05


@dataclass
class Visit:
    """The command was certainly alive from `since` until `until`. A report alone may arrive after its death."""

    name: str
    conversation: str
    since: float
    until: float = 0


class Witness:
    def __init__(self, ledger: Ledger) -> None:
        self.visits: list[Visit] = []
        self._ledger = ledger
        self._names: set[str] = set()

    async def listen(self) -> None:
        self._server = await asyncio.start_server(self._receive, "127.0.0.1", 0)
        self.port: int = self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        self._server.close()

    def script(self, name: str, conversation: str, rounds: int) -> str:
        """Shell that reports, then answers a roll call and that many more. It exits with 9 unless it was heard."""
        return (
            f"echo {name} >>{DIARY}; exec 3<>/dev/tcp/{HOST}/{self.port} || exit 9; "
            f"echo {name},{conversation},{rounds} >&3; "
            'while read -ru3 word || exit 9; [ "$word" = here ]; do echo >&3; done'
        )

    def heard(self, name: str) -> bool:
        return name in self._names

    def peaks(self) -> Counter[str]:
        """The most that were seen at once, by the name of the limit."""
        peaks: Counter[str] = Counter()
        alive: list[Visit] = []
        for visit in sorted((it for it in self.visits if it.until), key=lambda it: it.since):
            alive = [visit, *(it for it in alive if it.until > visit.since)]
            user = self._ledger.conversations[visit.conversation].user
            own = [it.conversation for it in alive if self._ledger.conversations[it.conversation].user == user]
            peaks |= Counter(commands_per_host=len(alive), commands_per_user=len(own), sessions_per_user=len(set(own)))
        return peaks

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            name, conversation, rounds = (await reader.readuntil()).decode().split(",")
            self._ledger.expect("at most once", name not in self._names, f"{name} reported twice")
            self._ledger.expect("approval", name in self._ledger.approved_requests, f"{name} ran with no approval")
            self._names.add(name)
            self.visits.append(visit := Visit(name, conversation, time.monotonic()))
            for pause in [0.0] + [_ROUND] * int(rounds):
                await asyncio.sleep(pause)
                asked = time.monotonic()
                writer.write(b"here\n")
                await reader.readuntil()
                visit.until = asked
            writer.write(b"go\n")
        writer.close()
