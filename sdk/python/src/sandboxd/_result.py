"""What a command did, and how that is told to a model."""

import json
from collections.abc import Iterator, Sequence

from ._render import Stream, compose
from .v1 import call_pb2 as pb

_LIMIT_ADVICE = {
    "timeout": "Ask for a longer timeout, or do less in one command.",
    "memory": "Use less memory, such as by working on the data in pieces.",
    "cpu": "The command was slowed down; more threads will not help.",
    "processes": "Start fewer processes and threads at once.",
    "disk": "Remove files that are no longer needed.",
    "output": "Write long output to a file, and read the parts that matter.",
    "storage": "The host or the organization is short of disk space. Remove files, or tell the user.",
    "connections": "Open fewer connections at once.",
}


class Result:
    """The end of a command. Only `run` and `wait` make one."""

    def __init__(self, call: pb.ToolCall, output: Sequence[pb.Output]) -> None:
        result = call.result
        self._streams = (
            _join("stdout", [chunk for chunk in output if chunk.stream == pb.OUTPUT_STREAM_STDOUT]),
            _join("stderr", [chunk for chunk in output if chunk.stream == pb.OUTPUT_STREAM_STDERR]),
        )
        #: The whole record. Its `result` also has resource use, `left_running`, `ended_jobs` and `changes`.
        self.call = call
        #: "exited", "signaled", "timed_out" or "out_of_memory"; in an error, "cancelled" or "interrupted".
        self.outcome: str = name_of(pb.Outcome, call.outcome, "OUTCOME_")
        self.exit_code: int | None = result.exit_code if result.HasField("exit_code") else None
        self.signal: int | None = result.signal if result.HasField("signal") else None
        self.stdout: bytes = self._streams[0].data
        self.stderr: bytes = self._streams[1].data
        #: The middle of a stream was dropped.
        self.truncated: bool = result.truncated or any(stream.dropped for stream in self._streams)
        #: Such as "memory" or "timeout", even after exit code 0.
        self.limits_hit: list[str] = [name_of(pb.Limit, limit, "LIMIT_") for limit in result.limits_hit]
        #: What the network refused, even after exit code 0.
        self.denials: list[pb.Denial] = list(result.denials)
        #: What an approver could open of that, for the `hosts` of `run` or for `request_host`.
        self.hosts_to_ask_for: list[str] = sorted({denial.ask for denial in result.denials if denial.ask})

    @property
    def ok(self) -> bool:
        """It exited by itself, with 0."""
        return self.outcome == "exited" and self.exit_code == 0

    def render(self, budget: int = 8000) -> str:
        """The outcome, the output's head and tail, and what to do next, in at most `budget` bytes of UTF-8."""
        return compose([self._headline(), *self._notes()], self._streams, budget)

    def __repr__(self) -> str:
        return f"<Result of call {self.call.id}: {self._headline()}>"

    def _headline(self) -> str:
        match self.outcome:
            case "exited":
                return f"Exit code {self.exit_code}."
            case "signaled":
                return f"Killed by signal {self.signal}."
            case other:
                return f"{other.replace('_', ' ').capitalize()}."

    def _notes(self) -> Iterator[str]:
        result = self.call.result
        for limit in self.limits_hit:
            yield f"Limit hit: {limit}. {_LIMIT_ADVICE.get(limit, '')}".rstrip()
        if self.denials:
            yield f"Network denied: {', '.join(map(_denial, self.denials))}"
            if self.hosts_to_ask_for:
                hosts = json.dumps(self.hosts_to_ask_for)
                yield f"An approver can open what is needed: run it again with hosts={hosts}."
            else:
                yield "The network's rules are the operator's: use an allowed host, or ask the user."
        if result.left_running:
            deadline = result.left_running[0].deadline.ToDatetime().isoformat(timespec="seconds")
            yield f"Left running until the command's timeout, at {deadline}Z: {_processes(result.left_running)}"
        for job in result.ended_jobs:
            yield f"The background job of call {job.call_id} has ended, since {job.cause}: {_processes(job.processes)}"
        for label in ("created", "changed", "removed"):
            if paths := getattr(result.changes, label):
                yield f"Files {label}: {', '.join(paths)}"
        if result.changes.incomplete:
            yield "The list of files is incomplete."


def _join(name: str, chunks: Sequence[pb.Output]) -> Stream:
    data = [chunk.data for chunk in chunks]
    before_gap = next((index for index, chunk in enumerate(chunks) if chunk.skipped), 0)
    return Stream(name, b"".join(data), sum(map(len, data[:before_gap])), sum(chunk.skipped for chunk in chunks))


def _processes(processes: Sequence[pb.Process]) -> str:
    return ", ".join(f"{process.command} (pid {process.pid})" for process in processes)


def _denial(denial: pb.Denial) -> str:
    port = f":{denial.port}" if denial.port else ""
    reason = name_of(pb.DenialReason, denial.reason, "DENIAL_REASON_").replace("_", " ")
    return f"{denial.host}{port} ({reason}{', perhaps to another command' if denial.uncertain else ''})"


def name_of(enum: "type[pb.CallState | pb.Outcome | pb.Limit | pb.DenialReason]", number: int, prefix: str) -> str:
    """A newer daemon may send a value that has no name here."""
    value = enum.DESCRIPTOR.values_by_number.get(number)
    return str(value.name).removeprefix(prefix).lower() if value else "unknown"
