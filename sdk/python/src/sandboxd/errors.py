"""One exception for each reason of the API, named after it: `FILE_NOT_FOUND` is `FileNotFound`."""

import json as _json
import re as _re
from collections.abc import Mapping

from . import _render
from ._result import Result
from .v1.call_pb2 import ToolCall


class SandboxError(Exception):
    """The base of them all. It is itself raised for a reason that this version does not know."""

    reason: str = "UNKNOWN"

    def __init_subclass__(cls) -> None:
        cls.reason = _re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).upper()

    def __init__(self, message: str, metadata: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.metadata = dict(metadata or {})
        #: The same request can succeed later, with no change of policy.
        self.recoverable = self.metadata.get("recoverable") == "true"
        #: The function may have had an effect.
        self.started = self.metadata.get("started") == "true"
        #: "same_id", "new_id" or "never".
        self.retry = self.metadata.get("retry", "never")
        #: One sentence on what to do.
        self.advice = self.metadata.get("advice", "")
        #: Seconds to wait before a retry, where waiting helps.
        self.retry_after: float | None = None
        #: Pass it to the same method to repeat the request.
        self.request_id: str | None = None
        #: The call's record, if it was received.
        self.call: ToolCall | None = None
        #: The output so far of a command that was cancelled or interrupted.
        self.result: Result | None = None

    def render(self, budget: int = 8000) -> str:
        """What went wrong and what to do next, for a model, in at most `budget` bytes of UTF-8."""
        notes = [f"{self.reason}: {self}", *self._notes()]
        if self.advice:
            notes.append(f"Next: {self.advice}")
        return _render.compose(notes, self.result._streams if self.result else (), budget)

    def _notes(self) -> list[str]:
        return []


class ApprovalPending(SandboxError):
    """With `wait=False`: the call awaits a decision. Repeat the request with `request_id` for its result."""

    call: ToolCall
    request_id: str


class Unavailable(SandboxError):
    """The daemon cannot be reached. Repeating the request with `request_id` is safe."""


class WorkspaceReset(SandboxError):
    """The workspace's files were lost or restored. The session has the new generation: stage them again, and go on."""

    @property
    def lost_files(self) -> list[str]:
        """The first of the staged files that were lost."""
        return list(_json.loads(self.metadata.get("lost_files", "[]")))

    def _notes(self) -> list[str]:
        return [f"Lost: {', '.join(self.lost_files)}"] if self.lost_files else []


class InvalidArgument(SandboxError):
    """The request is malformed, or its timeout is over `max_command_timeout`."""


class Unauthenticated(SandboxError):
    """The token is missing, unknown, expired or revoked."""


class PermissionDenied(SandboxError):
    """The token's role lacks the RPC, or a principal tried to decide its own call."""


class UnknownRpc(SandboxError):
    """This daemon has no such RPC."""


class NotFound(SandboxError):
    """No such organization, image, token, agent, artifact or link, for this caller."""


class AgentNotAllowed(SandboxError):
    """The configuration does not admit this organization, agent, user or profile."""


class ImageNotApproved(SandboxError):
    """The profile names no approved image."""


class SessionNotFound(SandboxError):
    """The session has not been opened."""


class SessionMismatch(SandboxError):
    """The session has another user, agent, profile or scope, or its profile is no longer configured."""


class SessionRetired(SandboxError):
    """Reconcile retired the session."""


class SessionPaused(SandboxError):
    """The session is paused."""


class ConversationDeleted(SandboxError):
    """The conversation was deleted."""


class CallNotFound(SandboxError):
    """No such call, or its record has expired."""


class RequestIdReused(SandboxError):
    """The id belongs to a request with other content."""


class FunctionDisabled(SandboxError):
    """The configuration disables the function."""


class CredentialDetected(SandboxError):
    """The request holds a credential. `metadata` has its `kind` and `place`."""


class Rejected(SandboxError):
    """The approver rejected the call."""


class ApprovalExpired(SandboxError):
    """The call was not approved and started in time."""


class ReviewChanged(SandboxError):
    """The digest or file is not the review's, or what was approved changed three times."""


class AlreadyDecided(SandboxError):
    """The call is not pending."""


class Cancelled(SandboxError):
    """The call was cancelled, or its session was reset, retired or deleted under the call."""


class Interrupted(SandboxError):
    """The daemon or the sandbox stopped under the call."""


class CommandNotFound(SandboxError):
    """An argv's program is missing or not executable. A shell line reports that by its exit code."""


class CommandEnded(SandboxError):
    """The command is over, or its stdin is closed."""


class PortClosed(SandboxError):
    """Nothing listens on the forwarded port."""


class ConcurrencyLimit(SandboxError):
    """Too many commands, sessions, pending calls or forwarded connections."""


class TransferLimit(SandboxError):
    """Too large a file, too many files, or the hour's budget is spent."""


class DiskLimit(SandboxError):
    """The workspace's disk is full, or the staged files have grown too large to review."""


class FileNotFound(SandboxError):
    """The path, or a command's `cwd`, does not exist."""


class FileAccessDenied(SandboxError):
    """The path is read-only, closed by its mode, or out of bounds."""


class FileExists(SandboxError):
    """A move's destination exists."""


class FileChanged(SandboxError):
    """The file shrank while being read, or changed before a repeat."""


class IsADirectory(SandboxError):
    """A file was needed, or a folder to remove is not empty."""


class NotADirectory(SandboxError):
    """A part of the path is no directory."""


class NotARegularFile(SandboxError):
    """The path is a FIFO, socket or device."""


class PartialPublish(SandboxError):
    """Only some files were released. `call.published` says which, and why."""


class ToolFailed(SandboxError):
    """Another server's tool reported an error."""


class AuditBroken(SandboxError):
    """The audit log's chain does not hold."""


class Draining(SandboxError):
    """The daemon takes no new sessions or commands."""


class ProviderError(SandboxError):
    """The host failed, not the request, or has less than `storage.min_free`."""
