"""An agent runtime that does things at random, on conversations that it shares with others like it."""

import itertools
from collections import Counter
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256
from random import Random
from typing import Any

from sandboxd import errors
from sandboxd.v1 import call_pb2 as calls
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1.tool_calls_pb2 import WatchToolCallRequest

from .ledger import LIMITS, Conversation, Ledger, Staged
from .line import Line
from .witness import DIARY, Witness

#: The owner of each of the conversations that exist at once. The last has more than may be live.
USERS = ("ada", "ada", "bob", "bob", "cy", "cy", "cy")
#: Commands that take more than a limit allows. They say so if they get it.
GREED = {
    "memory": f"dd if=/dev/zero of=/dev/null bs={LIMITS['memory'] * 5 // 4} count=1 && echo took memory",
    "disk": f"fallocate -l {LIMITS['disk'] * 5 // 4} /tmp/$$ && echo took disk; rm -f /tmp/$$",
    "output": f"head -c {LIMITS['output'] * 20} /dev/zero",
}
#: What other runtimes, approvers, limits and kills bring about.
EXPECTED = (
    errors.Cancelled,
    errors.ConcurrencyLimit,
    errors.ConversationDeleted,
    errors.DiskLimit,
    errors.Interrupted,
    errors.PartialPublish,
    errors.ProviderError,
    errors.Rejected,
    errors.SessionRetired,
    errors.WorkspaceReset,
)


