"""The life of one tool call: its request id, its wait for approval, and its events across broken streams."""

import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Protocol, TypeVar

from . import _status, errors
from ._link import Link
from .v1 import call_pb2 as pb
from .v1.sandbox_pb2 import RunCommandRequest
from .v1.tool_calls_pb2 import CancelToolCallRequest, GetToolCallRequest, WatchToolCallRequest


class Answer(Protocol):
    @property
    def call(self) -> pb.ToolCall: ...


A = TypeVar("A", bound=Answer)


class Call:
    def __init__(self, link: Link, request_id: str | None, wait: bool) -> None:
        self.request_id = request_id or str(uuid.uuid4())
        self.record = pb.ToolCall()
        self._link = link
        self._wait = wait

    def derived_id(self, purpose: str) -> str:
        """The id of a further request that serves this one, the same in each repeat."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{purpose} {self.request_id}"))

    async def answer(self, send: Callable[[], Awaitable[A]]) -> A:
        """Calls a function other than a command. If it has to wait, repeats the request once it has run."""
        while True:
            answer = await send()
            if answer.call.state not in (pb.CALL_STATE_PENDING, pb.CALL_STATE_QUEUED):
                return answer
            self._note(answer.call)
            async for _ in self.follow():
                pass
            if self.record.HasField("error"):
                raise _status.from_call(self.record)

    async def follow(self, start: RunCommandRequest | None = None) -> AsyncGenerator[pb.Output, None]:
        """Yields each byte of output once, until `record` is the finished call."""
        watch = WatchToolCallRequest()
        outage = self._link.outage()
        while self.record.state != pb.CALL_STATE_FINISHED:
            watch.id = self.record.id
            if start is not None and not watch.id:
                events = self._link.attempt("Sandbox/RunCommand", start, pb.CallEvent)
            else:
                events = self._link.attempt("ToolCalls/WatchToolCall", watch, pb.CallEvent)
            try:
                async with aclosing(events):
                    async for event in events:
                        outage.end()
                        if event.HasField("call"):
                            self._note(event.call)
                        elif event.HasField("output"):
                            is_stdout = event.output.stream == pb.OUTPUT_STREAM_STDOUT
                            end = event.output.offset + len(event.output.data)
                            setattr(watch, "stdout_offset" if is_stdout else "stderr_offset", end)
                            yield event.output
                raise _status.unavailable("the stream ended before the call did")
            except errors.SandboxError as error:
                if self.record.state != pb.CALL_STATE_FINISHED:
                    await outage.wait_or_raise(error)

    async def abandon(self) -> None:
        """Cancels it if it is unfinished, in one attempt."""
        if self.record.id and self.record.state != pb.CALL_STATE_FINISHED:
            request = CancelToolCallRequest(id=self.record.id)
            with suppress(errors.SandboxError):
                async for record in self._link.attempt("ToolCalls/CancelToolCall", request, pb.ToolCall):
                    self.record = record

    def _note(self, record: pb.ToolCall) -> None:
        self.record = record
        if record.state == pb.CALL_STATE_PENDING and not self._wait:
            advice = "Wait for an approver's decision."
            metadata = {"recoverable": "true", "retry": "same_id", "advice": advice, "call_id": record.id}
            pending = errors.ApprovalPending(f"{record.function} needs approval, as call {record.id}", metadata)
            pending.call = record
            raise pending


async def get_call(link: Link, call_id: str, all_files: bool = True) -> pb.ToolCall:
    """The record with every page of its files, or only with those that a review leads with. All are of one review."""
    call = await link.call("ToolCalls/GetToolCall", GetToolCallRequest(id=call_id), pb.ToolCall)
    wanted = call.file_count if all_files or not call.review.revision else call.review.leading_file_count
    while call.next_file_page_token and len(call.files) < wanted:
        request = GetToolCallRequest(id=call_id, file_page_token=call.next_file_page_token)
        page = await link.call("ToolCalls/GetToolCall", request, pb.ToolCall)
        if page.review.digest != call.review.digest:
            return await get_call(link, call_id, all_files)
        call.files.extend(page.files)
        call.next_file_page_token = page.next_file_page_token
    if wanted < len(call.files):
        del call.files[wanted:]
        call.next_file_page_token = str(wanted)
    return call
