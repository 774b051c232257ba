"""A connection that is dropped at random, and repeats each request until it has an answer."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from random import Random
from typing import Self, TypeVar

import grpc

from harness import PATIENCE
from sandboxd import errors
from sandboxd._status import from_rpc
from sandboxd.v1.admin_pb2_grpc import AdminStub
from sandboxd.v1.sandbox_pb2 import DeleteConversationRequest
from sandboxd.v1.sandbox_pb2_grpc import SandboxStub
from sandboxd.v1.session_pb2 import SessionRef
from sandboxd.v1.tool_calls_pb2_grpc import ToolCallsStub

from .ledger import Ledger
from .sites import Site

T = TypeVar("T")
_OPTIONS = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]


class Stuck(Exception):
    """The daemon does not answer, so the run cannot go on."""


class Line:
    """It goes through a relay, since closing a channel ends its calls politely and may keep its socket."""

    def __init__(self, site: Site, name: str, ledger: Ledger, random: Random, drop_rate: float) -> None:
        self.ledger = ledger
        self.site, self._relay = site, site.directory / f"relay-{name}"
        self._random, self._drop_rate = random, drop_rate
        self._ends: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_unix_server(self._carry, self._relay)
        self._dial()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        await self._hang_up()

    async def ask(self, request: Callable[[], Awaitable[T]], *, insist: bool = False) -> T:
        """A refusal that says `same_id` is tried again twice or, with `insist`, for as long as patience lasts."""
        deadline, refusals = time.monotonic() + PATIENCE, 0
        while time.monotonic() < deadline:
            try:
                return await self._attempt(request, deadline)
            except errors.Unavailable:
                await self._hang_up()
                await asyncio.sleep(0.05)
                self._dial()
            except errors.SandboxError as error:
                self.ledger.counts[f"errors/{error.reason}"] += 1
                # That is how the other nodes say that one is down.
                refusals += not re.search("the conversation's node|the node on ", str(error))
                if (
                    error.retry != "same_id"
                    or isinstance(error, errors.WorkspaceReset)
                    or (refusals > 2 and not insist)
                ):
                    raise
                await asyncio.sleep(0.05)
        raise Stuck(f"{request.__qualname__} had no answer in {PATIENCE} s")

    async def delete(self, session: SessionRef) -> None:
        request = DeleteConversationRequest(org=session.org, conversation=session.conversation, purge=True)
        await self.ask(lambda: self.sandbox.DeleteConversation(request), insist=True)

    async def _attempt(self, request: Callable[[], Awaitable[T]], deadline: float) -> T:
        drops, delay = self._random.random() < self._drop_rate, 10 ** self._random.uniform(-3.5, -0.5)
        timer = asyncio.get_running_loop().call_later(delay, self._drop) if drops else None
        try:
            return await asyncio.wait_for(request(), deadline - time.monotonic())
        except TimeoutError:
            raise errors.Unavailable("no answer") from None
        except grpc.RpcError as error:
            raise from_rpc(error) from None
        finally:
            if timer:
                timer.cancel()

    def _drop(self) -> None:
        self.ledger.counts["faults/dropped connections"] += bool(self._ends)
        self._cut()

    def _cut(self) -> None:
        while self._ends:
            self._ends.pop().transport.abort()

    async def _hang_up(self) -> None:
        await self._channel.close(None)
        self._cut()

    async def _carry(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            self._ends.add(sink)
            with suppress(OSError):
                while (data := await source.read(1 << 16)) and not sink.is_closing():
                    sink.write(data)
            sink.close()
            self._ends.discard(sink)

        with suppress(OSError, asyncio.CancelledError), closing(client):
            answers, server = await self.site.connect(self._random)
            await asyncio.gather(copy(requests, server), copy(answers, client))

    def _dial(self) -> None:
        self._channel = grpc.aio.insecure_channel(f"unix:{self._relay}", _OPTIONS)
        self.sandbox = SandboxStub(self._channel)  # type: ignore[no-untyped-call]
        self.calls = ToolCallsStub(self._channel)  # type: ignore[no-untyped-call]
        self.admin = AdminStub(self._channel)  # type: ignore[no-untyped-call]
