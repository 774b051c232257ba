"""A handle on a command that has been asked for, which any process can get again from its id."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, cast

from ._calls import Call, get_call
from ._channel import Channel
from ._result import Result, name_of
from .v1 import call_pb2 as pb
from .v1 import sandbox_pb2 as api
from .v1.tool_calls_pb2 import CancelToolCallRequest

State = Literal["pending", "queued", "running", "finished"]
StreamName = Literal["stdout", "stderr"]
_CHUNK = 1 << 20
#: gRPC takes a longer deadline for one that has passed.
_LONGEST_WAIT = 365 * 86400


@dataclass(frozen=True)
class Output:
    """Exact bytes of a command's output. A chunk may end inside a character."""

    stream: StreamName
    data: bytes
    #: Of `data` in its stream.
    offset: int
    #: How many bytes just before it were dropped.
    skipped: int

    @classmethod
    def _of(cls, chunk: pb.Output) -> "Output":
        stream: StreamName = "stdout" if chunk.stream == pb.OUTPUT_STREAM_STDOUT else "stderr"
        return cls(stream, chunk.data, chunk.offset, chunk.skipped)


class AsyncCommand:
    """From `AsyncSession.start` or `AsyncClient.attach`. The command does not depend on it."""

    def __init__(self, channel: Channel, call: pb.ToolCall) -> None:
        self._channel = channel
        self._call = call
        self._writing = channel.transport.lock()

    @property
    def id(self) -> str:
        """Keep this to `attach` later."""
        return self._call.id

    @property
    def call(self) -> pb.ToolCall:
        """Its record, as this handle last saw it."""
        return self._call

    async def state(self) -> State:
        """Asks the daemon, and brings `call` up to date."""
        self._call = await get_call(self._channel, self.id, all_files=False)
        return cast(State, name_of(pb.CallState, self._call.state, "CALL_STATE_"))

    async def events(
        self, *, stdout_offset: int = 0, stderr_offset: int = 0
    ) -> AsyncGenerator[Output | pb.ToolCall, None]:
        """Yields its record at each change, and its output. The finished record comes last."""
        watcher = Call.known_as(self._channel, self._call)
        async with aclosing(watcher.follow(offsets=(stdout_offset, stderr_offset))) as events:
            async for event in events:
                if isinstance(event, pb.ToolCall):
                    self._call = event
                yield event if isinstance(event, pb.ToolCall) else Output._of(event)

    async def output(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncGenerator[Output, None]:
        """Yields its output until it has finished, however that is. `wait` then says how."""
        async with aclosing(self.events(stdout_offset=stdout_offset, stderr_offset=stderr_offset)) as events:
            async for event in events:
                if isinstance(event, Output):
                    yield event

    async def wait(self, *, timeout: float | None = None) -> Result:
        """Returns or raises what `run` would. After `timeout` seconds, `TimeoutError` ends only the wait."""
        watcher = Call.known_as(self._channel, self._call)
        try:
            async with aclosing(watcher.follow(timeout=timeout and min(timeout, _LONGEST_WAIT))) as events:
                output = [event async for event in events if isinstance(event, pb.Output)]
        except TimeoutError:
            # The time is for the command, and not for fetching its output.
            if await self.state() != "finished":
                raise
            return await self.wait()
        self._call = watcher.record
        return watcher.result(output)

    async def write(self, data: bytes | str) -> None:
        """Sends input to a command that has open stdin or a terminal. It waits until the command has started."""
        data = data.encode() if isinstance(data, str) else data
        async with self._writing:
            # With offsets, a repeat after a broken connection writes nothing twice.
            offset = await self._write(api.WriteStdinRequest(id=self.id))
            for start in range(0, len(data), _CHUNK):
                await self._write(
                    api.WriteStdinRequest(id=self.id, offset=offset + start, data=data[start : start + _CHUNK])
                )

    async def close_stdin(self) -> None:
        """Waits as `write` does. On a terminal, this types Ctrl-D."""
        async with self._writing:
            await self._write(api.WriteStdinRequest(id=self.id, eof=True))

    async def signal(self, number: int) -> None:
        """Signals its processes, once it has started. To stop one that may be pending, use `cancel`."""
        request = api.SignalCommandRequest(id=self.id, signal=number)
        await self._channel.call("Sandbox/SignalCommand", request, api.SignalCommandResponse)

    async def resize(self, rows: int, columns: int) -> None:
        """Resizes its terminal."""
        request = api.ResizeTerminalRequest(id=self.id, size=pb.TerminalSize(rows=rows, columns=columns))
        await self._channel.call("Sandbox/ResizeTerminal", request, api.ResizeTerminalResponse)

    async def cancel(self) -> None:
        """Ends it in any state, and kills all that it started."""
        self._call = await self._channel.call(
            "ToolCalls/CancelToolCall", CancelToolCallRequest(id=self.id), pb.ToolCall
        )

    async def _write(self, request: api.WriteStdinRequest) -> int:
        return (await self._channel.call("Sandbox/WriteStdin", request, api.WriteStdinResponse)).offset
