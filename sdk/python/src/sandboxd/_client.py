"""A connection to the daemon: opening sessions, deciding calls, and letting users decide their own."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from typing import ClassVar, Literal, Self

from . import _address, _status, errors
from ._calls import get_call
from ._channel import Channel
from ._command import AsyncCommand, State
from ._session import AsyncSession
from ._transport import Asyncio, Blocking
from .v1 import admin_pb2 as admin
from .v1 import sandbox_pb2 as sandbox
from .v1 import tool_calls_pb2 as api
from .v1.call_pb2 import CALL_STATE_PENDING, Grant, Link, ToolCall
from .v1.session_pb2 import AgentReport, Session

_IDS_PER_MESSAGE = 10_000


class AsyncClient:
    """A connection for asyncio, to be used in one event loop.

    `addr`, `token` and `ca` default to SANDBOXD_ADDR, SANDBOXD_TOKEN and SANDBOXD_CA. An operation that loses the
    daemon tries again for `reconnect_timeout` seconds.
    """

    _transport: ClassVar[type[Asyncio | Blocking]] = Asyncio

    def __init__(
        self,
        addr: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        reconnect_timeout: float = 60,
    ) -> None:
        self._channel = Channel(self._transport(_address.resolve(addr, ca)), token, reconnect_timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection and its forwards. Sessions and their commands live on."""
        await self._channel.close()

    async def open(
        self,
        conversation: str,
        *,
        org: str = "",
        user: str = "",
        agent: str = "",
        profile: str = "",
        scope: str = "",
        agent_report: AgentReport | None = None,
        generation: int | None = None,
    ) -> AsyncSession:
        """Gets or creates the conversation's session.

        With the `generation` of an earlier `Session`, the first call raises `WorkspaceReset` if files were lost since.
        """
        request = sandbox.OpenSessionRequest(
            org=org,
            conversation=conversation,
            user=user,
            agent=agent,
            profile=profile,
            scope=scope,
            agent_report=agent_report,
        )
        info = await self._channel.call("Sandbox/OpenSession", request, Session)
        return AsyncSession(self._channel, info, generation or info.generation)

    async def session(self, conversation: str, *, org: str = "") -> AsyncSession:
        """A session that exists already, whoever its user is. Of a deleted one, only the artifacts can be read."""
        request = sandbox.GetSessionRequest(org=org, conversation=conversation)
        try:
            info = await self._channel.call("Sandbox/GetSession", request, Session)
        except errors.ConversationDeleted:
            info = Session(org=org, conversation=conversation)
        return AsyncSession(self._channel, info, info.generation)

    def sessions(
        self, *, org: str = "", user: str = "", state: Literal["live", "suspended", "retired"] | None = None
    ) -> AsyncGenerator[Session, None]:
        """Yields the records of sessions, newest first."""
        request = sandbox.ListSessionsRequest(org=org, user=user, state=state and f"SESSION_STATE_{state.upper()}")
        return self._channel.listing("Sandbox/ListSessions", request, sandbox.ListSessionsResponse, "sessions")

    async def reconcile(
        self,
        list_live: Callable[[], Iterable[str] | AsyncIterable[str] | Awaitable[Iterable[str]]],
        *,
        org: str = "",
        scope: str = "",
        dry_run: bool = False,
        allow_empty: bool = False,
    ) -> sandbox.ReconcileResponse:
        """Retires the sessions whose conversations `list_live` does not give, and restores those that it does.

        It is called after the daemon's clock has been read, so that a conversation which starts meanwhile is kept.
        """
        if not callable(list_live):
            raise TypeError("pass a function that lists the live conversations; a list would be out of date already")
        clock = sandbox.ListSessionsRequest(org=org, page_size=1)
        as_of = (await self._channel.call("Sandbox/ListSessions", clock, sandbox.ListSessionsResponse)).server_time
        listed = await self._channel.transport.settle(list_live())
        live = [it async for it in listed] if isinstance(listed, AsyncIterable) else list(listed)
        # Anything else would match no conversation, and so retire them all.
        if isinstance(listed, str) or not all(isinstance(it, str) for it in live):
            raise TypeError("list_live must give the conversations' ids, each as a string")

        def messages() -> Iterator[sandbox.ReconcileRequest]:
            yield sandbox.ReconcileRequest(org=org, scope=scope, as_of=as_of, dry_run=dry_run, allow_empty=allow_empty)
            for start in range(0, len(live), _IDS_PER_MESSAGE):
                yield sandbox.ReconcileRequest(live_conversations=live[start : start + _IDS_PER_MESSAGE])
            yield sandbox.ReconcileRequest(complete=True)

        return await self._channel.call("Sandbox/Reconcile", messages, sandbox.ReconcileResponse)

    async def attach(self, call_id: str) -> AsyncCommand:
        """The handle of a command in any state, whichever process asked for it."""
        call = await self.get_call(call_id, all_files=False)
        if not call.HasField("command"):
            raise ValueError(f"{call_id} is a call of {call.function}; repeat its request with its request_id")
        return AsyncCommand(self._channel, call)

    def calls(
        self,
        *,
        org: str = "",
        conversation: str = "",
        user: str = "",
        agent: str = "",
        function: str = "",
        state: State | None = None,
        outcome: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncGenerator[ToolCall, None]:
        """Yields the records of calls, newest first, without their files. An `outcome` is such as "timed_out"."""
        request = api.ListToolCallsRequest(
            org=org,
            conversation=conversation,
            user=user,
            agent=agent,
            function=function,
            state=state and f"CALL_STATE_{state.upper()}",
            outcome=f"OUTCOME_{outcome.upper()}" if outcome else None,
            # protobuf would take a time that has no zone for UTC, and not for local time.
            since=since and since.astimezone(),
            until=until and until.astimezone(),
        )
        return self._channel.listing("ToolCalls/ListToolCalls", request, api.ListToolCallsResponse, "calls")

    async def watch_pending(
        self, *, org: str = "", conversation: str = "", all_files: bool = True, settled: bool = False
    ) -> AsyncGenerator[ToolCall, None]:
        """Yields each call that awaits a decision, and again if its review changes. See `get_call` for `all_files`.

        With `settled`, it also yields each of those once it has stopped waiting. A runtime gets only its own calls.
        """
        shown: dict[str, str] = {}
        while True:
            # The stream may stay silent, so another RPC has to show that the daemon is there.
            probe = api.ListToolCallsRequest(org=org, page_size=1)
            await self._channel.call("ToolCalls/ListToolCalls", probe, api.ListToolCallsResponse)
            request = api.WatchPendingRequest(org=org, conversation=conversation, known_ids=shown if settled else ())
            changes = self._channel.attempt("ToolCalls/WatchPending", request, ToolCall)
            try:
                async with aclosing(changes):
                    async for change in changes:
                        if change.state != CALL_STATE_PENDING:
                            if shown.pop(change.id, None) and settled:
                                yield change
                        elif shown.get(change.id) != change.review.digest:
                            with suppress(errors.CallNotFound):
                                call = await self.get_call(change.id, all_files=all_files)
                                if call.state == CALL_STATE_PENDING and shown.get(call.id) != call.review.digest:
                                    shown[call.id] = call.review.digest
                                    yield call
                raise _status.unavailable("the stream ended")
            except errors.SandboxError as error:
                await self._channel.outage().wait_or_raise(error)

    async def get_call(self, call_id: str, *, all_files: bool = True) -> ToolCall:
        """A call's record. Without `all_files`, a command lacks the staged files that an earlier approval covered."""
        return await get_call(self._channel, call_id, all_files)

    async def read_review_file(self, call: ToolCall, path: str = "") -> bytes:
        """One of the files of an unfinished call's review or, without a path, its stdin."""
        request = api.ReadReviewFileRequest(id=call.id, path=path)
        parts = await self._channel.collect("ToolCalls/ReadReviewFile", request, api.ReadReviewFileResponse)
        return b"".join(part.data for part in parts)

    async def rehearse(self, call: ToolCall) -> ToolCall:
        """Runs a pending command in a throwaway sandbox. Approve the call that this returns, which has `rehearsal`."""
        request = api.RehearseToolCallRequest(id=call.id)
        return await self._channel.call("ToolCalls/RehearseToolCall", request, ToolCall)

    async def read_rehearsal(self, call: ToolCall, part: Literal["stdout", "stderr", "diff"]) -> bytes:
        """What a pending call's rehearsal printed, or a line for each change with the diffs of text files."""
        request = api.ReadReviewFileRequest(id=call.id, rehearsal_part=f"REHEARSAL_PART_{part.upper()}")
        pieces = await self._channel.collect("ToolCalls/ReadReviewFile", request, api.ReadReviewFileResponse)
        return b"".join(piece.data for piece in pieces)

    async def approve(
        self,
        call: ToolCall,
        *,
        grants: str | Sequence[str] = (),
        duration: float | None = None,
        snapshot_first: bool = False,
    ) -> ToolCall:
        """Approves exactly the review in `call`. If that is no longer the present one, raises `ReviewChanged`.

        Each of `grants` is "prefix:WORDS", "commands" or "edits". They, or a requested host, last `duration` seconds.
        With `snapshot_first`, the snapshot that `decision.snapshot` names is taken just before the call acts.
        """
        request = api.ApproveToolCallRequest(id=call.id, digest=call.review.digest, snapshot_first=snapshot_first)
        request.grants.extend([grants] if isinstance(grants, str) else grants)
        if duration is not None:
            request.grant_duration.FromTimedelta(timedelta(seconds=duration))
        return await self._channel.call("ToolCalls/ApproveToolCall", request, ToolCall)

    async def reject(self, call: ToolCall, reason: str) -> ToolCall:
        """Rejects a pending call. The reason reaches the agent."""
        request = api.RejectToolCallRequest(id=call.id, reason=reason)
        return await self._channel.call("ToolCalls/RejectToolCall", request, ToolCall)

    async def cancel(self, call: ToolCall) -> ToolCall:
        """Ends a call, and kills all that it started."""
        return await self._channel.call("ToolCalls/CancelToolCall", api.CancelToolCallRequest(id=call.id), ToolCall)

    def grants(self, *, org: str = "", conversation: str = "") -> AsyncGenerator[Grant, None]:
        """Yields the grants that are in force, newest first."""
        request = api.ListGrantsRequest(org=org, conversation=conversation)
        return self._channel.listing("ToolCalls/ListGrants", request, api.ListGrantsResponse, "grants")

    async def list_grants(self, *, org: str = "", conversation: str = "") -> list[Grant]:
        """The same, as a list."""
        return [grant async for grant in self.grants(org=org, conversation=conversation)]

    async def revoke_grant(self, grant_id: str) -> Grant:
        """Ends a grant, and closes the connections to its host."""
        return await self._channel.call("ToolCalls/RevokeGrant", api.RevokeGrantRequest(id=grant_id), Grant)

    def links(self, *, org: str = "", conversation: str = "") -> AsyncGenerator[Link, None]:
        """Yields the download and preview links that are in force, newest first, without their URLs."""
        request = api.ListLinksRequest(org=org, conversation=conversation)
        return self._channel.listing("ToolCalls/ListLinks", request, api.ListLinksResponse, "links")

    async def revoke_link(self, link_id: str) -> Link:
        """Ends a link, and any others from repeats of its request."""
        return await self._channel.call("ToolCalls/RevokeLink", api.RevokeLinkRequest(id=link_id), Link)

    async def user_token(self, user: str, *, conversation: str = "", org: str = "", ttl: float = 12 * 3600) -> str:
        """The secret of a new token with which a user decides their own calls, for `ttl` seconds."""
        request = admin.CreateTokenRequest(
            principal=user, role=admin.ROLE_APPROVER, org=org, user=user, conversation=conversation
        )
        request.ttl.FromTimedelta(timedelta(seconds=ttl))
        return (await self._channel.call("Admin/CreateToken", request, admin.CreateTokenResponse)).secret

    async def user_link(self, user: str, *, conversation: str = "", org: str = "") -> str:
        """A link that signs a user in to the console, once, to decide their own calls."""
        request = admin.CreateSignInLinkRequest(user=user, conversation=conversation, org=org)
        return (await self._channel.call("Admin/CreateSignInLink", request, admin.SignInLink)).url
