// One class for each reason of the API, named after it: `FILE_NOT_FOUND` is `FileNotFoundError`.

import { compose } from "./render.js";
import type { Result } from "./result.js";
import type { ToolCall } from "./v1.js";

/** The base of them all. It is itself thrown for a reason that this version does not know. */
export class SandboxError extends Error {
  readonly reason: string = "UNKNOWN";
  readonly metadata: Readonly<Record<string, string>>;
  /** The same request can succeed later, with no change of policy. */
  readonly recoverable: boolean;
  /** The function may have had an effect. */
  readonly started: boolean;
  /** "same_id", "new_id" or "never". */
  readonly retry: string;
  /** One sentence on what to do. */
  readonly advice: string;
  /** How long to wait before a retry, where waiting helps. */
  retryAfterMs?: number;
  /** Pass it to the same method to repeat the request. */
  requestId?: string;
  /** The call's record, if it was received. */
  call?: ToolCall;
  /** The output so far of a command that was cancelled or interrupted. */
  result?: Result;

  constructor(message: string, metadata: Record<string, string> = {}) {
    super(message);
    this.name = new.target.name;
    this.metadata = metadata;
    this.recoverable = metadata.recoverable === "true";
    this.started = metadata.started === "true";
    this.retry = metadata.retry ?? "never";
    this.advice = metadata.advice ?? "";
  }

  /** What went wrong and what to do next, for a model, in at most `budget` bytes of UTF-8. */
  render(budget = 8000): string {
    const notes = [
      `${this.reason}: ${this.message}`,
      ...this.notes(),
      ...(this.advice ? [`Next: ${this.advice}`] : []),
    ];
    return compose(notes, this.result?.streams ?? [], budget);
  }

  protected notes(): string[] {
    return [];
  }
}

/** With `wait: false`: the call awaits a decision. Repeat the request with `requestId` for its result. */
export class ApprovalPendingError extends SandboxError {
  override readonly reason = "APPROVAL_PENDING";
  declare call: ToolCall;
  declare requestId: string;
}

/** The daemon cannot be reached. Repeating the request with `requestId` is safe. */
export class UnavailableError extends SandboxError {
  override readonly reason = "UNAVAILABLE";
}

/** The workspace's files were lost or restored. The session has the new generation: stage them again, and go on. */
export class WorkspaceResetError extends SandboxError {
  override readonly reason = "WORKSPACE_RESET";

  /** The first of the staged files that were lost. */
  get lostFiles(): string[] {
    return JSON.parse(this.metadata.lost_files ?? "[]");
  }

  protected override notes(): string[] {
    return this.lostFiles.length ? [`Lost: ${this.lostFiles.join(", ")}`] : [];
  }
}

/** The request is malformed, or its timeout is over `max_command_timeout`. */
export class InvalidArgumentError extends SandboxError {
  override readonly reason = "INVALID_ARGUMENT";
}

/** The token is missing, unknown, expired or revoked. */
export class UnauthenticatedError extends SandboxError {
  override readonly reason = "UNAUTHENTICATED";
}

/** The token's role lacks the RPC, or a principal tried to decide its own call. */
export class PermissionDeniedError extends SandboxError {
  override readonly reason = "PERMISSION_DENIED";
}

/** This daemon has no such RPC. */
export class UnknownRpcError extends SandboxError {
  override readonly reason = "UNKNOWN_RPC";
}

/** No such organization, image, token, agent, artifact or link, for this caller. */
export class NotFoundError extends SandboxError {
  override readonly reason = "NOT_FOUND";
}

/** The configuration does not admit this organization, agent, user or profile. */
export class AgentNotAllowedError extends SandboxError {
  override readonly reason = "AGENT_NOT_ALLOWED";
}

/** The profile names no approved image. */
export class ImageNotApprovedError extends SandboxError {
  override readonly reason = "IMAGE_NOT_APPROVED";
}

/** The session has not been opened. */
export class SessionNotFoundError extends SandboxError {
  override readonly reason = "SESSION_NOT_FOUND";
}

/** The session has another user, agent, profile or scope, or its profile is no longer configured. */
export class SessionMismatchError extends SandboxError {
  override readonly reason = "SESSION_MISMATCH";
}

/** Reconcile retired the session. */
export class SessionRetiredError extends SandboxError {
  override readonly reason = "SESSION_RETIRED";
}

/** The session is paused. */
export class SessionPausedError extends SandboxError {
  override readonly reason = "SESSION_PAUSED";
}

