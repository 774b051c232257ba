"""Holds the ledger against the daemon, once the work has stopped."""

import asyncio
import json
import time
from collections import Counter
from functools import partial
from hashlib import sha256

from footprint import Footprint
from harness import PATIENCE
from sandboxd import errors
from sandboxd.v1 import call_pb2 as calls
from sandboxd.v1.admin_pb2 import AuditEntry, ListAuditEntriesRequest, VerifyAuditRequest
from sandboxd.v1.sandbox_pb2 import ReadArtifactRequest
from sandboxd.v1.tool_calls_pb2 import ListToolCallsRequest

from .killer import Killer
from .ledger import LIMITS, Ledger
from .line import Line, Stuck
from .runtime import read_all
from .witness import Witness

SPARES = 1
_SPARE_DISK = "state/spares/*"


async def check_records(line: Line, witness: Witness) -> None:
    ledger, records = line.ledger, await _records(line)
    for call in records.values():
        ledger.saw(call)
        ledger.counts[f"outcomes/{calls.Outcome.Name(call.outcome).removeprefix('OUTCOME_').lower()}"] += 1
        ledger.expect("outcomes", call.state == calls.CALL_STATE_FINISHED, f"{call.id} outlived its conversation")
        ledger.expect("outcomes", not call.result.left_running, f"{call.id} still lists a job as running")
        if call.function in ("run_command", "publish_files") and call.HasField("start_time"):
            is_approved = call.decision.approved and call.id in ledger.approved_calls
            ledger.expect("approval", is_approved, f"{call.id} started with no approval")
    for call in ledger.finished.values():
        is_kept = call.id in records or ledger.conversations[call.conversation].purged
        ledger.expect("outcomes", is_kept, f"{call.id} lost its record")

    for job, times in Counter(job.call_id for call in records.values() for job in call.result.ended_jobs).items():
        ledger.counts["read back/ends of jobs"] += 1
        ledger.expect("outcomes", times == 1, f"the end of the job of {job} was told {times} times")

    started = {call.request_id for call in records.values() if call.HasField("start_time")}
    for visit in witness.visits:
        is_recorded = visit.name in started or ledger.conversations[visit.conversation].purged
        ledger.expect("outcomes", is_recorded, f"{visit.name} ran, and no record says so")

    entries = await _audit_entries(line)
    audited = Counter((it.action, it.subject, it.details.get("digest")) for it in entries)
    for (action, subject, _), times in audited.items():
        is_once = times == 1 or action not in ("call.rejected", "artifact.published")
        ledger.expect("decisions", is_once, f"{action} of {subject} is in the audit log {times} times")
    for then in ledger.decisions:
        action = "call.approved" if then.decision.approved else "call.rejected"
        ledger.expect("decisions", audited[action, then.id, then.review.digest], f"no {action} for {then.id}")
        if not ledger.conversations[then.conversation].purged:
            now = records.get(then.id, calls.ToolCall())
            # A change to the files voids an approval.
            stands = now.decision == then.decision or now.review.changes > then.review.changes
            ledger.expect("decisions", stands, f"{then.id} lost its decision")
        if not then.decision.approved:
            ledger.expect("approval", not witness.heard(then.request_id), f"{then.id} was rejected, and ran")
    await _check_chain(line, entries)


def check_peaks(ledger: Ledger, witness: Witness, nodes: int) -> None:
    for name, peak in witness.peaks().items():
        ledger.counts[f"peaks/{name}"] = peak
        ledger.expect(
            f"limit on {name}", peak <= LIMITS[name] * (nodes if name.endswith("host") else 1), f"{peak} at once"
        )


async def check_artifacts(line: Line) -> None:
    async def read(request: ReadArtifactRequest) -> bytes:
        return await read_all(line.sandbox.ReadArtifact(request))

    ledger = line.ledger
    for conversation, artifact in ledger.artifacts.values():
        if not conversation.purged:
            try:
                data = await line.ask(partial(read, ReadArtifactRequest(session=conversation.ref(0), id=artifact.id)))
                ledger.expect("artifacts", sha256(data).hexdigest() == artifact.sha256, f"{artifact.id} has changed")
                ledger.counts["read back/artifacts"] += 1
            except errors.SandboxError as error:
                ledger.expect("artifacts", False, f"{artifact.id}: {error}")
    copies = Counter((it.call_id, it.path) for _, it in ledger.artifacts.values())
    for (call, path), times in copies.items():
        ledger.expect("artifacts", times == 1, f"{call} released {path} {times} times")


