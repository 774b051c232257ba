"""Receives a file or a folder, and starts over when the stream breaks."""

import hashlib
import io
from contextlib import aclosing
from functools import partial
from typing import Protocol

from google.protobuf.message import Message

from . import errors
from ._link import Link
from .v1.call_pb2 import CALL_STATE_FINISHED, File
from .v1.sandbox_pb2 import ReadFileResponse


class Sink(Protocol):
    """Where a download goes. Its methods may block."""

    def begin(self, file: File) -> None:
        """Starts an attempt, which sends everything again."""

    def write(self, response: ReadFileResponse) -> None: ...

    def finish(self) -> None: ...


class Memory:
    def __init__(self) -> None:
        self.begin(File())

    def begin(self, file: File) -> None:
        self.content = io.BytesIO()
        self._path = file.path
        self._digest = hashlib.sha256()
        self._expected = ""

    def write(self, response: ReadFileResponse) -> None:
        data = response.data
        self.content.write(data)
        self._digest.update(data)
        self._expected = response.sha256

    def finish(self) -> None:
        if self._expected != self._digest.hexdigest():
            raise damaged(self._path)


def damaged(path: str) -> errors.FileChanged:
    return errors.FileChanged(f"the bytes received of {path!r} are not those that were sent", {"retry": "new_id"})


async def download(link: Link, method: str, request: Message, sink: Sink) -> ReadFileResponse:
    """Fills `sink`, unless the call has to wait. Returns the first response, which has the call."""
    outage = link.outage()
    while True:
        try:
            return await _attempt(link, method, request, sink)
        except errors.SandboxError as error:
            await outage.wait_or_raise(error)


async def _attempt(link: Link, method: str, request: Message, sink: Sink) -> ReadFileResponse:
    offload = link.transport.offload
    first = ReadFileResponse()
    async with aclosing(link.attempt(method, request, ReadFileResponse)) as responses:
        async for response in responses:
            if response.HasField("call"):
                first = response
                if first.call.state == CALL_STATE_FINISHED:
                    await offload(partial(sink.begin, first.call.files[-1] if first.call.files else File()))
            if response.data or response.sha256 or response.parts:
                await offload(partial(sink.write, response))
    if first.call.state == CALL_STATE_FINISHED:
        await offload(sink.finish)
    return first
