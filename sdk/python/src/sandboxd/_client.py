"""A connection to the daemon: opening sessions, deciding calls, and letting users decide their own."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta
from typing import ClassVar, Literal, Self

from . import _address, _status, errors
from ._calls import get_call
from ._link import Link
from ._session import AsyncSession
from ._transport import Asyncio, Blocking
from .v1 import admin_pb2 as admin
from .v1 import tool_calls_pb2 as api
from .v1.call_pb2 import CALL_STATE_PENDING, Grant, ToolCall
from .v1.sandbox_pb2 import OpenSessionRequest
from .v1.session_pb2 import AgentReport, Session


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
        self._link = Link(self._transport(_address.resolve(addr, ca)), token, reconnect_timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. Sessions and their commands live on."""
        await self._link.close()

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
        request = OpenSessionRequest(
            org=org,
            conversation=conversation,
            user=user,
            agent=agent,
            profile=profile,
            scope=scope,
            agent_report=agent_report,
        )
        info = await self._link.call("Sandbox/OpenSession", request, Session)
        return AsyncSession(self._link, info, generation or info.generation)

    async def watch_pending(
        self, *, org: str = "", conversation: str = "", all_files: bool = True, settled: bool = False
    ) -> AsyncGenerator[ToolCall, None]:
        """Yields each call that awaits a decision, and again if its review changes. See `get_call` for `all_files`.

        With `settled`, it also yields each of those once it has stopped waiting. A runtime gets only its own calls.
        """
        shown: dict[str, str] = {}
        request = api.WatchPendingRequest(org=org, conversation=conversation)
        while True:
            # The stream may stay silent, so another RPC has to show that the daemon is there.
            probe = api.ListToolCallsRequest(org=org, page_size=1)
            await self._link.call("ToolCalls/ListToolCalls", probe, api.ListToolCallsResponse)
            changes = self._link.attempt("ToolCalls/WatchPending", request, ToolCall)
            try:
                async with aclosing(changes):
                    for missed in await self._no_longer_pending(list(shown) if settled else []):
                        del shown[missed.id]
                        yield missed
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
                await self._link.outage().wait_or_raise(error)

    async def _no_longer_pending(self, call_ids: Sequence[str]) -> list[ToolCall]:
        """Those of the calls that were settled while the stream was broken."""
        calls = []
        for call_id in call_ids:
            with suppress(errors.CallNotFound):
                calls.append(await self.get_call(call_id, all_files=False))
        return [call for call in calls if call.state != CALL_STATE_PENDING]

    async def get_call(self, call_id: str, *, all_files: bool = True) -> ToolCall:
        """A call's record. Without `all_files`, a command lacks the staged files that an earlier approval covered."""
        return await get_call(self._link, call_id, all_files)

    async def read_review_file(self, call: ToolCall, path: str = "") -> bytes:
        """One of the files of an unfinished call's review or, without a path, its stdin."""
        request = api.ReadReviewFileRequest(id=call.id, path=path)
        parts = await self._link.collect("ToolCalls/ReadReviewFile", request, api.ReadReviewFileResponse)
        return b"".join(part.data for part in parts)

    async def rehearse(self, call: ToolCall) -> ToolCall:
        """Runs a pending command in a throwaway sandbox. Approve the call that this returns, which has `rehearsal`."""
        request = api.RehearseToolCallRequest(id=call.id)
        return await self._link.call("ToolCalls/RehearseToolCall", request, ToolCall)

    async def read_rehearsal(self, call: ToolCall, part: Literal["stdout", "stderr", "diff"]) -> bytes:
        """What a pending call's rehearsal printed, or a line for each change with the diffs of text files."""
        request = api.ReadReviewFileRequest(id=call.id, rehearsal_part=f"REHEARSAL_PART_{part.upper()}")
        pieces = await self._link.collect("ToolCalls/ReadReviewFile", request, api.ReadReviewFileResponse)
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
        return await self._link.call("ToolCalls/ApproveToolCall", request, ToolCall)

    async def reject(self, call: ToolCall, reason: str) -> ToolCall:
        """Rejects a pending call. The reason reaches the agent."""
        request = api.RejectToolCallRequest(id=call.id, reason=reason)
        return await self._link.call("ToolCalls/RejectToolCall", request, ToolCall)

    async def cancel(self, call: ToolCall) -> ToolCall:
        """Ends a call, and kills all that it started."""
        return await self._link.call("ToolCalls/CancelToolCall", api.CancelToolCallRequest(id=call.id), ToolCall)

    async def list_grants(self, *, org: str = "", conversation: str = "") -> list[Grant]:
        """The grants that are in force, newest first, from all pages."""
        grants: list[Grant] = []
        request = api.ListGrantsRequest(org=org, conversation=conversation)
        while True:
            page = await self._link.call("ToolCalls/ListGrants", request, api.ListGrantsResponse)
            grants.extend(page.grants)
            if not page.next_page_token:
                return grants
            request.page_token = page.next_page_token

    async def revoke_grant(self, grant_id: str) -> Grant:
        """Ends a grant, and closes the connections to its host."""
        return await self._link.call("ToolCalls/RevokeGrant", api.RevokeGrantRequest(id=grant_id), Grant)

    async def user_token(self, user: str, *, conversation: str = "", org: str = "", ttl: float = 12 * 3600) -> str:
        """The secret of a new token with which a user decides their own calls, for `ttl` seconds."""
        request = admin.CreateTokenRequest(
            principal=user, role=admin.ROLE_APPROVER, org=org, user=user, conversation=conversation
        )
        request.ttl.FromTimedelta(timedelta(seconds=ttl))
        return (await self._link.call("Admin/CreateToken", request, admin.CreateTokenResponse)).secret

    async def user_link(self, user: str, *, conversation: str = "", org: str = "") -> str:
        """A link that signs a user in to the console, once, to decide their own calls."""
        request = admin.CreateSignInLinkRequest(user=user, conversation=conversation, org=org)
        return (await self._link.call("Admin/CreateSignInLink", request, admin.SignInLink)).url
