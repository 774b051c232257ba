"""Decides and cancels at random, in a race with another like it."""

import asyncio
from random import Random

from sandboxd import errors
from sandboxd.v1 import tool_calls_pb2 as api
from sandboxd.v1.admin_pb2 import VerifyAuditRequest
from sandboxd.v1.call_pb2 import CALL_STATE_PENDING, CALL_STATE_QUEUED, CALL_STATE_RUNNING, ToolCall

from .line import Line


class Approver:
    def __init__(self, line: Line, random: Random) -> None:
        self.line, self.ledger, self.random = line, line.ledger, random

    async def step(self) -> None:
        await asyncio.sleep(self.random.uniform(0, 0.1))
        [state] = self.random.choices([CALL_STATE_PENDING, CALL_STATE_QUEUED, CALL_STATE_RUNNING], [30, 1, 1])
        request = api.ListToolCallsRequest(org="default", state=state)
        found = list((await self.line.ask(lambda: self.line.calls.ListToolCalls(request))).calls)
        self.random.shuffle(found)
        for call in found if state == CALL_STATE_PENDING else found[:1]:
            [action] = self.random.choices([self.approve, self.misquote, self.reject, self.cancel], [16, 1, 2, 1])
            action = action if state == CALL_STATE_PENDING else self.cancel
            try:
                await action(call)
                self.ledger.counts[f"answered/{action.__name__}"] += 1
            except (errors.AlreadyDecided, errors.ReviewChanged):
                pass
            except errors.CallNotFound:
                is_purged = self.ledger.conversations[call.conversation].purged
                self.ledger.expect("outcomes", is_purged, f"{call.id} lost its record")
            except errors.SandboxError as error:
                self.ledger.expect("answers", False, f"{action.__name__} of {call.id}: {error.reason}: {error}")
        if self.random.random() < 0.01:
            await self.save_audit_head()

    async def approve(self, call: ToolCall) -> None:
        self.ledger.approved_calls.add(call.id)
        self.ledger.approved_requests.add(call.request_id)
        request = api.ApproveToolCallRequest(id=call.id, digest=call.review.digest)
        self.ledger.decisions.append(await self.line.ask(lambda: self.line.calls.ApproveToolCall(request)))

    async def misquote(self, call: ToolCall) -> None:
        request = api.ApproveToolCallRequest(id=call.id, digest=call.review.digest[:-8] + "0" * 8)
        await self.line.ask(lambda: self.line.calls.ApproveToolCall(request))
        self.ledger.expect("approval", False, f"{call.id} was approved with another digest")

    async def reject(self, call: ToolCall) -> None:
        request = api.RejectToolCallRequest(id=call.id, reason="no")
        self.ledger.decisions.append(await self.line.ask(lambda: self.line.calls.RejectToolCall(request)))
        self.ledger.saw(self.ledger.decisions[-1])

    async def cancel(self, call: ToolCall) -> None:
        request = api.CancelToolCallRequest(id=call.id)
        self.ledger.saw(await self.line.ask(lambda: self.line.calls.CancelToolCall(request)))

    async def save_audit_head(self) -> None:
        try:
            answer = await self.line.ask(lambda: self.line.admin.VerifyAudit(VerifyAuditRequest()))
            self.ledger.audit_heads.add(answer.head)
        except errors.AuditBroken as error:
            self.ledger.expect("audit chain", False, str(error))
