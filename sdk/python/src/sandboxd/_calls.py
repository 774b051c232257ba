"""The life of one tool call: its request id, its wait for approval, and its events across broken streams."""

import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Protocol, TypeVar

from . import _status, errors
from ._channel import Channel, Request
from ._result import Result
from .v1 import call_pb2 as pb
from .v1.sandbox_pb2 import RunCommandRequest
from .v1.session_pb2 import Session
from .v1.tool_calls_pb2 import CancelToolCallRequest, GetToolCallRequest, WatchToolCallRequest


class Answer(Protocol):
    @property
    def call(self) -> pb.ToolCall: ...


A = TypeVar("A", bound=Answer)
_CANCEL_SECONDS = 10
_RAN_TO_AN_END = (pb.OUTCOME_EXITED, pb.OUTCOME_SIGNALED, pb.OUTCOME_TIMED_OUT, pb.OUTCOME_OUT_OF_MEMORY)


class Call:
    def __init__(self, channel: Channel, request_id: str | None, wait: bool) -> None:
        self.request_id = request_id or str(uuid.uuid4())
        self.record = pb.ToolCall()
        self._channel = channel
        self._wait = wait

    def derived_id(self, purpose: str) -> str:
        """The id of a further request that serves this one, the same in each repeat."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{purpose} {self.request_id}"))

    async def answer(self, send: Callable[[], Awaitable[A]], until: int = pb.CALL_STATE_FINISHED) -> A:
        """Calls a function other than a command. If it has to wait, repeats the request when it reaches `until`."""
        while self.must_wait((answer := await send()).call):
            await self.wait_for(until)
        return answer

    async def ask(self, method: str, request: Request, kind: type[A], until: int = pb.CALL_STATE_FINISHED) -> A:
        """The same, for an RPC of the Sandbox service that has one response."""
        untyped: Any = kind
        answer: A = await self.answer(lambda: self._channel.call(f"Sandbox/{method}", request, untyped), until)
        return answer

    def must_wait(self, record: pb.ToolCall) -> bool:
        if is_waiting := record.state in (pb.CALL_STATE_PENDING, pb.CALL_STATE_QUEUED):
            self._note(record)
        return is_waiting

    async def wait_for(self, state: int) -> None:
        """Waits for a state or any later one, and raises the call's error if it has failed."""
        async with aclosing(self.follow()) as events:
            async for _ in events:
                if self.record.state >= state:
                    break
        if self.record.HasField("error"):
            raise _status.from_call(self.record)

    async def follow(
        self, start: RunCommandRequest | None = None, offsets: tuple[int, int] = (0, 0), timeout: float | None = None
    ) -> AsyncGenerator[pb.Output | pb.ToolCall, None]:
        """Yields each state, and each byte of output once, until `record` is the finished call."""
        watch = WatchToolCallRequest(stdout_offset=offsets[0], stderr_offset=offsets[1])
        outage = self._channel.outage()
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.record.state != pb.CALL_STATE_FINISHED:
            watch.id = self.record.id
            left = None if deadline is None else max(deadline - time.monotonic(), 0.001)
            if start is not None and not watch.id:
                events = self._channel.attempt("Sandbox/RunCommand", start, pb.CallEvent)
            else:
                events = self._channel.attempt("ToolCalls/WatchToolCall", watch, pb.CallEvent, left)
            try:
                async with aclosing(events):
                    async for event in events:
                        outage.end()
                        if event.HasField("call") and event.call != self.record:
                            self._note(event.call)
                            yield event.call
                        elif event.HasField("output"):
                            is_stdout = event.output.stream == pb.OUTPUT_STREAM_STDOUT
                            end = event.output.offset + len(event.output.data)
                            setattr(watch, "stdout_offset" if is_stdout else "stderr_offset", end)
                            yield event.output
                raise _status.unavailable("the stream ended before the call did")
            except errors.SandboxError as error:
                if deadline is not None and time.monotonic() >= deadline:
                    raise TimeoutError("the time to wait is over") from error
                if self.record.state != pb.CALL_STATE_FINISHED:
                    await outage.wait_or_raise(error)

    def result(self, output: Sequence[pb.Output]) -> Result:
        """That of a finished command, or else the exception for how it ended."""
        result = Result(self.record, output)
        if self.record.outcome in _RAN_TO_AN_END:
            return result
        error = _status.from_call(self.record)
        error.result = result if error.started else None
        raise error

    async def abandon(self, unanswered_in: Session | None = None) -> None:
        """Cancels it if it is unfinished, in one attempt. With no answer yet, that needs its session."""
        if self.record.id and self.record.state != pb.CALL_STATE_FINISHED:
            request = CancelToolCallRequest(id=self.record.id)
        elif unanswered_in and not self.record.id:
            org, conversation = unanswered_in.org, unanswered_in.conversation
            request = CancelToolCallRequest(org=org, conversation=conversation, request_id=self.request_id)
        else:
            return
        with suppress(errors.SandboxError, TimeoutError):
            async for record in self._channel.attempt(
                "ToolCalls/CancelToolCall", request, pb.ToolCall, _CANCEL_SECONDS
            ):
                self.record = record

    @classmethod
    def known_as(cls, channel: Channel, record: pb.ToolCall) -> "Call":
        """One that follows an existing call from its start."""
        call = cls(channel, record.request_id, wait=True)
        call.record.id = record.id
        return call

    def _note(self, record: pb.ToolCall) -> None:
        self.record = record
        if record.state == pb.CALL_STATE_PENDING and not self._wait:
            advice = "Wait for an approver's decision."
            metadata = {"recoverable": "true", "retry": "same_id", "advice": advice, "call_id": record.id}
            pending = errors.ApprovalPending(f"{record.function} needs approval, as call {record.id}", metadata)
            pending.call = record
            raise pending


async def get_call(channel: Channel, call_id: str, all_files: bool = True) -> pb.ToolCall:
    """The record with every page of its files, or only with those that a review leads with. All are of one review."""
    call = await channel.call("ToolCalls/GetToolCall", GetToolCallRequest(id=call_id), pb.ToolCall)
    wanted = call.file_count if all_files or not call.review.revision else call.review.leading_file_count
    while call.next_file_page_token and len(call.files) < wanted:
        request = GetToolCallRequest(id=call_id, file_page_token=call.next_file_page_token)
        page = await channel.call("ToolCalls/GetToolCall", request, pb.ToolCall)
        if page.review.digest != call.review.digest:
            return await get_call(channel, call_id, all_files)
        call.files.extend(page.files)
        call.next_file_page_token = page.next_file_page_token
    if wanted < len(call.files):
        del call.files[wanted:]
        call.next_file_page_token = str(wanted)
    return call