/** The conversation was deleted. */
export class ConversationDeletedError extends SandboxError {
  override readonly reason = "CONVERSATION_DELETED";
}

/** No such call, or its record has expired. */
export class CallNotFoundError extends SandboxError {
  override readonly reason = "CALL_NOT_FOUND";
}

/** The id belongs to a request with other content. */
export class RequestIdReusedError extends SandboxError {
  override readonly reason = "REQUEST_ID_REUSED";
}

/** The configuration disables the function. */
export class FunctionDisabledError extends SandboxError {
  override readonly reason = "FUNCTION_DISABLED";
}

/** The request holds a credential. `metadata` has its `kind` and `place`. */
export class CredentialDetectedError extends SandboxError {
  override readonly reason = "CREDENTIAL_DETECTED";
}

/** The approver rejected the call. */
export class RejectedError extends SandboxError {
  override readonly reason = "REJECTED";
}

/** The call was not approved and started in time. */
export class ApprovalExpiredError extends SandboxError {
  override readonly reason = "APPROVAL_EXPIRED";
}

/** The digest or file is not the review's, or what was approved changed three times. */
export class ReviewChangedError extends SandboxError {
  override readonly reason = "REVIEW_CHANGED";
}

/** The call is not pending. */
export class AlreadyDecidedError extends SandboxError {
  override readonly reason = "ALREADY_DECIDED";
}

/** The call was cancelled, or its session was reset, retired or deleted under the call. */
export class CancelledError extends SandboxError {
  override readonly reason = "CANCELLED";
}

/** The daemon or the sandbox stopped under the call. */
export class InterruptedError extends SandboxError {
  override readonly reason = "INTERRUPTED";
}

/** An argv's program is missing or not executable. A shell line reports that by its exit code. */
export class CommandNotFoundError extends SandboxError {
  override readonly reason = "COMMAND_NOT_FOUND";
}

/** The command is over, or its stdin is closed. */
export class CommandEndedError extends SandboxError {
  override readonly reason = "COMMAND_ENDED";
}

/** Nothing listens on the forwarded port. */
export class PortClosedError extends SandboxError {
  override readonly reason = "PORT_CLOSED";
}

/** Too many commands, sessions, pending calls or forwarded connections. */
export class ConcurrencyLimitError extends SandboxError {
  override readonly reason = "CONCURRENCY_LIMIT";
}

/** Too large a file, too many files, or the hour's budget is spent. */
export class TransferLimitError extends SandboxError {
  override readonly reason = "TRANSFER_LIMIT";
}

/** The workspace's disk is full, or the staged files have grown too large to review. */
export class DiskLimitError extends SandboxError {
  override readonly reason = "DISK_LIMIT";
}

/** The path, or a command's `cwd`, does not exist. */
export class FileNotFoundError extends SandboxError {
  override readonly reason = "FILE_NOT_FOUND";
}

/** The path is read-only, closed by its mode, or out of bounds. */
export class FileAccessDeniedError extends SandboxError {
  override readonly reason = "FILE_ACCESS_DENIED";
}

/** A move's destination exists. */
export class FileExistsError extends SandboxError {
  override readonly reason = "FILE_EXISTS";
}

/** The file shrank while being read, or changed before a repeat. */
export class FileChangedError extends SandboxError {
  override readonly reason = "FILE_CHANGED";
}

/** A file was needed, or a folder to remove is not empty. */
export class IsADirectoryError extends SandboxError {
  override readonly reason = "IS_A_DIRECTORY";
}

/** A part of the path is no directory. */
export class NotADirectoryError extends SandboxError {
  override readonly reason = "NOT_A_DIRECTORY";
}

/** The path is a FIFO, socket or device. */
export class NotARegularFileError extends SandboxError {
  override readonly reason = "NOT_A_REGULAR_FILE";
}

/** Only some files were released. `call.published` says which, and why. */
export class PartialPublishError extends SandboxError {
  override readonly reason = "PARTIAL_PUBLISH";
}

/** Another server's tool reported an error. */
export class ToolFailedError extends SandboxError {
  override readonly reason = "TOOL_FAILED";
}

/** The audit log's chain does not hold. */
export class AuditBrokenError extends SandboxError {
  override readonly reason = "AUDIT_BROKEN";
}

/** The daemon takes no new sessions or commands. */
export class DrainingError extends SandboxError {
  override readonly reason = "DRAINING";
}

/** The host failed, not the request, or has less than `storage.min_free`. */
export class ProviderError extends SandboxError {
  override readonly reason = "PROVIDER_ERROR";
}
