"""The functions that an agent calls in its workspace."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing, suppress
from datetime import timedelta
from functools import partial
from typing import Literal

from . import _status, _upload, errors
from ._calls import Call, get_call
from ._download import Memory, Sink, download
from ._link import Link
from ._result import Result
from ._save import Disk
from ._upload import Files
from .v1 import call_pb2 as pb
from .v1 import sandbox_pb2 as api
from .v1 import session_pb2
from .v1.tool_calls_pb2 import CancelToolCallRequest

# With the largest command, this still fits in a request.
_MAX_INLINE_STDIN = 2 << 20
_RAN_TO_AN_END = (pb.OUTCOME_EXITED, pb.OUTCOME_SIGNALED, pb.OUTCOME_TIMED_OUT, pb.OUTCOME_OUT_OF_MEMORY)


class AsyncSession:
    """A conversation's sandbox, from `AsyncClient.open`.

    A method that needs approval waits for it, or with `wait=False` raises `ApprovalPending`. One that is given the
    `request_id` of an earlier request gets that request's result, and does not act again.
    """

    def __init__(self, link: Link, info: session_pb2.Session, generation: int) -> None:
        self._link = link
        self._info = info
        self._generation = generation

    @property
    def info(self) -> session_pb2.Session:
        """The session as it was when opened, reset or restored, with its profile and limits."""
        return self._info

    @property
    def generation(self) -> int:
        """The generation of the workspace that requests rely on."""
        return self._generation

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
        on_output: Callable[[Literal["stdout", "stderr"], bytes], object] | None = None,
        request_id: str | None = None,
        wait: bool = True,
    ) -> Result:
        """Runs a shell line or an argv. An exit code, a signal, a timeout and lack of memory are all results.

        With `hosts` it needs approval, and those hosts are open to the session while its processes live.
        """
        asked = pb.Command(cwd=cwd, env=env, reason=reason, as_root=as_root, list_changes=list_changes)
        asked.hosts.extend([hosts] if isinstance(hosts, str) else hosts)
        if isinstance(command, str):
            asked.shell = command
        else:
            asked.argv.extend(command)
        if timeout is not None:
            asked.timeout.FromTimedelta(timedelta(seconds=timeout))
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
            async with aclosing(call.follow(start)) as chunks:
                async for chunk in chunks:
                    output.append(chunk)
                    if on_output:
                        on_output("stdout" if chunk.stream == pb.OUTPUT_STREAM_STDOUT else "stderr", chunk.data)
            error = None if call.record.outcome in _RAN_TO_AN_END else _status.from_call(call.record)
            # A job that is left running may still read it, and removing it would need approval.
            if asked.stdin_path and not (error and error.retry == "same_id") and not call.record.result.left_running:
                await self._remove_unless_it_waits(call.derived_id("remove"), asked.stdin_path)
            result = Result(call.record, output)
            if error:
                error.result = result if error.started else None
                raise error
            return result

    async def stage(
        self,
        files: Files,
        *,
        exclude: str | Iterable[str] = (),
        gitignore: bool = False,
        follow_links: bool = False,
        request_id: str | None = None,
        wait: bool = True,
    ) -> None:
        """Copies files in. Each key is a workspace path; its value is the content, or a local file or folder's Path.

        A folder goes without what matches `exclude`, patterns as in .gitignore, and with `gitignore` without what git
        ignores. With `follow_links`, a file whose workspace path is a link is written to the link's target.
        """
        entries = await self._link.transport.offload(partial(_upload.collect, files, exclude, gitignore))
        async with self._call(request_id, wait) as call:
            await self._stage(call, call.request_id, entries, follow_links)

    async def read(
        self, path: str, *, offset: int = 0, length: int | None = None, request_id: str | None = None, wait: bool = True
    ) -> bytes:
        """The bytes of a file, or of a range of it."""
        sink = Memory()
        async with self._call(request_id, wait) as call:
            await self._read(call, call.request_id, api.ReadFileRequest(path=path, offset=offset, length=length), sink)
        return sink.content.getvalue()

    async def fetch(
        self,
        path: str,
        destination: str | os.PathLike[str],
        *,
        recursive: bool = False,
        request_id: str | None = None,
        wait: bool = True,
    ) -> None:
        """Copies a file out to a local path, which changes only once all of it has arrived.

        With `recursive`, `path` may be a folder. All that it holds goes into `destination`, as one call.
        """
        with closing(Disk(destination)) as sink:
            async with self._call(request_id, wait) as call:
                try:
                    await self._read(call, call.request_id, api.ReadFileRequest(path=path, recursive=recursive), sink)
                except errors.FunctionDisabled as refusal:
                    if not recursive:
                        raise
                    # An agent that may not list files can still read one.
                    try:
                        await self._read(call, call.derived_id("one file"), api.ReadFileRequest(path=path), sink)
                    except errors.IsADirectory:
                        raise refusal from None

    async def list_files(
        self, path: str = "", *, recursive: bool = False, request_id: str | None = None, wait: bool = True
    ) -> list[pb.File]:
        """A folder's entries by name, from all pages."""
        files: list[pb.File] = []
        async with self._call(request_id, wait) as call:
            request = api.ListFilesRequest(
                session=self._ref(), request_id=call.request_id, path=path, recursive=recursive
            )
            while True:
                page = await call.answer(partial(self._link.call, "Sandbox/ListFiles", request, api.ListFilesResponse))
                files.extend(page.files)
                if not page.next_page_token:
                    return files
                request.page_token, request.request_id = page.next_page_token, call.derived_id(page.next_page_token)

    async def move(
        self, path: str, destination: str, *, overwrite: bool = False, request_id: str | None = None, wait: bool = True
    ) -> None:
        """Renames a file, link or folder."""
        async with self._call(request_id, wait) as call:
            request = api.MoveFileRequest(
                session=self._ref(), request_id=call.request_id, path=path, destination=destination, overwrite=overwrite
            )
            await call.answer(partial(self._link.call, "Sandbox/MoveFile", request, api.MoveFileResponse))

    async def remove(
        self, path: str, *, recursive: bool = False, request_id: str | None = None, wait: bool = True
    ) -> None:
        """Removes a file, link or folder."""
        async with self._call(request_id, wait) as call:
            request = api.RemoveFileRequest(
                session=self._ref(), request_id=call.request_id, path=path, recursive=recursive
            )
            await call.answer(partial(self._link.call, "Sandbox/RemoveFile", request, api.RemoveFileResponse))

    async def request_host(
        self, host: str, reason: str = "", *, request_id: str | None = None, wait: bool = True
    ) -> pb.Grant:
        """Asks an approver to open `HOST`, `HOST:PORT` or a preset to the conversation. The grant says until when."""
        async with self._call(request_id, wait) as call:
            request = api.RequestHostRequest(session=self._ref(), request_id=call.request_id, host=host, reason=reason)
            send = partial(self._link.call, "Sandbox/RequestHost", request, api.RequestHostResponse)
            grant: pb.Grant = (await call.answer(send)).call.decision.grants[-1]
            return grant

    async def publish(self, *paths: str, request_id: str | None = None, wait: bool = True) -> list[pb.Artifact]:
        """Releases copies of files and folders as artifacts, which outlive the workspace."""
        async with self._call(request_id, wait) as call:
            request = api.PublishFilesRequest(session=self._ref(), request_id=call.request_id, paths=paths)
            send = partial(self._link.call, "Sandbox/PublishFiles", request, api.PublishFilesResponse)
            try:
                return [file.artifact for file in (await call.answer(send)).call.published]
            except errors.PartialPublish as error:
                error.call = await get_call(self._link, error.metadata["call_id"])
                raise

    async def read_artifact(self, artifact_id: str, *, request_id: str | None = None, wait: bool = True) -> bytes:
        """The bytes that were published."""
        sink = Memory()
        async with self._call(request_id, wait) as call:
            request = api.ReadArtifactRequest(session=self._ref(), request_id=call.request_id, id=artifact_id)
            await call.answer(partial(download, self._link, "Sandbox/ReadArtifact", request, sink))
        return sink.content.getvalue()

    async def snapshot(self, name: str = "", *, request_id: str | None = None, wait: bool = True) -> pb.Snapshot:
        """Saves all of the workspace's files as they are now. Without a name, the snapshot gets the next number."""
        async with self._call(request_id, wait) as call:
            request = api.CreateSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            send = partial(self._link.call, "Sandbox/CreateSnapshot", request, api.CreateSnapshotResponse)
            snapshot: pb.Snapshot = (await call.answer(send)).call.snapshots[0]
            return snapshot

    async def list_snapshots(self, *, request_id: str | None = None, wait: bool = True) -> list[pb.Snapshot]:
        """The conversation's snapshots, oldest first."""
        async with self._call(request_id, wait) as call:
            request = api.ListSnapshotsRequest(session=self._ref(), request_id=call.request_id)
            send = partial(self._link.call, "Sandbox/ListSnapshots", request, api.ListSnapshotsResponse)
            return list((await call.answer(send)).call.snapshots)

    async def restore(self, name: str, *, request_id: str | None = None, wait: bool = True) -> None:
        """Stops every process, and replaces the workspace's files with a snapshot's."""
        async with self._call(request_id, wait) as call:
            request = api.RestoreSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            send = partial(self._link.call, "Sandbox/RestoreSnapshot", request, api.RestoreSnapshotResponse)
            self._info = (await call.answer(send)).session
            self._generation = self._info.generation

    async def delete_snapshot(self, name: str, *, request_id: str | None = None, wait: bool = True) -> None:
        """Deletes a snapshot."""
        async with self._call(request_id, wait) as call:
            request = api.DeleteSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            await call.answer(partial(self._link.call, "Sandbox/DeleteSnapshot", request, api.DeleteSnapshotResponse))

    async def fork(
        self, conversation: str, *, snapshot: str = "", request_id: str | None = None, wait: bool = True
    ) -> "AsyncSession":
        """Makes a new conversation whose workspace starts as a copy of this one, or of one of its snapshots."""
        async with self._call(request_id, wait) as call:
            request = api.ForkSessionRequest(
                session=self._ref(), request_id=call.request_id, new_conversation=conversation, snapshot=snapshot
            )
            await call.answer(partial(self._link.call, "Sandbox/ForkSession", request, api.ForkSessionResponse))
        named = api.GetSessionRequest(org=self._info.org, conversation=conversation)
        info = await self._link.call("Sandbox/GetSession", named, session_pb2.Session)
        return AsyncSession(self._link, info, info.generation)

    async def reset(self, *, request_id: str | None = None, wait: bool = True) -> None:
        """Stops every process and empties the workspace."""
        async with self._call(request_id, wait) as call:
            request = api.ResetWorkspaceRequest(session=self._ref(), request_id=call.request_id)
            send = partial(self._link.call, "Sandbox/ResetWorkspace", request, api.ResetWorkspaceResponse)
            self._info = (await call.answer(send)).session
            self._generation = self._info.generation

    async def delete(self, *, purge: bool = False) -> None:
        """Erases the session; its conversation's id is refused from then on. `purge` erases calls and artifacts too."""
        request = api.DeleteConversationRequest(org=self._info.org, conversation=self._info.conversation, purge=purge)
        await self._link.call("Sandbox/DeleteConversation", request, api.DeleteConversationResponse)

    def _ref(self) -> session_pb2.SessionRef:
        info = self._info
        return session_pb2.SessionRef(org=info.org, conversation=info.conversation, generation=self._generation)

    @asynccontextmanager
    async def _call(self, request_id: str | None, wait: bool) -> AsyncIterator[Call]:
        call = Call(self._link, request_id, wait)
        try:
            yield call
        except errors.SandboxError as error:
            error.request_id = call.request_id
            if isinstance(error, errors.WorkspaceReset):
                self._generation = int(error.metadata["generation"])
            raise
        except BaseException:
            # Only a caller who chose the id can come back for the call.
            if not request_id:
                await self._link.transport.clean_up(call.abandon())
            raise

    async def _remove_unless_it_waits(self, request_id: str, path: str) -> None:
        """Cleans up, and leaves no call for an approver to decide."""
        with suppress(errors.SandboxError):
            remove = api.RemoveFileRequest(session=self._ref(), request_id=request_id, path=path)
            answer = await self._link.call("Sandbox/RemoveFile", remove, api.RemoveFileResponse)
            if answer.call.state == pb.CALL_STATE_PENDING:
                cancel = CancelToolCallRequest(id=answer.call.id)
                await self._link.call("ToolCalls/CancelToolCall", cancel, pb.ToolCall)

    async def _stage(
        self, call: Call, request_id: str, entries: Sequence[_upload.Entry], follow_links: bool = False
    ) -> None:
        header = api.StageFilesRequest(session=self._ref(), request_id=request_id, follow_links=follow_links)
        messages = partial(_upload.messages, header, entries)
        await call.answer(partial(self._link.call, "Sandbox/StageFiles", messages, api.StageFilesResponse))

    async def _read(self, call: Call, request_id: str, request: api.ReadFileRequest, sink: Sink) -> None:
        request.MergeFrom(api.ReadFileRequest(session=self._ref(), request_id=request_id))
        await call.answer(partial(download, self._link, "Sandbox/ReadFile", request, sink))
