"""A session, with its functions for the network, links, tools and the workspace as a whole."""

import json
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from ._forward import AsyncForward
from ._session_commands import CommandFunctions
from .v1 import call_pb2 as pb
from .v1 import sandbox_pb2 as api
from .v1 import session_pb2


class AsyncSession(CommandFunctions):
    """A conversation's sandbox, from `AsyncClient.open`.

    A method that needs approval waits for it, or with `wait=False` raises `ApprovalPending`. One that is given the
    `request_id` of an earlier request gets that request's result, and does not act again.
    """

    async def request_host(
        self, host: str, reason: str = "", *, request_id: str | None = None, wait: bool = True
    ) -> pb.Grant:
        """Asks an approver to open `HOST`, `HOST:PORT` or a preset to the conversation. The grant says until when."""
        async with self._call(request_id, wait) as call:
            request = api.RequestHostRequest(session=self._ref(), request_id=call.request_id, host=host, reason=reason)
            grant: pb.Grant = (await call.ask("RequestHost", request, api.RequestHostResponse)).call.decision.grants[-1]
            return grant

    async def forward(
        self,
        port: int,
        *,
        listen: tuple[str, int] = ("127.0.0.1", 0),
        duration: float | None = None,
        request_id: str | None = None,
        wait: bool = True,
    ) -> AsyncForward:
        """Listens in this process, and carries each connection to a port in the sandbox, for `duration` seconds."""
        with ExitStack() as unless_opened:
            family = socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
            listener = unless_opened.enter_context(socket.create_server(listen, family=family))
            async with self._call(request_id, wait) as call:
                first = api.ForwardPortRequest(session=self._ref(), request_id=call.request_id, port=port)
                if duration is not None:
                    first.duration.FromTimedelta(timedelta(seconds=duration))
                opening = api.ForwardPortRequest(open_only=True)
                opening.MergeFrom(first)
                call.record = (
                    await call.ask("ForwardPort", opening, api.ForwardPortResponse, pb.CALL_STATE_RUNNING)
                ).call
            unless_opened.pop_all()
        return AsyncForward(self._channel, call, first, listener)

    async def preview_link(
        self, port: int, *, duration: float | None = None, request_id: str | None = None, wait: bool = True
    ) -> pb.Link:
        """A link at which anyone reaches a web server in the sandbox. It outlives this client."""
        return await self._link(api.CreateLinkRequest(port=port), duration, request_id, wait)

    async def download_link(
        self, artifact_id: str, *, duration: float | None = None, request_id: str | None = None, wait: bool = True
    ) -> pb.Link:
        """A link from which anyone downloads an artifact, for an hour or for `duration` seconds."""
        return await self._link(api.CreateLinkRequest(artifact_id=artifact_id), duration, request_id, wait)

    async def list_functions(self) -> api.ListFunctionsResponse:
        """The `functions` that it may use, other servers' tools too, and `errors` for servers that did not answer."""
        request = api.ListFunctionsRequest(org=self._info.org, conversation=self._info.conversation)
        return await self._channel.call("Sandbox/ListFunctions", request, api.ListFunctionsResponse)

    async def call_tool(
        self, function: str, arguments: Mapping[str, Any], *, request_id: str | None = None, wait: bool = True
    ) -> dict[str, Any]:
        """Calls `CONNECTION.tool` at most once, and returns MCP's `CallToolResult`."""
        async with self._call(request_id, wait) as call:
            request = api.CallToolRequest(
                session=self._ref(), request_id=call.request_id, function=function, arguments_json=json.dumps(arguments)
            )
            return dict(json.loads((await call.ask("CallTool", request, api.CallToolResponse)).result_json))

    async def snapshot(self, name: str = "", *, request_id: str | None = None, wait: bool = True) -> pb.Snapshot:
        """Saves all of the workspace's files as they are now. Without a name, the snapshot gets the next number."""
        async with self._call(request_id, wait) as call:
            request = api.CreateSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            snapshot: pb.Snapshot = (
                await call.ask("CreateSnapshot", request, api.CreateSnapshotResponse)
            ).call.snapshots[0]
            return snapshot

    async def list_snapshots(self, *, request_id: str | None = None, wait: bool = True) -> list[pb.Snapshot]:
        """The conversation's snapshots, oldest first."""
        async with self._call(request_id, wait) as call:
            request = api.ListSnapshotsRequest(session=self._ref(), request_id=call.request_id)
            return list((await call.ask("ListSnapshots", request, api.ListSnapshotsResponse)).call.snapshots)

    async def restore(self, name: str, *, request_id: str | None = None, wait: bool = True) -> None:
        """Stops every process, and replaces the workspace's files with a snapshot's."""
        async with self._call(request_id, wait) as call:
            request = api.RestoreSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            self._info = (await call.ask("RestoreSnapshot", request, api.RestoreSnapshotResponse)).session
            self._generation = self._info.generation

    async def delete_snapshot(self, name: str, *, request_id: str | None = None, wait: bool = True) -> None:
        """Deletes a snapshot."""
        async with self._call(request_id, wait) as call:
            request = api.DeleteSnapshotRequest(session=self._ref(), request_id=call.request_id, name=name)
            await call.ask("DeleteSnapshot", request, api.DeleteSnapshotResponse)

    async def fork(
        self, conversation: str, *, snapshot: str = "", request_id: str | None = None, wait: bool = True
    ) -> "AsyncSession":
        """Makes a new conversation whose workspace starts as a copy of this one, or of one of its snapshots."""
        async with self._call(request_id, wait) as call:
            request = api.ForkSessionRequest(
                session=self._ref(), request_id=call.request_id, new_conversation=conversation, snapshot=snapshot
            )
            await call.ask("ForkSession", request, api.ForkSessionResponse)
        named = api.GetSessionRequest(org=self._info.org, conversation=conversation)
        info = await self._channel.call("Sandbox/GetSession", named, session_pb2.Session)
        return AsyncSession(self._channel, info, info.generation)

    async def reset(self, *, request_id: str | None = None, wait: bool = True) -> None:
        """Stops every process and empties the workspace."""
        async with self._call(request_id, wait) as call:
            request = api.ResetWorkspaceRequest(session=self._ref(), request_id=call.request_id)
            self._info = (await call.ask("ResetWorkspace", request, api.ResetWorkspaceResponse)).session
            self._generation = self._info.generation

    async def delete(self, *, purge: bool = False) -> None:
        """Erases the session; its conversation's id is refused from then on. `purge` erases calls and artifacts too."""
        request = api.DeleteConversationRequest(org=self._info.org, conversation=self._info.conversation, purge=purge)
        await self._channel.call("Sandbox/DeleteConversation", request, api.DeleteConversationResponse)

    async def _link(
        self, request: api.CreateLinkRequest, duration: float | None, request_id: str | None, wait: bool
    ) -> pb.Link:
        async with self._call(request_id, wait) as call:
            request.MergeFrom(api.CreateLinkRequest(session=self._ref(), request_id=call.request_id))
            if duration is not None:
                request.duration.FromTimedelta(timedelta(seconds=duration))
            return (await call.ask("CreateLink", request, api.CreateLinkResponse, pb.CALL_STATE_RUNNING)).link
