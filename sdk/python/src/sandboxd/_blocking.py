"""The blocking API: the asyncio one's own coroutines, over a transport that never suspends."""

import functools
import os
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ._client import AsyncClient
from ._session import AsyncSession
from ._transport import Blocking
from .v1 import session_pb2
from .v1.call_pb2 import ToolCall

P = ParamSpec("P")
T = TypeVar("T")


def _finish(work: Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a blocking call was suspended")


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(self._inner, *args, **kwargs))

    return call


def _opening(method: Callable[Concatenate[Any, P], AsyncSession]) -> Callable[Concatenate[Any, P], "Session"]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> "Session":
        return Session(method(self, *args, **kwargs))

    return call


class Session:
    """A conversation's sandbox, from `Client.open`. It has the methods of `AsyncSession`, and they block."""

    def __init__(self, inner: AsyncSession) -> None:
        self._inner = inner

    @property
    def info(self) -> session_pb2.Session:
        """The session as it was when opened, reset or restored, with its profile and limits."""
        return self._inner.info

    @property
    def generation(self) -> int:
        """The generation of the workspace that requests rely on."""
        return self._inner.generation

    run = _blocking(AsyncSession.run)
    stage = _blocking(AsyncSession.stage)
    read = _blocking(AsyncSession.read)
    fetch = _blocking(AsyncSession.fetch)
    list_files = _blocking(AsyncSession.list_files)
    move = _blocking(AsyncSession.move)
    remove = _blocking(AsyncSession.remove)
    request_host = _blocking(AsyncSession.request_host)
    publish = _blocking(AsyncSession.publish)
    read_artifact = _blocking(AsyncSession.read_artifact)
    snapshot = _blocking(AsyncSession.snapshot)
    list_snapshots = _blocking(AsyncSession.list_snapshots)
    restore = _blocking(AsyncSession.restore)
    delete_snapshot = _blocking(AsyncSession.delete_snapshot)
    fork = _opening(_blocking(AsyncSession.fork))
    reset = _blocking(AsyncSession.reset)
    delete = _blocking(AsyncSession.delete)


class _Inner(AsyncClient):
    _transport = Blocking


class Client:
    """A connection that threads may share. It has the arguments and methods of `AsyncClient`, and they block."""

    def __init__(
        self,
        addr: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        reconnect_timeout: float = 60,
    ) -> None:
        self._inner = _Inner(addr, token=token, ca=ca, reconnect_timeout=reconnect_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    open = _opening(_blocking(AsyncClient.open))
    get_call = _blocking(AsyncClient.get_call)
    read_review_file = _blocking(AsyncClient.read_review_file)
    rehearse = _blocking(AsyncClient.rehearse)
    read_rehearsal = _blocking(AsyncClient.read_rehearsal)
    approve = _blocking(AsyncClient.approve)
    reject = _blocking(AsyncClient.reject)
    cancel = _blocking(AsyncClient.cancel)
    list_grants = _blocking(AsyncClient.list_grants)
    revoke_grant = _blocking(AsyncClient.revoke_grant)
    user_token = _blocking(AsyncClient.user_token)
    user_link = _blocking(AsyncClient.user_link)

    def watch_pending(
        self, *, org: str = "", conversation: str = "", all_files: bool = True, settled: bool = False
    ) -> Generator[ToolCall, None, None]:
        """Yields each call that awaits a decision, with all its files, and again if its review changes."""
        calls = self._inner.watch_pending(org=org, conversation=conversation, all_files=all_files, settled=settled)
        try:
            while True:
                yield _finish(anext(calls))
        finally:
            _finish(calls.aclose())
