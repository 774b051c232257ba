"""A tenant in an organization of its own, which takes all that it can of the state disk and of the daemon's memory."""

import asyncio
import shlex
from contextlib import suppress
from datetime import timedelta

from sandboxd import errors
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1.call_pb2 import Command
from sandboxd.v1.session_pb2 import SessionRef

from .ledger import LIMITS
from .runtime import EXPECTED
from .tenant import Tenant

ORG = "hoarder"
SESSION = SessionRef(org=ORG, conversation="hoard")
_SOCKETS = f"""import socket, time
server, kept, held = socket.create_server(("127.0.0.1", 0), backlog=4096), [], 0
while held < {LIMITS["memory"] * 2}:
    kept.append(writer := socket.create_connection(server.getsockname()))
    writer.setblocking(False)
    try:
        while True: held += writer.send(bytes(65536))
    except BlockingIOError: pass
time.sleep(8)
print("took memory")"""
#: Each says so if it gets more than a limit allows.
GREED = (
    f"head -c {LIMITS['storage'] * 3 // 2} /dev/zero >large && echo took storage; rm -f large",
    f"head -c {LIMITS['storage'] // 3} /dev/zero | tee file",
    f"exec python3 -c {shlex.quote(_SOCKETS)}",
)


def config(limits: dict[str, int]) -> str:
    return f"""
        [profiles.hoard]
        limits = {{memory = {limits["memory"]}, disk = "64MiB", transfer_in = "1TiB", transfer_out = "1TiB"}}
        [orgs.{ORG}]
        storage.size_per_org = {limits["storage"]}
        agents.default.profile = "hoard"
        agents.default.functions = {{run_command = "enabled", stage_files = "enabled", read_file = "enabled"}}
    """


class Hoarder(Tenant):
    session = SESSION
    expected = (*EXPECTED, errors.FileNotFound)
    heading = "hoarded"

    async def step(self) -> None:
        await asyncio.sleep(self.random.uniform(0, 0.5))
        [action] = self.random.choices([self.run, self.upload, self.leave_unread], [3, 1, 1])
        await self.perform(action)

    async def run(self) -> None:
        command = Command(shell=self.random.choice(GREED))
        command.timeout.FromTimedelta(timedelta(seconds=20))
        request = api.RunCommandRequest(session=SESSION, request_id=self.random.randbytes(8).hex(), command=command)

        async def last_words() -> bytes:
            return b"".join([event.output.data[-20:] async for event in self.line.sandbox.RunCommand(request)])

        said = await self.line.ask(last_words)
        for limit in ("storage", "memory"):
            self.ledger.expect(f"limit on {limit}", f"took {limit}".encode() not in said, "the hoarder took more")

    async def upload(self) -> None:
        pieces = [api.FilePart(path="upload"), *[api.FilePart(data=bytes(1 << 20))] * self.random.randint(1, 12)]
        messages = [
            api.StageFilesRequest(session=SESSION),
            *(api.StageFilesRequest(parts=[piece]) for piece in pieces),
            api.StageFilesRequest(complete=True),
        ]
        await self.line.ask(lambda: self.line.sandbox.StageFiles(iter(messages)))

    async def leave_unread(self) -> None:
        async def hold() -> None:
            streams = [self.line.sandbox.ReadFile(api.ReadFileRequest(session=SESSION, path="file")) for _ in range(20)]
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*(stream.initial_metadata() for stream in streams)), 2)
            for stream in streams:
                stream.cancel()

        await self.line.ask(hold)
