"""A tenant that gives grants and links, and takes them back. Each must hold for exactly as long as was acknowledged."""

import asyncio
import http.client
import itertools
from contextlib import suppress
from random import Random

from links import fetch
from sandboxd import errors
from sandboxd.v1 import call_pb2 as calls
from sandboxd.v1 import sandbox_pb2 as api
from sandboxd.v1 import tool_calls_pb2 as decisions
from sandboxd.v1.session_pb2 import SessionRef

from .line import Line
from .runtime import EXPECTED
from .tenant import Tenant
from .undoer import next_rest

ORG = "sharer"
SESSION = SessionRef(org=ORG, conversation="share")
CONFIG = f"""
    [orgs.{ORG}.agents.default]
    profile = "default"
    [orgs.{ORG}.agents.default.functions]
    run_command = "confirm"
    stage_files = "enabled"
    publish_files = "enabled"
    read_artifact = "enabled"
"""


class Sharer(Tenant):
    session = SESSION
    expected = (*EXPECTED, errors.AlreadyDecided, errors.ReviewChanged)
    heading = "shared"

    def __init__(self, line: Line, random: Random) -> None:
        super().__init__(line, random)
        self._ids = (f"share-{number}" for number in itertools.count())

    async def step(self) -> None:
        await asyncio.sleep(self.random.uniform(0, 0.3))
        action = self.random.choice([self.grant, self.link])
        await self.perform(action)

    async def grant(self) -> None:
        await self.revoke_grants()
        call = await self._send_command()
        self.ledger.expect("grants", not call.HasField("start_time"), f"{call.id} ran on a revoked grant")
        if call.state != calls.CALL_STATE_PENDING:
            return
        approval = decisions.ApproveToolCallRequest(id=call.id, digest=call.review.digest, grants=["commands"])
        await self.line.ask(lambda: self.line.calls.ApproveToolCall(approval), insist=True)
        for _ in range(3):
            call = await self._send_command()
            self.ledger.expect("grants", call.state == calls.CALL_STATE_FINISHED, f"{call.id} paused under a grant")

    async def revoke_grants(self) -> None:
        listing = decisions.ListGrantsRequest(org=ORG)
        for grant in (await self.line.ask(lambda: self.line.calls.ListGrants(listing))).grants:
            # An attempt whose answer was lost may have done it.
            with suppress(errors.NotFound):
                request = decisions.RevokeGrantRequest(id=grant.id)
                await self.line.ask(lambda request=request: self.line.calls.RevokeGrant(request), insist=True)

    async def link(self) -> None:
        data = self.random.randbytes(500).hex().encode()
        upload = api.StageFilesRequest(session=SESSION, parts=[api.FilePart(path="f", data=data)], complete=True)
        staged = await self.line.ask(lambda: self.line.sandbox.StageFiles(iter([upload])))
        publish = api.PublishFilesRequest(session=SESSION, request_id=next(self._ids), paths=["f"])
        call = (await self.line.ask(lambda: self.line.sandbox.PublishFiles(publish))).call
        if {staged.call.outcome, call.outcome} != {calls.OUTCOME_SUCCEEDED}:
            return
        request = api.CreateLinkRequest(
            session=SESSION, request_id=next(self._ids), artifact_id=call.published[0].artifact.id
        )
        link = (await self.line.ask(lambda: self.line.sandbox.CreateLink(request))).link
        await asyncio.sleep(self.random.uniform(0, 0.5))
        self.ledger.expect("links", await self._download(link.url) == data, f"the link {link.id} gave other bytes")
        await self.revoke_link(link.id)
        self.ledger.expect(
            "links", await self._download(link.url) is None, f"the link {link.id} outlived its revocation"
        )

    async def revoke_link(self, link_id: str) -> None:
        with suppress(errors.NotFound):
            request = decisions.RevokeLinkRequest(id=link_id)
            await self.line.ask(lambda: self.line.calls.RevokeLink(request), insist=True)

    async def _send_command(self) -> calls.ToolCall:
        request = api.RunCommandRequest(session=SESSION, request_id=next(self._ids), command={"shell": "true"})
        return await self.line.ask(lambda: next_rest(self.line, request))

    async def _download(self, url: str) -> bytes | None:
        """`None` means that there is no such link."""

        async def attempt() -> bytes | None:
            with suppress(OSError, http.client.HTTPException):
                answer = await asyncio.to_thread(fetch, url, port=self.random.choice(self.line.site.links))
                if answer.status < 500:
                    return answer.body if answer.status == 200 else None
            raise errors.Unavailable("no answer")

        return await self.line.ask(attempt)
