"""Receives a file or a folder, and asks for it again when the stream breaks."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from google.protobuf.message import Message

from . import errors
from ._calls import Call
from ._channel import Channel
from ._save import Disk, damaged
from .v1.call_pb2 import CALL_STATE_FINISHED, File, ToolCall
from .v1.sandbox_pb2 import ReadFileResponse


async def download(channel: Channel, method: str, request: Message, sink: Disk) -> ReadFileResponse:
    """Fills `sink`, unless the call has to wait. Returns the first response, which has the call."""
    outage = channel.outage()
    while True:
        try:
            return await _attempt(channel, method, request, sink)
        except errors.SandboxError as error:
            await outage.wait_or_raise(error)


async def chunks(channel: Channel, call: Call, method: str, request: Message) -> AsyncGenerator[bytes, None]:
    """Yields each byte of a file once, and raises in place of ending if they do not have its digest."""
    outage = channel.outage()
    digest, given = hashlib.sha256(), 0
    while True:
        record, received, expected = ToolCall(), 0, ""
        try:
            async with aclosing(channel.attempt(method, request, ReadFileResponse)) as responses:
                async for response in responses:
                    record = response.call if response.HasField("call") else record
                    data, expected = response.data, response.sha256
                    fresh = data[given - received :]
                    received += len(data)
                    if fresh:
                        outage.end()
                        given += len(fresh)
                        digest.update(fresh)
                        yield fresh
        except errors.SandboxError as error:
            await outage.wait_or_raise(error)
            continue
        if call.must_wait(record):
            await call.wait_for(CALL_STATE_FINISHED)
        elif expected == digest.hexdigest():
            return
        else:
            raise damaged(record.path)


async def _attempt(channel: Channel, method: str, request: Message, sink: Disk) -> ReadFileResponse:
    offload = channel.transport.offload
    first = ReadFileResponse()
    async with aclosing(channel.attempt(method, request, ReadFileResponse)) as responses:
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
