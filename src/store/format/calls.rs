//! The stored forms of tool calls, with their requests, results and artifacts.

use std::{collections::BTreeMap, time::Duration};

use crate::model::*;

// In format 2, most of a command's files are entries of its workspace.
stored_struct!(ToolCall, format 2, without files {
    id: Id,
    session_id: Id,
    key: SessionKey,
    user: Name,
    agent: Name,
    principal: String,
    generation: u32,
    request_id: RequestId,
    request: Request,
    credentials: Vec<Credential>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    credentials_to_remember: Vec<Digest>,
    fingerprint: Digest,
    rule: String,
    revision: u32,
    state: CallState,
    queued_by: Option<String>,
    outcome: Option<Outcome>,
    error: Option<Error>,
    review: Option<Review>,
    decision: Option<Decision>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    grants: Vec<Grant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rehearsal: Option<Rehearsal>,
    result: Option<CommandResult>,
    published: Vec<Publication>,
    tool: Option<ToolPin>,
    artifacts: Vec<Artifact>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    snapshots: Vec<Snapshot>,
    next_page: Option<Vec<u8>>,
    file_count: usize,
    created_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deadline: Option<Timestamp>,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
});

stored_enum!(CallState in "snake_case" { Pending, Queued, Running, Finished });

stored_enum!(Outcome in "snake_case" {
    Exited, Signaled, TimedOut, OutOfMemory, Succeeded, Cancelled, Rejected, ApprovalExpired, ReviewChanged,
    Interrupted, Failed,
});

stored_struct!(Credential {
    kind: String,
    place: String,
    #[serde(default = "super::forms::default_of::<Certainty>")]
    certainty: Certainty,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    waiver: Option<Waiver>,
});

stored_enum!(Certainty in "snake_case" { Doubtful, Certain });

stored_enum!(Waiver in "snake_case" { Exempt, Approved });

stored_struct!(Review {
    digest: Digest,
    expires_at: Timestamp,
    profile: ProfileSummary,
    background: Vec<ProcessInfo>,
    changes: u32,
    voided: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    workspace: Option<ReviewedWorkspace>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    proposed_grants: Vec<Scope>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    open_hosts: Vec<String>,
});

stored_struct!(Decision {
    approved: bool,
    principal: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<Name>,
    reason: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    grants: Vec<Grant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    snapshot: Option<Name>,
    at: Timestamp,
});

stored_struct!(ProcessInfo { pid: u32, command: String, deadline: Timestamp });

stored_struct!(ToolPin { digest: Digest, description: String });

stored_enum!(Request in "snake_case" {
    RunCommand(command: Command),
    StageFiles = StageRequest,
    ReadFile(request: ReadRequest),
    ListFiles(request: ListRequest),
    ResetWorkspace = ResetRequest,
    PublishFiles(request: PublishRequest),
    ListArtifacts(request: ListArtifactsRequest),
    ReadArtifact(request: ReadArtifactRequest),
    MoveFile(request: MoveRequest),
    RemoveFile(request: RemoveRequest),
    ForwardPort(request: ForwardRequest),
    CallTool(request: ToolRequest),
    RequestHost(request: HostRequest),
    CreateSnapshot(request: CreateSnapshotRequest),
    ListSnapshots = ListSnapshotsRequest,
    RestoreSnapshot(request: RestoreSnapshotRequest),
    DeleteSnapshot(request: DeleteSnapshotRequest),
    ForkSession(request: ForkRequest),
});

stored_as_its_field!(PublishRequest(Vec<WorkspacePath>));
stored_as_its_field!(ListArtifactsRequest(Page));
stored_as_its_field!(ReadArtifactRequest(Id));
stored_as_its_field!(CreateSnapshotRequest(Option<Name>));
stored_as_its_field!(RestoreSnapshotRequest(Name));
stored_as_its_field!(DeleteSnapshotRequest(Name));

stored_struct!(ForkRequest {
    conversation: ConversationId,
    snapshot: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<Name>,
});

stored_struct!(Command {
    program: Program,
    cwd: WorkspacePath,
    env: BTreeMap<String, String>,
    timeout: Option<Duration>,
    stdin: Stdin,
    reason: String,
    as_root: bool,
    list_changes: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    hosts: Vec<String>,
});

stored_enum!(Program in "snake_case" { Shell(line: String), Argv(words: Vec<String>) });

stored_enum!(Stdin in "snake_case" {
    Null,
    Bytes { size: u64, sha256: Digest },
    File(path: WorkspacePath),
    Open,
    Terminal(size: TerminalSize),
});

stored_struct!(TerminalSize { rows: u16, columns: u16 });

stored_struct!(ReadRequest {
    path: WorkspacePath,
    offset: u64,
    length: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    recursive: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lines: Option<Lines>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    search: Option<Search>,
});

stored_struct!(Lines { first: u64, last: Option<u64> });

stored_struct!(Search { pattern: String, glob: String });

