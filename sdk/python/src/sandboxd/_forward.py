"""A local port whose connections lead to a port in the sandbox."""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from typing import Self

from . import errors
from ._calls import Call
from ._channel import Channel, Request
from ._transport import Asyncio, finish
from .v1.call_pb2 import CALL_STATE_FINISHED
from .v1.sandbox_pb2 import ForwardPortRequest, ForwardPortResponse

#: Waits for the end of the call, and then closes the forward.
Watch = Callable[[], Coroutine[None, None, None]]
_CHUNK = 64 << 10
_log = logging.getLogger("sandboxd")


class AsyncForward:
    """From `AsyncSession.forward`. Whoever reaches `address` reaches the server, until this or its call ends.

    It then stops listening. Closing its client closes it.
    """

    def __init__(self, channel: Channel, call: Call, first: ForwardPortRequest, listener: socket.socket) -> None:
        self._channel, self._call = channel, call
        host, port, *_ = listener.getsockname()
        self.address: tuple[str, int] = (host, port)
        kind = _Tasks if isinstance(channel.transport, Asyncio) else _Threads
        self._connections = kind(channel, first, listener, self._close_with_call)
        channel.closers.add(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stops listening, and cancels the call, which closes its connections."""
        await self._connections.stop()
        await self._call.abandon()
        self._channel.closers.discard(self.close)

    async def _close_with_call(self) -> None:
        with suppress(errors.SandboxError):
            await Call.known_as(self._channel, self._call.record).wait_for(CALL_STATE_FINISHED)
        await self.close()


class _Tasks:
    def __init__(self, channel: Channel, first: ForwardPortRequest, listener: socket.socket, watch: Watch) -> None:
        self._channel, self._first = channel, first
        self._server = asyncio.create_task(asyncio.start_server(self._serve, sock=listener))
        self._watching = asyncio.create_task(watch())

    async def stop(self) -> None:
        if self._watching is not asyncio.current_task():
            self._watching.cancel()
        (await self._server).close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def inbound() -> AsyncIterator[ForwardPortRequest]:
            yield self._first
            with suppress(OSError):
                while data := await reader.read(_CHUNK):
                    yield ForwardPortRequest(data=data)

        async def send(data: bytes) -> None:
            writer.write(data)
            await writer.drain()

        try:
            await _carry(self._channel, inbound(), send)
        finally:
            writer.close()


class _Threads:
    def __init__(self, channel: Channel, first: ForwardPortRequest, listener: socket.socket, watch: Watch) -> None:
        self._channel, self._first, self._listener = channel, first, listener
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=lambda: finish(watch()), daemon=True).start()

    async def stop(self) -> None:
        # Closing alone would not wake the thread that accepts.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        def inbound() -> Iterator[ForwardPortRequest]:
            yield self._first
            with suppress(OSError):
                while data := connection.recv(_CHUNK):
                    yield ForwardPortRequest(data=data)

        async def send(data: bytes) -> None:
            connection.sendall(data)

        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            finish(_carry(self._channel, inbound, send))
            connection.shutdown(socket.SHUT_RDWR)


async def _carry(
    channel: Channel, inbound: Request | AsyncIterator[ForwardPortRequest], send: Callable[[bytes], Awaitable[None]]
) -> None:
    """It is no error if the local client hangs up."""
    try:
        async with aclosing(channel.attempt("Sandbox/ForwardPort", inbound, ForwardPortResponse)) as answers:
            with suppress(OSError):
                async for answer in answers:
                    await send(answer.data)
    except errors.SandboxError as error:
        _log.log(
            logging.DEBUG if isinstance(error, errors.Cancelled) else logging.WARNING,
            "a forwarded connection ended: %s",
            error,
        )
