"""A session's functions for files and artifacts."""

import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from . import _upload, errors
from ._calls import Call, get_call
from ._download import chunks, download
from ._save import Disk
from ._session_base import SessionBase
from ._upload import Files
from .v1 import call_pb2 as pb
from .v1 import sandbox_pb2 as api


class FileFunctions(SessionBase):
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
        entries = await self._channel.transport.offload(partial(_upload.collect, files, exclude, gitignore))
        async with self._call(request_id, wait) as call:
            await self._stage(call, call.request_id, entries, follow_links)

    async def read(
        self, path: str, *, offset: int = 0, length: int | None = None, request_id: str | None = None, wait: bool = True
    ) -> bytes:
        """The bytes of a file, or of a range of it."""
        return await _joined(self.stream(path, offset=offset, length=length, request_id=request_id, wait=wait))

    def stream(
        self, path: str, *, offset: int = 0, length: int | None = None, request_id: str | None = None, wait: bool = True
    ) -> AsyncGenerator[bytes, None]:
        """The same, in chunks. They are checked against their digest at the end, which may raise `FileChanged`."""
        return self._stream("ReadFile", api.ReadFileRequest(path=path, offset=offset, length=length), request_id, wait)

    async def search(
        self, pattern: str, *, path: str = ".", glob: str = "", request_id: str | None = None, wait: bool = True
    ) -> str:
        """The lines beneath `path` that match a regular expression, each as PATH:NUMBER:TEXT."""
        request = api.ReadFileRequest(path=path, search=api.Search(pattern=pattern, glob=glob))
        return (await _joined(self._stream("ReadFile", request, request_id, wait))).decode(errors="replace")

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

    def files(
        self, path: str = "", *, recursive: bool = False, request_id: str | None = None, wait: bool = True
    ) -> AsyncGenerator[pb.File, None]:
        """Yields a folder's entries by name."""
        request = api.ListFilesRequest(path=path, recursive=recursive)
        return self._listing("ListFiles", request, api.ListFilesResponse, "files", request_id, wait)

    async def list_files(
        self, path: str = "", *, recursive: bool = False, request_id: str | None = None, wait: bool = True
    ) -> list[pb.File]:
        """The same, as a list."""
        return [file async for file in self.files(path, recursive=recursive, request_id=request_id, wait=wait)]

    async def move(
        self, path: str, destination: str, *, overwrite: bool = False, request_id: str | None = None, wait: bool = True
    ) -> None:
        """Renames a file, link or folder."""
        async with self._call(request_id, wait) as call:
            request = api.MoveFileRequest(
                session=self._ref(), request_id=call.request_id, path=path, destination=destination, overwrite=overwrite
            )
            await call.ask("MoveFile", request, api.MoveFileResponse)

    async def remove(
        self, path: str, *, recursive: bool = False, request_id: str | None = None, wait: bool = True
    ) -> None:
        """Removes a file, link or folder."""
        async with self._call(request_id, wait) as call:
            request = api.RemoveFileRequest(
                session=self._ref(), request_id=call.request_id, path=path, recursive=recursive
            )
            await call.ask("RemoveFile", request, api.RemoveFileResponse)

    async def publish(self, *paths: str, request_id: str | None = None, wait: bool = True) -> list[pb.Artifact]:
        """Releases copies of files and folders as artifacts, which outlive the workspace."""
        async with self._call(request_id, wait) as call:
            request = api.PublishFilesRequest(session=self._ref(), request_id=call.request_id, paths=paths)
            try:
                return [
                    file.artifact
                    for file in (await call.ask("PublishFiles", request, api.PublishFilesResponse)).call.published
                ]
            except errors.PartialPublish as error:
                error.call = await get_call(self._channel, error.metadata["call_id"])
                raise

    def artifacts(self, *, request_id: str | None = None, wait: bool = True) -> AsyncGenerator[pb.Artifact, None]:
        """Yields what the conversation has published, newest first."""
        request = api.ListArtifactsRequest()
        return self._listing("ListArtifacts", request, api.ListArtifactsResponse, "artifacts", request_id, wait)

    async def read_artifact(self, artifact_id: str, *, request_id: str | None = None, wait: bool = True) -> bytes:
        """The bytes that were published."""
        return await _joined(self.stream_artifact(artifact_id, request_id=request_id, wait=wait))

    def stream_artifact(
        self, artifact_id: str, *, request_id: str | None = None, wait: bool = True
    ) -> AsyncGenerator[bytes, None]:
        """The same, in chunks."""
        return self._stream("ReadArtifact", api.ReadArtifactRequest(id=artifact_id), request_id, wait)

    async def fetch_artifact(
        self, artifact_id: str, destination: str | os.PathLike[str], *, request_id: str | None = None, wait: bool = True
    ) -> None:
        """Copies an artifact to a local path, which changes only once all of it has arrived."""
        with closing(Disk(destination)) as sink:
            async with self._call(request_id, wait) as call:
                request = api.ReadArtifactRequest(session=self._ref(), request_id=call.request_id, id=artifact_id)
                await call.answer(partial(download, self._channel, "Sandbox/ReadArtifact", request, sink))

    async def _stage(
        self, call: Call, request_id: str, entries: Sequence[_upload.Entry], follow_links: bool = False
    ) -> None:
        header = api.StageFilesRequest(session=self._ref(), request_id=request_id, follow_links=follow_links)
        messages = partial(_upload.messages, header, entries)
        await call.ask("StageFiles", messages, api.StageFilesResponse)

    async def _read(self, call: Call, request_id: str, request: api.ReadFileRequest, sink: Disk) -> None:
        request.MergeFrom(api.ReadFileRequest(session=self._ref(), request_id=request_id))
        await call.answer(partial(download, self._channel, "Sandbox/ReadFile", request, sink))

    async def _stream(
        self, method: str, request: api.ReadFileRequest | api.ReadArtifactRequest, request_id: str | None, wait: bool
    ) -> AsyncGenerator[bytes, None]:
        async with self._call(request_id, wait) as call:
            request.session.CopyFrom(self._ref())
            request.request_id = call.request_id
            async with aclosing(chunks(self._channel, call, f"Sandbox/{method}", request)) as content:
                async for data in content:
                    yield data

    async def _listing(
        self,
        method: str,
        request: api.ListFilesRequest | api.ListArtifactsRequest,
        kind: type[Any],
        field: str,
        request_id: str | None,
        wait: bool,
    ) -> AsyncGenerator[Any, None]:
        """Each page is a call of its own."""
        async with self._call(request_id, wait) as call:
            request.session.CopyFrom(self._ref())
            request.request_id = call.request_id
            while True:
                page = await call.ask(method, request, kind)
                for item in getattr(page, field):
                    yield item
                if not page.next_page_token:
                    return
                request.page_token, request.request_id = page.next_page_token, call.derived_id(page.next_page_token)


async def _joined(content: AsyncGenerator[bytes, None]) -> bytes:
    async with aclosing(content):
        return b"".join([data async for data in content])
