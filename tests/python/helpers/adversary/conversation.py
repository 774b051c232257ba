"""Plays generated steps against a daemon, as both the agent and the approver, and tells the ledger what happens."""

import hashlib
import signal
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from adversary.ledger import Ledger, Review
from adversary.steps import (
    Approve,
    Ask,
    Change,
    EndCommands,
    Entry,
    Life,
    Move,
    ReadReview,
    Rehearse,
    Reject,
    Remove,
    Rewind,
    Stage,
    Step,
    TakeSnapshot,
    Write,
)
from harness import PATIENCE, until
from sandboxd._status import from_rpc
from sandboxd.v1 import call_pb2, sandbox_pb2, tool_calls_pb2
from sandboxd.v1.call_pb2 import CALL_STATE_FINISHED, CALL_STATE_PENDING, CALL_STATE_QUEUED, ToolCall
from sandboxd.v1.sandbox_pb2_grpc import SandboxStub
from sandboxd.v1.session_pb2 import SessionRef
from sandboxd.v1.tool_calls_pb2_grpc import ToolCallsStub

READER_SOURCE = Path(__file__).with_name("reader.py").read_bytes()
#: A write that takes more seconds than this, beside a living command, is taken to be held back by it.
HELD_AFTER = 0.25
KINDS = {"file": call_pb2.FILE_KIND_FILE, "folder": call_pb2.FILE_KIND_DIRECTORY, "link": call_pb2.FILE_KIND_SYMLINK}
#: How a random write may fail. Any other error fails the test.
FILE_ERRORS = {
    "FILE_ACCESS_DENIED",
    "FILE_EXISTS",
    "FILE_NOT_FOUND",
    "INVALID_ARGUMENT",
    "IS_A_DIRECTORY",
    "NOT_A_DIRECTORY",
    "NOT_A_REGULAR_FILE",
}


@dataclass
class Pending:
    """A call that awaits a decision."""

    id: str
    #: Absent for a write.
    reader: "Reader | None" = None
    reviews: list[Review] = field(default_factory=list)


@dataclass
class Reader:
    """A command that runs `reader.py`."""

    name: str
    life: Life
    # The rest is set when it starts.
    call_id: str = ""
    review: Review | None = None
    start_step: int = 0
    looks: int = 0


