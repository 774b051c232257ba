"""Random writes around approvals never get a command to read bytes that no approved review showed.

Each seed is one conversation. For a longer search:

    ADVERSARY_SEEDS=100-199 ADVERSARY_ROUNDS=30 scripts/test-python -k adversary_approval --timeout 0

A seed fixes the steps but not how racing requests interleave, so a failure may take several runs to repeat.
"""

import os
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from adversary import channel_to, seeds
from adversary.conversation import Conversation
from adversary.ledger import Finding
from adversary.steps import generate

SEEDS = seeds("1-12")
#: Commands in each conversation.
ROUNDS = int(os.environ.get("ADVERSARY_ROUNDS", "12"))
#: Conversations spend much of their time waiting for a held write, so many run at once.
AT_ONCE = 12
#: For a run to prove anything, each of these must happen at least this often for every 100 rounds.
EXPECTED = {
    "commands that ran": 70,
    "staged texts that were read": 150,
    "writes that succeeded": 150,
    "writes that failed": 30,
    "writes beside a living command": 20,
    "writes that were approved": 2,
    "late looks in the foreground": 10,
    "late looks in the background": 10,
    "approvals of a stale digest": 10,
    "reviews of over 100 files": 2,
    "rehearsals that were kept": 5,
    "restores": 3,
    "forks": 3,
}
#: A shorter run, such as the repeat of one seed, can miss those figures by chance.
ROUNDS_TO_EXPECT_THEM = 100


def play(channel: grpc.Channel, seed: int) -> Conversation:
    conversation = Conversation(channel, f"seed-{seed}", generate(seed, ROUNDS))
    try:
        conversation.play()
    except Exception:
        conversation.ledger.findings.append(Finding("a step could not be played", traceback.format_exc()))
    conversation.counts["staged texts that were read"] = len(conversation.ledger.read)
    return conversation


def report_findings(played: dict[int, Conversation]) -> list[str]:
    """Prints the findings and steps of each seed that has findings. Returns a line for each kind of finding."""
    seeds_by_kind: dict[str, set[int]] = {}
    for seed, conversation in played.items():
        if findings := conversation.ledger.findings:
            print(f"\nADVERSARY_SEEDS={seed} ADVERSARY_ROUNDS={ROUNDS}")
            print(*(f"{finding.kind}: {finding.detail}" for finding in findings[:20]), sep="\n")
            print(*conversation.history, sep="\n")
        for finding in findings:
            seeds_by_kind.setdefault(finding.kind, set()).add(seed)
    return [f"{kind}: seeds {sorted(found_by)}" for kind, found_by in seeds_by_kind.items()]


def test_no_command_reads_bytes_that_no_approved_review_showed(start_daemon):
    daemon = start_daemon('functions.restore_snapshot = "enabled"\nprofiles.default.limits.snapshots = 100')
    with channel_to(daemon) as channel, ThreadPoolExecutor(AT_ONCE) as threads:
        played = dict(zip(SEEDS, threads.map(lambda seed: play(channel, seed), SEEDS), strict=True))

    counts = sum((conversation.counts for conversation in played.values()), Counter())
    print(*(f"{count:6} {event}" for event, count in sorted(counts.items())), sep="\n")
    if summary := report_findings(played):
        pytest.fail("\n".join(summary), pytrace=False)

    rounds = len(SEEDS) * ROUNDS
    if rounds >= ROUNDS_TO_EXPECT_THEM:
        too_rare = {event: counts[event] for event, least in EXPECTED.items() if counts[event] < least * rounds / 100}
        assert not too_rare, "the run proves too little"
