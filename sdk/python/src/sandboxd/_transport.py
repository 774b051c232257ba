"""All that differs between the blocking client and the asyncio one.

The rest of the package is coroutines that wait only through a `Transport`. Those of `Blocking` never suspend, so the
blocking client runs the same coroutines in the caller's thread, with no event loop.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, Protocol, TypeVar

import grpc

from ._address import Address

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]
#: Only `Asyncio` takes an asynchronous iterator.
Sent = bytes | Iterator[bytes] | AsyncIterator[bytes]
_CANNOT_AWAIT = "Client cannot await an async function; use AsyncClient, or pass a plain one"


class Transport(Protocol):
    def call(
        self, method: str, request: Sent, metadata: Metadata, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        """The responses of any kind of RPC. Closing the generator cancels it."""

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Does work that blocks, such as writing a file."""

    async def clean_up(self, work: Coroutine[Any, Any, None]) -> None:
        """Does work although the caller is being cancelled."""

    def check_callback(self, function: object) -> None:
        """Raises if it is an async function that cannot be awaited."""

    async def settle(self, result: object) -> Any:
        """What a caller's function has returned, which is awaited if it is a coroutine."""

    def lock(self) -> AbstractAsyncContextManager[None]: ...

    async def close(self) -> None: ...


def finish(work: Awaitable[T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        next(work.__await__())
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a blocking call was suspended")


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Blocking:
    def __init__(self, address: Address) -> None:
        if address.credentials:
            self._channel = grpc.secure_channel(address.target, address.credentials, address.options)
        else:
            self._channel = grpc.insecure_channel(address.target, address.options)

    async def call(
        self, method: str, request: Sent, metadata: Metadata, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        rpc: Any = self._channel.unary_stream if isinstance(request, bytes) else self._channel.stream_stream
        responses = rpc(method)(request, metadata=metadata, timeout=timeout)
        try:
            for response in responses:
                yield response
        finally:
            responses.cancel()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def clean_up(self, work: Coroutine[Any, Any, None]) -> None:
        await work

    def check_callback(self, function: object) -> None:
        if inspect.iscoroutinefunction(function):
            raise TypeError(_CANNOT_AWAIT)

    async def settle(self, result: object) -> Any:
        if isinstance(result, Coroutine):
            result.close()
            raise TypeError(_CANNOT_AWAIT)
        return result

    def lock(self) -> AbstractAsyncContextManager[None]:
        return _ThreadLock()

    async def close(self) -> None:
        self._channel.close()


class Asyncio:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._cleanups: set[asyncio.Task[None]] = set()
        self._calls: set[grpc.aio.Call] = set()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        """Made on first use, since it belongs to the running loop."""
        address = self._address
        if address.credentials:
            return grpc.aio.secure_channel(address.target, address.credentials, address.options)
        return grpc.aio.insecure_channel(address.target, address.options)

    async def call(
        self, method: str, request: Sent, metadata: Metadata, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        rpc: Any = self._channel.unary_stream if isinstance(request, bytes) else self._channel.stream_stream
        sent = self._in_threads(request) if isinstance(request, Iterator) else request
        responses = rpc(method)(sent, metadata=metadata, timeout=timeout)
        self._calls.add(responses)
        try:
            async for response in responses:
                yield response
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # gRPC reports the closing of its channel as if the task had been cancelled.
            raise grpc.aio.AioRpcError(grpc.StatusCode.CANCELLED, grpc.aio.Metadata(), grpc.aio.Metadata()) from None
        finally:
            self._calls.discard(responses)
            responses.cancel()

    async def _in_threads(self, messages: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        while (message := await self.offload(lambda: next(messages, None))) is not None:
            yield message

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def clean_up(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)
        await asyncio.shield(task)

    def check_callback(self, function: object) -> None:
        pass

    async def settle(self, result: object) -> Any:
        return await result if isinstance(result, Coroutine) else result

    def lock(self) -> AbstractAsyncContextManager[None]:
        return asyncio.Lock()

    async def close(self) -> None:
        await asyncio.gather(*self._cleanups)
        # Older versions of grpcio leave streams running when their channel closes.
        for call in list(self._calls):
            call.cancel()
        await self._channel.close()
