"""The blocking API: the asyncio one's own coroutines, over a transport that never suspends."""

import functools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ._client import AsyncClient
from ._command import AsyncCommand
from ._forward import AsyncForward
from ._session import AsyncSession
from ._transport import Blocking, finish
from .v1 import session_pb2
from .v1.call_pb2 import ToolCall

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield finish(anext(items))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return call


def _wrapping(
    method: Callable[Concatenate[Any, P], Awaitable[T]], wrap: Callable[[T], W]
) -> Callable[Concatenate[Any, P], W]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(finish(method(self._inner, *args, **kwargs)))

    return call


def _session(inner: AsyncSession) -> "Session":
    return Session(inner)


class Command:
    """From `Session.start` or `Client.attach`. It has the methods of `AsyncCommand`, and they block."""

    def __init__(self, inner: AsyncCommand) -> None:
        self._inner = inner

    @property
    def id(self) -> str:
        """Keep this to `attach` later."""
        return self._inner.id

    @property
    def call(self) -> ToolCall:
        """Its record, as this handle last saw it."""
        return self._inner.call

    state = _blocking(AsyncCommand.state)
    events = _iterating(AsyncCommand.events)
    output = _iterating(AsyncCommand.output)
    wait = _blocking(AsyncCommand.wait)
    write = _blocking(AsyncCommand.write)
    close_stdin = _blocking(AsyncCommand.close_stdin)
    signal = _blocking(AsyncCommand.signal)
    resize = _blocking(AsyncCommand.resize)
    cancel = _blocking(AsyncCommand.cancel)


class Forward:
    """From `Session.forward`. Threads of its own carry the connections to `address`."""

    def __init__(self, inner: AsyncForward) -> None:
        self._inner = inner
        self.address = inner.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncForward.close)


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
    start = _wrapping(AsyncSession.start, Command)
    stage = _blocking(AsyncSession.stage)
    read = _blocking(AsyncSession.read)
    stream = _iterating(AsyncSession.stream)
    search = _blocking(AsyncSession.search)
    fetch = _blocking(AsyncSession.fetch)
    files = _iterating(AsyncSession.files)
    list_files = _blocking(AsyncSession.list_files)
    move = _blocking(AsyncSession.move)
    remove = _blocking(AsyncSession.remove)
    request_host = _blocking(AsyncSession.request_host)
    forward = _wrapping(AsyncSession.forward, Forward)
    publish = _blocking(AsyncSession.publish)
    artifacts = _iterating(AsyncSession.artifacts)
    read_artifact = _blocking(AsyncSession.read_artifact)
    stream_artifact = _iterating(AsyncSession.stream_artifact)
    fetch_artifact = _blocking(AsyncSession.fetch_artifact)
    download_link = _blocking(AsyncSession.download_link)
    preview_link = _blocking(AsyncSession.preview_link)
    list_functions = _blocking(AsyncSession.list_functions)
    call_tool = _blocking(AsyncSession.call_tool)
    snapshot = _blocking(AsyncSession.snapshot)
    list_snapshots = _blocking(AsyncSession.list_snapshots)
    restore = _blocking(AsyncSession.restore)
    delete_snapshot = _blocking(AsyncSession.delete_snapshot)
    fork = _wrapping(AsyncSession.fork, _session)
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
    open = _wrapping(AsyncClient.open, _session)
    session = _wrapping(AsyncClient.session, _session)
    sessions = _iterating(AsyncClient.sessions)
    reconcile = _blocking(AsyncClient.reconcile)
    attach = _wrapping(AsyncClient.attach, Command)
    calls = _iterating(AsyncClient.calls)
    watch_pending = _iterating(AsyncClient.watch_pending)
    get_call = _blocking(AsyncClient.get_call)
    read_review_file = _blocking(AsyncClient.read_review_file)
    rehearse = _blocking(AsyncClient.rehearse)
    read_rehearsal = _blocking(AsyncClient.read_rehearsal)
    approve = _blocking(AsyncClient.approve)
    reject = _blocking(AsyncClient.reject)
    cancel = _blocking(AsyncClient.cancel)
    grants = _iterating(AsyncClient.grants)
    list_grants = _blocking(AsyncClient.list_grants)
    revoke_grant = _blocking(AsyncClient.revoke_grant)
    links = _iterating(AsyncClient.links)
    revoke_link = _blocking(AsyncClient.revoke_link)
    user_token = _blocking(AsyncClient.user_token)
    user_link = _blocking(AsyncClient.user_link)
