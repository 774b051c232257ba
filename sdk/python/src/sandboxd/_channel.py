"""RPCs to one daemon: the token, typed messages, exceptions, and reconnecting."""

import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from . import _status, errors
from ._transport import Sent, Transport

M = TypeVar("M", bound=Message)
#: One message, or what makes a stream of them anew for each attempt.
Request = Message | Callable[[], Iterator[Message]]


class Channel:
    def __init__(self, transport: Transport, token: str | None, reconnect_timeout: float) -> None:
        token = (os.environ.get("SANDBOXD_TOKEN", "") if token is None else token).strip()
        self.transport = transport
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.reconnect_timeout = reconnect_timeout
        self._has_answered = False
        self._is_closed = False
        #: What must be closed while the connection still works.
        self.closers: set[Callable[[], Awaitable[None]]] = set()

    @property
    def expects_daemon(self) -> bool:
        """A daemon that has never answered is more likely a wrong address than a restart."""
        return self._has_answered and not self._is_closed

    async def close(self) -> None:
        for close in list(self.closers):
            await close()
        self._is_closed = True
        await self.transport.close()

    async def attempt(
        self, method: str, request: Request | AsyncIterator[Message], kind: type[M], timeout: float | None = None
    ) -> AsyncGenerator[M, None]:
        """The responses of one RPC, such as "Sandbox/ReadFile"."""
        if self._is_closed:
            raise _status.unavailable("the client is closed")
        failures: list[Exception] = []
        sent: Sent
        if isinstance(request, Message):
            sent = request.SerializeToString()
        elif isinstance(request, AsyncIterator):
            sent = (message.SerializeToString() async for message in request)
        else:
            sent = _serialize(request(), failures)
        try:
            async with aclosing(
                self.transport.call(f"/sandboxd.v1.{method}", sent, self._metadata, timeout)
            ) as responses:
                async for response in responses:
                    self._has_answered = True
                    yield kind.FromString(response)
        except grpc.RpcError as error:
            if timeout is not None and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError("the time to wait is over") from None
            raise (failures[0] if failures else _status.from_rpc(error)) from None

    async def call(self, method: str, request: Request, kind: type[M]) -> M:
        """The response of an RPC that has one, and that is safe to repeat."""
        [response] = await self.collect(method, request, kind)
        return response

    async def collect(self, method: str, request: Request, kind: type[M]) -> list[M]:
        """All the responses of an RPC that is safe to repeat."""
        outage = self.outage()
        while True:
            try:
                return [response async for response in self.attempt(method, request, kind)]
            except errors.SandboxError as error:
                await outage.wait_or_raise(error)

    async def listing(self, method: str, request: Any, kind: type[Any], field: str) -> AsyncGenerator[Any, None]:
        """The items in `field` of every page. A page is asked for once the one before has been used up."""
        while True:
            page = await self.call(method, request, kind)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def outage(self) -> "Outage":
        return Outage(self)


class Outage:
    """Paces the attempts of one operation while the daemon is away."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.end()

    def end(self) -> None:
        self._deadline: float | None = None
        self._delay = 0.05

    async def wait_or_raise(self, error: errors.SandboxError) -> None:
        is_stopping = isinstance(error, errors.Interrupted) and error.retry == "same_id" and error.call is None
        is_away = isinstance(error, errors.Unavailable) and self._channel.expects_daemon
        self._deadline = self._deadline or time.monotonic() + self._channel.reconnect_timeout
        if not (is_stopping or is_away) or time.monotonic() >= self._deadline:
            raise error
        await self._channel.transport.sleep(self._delay * random.uniform(0.5, 1))
        self._delay = min(self._delay * 2, 1)


def _serialize(messages: Iterator[Message], failures: list[Exception]) -> Iterator[bytes]:
    """gRPC would swallow an exception. This keeps it and ends the stream early, which the daemon refuses."""
    try:
        for message in messages:
            yield message.SerializeToString()
    except Exception as error:
        failures.append(error)
