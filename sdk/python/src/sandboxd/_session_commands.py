"""A session's functions for commands."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta

from . import _status, _upload, errors
from ._command import AsyncCommand, Output, StreamName
from ._result import Result
from ._session_files import FileFunctions
from .v1 import call_pb2 as pb
from .v1 import sandbox_pb2 as api
from .v1.tool_calls_pb2 import CancelToolCallRequest

# With the largest command, this still fits in a request.
_MAX_INLINE_STDIN = 2 << 20


class CommandFunctions(FileFunctions):
    async def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        reason: str = "",
        as_root: bool = False,
        list_changes: bool = False,
        hosts: str | Sequence[str] = (),
        on_output: Callable[[StreamName, bytes], object] | None = None,
        request_id: str | None = None,
        wait: bool = True,
    ) -> Result:
        """Runs a shell line or an argv. An exit code, a signal, a timeout and lack of memory are all results.

        With `hosts` it needs approval, and those hosts are open to the session while its processes live. With
        `AsyncClient`, `on_output` may be an async function.
        """
        asked = pb.Command(cwd=cwd, env=env, reason=reason, as_root=as_root, list_changes=list_changes)
        _complete(asked, command, timeout, hosts)
        self._channel.transport.check_callback(on_output)
        stdin = stdin.encode() if isinstance(stdin, str) else stdin
        output = []
        async with self._call(request_id, wait) as call:
            if stdin and len(stdin) > _MAX_INLINE_STDIN:
                asked.stdin_path = f"/tmp/.stdin-{call.derived_id('stdin')}"
                stage_id = call.derived_id(f"stage {self._generation}")
                await self._stage(call, stage_id, _upload.collect({asked.stdin_path: stdin}))
                stdin = None
            start = api.RunCommandRequest(session=self._ref(), request_id=call.request_id, command=asked, stdin=stdin)
            call.record = pb.ToolCall()
            async with aclosing(call.follow(start)) as events:
                async for event in events:
                    if isinstance(event, pb.Output):
                        output.append(event)
                        if on_output:
                            await self._channel.transport.settle(on_output(Output._of(event).stream, event.data))
            # A job that is left running may still read it, and removing it would need approval.
            if asked.stdin_path and not _can_be_repeated(call.record) and not call.record.result.left_running:
                await self._remove_unless_it_waits(call.derived_id("remove"), asked.stdin_path)
            return call.result(output)

    async def start(
        self,
        command: str | Sequence[str],
        *,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        open_stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        reason: str = "",
        as_root: bool = False,
        list_changes: bool = False,
        hosts: str | Sequence[str] = (),
        request_id: str | None = None,
    ) -> AsyncCommand:
        """Asks for a command as `run` does, and returns its handle as soon as it is recorded, pending or not.

        With `open_stdin`, or a `terminal` of that many rows and columns, its input is what the handle writes.
        """
        asked = pb.Command(cwd=cwd, env=env, reason=reason, as_root=as_root, list_changes=list_changes)
        _complete(asked, command, timeout, hosts)
        asked.open_stdin = open_stdin
        if terminal:
            asked.terminal.rows, asked.terminal.columns = terminal
        stdin = stdin.encode() if isinstance(stdin, str) else stdin
        if stdin and len(stdin) > _MAX_INLINE_STDIN:
            raise ValueError("start takes up to 2 MiB of stdin; stage a file, or use open_stdin and write")
        async with self._call(request_id, wait=True) as call:
            start = api.RunCommandRequest(session=self._ref(), request_id=call.request_id, command=asked, stdin=stdin)
            async with aclosing(call.follow(start)) as events:
                async for _ in events:
                    if call.record.id:
                        break
            if call.record.outcome == pb.OUTCOME_FAILED:
                raise _status.from_call(call.record)
            return AsyncCommand(self._channel, call.record)

    async def _remove_unless_it_waits(self, request_id: str, path: str) -> None:
        """Cleans up, and leaves no call for an approver to decide."""
        with suppress(errors.SandboxError):
            remove = api.RemoveFileRequest(session=self._ref(), request_id=request_id, path=path)
            answer = await self._channel.call("Sandbox/RemoveFile", remove, api.RemoveFileResponse)
            if answer.call.state == pb.CALL_STATE_PENDING:
                cancel = CancelToolCallRequest(id=answer.call.id)
                await self._channel.call("ToolCalls/CancelToolCall", cancel, pb.ToolCall)


def _complete(
    asked: pb.Command, command: str | Sequence[str], timeout: float | None, hosts: str | Sequence[str]
) -> None:
    asked.hosts.extend([hosts] if isinstance(hosts, str) else hosts)
    if isinstance(command, str):
        asked.shell = command
    else:
        asked.argv.extend(command)
    if timeout is not None:
        asked.timeout.FromTimedelta(timedelta(seconds=timeout))


def _can_be_repeated(call: pb.ToolCall) -> bool:
    return call.HasField("error") and _status.from_call(call).retry == "same_id"
