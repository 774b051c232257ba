"""What was asked and what was acknowledged, kept outside the daemon to be held against it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from footprint import KINDS
from sandboxd.v1.call_pb2 import CALL_STATE_FINISHED, OUTCOME_INTERRUPTED, Artifact, CommandResult, Outcome, ToolCall
from sandboxd.v1.sandbox_pb2 import RunCommandRequest
from sandboxd.v1.session_pb2 import SessionRef

#: Small, so that each is reached all the time.
LIMITS = {
    "commands_per_user": 3,
    "commands_per_host": 4,
    "sessions_per_user": 2,
    "memory": 32 << 20,
    "disk": 16 << 20,
    "output": 4096,
    "storage": 24 << 20,
}
CHECKS = (
    "at most once",
    "approval",
    "files",
    "all or nothing",
    "artifacts",
    "decisions",
    "grants",
    "links",
    "leases",
    "outcomes",
    *(f"limit on {name}" for name in LIMITS),
    "audit chain",
    *(f"leaked {kind}" for kind in KINDS),
    "answers",
)


@dataclass
class Staged:
    generation: int
    sha256: str


@dataclass
class Conversation:
    name: str
    user: str
    #: The newest that the daemon has reported. Zero until it has been opened.
    generation: int = 0
    #: By path. No path is staged twice.
    files: dict[str, Staged] = field(default_factory=dict)
    runs: list[RunCommandRequest] = field(default_factory=list)
    #: Like the two below, this counts what was asked, answered or not.
    resets: int = 0
    deleted: bool = False
    purged: bool = False

    def ref(self, generation: int | None = None) -> SessionRef:
        return SessionRef(conversation=self.name, generation=self.generation if generation is None else generation)


@dataclass
class Ledger:
    conversations: dict[str, Conversation] = field(default_factory=dict)
    #: The ids of the calls for which an approval was sent, answered or not, and their request ids.
    approved_calls: set[str] = field(default_factory=set)
    approved_requests: set[str] = field(default_factory=set)
    #: Each acknowledged decision, as the daemon answered it.
    decisions: list[ToolCall] = field(default_factory=list)
    finished: dict[str, ToolCall] = field(default_factory=dict)
    artifacts: dict[str, tuple[Conversation, Artifact]] = field(default_factory=dict)
    #: The commands whose ends were shown before a crash of the host, which may have lost them.
    maybe_unsynced: set[str] = field(default_factory=set)
    audit_heads: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    failures: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def expect(self, check: str, holds: object, otherwise: str) -> None:
        assert check in CHECKS
        if not holds:
            self.failures[check].append(otherwise)

    def note_host_crash(self) -> None:
        """It may reset any workspace, and turn the ends that were shown last into `interrupted`."""
        for conversation in self.conversations.values():
            conversation.resets += 1
        self.maybe_unsynced |= {
            call.id for call in list(self.finished.values())[-10:] if call.function == "run_command"
        }

    def saw(self, call: ToolCall) -> None:
        """Takes note of a record that the daemon has shown."""
        conversation = self.conversations[call.conversation]
        for result in call.published:
            if result.HasField("artifact"):
                self.artifacts[result.artifact.id] = conversation, result.artifact
        # A partial publish is taken up again.
        if call.state == CALL_STATE_FINISHED and not (call.published and call.HasField("error")):
            if call.id in self.maybe_unsynced and call.outcome == OUTCOME_INTERRUPTED:
                self.finished[call.id] = call
            first = self.finished.setdefault(call.id, call)
            change = f"{call.id} was {Outcome.Name(first.outcome)}, then {Outcome.Name(call.outcome)}"
            self.expect("outcomes", _lasting_part(first) == _lasting_part(call), change)


def _lasting_part(call: ToolCall) -> tuple[int, CommandResult]:
    """All of its end but its background job, which is recorded again when that ends."""
    result = CommandResult()
    result.CopyFrom(call.result)
    result.ClearField("left_running")
    result.ClearField("background")
    return call.outcome, result