stored_struct!(ListRequest {
    path: WorkspacePath,
    recursive: bool,
    page_size: usize,
    after: Vec<u8>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    skips_tool_folders: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    depth: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    watches: bool,
});

stored_struct!(MoveRequest { path: WorkspacePath, destination: WorkspacePath, overwrite: bool });

stored_struct!(RemoveRequest { path: WorkspacePath, recursive: bool });

stored_struct!(ForwardRequest {
    port: u16,
    duration: Option<std::time::Duration>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_for_link: bool,
});

stored_struct!(HostRequest { host: String, reason: String });

stored_struct!(ToolRequest { function: FunctionName, arguments: String });

stored_struct!(Page {
    size: usize,
    before: Option<Id>,
});

stored_struct!(CommandResult {
    exit: Option<Exit>,
    output: [OutputExtent; 2],
    wall_time: Duration,
    cpu_time: Duration,
    max_rss: u64,
    limits_hit: Vec<Limit>,
    denials: Vec<Denial>,
    left_running: Vec<ProcessInfo>,
    changes: Option<Changes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    background: Option<EndedJob>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ended_jobs: Vec<EndedJob>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_rehearsed: bool,
});

stored_struct!(Rehearsal {
    id: Id,
    state: RehearsalState,
    asked_by: String,
    started_at: Timestamp,
    gaps: Vec<String>,
    outcome: Option<Outcome>,
    result: Option<CommandResult>,
    changes: Vec<FileChange>,
    change_count: usize,
});

stored_enum!(RehearsalState in "snake_case" { Running, Complete, Incomplete, Void });

stored_struct!(FileChange { kind: ChangeKind, path: String, detail: String });

stored_enum!(ChangeKind in "snake_case" { Created, Changed, Removed, Renamed, Mode, Touched, Many });

stored_struct!(EndedJob {
    call_id: Id,
    processes: Vec<ProcessInfo>,
    outcome: Outcome,
    cause: String,
    at: Timestamp,
    output: [OutputExtent; 2],
});

stored_enum!(Exit in "snake_case" { Code(code: i32), Signal(signal: i32) });

stored_struct!(OutputExtent { written: u64, limit: u64 });

stored_enum!(Limit in "snake_case" { Timeout, Memory, Cpu, Processes, Disk, Output, Connections, Storage });

stored_struct!(Denial {
    host: String,
    port: u16,
    reason: DenialReason,
    count: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ask: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_uncertain: bool,
});

stored_enum!(DenialReason in "snake_case" {
    NotAllowed, Denied, PrivateAddress, SniMismatch, HostMismatch, Malformed, TooManyConnections, UntrustedServer,
});

stored_struct!(Changes {
    created: Vec<String>,
    changed: Vec<String>,
    removed: Vec<String>,
    incomplete: bool,
});

stored_struct!(FileInfo {
    path: String,
    lossy_path: bool,
    kind: FileKind,
    size: u64,
    mode: Option<u32>,
    sha256: Option<Digest>,
    link_target: Option<String>,
    modified: Option<Timestamp>,
    marks: Vec<FileMark>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resolved_path: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    follows_link: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaces: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    listed: Option<Listed>,
});

stored_struct!(Listed { uid: u32, gid: u32, target_kind: Option<FileKind> });

stored_enum!(FileKind in "snake_case" { File, Directory, Symlink, Other, Missing });

stored_enum!(FileMark in "snake_case" {
    Binding, Named, New, ChangedSinceStaging, ChangedSinceReview, Credential, Removed, BeingWritten, Restored,
});

stored_struct!(Publication {
    path: String,
    copy: Option<usize>,
    artifact: Option<Artifact>,
    error: Option<Error>,
});

stored_struct!(Artifact, format 1 {
    id: Id,
    path: String,
    size: u64,
    sha256: Digest,
    media_type: String,
    call_id: Id,
    created_at: Timestamp,
});

stored_struct!(Provenance, format 1 {
    session_id: Id,
    key: SessionKey,
    user: Name,
    agent: Name,
});

stored_struct!(Error {
    reason: Reason,
    message: String,
    started: bool,
    retry_after: Option<Duration>,
    details: BTreeMap<String, String>,
});

stored_enum!(Reason in "SCREAMING_SNAKE_CASE" {
    InvalidArgument, Unauthenticated, PermissionDenied, UnknownRpc, NotFound, AgentNotAllowed, ImageNotApproved,
    SessionNotFound, SessionMismatch, SessionRetired, SessionPaused, ConversationDeleted, WorkspaceReset, CallNotFound,
    RequestIdReused, FunctionDisabled, CredentialDetected, Rejected, ApprovalExpired, ReviewChanged, AlreadyDecided,
    Cancelled, Interrupted, CommandNotFound, CommandEnded, PortClosed, FileExists, ConcurrencyLimit, TransferLimit,
    DiskLimit, FileNotFound, FileAccessDenied, FileChanged, IsADirectory, NotADirectory, NotARegularFile,
    PartialPublish, ToolFailed, AuditBroken, Draining, ProviderError,
});
