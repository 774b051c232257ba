"""The bytes of files, on their way in and out."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import IO

from google.protobuf.message import Message

from . import errors
from ._link import Link
from .v1.call_pb2 import FILE_KIND_DIRECTORY, FILE_KIND_SYMLINK
from .v1.sandbox_pb2 import FilePart, ReadFileResponse, StageFilesRequest
from .v1.session_pb2 import SessionRef

Files = Mapping[str, bytes | str | os.PathLike[str]]
_CHUNK = 1 << 20


def upload(session: SessionRef, request_id: str, files: Files) -> Iterator[StageFilesRequest]:
    message, size = StageFilesRequest(session=session, request_id=request_id), 0
    for path, source in files.items():
        for part in _parts(path, source):
            if size >= _CHUNK:
                yield message
                message, size = StageFilesRequest(), 0
            message.parts.append(part)
            size += part.ByteSize()
    message.complete = True
    yield message


def _parts(path: str, source: bytes | str | os.PathLike[str]) -> Iterator[FilePart]:
    if not path:
        # The API would take it for more data of the file before.
        raise ValueError("a path to stage is empty")
    if isinstance(source, os.PathLike):
        yield from _local_parts(path, Path(source))
        return
    data = source.encode() if isinstance(source, str) else source
    yield FilePart(path=path)
    for start in range(0, len(data), _CHUNK):
        yield FilePart(data=data[start : start + _CHUNK])


def _local_parts(path: str, source: Path) -> Iterator[FilePart]:
    mode = source.stat().st_mode
    if stat.S_ISREG(mode):
        yield FilePart(path=path, mode=mode & 0o777)
        with source.open("rb") as file:
            while data := file.read(_CHUNK):
                yield FilePart(data=data)
    elif stat.S_ISDIR(mode):
        yield FilePart(path=path, kind=FILE_KIND_DIRECTORY)
        for child in sorted(source.iterdir()):
            inside = f"{path.rstrip('/')}/{child.name}"
            if child.is_symlink():
                yield FilePart(path=inside, kind=FILE_KIND_SYMLINK, link_target=os.readlink(child))
            else:
                yield from _local_parts(inside, child)
    else:
        raise ValueError(f"{source} is neither a regular file nor a folder")


async def download(link: Link, method: str, request: Message, sink: IO[bytes]) -> ReadFileResponse:
    """Fills `sink`, starting over after a broken stream. Returns the first response, which has the call."""
    outage = link.outage()
    while True:
        sink.seek(0)
        sink.truncate()
        first, digest, expected = ReadFileResponse(), hashlib.sha256(), ""
        try:
            async with aclosing(link.attempt(method, request, ReadFileResponse)) as responses:
                async for response in responses:
                    if response.HasField("call"):
                        first = response
                    if data := response.data:
                        digest.update(data)
                        await link.transport.offload(partial(sink.write, data))
                    expected = response.sha256
        except errors.SandboxError as error:
            await outage.wait_or_raise(error)
            continue
        if expected and expected != digest.hexdigest():
            raise errors.FileChanged("the bytes received are not those that were sent", {"retry": "new_id"})
        return first