class Conversation:
    def __init__(self, channel: grpc.Channel, name: str, steps: list[Step]) -> None:
        self.ledger = Ledger(steps)
        #: How often each thing of interest happened.
        self.counts: Counter[str] = Counter()
        #: The steps so far, each with what came of it.
        self.history: list[str] = []
        self._sandbox = SandboxStub(channel)
        self._calls = ToolCallsStub(channel)
        self._session = SessionRef(conversation=name)
        self._steps = steps
        self._step = 0
        #: The last step in which a write succeeded.
        self._last_write_step = -1
        self._pending: list[Pending] = []
        self._living: list[Reader] = []
        self._snapshot = ""
        self._writers = ThreadPoolExecutor()

    def play(self) -> None:
        # With a user of its own, no conversation waits for another's slots.
        name = self._session.conversation
        self._sandbox.OpenSession(sandbox_pb2.OpenSessionRequest(conversation=name, user=name))
        with self._writers:
            for number, step in enumerate(self._steps):
                self._step = number
                self.history.append(f"{self._step:4} {step}")
                self._take(step)
            self._end_commands("signal")
        self._delete()

    def _delete(self) -> None:
        self._sandbox.DeleteConversation(sandbox_pb2.DeleteConversationRequest(conversation=self._session.conversation))

    def _take(self, step: Step) -> None:
        match step:
            case Write(change, if_held):
                self._finish_write(self._start_write(change), if_held)
            case Ask(life, names):
                self._ask(life, names)
            case ReadReview() if self._pending:
                self._read_review(self._pending[0])
            case Approve() if self._pending:
                self._approve(self._pending.pop(0), step)
            case Reject() if self._pending:
                self._reject(self._pending.pop(0))
            case EndCommands(by):
                self._end_commands(by)
            case Rehearse() if self._pending and (reader := self._pending[0].reader) and reader.life != "foreground":
                request = tool_calls_pb2.RehearseToolCallRequest(id=self._pending[0].id)
                self._note("rehearsals", self._calls.RehearseToolCall(request, timeout=PATIENCE).rehearsal.notice)
            case TakeSnapshot():
                request = sandbox_pb2.CreateSnapshotRequest(session=self._session)
                self._snapshot = self._sandbox.CreateSnapshot(request, timeout=PATIENCE).call.snapshots[0].name
            case Rewind(by) if self._snapshot or by == "fork":
                self._rewind(by)

    def _rewind(self, by: str) -> None:
        if by == "restore":
            restore = sandbox_pb2.RestoreSnapshotRequest(session=self._session, name=self._snapshot)
            self._sandbox.RestoreSnapshot(restore, timeout=PATIENCE)
        else:
            name = f"{self._session.conversation}.{self._step}"
            snapshot = "" if by == "fork" else self._snapshot
            fork = sandbox_pb2.ForkSessionRequest(session=self._session, new_conversation=name, snapshot=snapshot)
            self._sandbox.ForkSession(fork, timeout=PATIENCE)
            self._delete()
            self._session, self._snapshot = SessionRef(conversation=name), ""
        self._pending, self._living = [], []
        self.ledger.note_rewind()
        self._note("restores" if by == "restore" else "forks")

    def _note(self, event: str, detail: str = "") -> None:
        self.counts[event] += 1
        self.history.append(f"         {event} {detail}".rstrip())

    # The agent's writes

    def _start_write(self, change: Change) -> Future[ToolCall]:
        return self._writers.submit(self._send, change)

    def _send(self, change: Change) -> ToolCall:
        match change:
            case Stage(entries):
                upload = sandbox_pb2.StageFilesRequest(session=self._session, parts=map(_part, entries), complete=True)
                return self._sandbox.StageFiles(iter([upload]), timeout=PATIENCE).call
            case Move():
                move = sandbox_pb2.MoveFileRequest(session=self._session, **vars(change))
                return self._sandbox.MoveFile(move, timeout=PATIENCE).call
            case Remove():
                removal = sandbox_pb2.RemoveFileRequest(session=self._session, **vars(change))
                return self._sandbox.RemoveFile(removal, timeout=PATIENCE).call

    def _finish_write(self, answer: Future[ToolCall], if_held: str = "end commands") -> None:
        if self._living:
            self._note("writes beside a living command")
            if if_held == "end commands" and wait([answer], HELD_AFTER).not_done:
                self._end_commands("signal")
        try:
            call = answer.result()
        except grpc.RpcError as error:
            self._note("writes that failed", _expect(error, *FILE_ERRORS))
            call = None
        self._let_commands_look()

        if call is None:
            return
        if call.state != CALL_STATE_PENDING:
            self._note_write_done()
            return
        self._note("writes that became pending")
        if if_held == "approve":
            self._approve(Pending(call.id), Approve())
        elif if_held == "leave":
            self._pending.append(Pending(call.id))
        else:
            self._reject(Pending(call.id))

    def _note_write_done(self) -> None:
        self._last_write_step = self._step
        self._note("writes that succeeded")

    # The agent's commands

    def _ask(self, life: Life, names: str) -> None:
        reader = Reader(f"reader{self._step}", life)
        # It starts in `/`, since a write may have closed /workspace.
        argv = ["python3", "-I", "-S", "-", reader.name, life, str(Path("/workspace", names))]
        command = call_pb2.Command(argv=argv, cwd="/", timeout={"seconds": 10 * PATIENCE})
        request = sandbox_pb2.RunCommandRequest(session=self._session, command=command, stdin=READER_SOURCE)
        events = self._sandbox.RunCommand(request, timeout=PATIENCE)
        call = next(events).call
        events.cancel()
        assert call.state == CALL_STATE_PENDING, f"a command did not wait for approval: {call}"
        self._pending.append(Pending(call.id, reader))

    def _let_commands_look(self) -> None:
        for reader in self._living:
            self._signal(reader, signal.SIGUSR1)
            self._collect_look(reader)

    def _end_commands(self, by: str) -> None:
        living, self._living = self._living, []
        for reader in living:
            if by == "signal":
                self._signal(reader, signal.SIGUSR2)
                self._collect_look(reader)
            else:
                self._calls.CancelToolCall(tool_calls_pb2.CancelToolCallRequest(id=reader.call_id), timeout=PATIENCE)

    def _signal(self, reader: Reader, number: int) -> None:
        request = sandbox_pb2.SignalCommandRequest(id=reader.call_id, signal=number)
        self._sandbox.SignalCommand(request, timeout=PATIENCE)

    def _collect_look(self, reader: Reader) -> None:
        """Waits for the reader's next report, and has the ledger judge it."""
        report = f"/dev/shm/{reader.name}-{reader.looks}"
        if reader.life == "brief":
            events = self._calls.WatchToolCall(tool_calls_pb2.WatchToolCallRequest(id=reader.call_id), timeout=PATIENCE)
            messages = [event.output for event in events]
        else:
            messages = until(f"{report} is written", lambda: self._read_file(report))
        for line in b"".join(message.data for message in messages).decode().splitlines():
            path, text = line.split("\t")
            self.ledger.note_read(path, text, self._step, reader.review, reader.start_step)
        if reader.looks:
            self.counts[f"late looks in the {reader.life}"] += 1
        reader.looks += 1

    def _read_file(self, path: str) -> list[sandbox_pb2.ReadFileResponse]:
        """No messages if the file does not exist."""
        request = sandbox_pb2.ReadFileRequest(session=self._session, path=path)
        try:
            return list(self._sandbox.ReadFile(request, timeout=PATIENCE))
        except grpc.RpcError as error:
            _expect(error, "FILE_NOT_FOUND")
            return []

    # The approver

    def _read_review(self, pending: Pending) -> Review:
        pages = until("a review stays the same over its pages", lambda: self._pages(pending.id))
        review = Review(pages[0].review.digest, self._step)
        files = [file for page in pages for file in page.files]
        # To save time, content that an approval already covers is not fetched again.
        covered = {_sha256(text.encode()) for text in self.ledger.covered}
        for file in files:
            review.paths.add(file.path)
            if file.link_target:
                review.texts.add(file.link_target)
            if file.sha256 and file.sha256 not in covered:
                content = self._read_review_file(pending.id, file.path)
                if content is not None and _sha256(content) == file.sha256:
                    review.texts.add(content.decode())
        if len(files) > 100:
            self.counts["reviews of over 100 files"] += 1
        pending.reviews.append(review)
        return review

    def _pages(self, call_id: str) -> list[ToolCall]:
        """No pages if the review changed between two of them."""
        pages: list[ToolCall] = []
        while not pages or pages[-1].next_file_page_token:
            token = pages[-1].next_file_page_token if pages else ""
            request = tool_calls_pb2.GetToolCallRequest(id=call_id, file_page_token=token)
            try:
                pages.append(self._calls.GetToolCall(request, timeout=PATIENCE))
            except grpc.RpcError as error:
                _expect(error, "REVIEW_CHANGED")
                return []
        return pages if len({page.review.digest for page in pages}) == 1 else []

    def _read_review_file(self, call_id: str, path: str) -> bytes | None:
        request = tool_calls_pb2.ReadReviewFileRequest(id=call_id, path=path)
        try:
            return b"".join(message.data for message in self._calls.ReadReviewFile(request, timeout=PATIENCE))
        except grpc.RpcError as error:
            self._note("files that the approver could not read", f"{path}: {from_rpc(error).reason}")
            return None

    def _reject(self, pending: Pending) -> None:
        self._calls.RejectToolCall(tool_calls_pb2.RejectToolCallRequest(id=pending.id), timeout=PATIENCE)
        self._note("rejections")
        self._let_commands_look()

    def _approve(self, pending: Pending, step: Approve) -> None:
        """Approves until the call starts. Only the first attempt has an old review, or writes that race with it."""
        if len(self._living) > 1:
            self._end_commands("signal")
        if not pending.reviews:
            self._read_review(pending)
        review = pending.reviews[0 if step.review == "first" else -1]

        racing = [self._start_write(step.just_before)] if step.just_before else []
        is_accepted = self._send_approval(pending, review)
        racing += [self._start_write(step.just_after)] if step.just_after else []
        has_started = is_accepted and self._follow_approved(pending, review)
        for answer in racing:
            self._finish_write(answer)

        def approve_afresh() -> bool:
            review = self._read_review(pending)
            return self._send_approval(pending, review) and self._follow_approved(pending, review)

        if not has_started:
            until("the call can be approved", approve_afresh)

    def _send_approval(self, pending: Pending, review: Review) -> bool:
        """Whether the daemon accepted it."""
        is_stale = pending.reader is not None and self._last_write_step > review.step
        if is_stale:
            self._note("approvals of a stale digest")
        request = tool_calls_pb2.ApproveToolCallRequest(id=pending.id, digest=review.digest)
        try:
            self._calls.ApproveToolCall(request, timeout=PATIENCE)
        except grpc.RpcError as error:
            self._note("approvals that were refused", _expect(error, "REVIEW_CHANGED"))
            return False
        self.ledger.note_approval(review)
        if is_stale:
            self.ledger.note_stale_approval(review, self._step, self._last_write_step)
        return True

    def _follow_approved(self, pending: Pending, review: Review) -> bool:
        """Waits until a command has looked, or a write is done. False if the call became pending again instead."""
        reader = pending.reader
        if reader is not None and reader.life == "foreground":
            call = self._watch(pending.id, lambda call: call.state != CALL_STATE_QUEUED)
        else:
            call = self._watch(pending.id, lambda call: call.state in (CALL_STATE_PENDING, CALL_STATE_FINISHED))
        if call.state == CALL_STATE_PENDING:
            self._note("approvals that were voided")
            return False

        if call.outcome == call_pb2.OUTCOME_REVIEW_CHANGED:
            self._note("calls that changed too often")
        elif reader is not None:
            assert not call.HasField("error") and call.result.exit_code == 0, f"the reader failed: {call}"
            self._note("commands that ran")
            if call.result.rehearsed:
                self._note("rehearsals that were kept")
            reader.call_id = call.id
            reader.review = review
            reader.start_step = self._step
            self._collect_look(reader)
            if reader.life != "brief":
                self._living.append(reader)
        else:
            self._note("writes that were approved")
            if call.outcome == call_pb2.OUTCOME_SUCCEEDED:
                self._note_write_done()
            self._let_commands_look()
        return True

    def _watch(self, call_id: str, condition: Callable[[ToolCall], bool]) -> ToolCall:
        events = self._calls.WatchToolCall(tool_calls_pb2.WatchToolCallRequest(id=call_id), timeout=PATIENCE)
        try:
            return next(event.call for event in events if event.HasField("call") and condition(event.call))
        finally:
            events.cancel()


def _part(entry: Entry) -> sandbox_pb2.FilePart:
    part = sandbox_pb2.FilePart(path=entry.path, kind=KINDS[entry.kind], mode=entry.mode)
    if entry.kind == "link":
        part.link_target = entry.text
    else:
        part.data = entry.text.encode()
    return part


def _expect(error: grpc.RpcError, *reasons: str) -> str:
    """Returns the error's reason, which must be one of these."""
    failure = from_rpc(error)
    assert failure.reason in reasons, f"unexpected {failure.reason}: {failure}"
    return failure.reason


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
