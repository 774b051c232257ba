"""A tenant that rewrites all of its files at once, by a kept rehearsal or a restore, and must never find a mixture."""

import asyncio
import itertools
from random import Random

from sandboxd import errors
from sandboxd.v1 import call_pb2 as calls
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1 import tool_calls_pb2 as decisions
from sandboxd.v1.session_pb2 import SessionRef

from .line import Line
from .runtime import EXPECTED
from .tenant import Tenant

ORG = "undoer"
SESSION = SessionRef(org=ORG, conversation="undo")
FILES = 300
REWRITE = f"value=$RANDOM$RANDOM; for name in $(seq {FILES}); do echo $value >$name; done; echo $value"
CONFIG = f"""
    [orgs.{ORG}.agents.default]
    profile = "default"
    [orgs.{ORG}.agents.default.functions]
    run_command = "confirm"
    stage_files = "enabled"
    read_file = "enabled"
    list_files = "enabled"
    create_snapshot = "enabled"
    restore_snapshot = "enabled"
    delete_snapshot = "enabled"
    list_snapshots = "enabled"
    fork_session = "enabled"
"""


class Undoer(Tenant):
    session = SESSION
    expected = (*EXPECTED, errors.AlreadyDecided, errors.ReviewChanged, errors.NotFound, errors.SessionMismatch)
    heading = "undone"

    def __init__(self, line: Line, random: Random) -> None:
        super().__init__(line, random)
        self._ids = (f"undo-{number}" for number in itertools.count())
        #: What the files may all hold. It is empty while there are none.
        self._possible = {b""}
        #: What each snapshot may hold.
        self._snapshots: dict[str, set[bytes]] = {}

    async def step(self) -> None:
        await asyncio.sleep(self.random.uniform(0, 0.1))
        [action] = self.random.choices([self.keep, self.snapshot, self.restore, self.fork], [4, 1, 2, 1])
        await self.perform(action)

    async def check_after_action(self) -> None:
        await self._check(SESSION)

    async def keep(self) -> None:
        request = api.RunCommandRequest(session=SESSION, request_id=next(self._ids), command={"shell": REWRITE})
        call = await self.line.ask(lambda: next_rest(self.line, request))
        try:
            rehearse = decisions.RehearseToolCallRequest(id=call.id)
            call = await self.line.ask(lambda: self.line.calls.RehearseToolCall(rehearse))
            if call.rehearsal.state != calls.REHEARSAL_STATE_COMPLETE:
                return
            value = await self.line.ask(lambda: self._rehearsed_output(call.id))
            self._possible.add(value)
            approval = decisions.ApproveToolCallRequest(id=call.id, digest=call.review.digest)
            await self.line.ask(lambda: self.line.calls.ApproveToolCall(approval))
            if (await self.line.ask(lambda: next_rest(self.line, request))).outcome == calls.OUTCOME_EXITED:
                self._possible = {value}
        finally:
            cancel = decisions.CancelToolCallRequest(id=call.id)
            await self.line.ask(lambda: self.line.calls.CancelToolCall(cancel), insist=True)

    async def snapshot(self) -> None:
        if len(self._snapshots) > 2:
            oldest = next(iter(self._snapshots))
            del self._snapshots[oldest]
            deletion = api.DeleteSnapshotRequest(session=SESSION, request_id=next(self._ids), name=oldest)
            await self.line.ask(lambda: self.line.sandbox.DeleteSnapshot(deletion))
        name = next(self._ids)
        self._snapshots[name] = set(self._possible)
        request = api.CreateSnapshotRequest(session=SESSION, request_id=name, name=name)
        await self.line.ask(lambda: self.line.sandbox.CreateSnapshot(request))

    async def restore(self) -> None:
        if not self._snapshots:
            return await self.snapshot()
        name = self.random.choice(list(self._snapshots))
        self._possible |= self._snapshots[name]
        request = api.RestoreSnapshotRequest(session=SESSION, request_id=next(self._ids), name=name)
        await self.line.ask(lambda: self.line.sandbox.RestoreSnapshot(request))
        self._possible = set(self._snapshots[name])

    async def fork(self) -> None:
        name = next(self._ids)
        request = api.ForkSessionRequest(session=SESSION, request_id=name, new_conversation=name)
        try:
            await self.line.ask(lambda: self.line.sandbox.ForkSession(request))
            await self._check(SessionRef(org=ORG, conversation=name))
        finally:
            await self.line.delete(SessionRef(org=ORG, conversation=name))

    async def _check(self, session: SessionRef) -> None:
        async def read() -> list[bytes]:
            messages = self.line.sandbox.ReadFile(api.ReadFileRequest(session=session, path=".", recursive=True))
            return [part.data async for message in messages for part in message.parts if part.data]

        found = await self.line.ask(read)
        values = set(found) or {b""}
        is_whole = len(values) == 1 and len(found) in (0, FILES) and values <= self._possible
        what = f"{len(found)} files of {session.conversation} hold {values}, and not one of {self._possible}"
        self.ledger.expect("all or nothing", is_whole, what)
        self._possible = values

    async def _rehearsed_output(self, call_id: str) -> bytes:
        request = decisions.ReadReviewFileRequest(id=call_id, rehearsal_part=decisions.REHEARSAL_PART_STDOUT)
        return b"".join([message.data async for message in self.line.calls.ReadReviewFile(request)])


async def next_rest(line: Line, request: api.RunCommandRequest) -> calls.ToolCall:
    """The call, once it is pending or finished."""
    events = line.sandbox.RunCommand(request)
    async for event in events:
        if event.call.state in (calls.CALL_STATE_PENDING, calls.CALL_STATE_FINISHED):
            events.cancel()
            return event.call
    raise errors.Unavailable("the stream ended")