async def settled(killer: Killer) -> Footprint:
    """The footprint of an idle daemon: its own, its launcher's and its spare sandboxes'."""
    last, deadline = Footprint(), time.monotonic() + PATIENCE
    while (now := _footprint(killer)) != last or not _has_only_spares(now, killer.site.nodes):
        if time.monotonic() > deadline:
            raise Stuck(f"the idle daemon did not come to rest with {SPARES} spare: {now}")
        last = now
        await asyncio.sleep(0.5)
    return now


def lasting(idle: Footprint) -> Footprint:
    """What a daemon that has stopped may leave."""
    return Counter({(kind, name): n for (kind, name), n in idle.items() if kind == "files" and name != _SPARE_DISK})


async def check_leaks(killer: Killer, allowed: Footprint, when: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    while (extra := _footprint(killer) - allowed) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    for (kind, name), count in extra.items():
        killer.ledger.expect(f"leaked {kind}", False, f"{count} of {name}, {when}")


def _has_only_spares(found: Footprint, nodes: int) -> bool:
    """Or a sandbox that leaked before the work began would be allowed after it."""
    totals = Counter(kind for kind, _ in found.elements())
    disks = {found["files", _SPARE_DISK], found["loop devices", _SPARE_DISK], totals["loop devices"]}
    return disks == {nodes * SPARES} and totals["processes"] == nodes * (2 + 2 * SPARES)


def _footprint(killer: Killer) -> Footprint:
    """Without the artifacts that are rightly kept, and a mount point that is made when it is first needed."""
    killer.reap_now()
    found = killer.site.footprint()
    kept = (name for name, (conversation, _) in killer.ledger.artifacts.items() if not conversation.purged)
    paths = (daemon.state / "artifacts" / name for name in kept for daemon in killer.site.daemons)
    found["files", "state/artifacts/*"] -= sum(path.exists() for path in paths)
    del found["files", "state/images/host/home/user"]
    return +found


async def _check_chain(line: Line, entries: list[AuditEntry]) -> None:
    """By the formula that the API gives, against the heads that were saved on the way, and by the daemon."""
    ledger, previous = line.ledger, ""
    for number, it in enumerate(entries, 1):
        fields = [number, it.time.ToMicroseconds(), it.org, it.principal, it.action, it.subject, dict(it.details)]
        text = json.dumps([*fields, previous], separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        ledger.expect("audit chain", sha256(text.encode()).hexdigest() == it.hash, f"entry {number} does not hold")
        previous = it.hash
    ledger.counts["read back/audit entries"] = len(entries)
    for head in ledger.audit_heads - {f"{it.sequence}:{it.hash}" for it in entries}:
        ledger.expect("audit chain", False, f"the head {head} is no longer in the chain")
    try:
        await line.ask(lambda: line.admin.VerifyAudit(VerifyAuditRequest()))
    except errors.AuditBroken as error:
        ledger.expect("audit chain", False, str(error))


async def _records(line: Line) -> dict[str, calls.ToolCall]:
    request, records = ListToolCallsRequest(org="default", page_size=1000), dict[str, calls.ToolCall]()
    while True:
        page = await line.ask(lambda: line.calls.ListToolCalls(request))
        records |= {call.id: call for call in page.calls}
        if not page.next_page_token:
            return records
        request.page_token = page.next_page_token


async def _audit_entries(line: Line) -> list[AuditEntry]:
    request, entries = ListAuditEntriesRequest(oldest_first=True, page_size=1000), list[AuditEntry]()
    while True:
        page = await line.ask(lambda: line.admin.ListAuditEntries(request))
        entries += page.entries
        if not page.next_page_token:
            return entries
        request.page_token = page.next_page_token