class Conversations:
    """Those that are live. One that is deleted gives its place to a new one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.live = [self._new(user) for user in USERS]

    def replace(self, old: Conversation) -> None:
        self.live = [self._new(it.user) if it is old else it for it in self.live]

    def _new(self, user: str) -> Conversation:
        name = f"c{len(self._ledger.conversations)}"
        return self._ledger.conversations.setdefault(name, Conversation(name, user))


class Runtime:
    def __init__(self, name: str, line: Line, random: Random, shared: Conversations, witness: Witness) -> None:
        self.line, self.ledger, self.random, self.shared, self.witness = line, line.ledger, random, shared, witness
        self._ids = (f"{name}-{number}" for number in itertools.count())

    async def step(self) -> None:
        weights: dict[Callable[[Conversation], Awaitable[None]], int] = {
            self.open: 4,
            self.stage: 20,
            self.run: 40,
            self.repeat: 8,
            self.publish: 10,
            self.verify: 4,
            self.reset: 2,
            self.delete: 2,
            self.reconcile: 2,
        }
        conversation = self.random.choice(self.shared.live)
        [action] = self.random.choices(list(weights), list(weights.values()))
        action = action if conversation.generation else self.open
        try:
            await action(conversation)
            self.ledger.counts[f"answered/{action.__name__}"] += 1
        except errors.WorkspaceReset as reset:
            self._note_generation(conversation, int(reset.metadata["generation"]))
        except errors.SandboxError as error:
            is_owed = conversation.deleted or not isinstance(error, errors.ConversationDeleted)
            what = f"{action.__name__} on {conversation.name}: {error.reason}: {error}"
            self.ledger.expect("answers", isinstance(error, EXPECTED) and is_owed, what)

    async def open(self, conversation: Conversation) -> None:
        request = api.OpenSessionRequest(conversation=conversation.name, user=conversation.user)
        session = await self.line.ask(lambda: self.line.sandbox.OpenSession(request))
        self._note_generation(conversation, session.generation)

    async def stage(self, conversation: Conversation) -> None:
        name = next(self._ids)
        sizes = self.random.choices([0, 50, 5000, 100_000], [1, 8, 4, 1], k=self.random.randint(1, 3))
        # In hexadecimal, which never looks like a credential.
        files = {f"/workspace/{name}/{at}": self.random.randbytes(n).hex().encode() for at, n in enumerate(sizes)}
        upload = [
            api.StageFilesRequest(session=conversation.ref(), request_id=name),
            *(api.StageFilesRequest(parts=[api.FilePart(path=path, data=data)]) for path, data in files.items()),
            api.StageFilesRequest(complete=True),
        ]
        # It needs approval if approved commands keep running for as long as it waits.
        call = await self._see_through(conversation, name, lambda: self.line.sandbox.StageFiles(iter(upload)))
        if not call:
            return
        self.ledger.expect("answers", call.outcome == calls.OUTCOME_SUCCEEDED, f"{call.id} did not stage")
        conversation.files |= {path: Staged(call.generation, sha256(data).hexdigest()) for path, data in files.items()}
        self.ledger.counts["acknowledged/files"] += len(files)

    async def run(self, conversation: Conversation) -> None:
        name = next(self._ids)
        [ending] = self.random.choices(["true", "setsid sleep 600 &", *GREED.values()], [12, 2, 1, 1, 1])
        script = self.witness.script(name, conversation.name, self.random.choice([0, 0, 1, 4, 10]))
        command = calls.Command(shell=f"{script}; {ending}")
        command.timeout.FromTimedelta(timedelta(seconds=self.random.choice([0.2, 2, 2, 2]) * self.line.site.slowness))
        stdin = self.random.choice([None, b"input"])
        request = api.RunCommandRequest(session=conversation.ref(), request_id=name, command=command, stdin=stdin)
        conversation.runs.append(request)
        await self.follow(request)

    async def repeat(self, conversation: Conversation) -> None:
        """A late retry, which may meet the first attempt or come restarts after it."""
        if conversation.runs:
            await self.follow(self.random.choice(conversation.runs[-10:]))

    async def follow(self, request: api.RunCommandRequest) -> None:
        call, stdout = await self.line.ask(lambda: self._read_events(self.line.sandbox.RunCommand(request)))
        name = request.request_id
        self.ledger.expect("limit on output", len(stdout) <= LIMITS["output"], f"{name} sent {len(stdout)} bytes")
        for limit in ("memory", "disk"):
            self.ledger.expect(f"limit on {limit}", f"took {limit}".encode() not in stdout, f"{name} took more")
        if call.result.HasField("exit_code") and call.result.exit_code == 0:
            self.ledger.expect("outcomes", self.witness.heard(name), f"{name} succeeded, and never ran")

    async def publish(self, conversation: Conversation) -> None:
        files = {path: it for path, it in conversation.files.items() if it.generation == conversation.generation}
        if not files:
            return await self.stage(conversation)
        paths = self.random.sample(sorted(files), min(len(files), 3))
        request = api.PublishFilesRequest(session=conversation.ref(), request_id=next(self._ids), paths=paths)
        call = await self._see_through(
            conversation, request.request_id, lambda: self.line.sandbox.PublishFiles(request)
        )
        if not call:
            return
        released = {it.path: it.artifact.sha256 for it in call.published}
        self.ledger.expect("artifacts", released == {it: files[it].sha256 for it in paths}, f"{call.id} differs")
        self.ledger.expect("approval", call.id in self.ledger.approved_calls, f"{call.id} published with no approval")

    async def _see_through(
        self, conversation: Conversation, name: str, send: Callable[[], Awaitable[Any]]
    ) -> calls.ToolCall | None:
        """Repeats a request until its call has finished. `None` means that its record has gone meanwhile."""

        async def attempt() -> calls.ToolCall:
            while True:
                call: calls.ToolCall = (await send()).call
                if call.state == calls.CALL_STATE_FINISHED:
                    return call
                await self._read_events(self.line.calls.WatchToolCall(WatchToolCallRequest(id=call.id)))

        try:
            call = await self.line.ask(attempt)
        except errors.CallNotFound:
            self.ledger.expect("outcomes", conversation.purged, f"{name} lost its record")
            return None
        self.ledger.saw(call)
        return call

    async def verify(self, conversation: Conversation, *, whole: bool = False, insist: bool = False) -> None:
        """Reads back acknowledged files. Only a WORKSPACE_RESET excuses one."""
        files = list(conversation.files.items())
        for path, staged in files if whole else self.random.sample(files, min(len(files), 3)):
            try:
                data = await self._read(conversation, path, staged.generation, insist)
            except errors.WorkspaceReset as reset:
                self._note_generation(conversation, int(reset.metadata["generation"]))
                continue
            is_same = data is not None and sha256(data).hexdigest() == staged.sha256
            self.ledger.expect("files", is_same, f"{path} of {conversation.name} is lost or changed")
            self.ledger.counts["read back/files"] += 1
        diary = await self._read(conversation, DIARY, 0, insist) or b""
        for name, times in Counter(diary.decode().split()).items():
            self.ledger.expect("at most once", times == 1, f"{name} wrote {times} times")
            self.ledger.expect("approval", name in self.ledger.approved_requests, f"{name} wrote with no approval")

    async def reset(self, conversation: Conversation) -> None:
        await self.verify(conversation, whole=True)
        conversation.resets += 1
        request = api.ResetWorkspaceRequest(session=conversation.ref(), request_id=next(self._ids))
        answer = await self.line.ask(lambda: self.line.sandbox.ResetWorkspace(request))
        self.ledger.saw(answer.call)
        self._note_generation(conversation, answer.session.generation)

    async def delete(self, conversation: Conversation) -> None:
        with suppress(*EXPECTED):
            await self.verify(conversation, whole=True)
        self.shared.replace(conversation)
        await self.erase(conversation, purge=self.random.random() < 0.2)

    async def erase(self, conversation: Conversation, *, purge: bool) -> None:
        conversation.deleted = True
        conversation.purged |= purge
        request = api.DeleteConversationRequest(conversation=conversation.name, purge=purge)
        await self.line.ask(lambda: self.line.sandbox.DeleteConversation(request), insist=True)

    async def reconcile(self, forgotten: Conversation) -> None:
        """Retires one conversation, unless it is used meanwhile, and then restores it."""
        await self.list_all_but(forgotten)
        await self.list_all_but(None)

    async def list_all_but(self, forgotten: Conversation | None) -> None:
        clock = await self.line.ask(lambda: self.line.sandbox.ListSessions(api.ListSessionsRequest(page_size=1)))
        live = [it.name for it in self.shared.live if it is not forgotten]
        request = api.ReconcileRequest(as_of=clock.server_time, live_conversations=live, complete=True)
        answer = await self.line.ask(lambda: self.line.sandbox.Reconcile(iter([request])), insist=True)
        self.ledger.expect("answers", not set(answer.retired) & set(live), "a listed conversation was retired")

    def _note_generation(self, conversation: Conversation, generation: int) -> None:
        is_owed = generation <= conversation.resets + 1
        self.ledger.expect("files", is_owed, f"{conversation.name} was reset more often than was asked")
        conversation.generation = max(conversation.generation, generation)
        conversation.files = {path: it for path, it in conversation.files.items() if it.generation >= generation}

    async def _read(self, conversation: Conversation, path: str, generation: int, insist: bool) -> bytes | None:
        request = api.ReadFileRequest(session=conversation.ref(generation), path=path)
        try:
            return await self.line.ask(lambda: read_all(self.line.sandbox.ReadFile(request)), insist=insist)
        except errors.FileNotFound:
            return None

    async def _read_events(self, events: AsyncIterable[calls.CallEvent]) -> tuple[calls.ToolCall, bytes]:
        call, stdout = calls.ToolCall(), b""
        async for event in events:
            if event.HasField("call"):
                self.ledger.saw(call := event.call)
            elif event.output.stream == calls.OUTPUT_STREAM_STDOUT:
                stdout += event.output.data
        self.ledger.expect("answers", call.state == calls.CALL_STATE_FINISHED, f"the stream of {call.id} ended early")
        return call, stdout


async def read_all(parts: AsyncIterable[api.ReadFileResponse]) -> bytes:
    return b"".join([part.data async for part in parts])
