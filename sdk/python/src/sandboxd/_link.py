"""RPCs to one daemon: the token, typed messages, exceptions, and reconnecting."""

import os
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from . import _status, errors
from ._transport import Transport

M = TypeVar("M", bound=Message)
#: One message, or what makes a stream of them anew for each attempt.
Request = Message | Callable[[], Iterator[Message]]


class Link:
    def __init__(self, transport: Transport, token: str | None, reconnect_timeout: float) -> None:
        token = (os.environ.get("SANDBOXD_TOKEN", "") if token is None else token).strip()
        self.transport = transport
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.reconnect_timeout = reconnect_timeout
        self._has_answered = False
        self._is_closed = False

    @property
    def expects_daemon(self) -> bool:
        """A daemon that has never answered is more likely a wrong address than a restart."""
        return self._has_answered and not self._is_closed

    async def close(self) -> None:
        self._is_closed = True
        await self.transport.close()

    async def attempt(self, method: str, request: Request, kind: type[M]) -> AsyncGenerator[M, None]:
        """The responses of one RPC, such as "Sandbox/ReadFile"."""
        if self._is_closed:
            raise _status.unavailable("the client is closed")
        failures: list[Exception] = []
        sent = request.SerializeToString() if isinstance(request, Message) else _serialize(request(), failures)
        try:
            async with aclosing(self.transport.call(f"/sandboxd.v1.{method}", sent, self._metadata)) as responses:
                async for response in responses:
                    self._has_answered = True
                    yield kind.FromString(response)
        except grpc.RpcError as error:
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

    def outage(self) -> "Outage":
        return Outage(self)


class Outage:
    """Paces the attempts of one operation while the daemon is away."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.end()

    def end(self) -> None:
        self._deadline: float | None = None
        self._delay = 0.05

    async def wait_or_raise(self, error: errors.SandboxError) -> None:
        is_stopping = isinstance(error, errors.Interrupted) and error.retry == "same_id" and error.call is None
        is_away = isinstance(error, errors.Unavailable) and self._link.expects_daemon
        self._deadline = self._deadline or time.monotonic() + self._link.reconnect_timeout
        if not (is_stopping or is_away) or time.monotonic() >= self._deadline:
            raise error
        await self._link.transport.sleep(self._delay * random.uniform(0.5, 1))
        self._delay = min(self._delay * 2, 1)


def _serialize(messages: Iterator[Message], failures: list[Exception]) -> Iterator[bytes]:
    """gRPC would swallow an exception. This keeps it and ends the stream early, which the daemon refuses."""
    try:
        for message in messages:
            yield message.SerializeToString()
    except Exception as error:
        failures.append(error)
