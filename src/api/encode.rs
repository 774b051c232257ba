//! Converts records to protobuf messages.

use std::time::{Duration, SystemTime};

use prost::Message;

use super::status;
use crate::{
    model::*,
    policy::Mode,
    proto::{self, call_event},
    supervisor::{Caller, DescribeCall, Event, SessionView, functions::FolderPart},
};

/// The size limit of one page of a call's files. A page and the largest command together fit in a 4 MiB message.
const FILE_PAGE_BYTES: usize = 1 << 20;

/// Maps enums whose variants have the same names on both sides.
macro_rules! same_variants {
    ($($own:ident => $theirs:ident: $($variant:ident)+;)+) => {$(
        impl From<$own> for proto::$theirs {
            fn from(value: $own) -> Self {
                match value { $($own::$variant => Self::$variant),+ }
            }
        }

        impl From<$own> for i32 {
            fn from(value: $own) -> Self {
                proto::$theirs::from(value).into()
            }
        }
    )+};
}

same_variants! {
    SessionState => SessionState: Live Suspended Retired;
    ResetCause => ResetCause: Requested Expired Retired Damaged Restarted NodeLost Restored;
    NodeState => NodeState: Serving Draining Away Silent Lost;
    CallState => CallState: Pending Queued Running Finished;
    Outcome => Outcome: Exited Signaled TimedOut OutOfMemory Succeeded Cancelled Rejected ApprovalExpired ReviewChanged
        Interrupted Failed;
    Limit => Limit: Timeout Memory Cpu Processes Disk Output Connections Storage;
    DenialReason => DenialReason: NotAllowed Denied PrivateAddress SniMismatch HostMismatch Malformed TooManyConnections
        UntrustedServer;
    FileKind => FileKind: File Directory Symlink Other Missing;
    FileMark => FileMark: Binding Named New ChangedSinceStaging ChangedSinceReview Credential Removed BeingWritten
        Restored;
    RehearsalState => RehearsalState: Running Complete Incomplete Void;
    RehearsalPart => RehearsalPart: Stdout Stderr Diff;
    ChangeKind => ChangeKind: Created Changed Removed Renamed Mode Touched Many;
    Role => Role: Runtime Approver Operator Admin Delegator Session Visitor;
    FileEventKind => FileEventKind: Created Written Removed MovedAway Attributes;
    ImageState => ImageState: Unapproved Approved Retired;
    Mode => Mode: Enabled Confirm Disabled;
    Stream => OutputStream: Stdout Stderr;
}

pub fn time(time: Timestamp) -> Option<prost_types::Timestamp> {
    Some(SystemTime::from(time).into())
}

pub fn span(span: Duration) -> Option<prost_types::Duration> {
    span.try_into().ok()
}

pub fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn all<'a, T: 'a, P: From<&'a T>>(items: impl IntoIterator<Item = &'a T>) -> Vec<P> {
    items.into_iter().map(P::from).collect()
}

impl From<SessionView> for proto::Session {
    fn from(SessionView { record, profile, isolation }: SessionView) -> Self {
        let name_only = || proto::Profile { name: record.profile.to_string(), ..Default::default() };
        let layer = |layer: Layer| proto::IsolationLayer { name: layer.name.into(), level: layer.level };
        Self {
            org: record.key.org.to_string(),
            conversation: record.key.conversation.to_string(),
            user: record.user.to_string(),
            agent: record.agent.to_string(),
            scope: record.scope.to_string(),
            node: record.node.clone(),
            id: record.id.to_string(),
            labels: record.labels.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
            lease: record.lease.map(|lease| proto::Lease {
                duration: lease.duration.try_into().ok(),
                pauses: lease.pauses,
                resumes_on_use: lease.resumes_on_use,
                end_time: time(lease.ends_at),
            }),
            paused: record.is_paused,
            state: record.state.into(),
            generation: record.generation,
            profile: Some(profile.as_ref().map_or_else(name_only, Into::into)),
            last_reset: record.last_reset.map(|reset| proto::WorkspaceReset {
                cause: reset.cause.into(),
                reset_time: time(reset.at),
                lost_files: reset.lost_files,
                lost_file_count: reset.lost_file_count as u32,
            }),
            create_time: time(record.created_at),
            last_use_time: time(record.last_used_at),
            erase_time: record.erase_at.and_then(time),
            isolation: isolation.into_iter().map(layer).collect(),
        }
    }
}

impl From<&ProfileSummary> for proto::Profile {
    fn from(profile: &ProfileSummary) -> Self {
        let limits = &profile.limits;
        Self {
            name: profile.name.to_string(),
            image: profile.image.clone(),
            image_digest: profile.image_digest.clone(),
            limits: Some(proto::Limits {
                command_timeout: span(limits.command_timeout),
                max_command_timeout: span(limits.max_command_timeout),
                memory_bytes: limits.memory.0,
                cpus: limits.cpus,
                processes: limits.processes,
                disk_bytes: limits.disk.0,
                output_bytes: limits.output.0,
                file_size_bytes: limits.file_size.0,
                transfer_in_bytes: limits.transfer_in.0,
                transfer_out_bytes: limits.transfer_out.0,
                files_per_transfer: limits.files_per_transfer,
                connections: limits.connections,
                snapshots: limits.snapshots,
            }),
            allow: profile.allow.clone(),
            ask: profile.ask.clone(),
            mounts: profile.mounts.clone(),
            deny: profile.deny.clone(),
            allow_private: profile.allow_private.clone(),
            writable_root: profile.writable_root,
            working_dir: text(profile.working_dir.as_ref()),
            user: text(profile.user.as_ref()),
            secrets: profile
                .secrets
                .iter()
                .cloned()
                .map(|SecretSummary { name, hosts, header }| proto::Secret { name, hosts, header })
                .collect(),
        }
    }
}

/// Encodes a call with one page of its files. `files` holds the call's files from index `first` on.
pub fn call_from(call: &ToolCall, first: usize, files: &[FileInfo]) -> proto::ToolCall {
    let mut bytes = 0;
    let files = files.iter().map(proto::File::from).take_while(|file| {
        bytes += file.encoded_len();
        bytes <= FILE_PAGE_BYTES
    });
    let files: Vec<_> = files.collect();
    let next = first.saturating_add(files.len());
    proto::ToolCall {
        id: call.id.to_string(),
        org: call.key.org.to_string(),
        conversation: call.key.conversation.to_string(),
        user: call.user.to_string(),
        agent: call.agent.to_string(),
        generation: call.generation,
        request_id: call.request_id.to_string(),
        function: call.request.function().to_string(),
        state: call.state.into(),
        outcome: call.outcome.map_or(0, Into::into),
        error: call.error.as_ref().map(status::in_record),
        rule: call.rule.clone(),
        command: call.request.command().map(Into::into),
        path: text(call.subject()),
        review: call.review.as_ref().map(|review| proto::Review {
            digest: review.digest.to_string(),
            expire_time: time(review.expires_at),
            profile: Some((&review.profile).into()),
            background: all(&review.background),
            changes: review.changes,
            revision: text(review.workspace.as_ref().map(|reviewed| reviewed.revision)),
            leading_file_count: call.leading_file_count() as u32,
            proposed_grants: all(&review.proposed_grants),
            host_notice: text(call.host_notice()),
            open_hosts: review.open_hosts.clone(),
        }),
        decision: call.decision.as_ref().map(Into::into),
        grants: all(&call.grants),
        rehearsal: None,
        snapshots: all(&call.snapshots),
        result: call.result.as_ref().map(Into::into),
        files,
        file_count: call.file_count as u32,
        next_file_page_token: text((next < call.file_count).then_some(next)),
        create_time: time(call.created_at),
        start_time: call.started_at.and_then(time),
        finish_time: call.finished_at.and_then(time),
        principal: call.principal.clone(),
        queued_by: text(call.queued_by.as_ref()),
        credentials: all(&call.credentials),
        published: all(&call.published),
        arguments_json: if let Request::CallTool(it) = &call.request { it.arguments.clone() } else { String::new() },
        tool_description: text(call.tool.as_ref().map(|tool| &tool.description)),
        tool_digest: text(call.tool.as_ref().map(|tool| tool.digest)),
        arguments: call.arguments().into_iter().map(|(name, value)| (name.into(), value)).collect(),
    }
}

impl From<&ToolCall> for proto::ToolCall {
    fn from(call: &ToolCall) -> Self {
        call_from(call, 0, &call.files)
    }
}

/// Encodes a call with its rehearsal, if the caller may see that. No other encoding has it.
pub fn call_for(caller: &Caller, call: &ToolCall) -> proto::ToolCall {
    let rehearsal = call.rehearsal.as_ref().filter(|_| caller.sees_rehearsal_of(call));
    proto::ToolCall { rehearsal: rehearsal.map(Into::into), ..call.into() }
}

impl From<&Rehearsal> for proto::Rehearsal {
    fn from(rehearsal: &Rehearsal) -> Self {
        let change = |FileChange { kind, path, detail }| proto::FileChange { kind: kind.into(), path, detail };
        Self {
            state: rehearsal.state.into(),
            notice: rehearsal.notice(),
            asked_by: rehearsal.asked_by.clone(),
            start_time: time(rehearsal.started_at),
            outcome: rehearsal.outcome.map_or(0, Into::into),
            result: rehearsal.result.as_ref().map(Into::into),
            changes: rehearsal.changes.iter().cloned().map(change).collect(),
            change_count: rehearsal.change_count as u32,
        }
    }
}

impl From<&Snapshot> for proto::Snapshot {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            name: snapshot.name.to_string(),
            create_time: time(snapshot.created_at),
            created_by: snapshot.created_by.clone(),
            before_call_id: text(snapshot.before_call.as_ref()),
            size: snapshot.size,
            revision: snapshot.revision.to_string(),
        }
    }
}

impl From<&Decision> for proto::Decision {
    fn from(decision: &Decision) -> Self {
        Self {
            approved: decision.approved,
            principal: decision.principal.clone(),
            user: text(decision.user.as_ref()),
            reason: decision.reason.clone(),
            grants: all(&decision.grants),
            snapshot: text(decision.snapshot.as_ref()),
            decide_time: time(decision.at),
        }
    }
}

impl From<&Scope> for proto::ProposedGrant {
    fn from(scope: &Scope) -> Self {
        Self { scope: scope.to_string(), meaning: scope.meaning().into() }
    }
}

impl From<&Grant> for proto::Grant {
    fn from(grant: &Grant) -> Self {
        Self {
            id: grant.id.to_string(),
            scope: grant.scope.to_string(),
            org: grant.holder.key.org.to_string(),
            conversation: grant.holder.key.conversation.to_string(),
            call_id: grant.call_id.to_string(),
            giver: grant.giver.clone(),
            giver_user: text(grant.giver_user.as_ref()),
            create_time: time(grant.created_at),
            expire_time: time(grant.expires_at),
        }
    }
}

impl From<&WebLink> for proto::Link {
    fn from(link: &WebLink) -> Self {
        Self {
            id: link.id.to_string(),
            url: String::new(),
            org: link.holder.key.org.to_string(),
            conversation: link.holder.key.conversation.to_string(),
            call_id: link.call_id.to_string(),
            target: Some(match &link.target {
                LinkTarget::Artifact(id) => proto::link::Target::ArtifactId(id.to_string()),
                LinkTarget::Port(port) => proto::link::Target::Port((*port).into()),
            }),
            maker: link.maker.principal.clone(),
            create_time: time(link.created_at),
            expire_time: time(link.expires_at),
        }
    }
}

impl From<&Command> for proto::Command {
    fn from(command: &Command) -> Self {
        let mut message = Self {
            cwd: command.cwd.to_string(),
            env: command.env.clone().into_iter().collect(),
            timeout: command.timeout.and_then(span),
            stdin_path: text(command.stdin_path()),
            reason: command.reason.clone(),
            as_root: command.as_root,
            list_changes: command.list_changes,
            hosts: command.hosts.clone(),
            ..Self::default()
        };
        match command.program.clone() {
            Program::Shell(line) => message.shell = line,
            Program::Argv(argv) => message.argv = argv,
        }
        match command.stdin {
            Stdin::Bytes { size, sha256 } => (message.stdin_size, message.stdin_sha256) = (size, sha256.to_string()),
            Stdin::Open => message.open_stdin = true,
            Stdin::Terminal(it) => {
                message.terminal = Some(proto::TerminalSize { rows: it.rows.into(), columns: it.columns.into() })
            }
            Stdin::Null | Stdin::File(_) => {}
        }
        message
    }
}

impl From<&CommandResult> for proto::CommandResult {
    fn from(result: &CommandResult) -> Self {
        let (exit_code, signal) = match result.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        let denial = |Denial { host, port, reason, count, ask, is_uncertain }| proto::Denial {
            host,
            port: port.into(),
            reason: reason.into(),
            count,
            ask: text(ask),
            uncertain: is_uncertain,
        };
        Self {
            exit_code,
            signal,
            stdout_bytes: result.output[0].written,
            stderr_bytes: result.output[1].written,
            truncated: result.output.iter().any(|stream| stream.truncated()),
            wall_time: span(result.wall_time),
            cpu_time: span(result.cpu_time),
            max_rss_bytes: result.max_rss,
            limits_hit: result.limits_hit.iter().map(|&limit| limit.into()).collect(),
            denials: result.denials.iter().cloned().map(denial).collect(),
            left_running: all(&result.left_running),
            background: result.background.as_ref().map(Into::into),
            ended_jobs: all(&result.ended_jobs),
            rehearsed: result.is_rehearsed,
            changes: result.changes.clone().map(|Changes { created, changed, removed, incomplete }| proto::Changes {
                created,
                changed,
                removed,
                incomplete,
            }),
        }
    }
}

impl From<&EndedJob> for proto::EndedJob {
    fn from(job: &EndedJob) -> Self {
        Self {
            call_id: job.call_id.to_string(),
            processes: all(&job.processes),
            outcome: job.outcome.into(),
            cause: job.cause.clone(),
            end_time: time(job.at),
            stdout_bytes: job.output[0].written,
            stderr_bytes: job.output[1].written,
        }
    }
}

impl From<&Publication> for proto::PublishResult {
    fn from(Publication { path, artifact, error, .. }: &Publication) -> Self {
        Self {
            path: path.clone(),
            artifact: artifact.as_ref().map(Into::into),
            error: error.as_ref().map(status::in_record),
        }
    }
}

impl From<&Artifact> for proto::Artifact {
    fn from(artifact: &Artifact) -> Self {
        Self {
            id: artifact.id.to_string(),
            path: artifact.path.clone(),
            size: artifact.size,
            sha256: artifact.sha256.to_string(),
            media_type: artifact.media_type.clone(),
            call_id: artifact.call_id.to_string(),
            create_time: time(artifact.created_at),
        }
    }
}

impl From<&ProcessInfo> for proto::Process {
    fn from(process: &ProcessInfo) -> Self {
        Self { pid: process.pid, command: process.command.clone(), deadline: time(process.deadline) }
    }
}

impl From<&Credential> for proto::Credential {
    fn from(credential: &Credential) -> Self {
        Self {
            kind: credential.kind.clone(),
            place: credential.place.clone(),
            doubtful: credential.certainty == Certainty::Doubtful,
            waived: credential.waiver.is_some(),
            remark: credential.remark().into(),
        }
    }
}

impl From<&FileInfo> for proto::File {
    fn from(file: &FileInfo) -> Self {
        Self {
            path: file.path.clone(),
            kind: file.kind.into(),
            size: file.size,
            mode: file.mode.unwrap_or_default(),
            sha256: text(file.sha256),
            link_target: text(file.link_target.as_ref()),
            modify_time: file.modified.and_then(time),
            lossy_path: file.lossy_path,
            uid: file.listed.map(|it| it.uid),
            gid: file.listed.map(|it| it.gid),
            target_kind: file.listed.and_then(|it| it.target_kind).map_or(0, Into::into),
            resolved_path: text(file.resolved_path.as_ref()),
            marks: file.marks.iter().map(|&mark| mark.into()).collect(),
        }
    }
}

impl From<&FolderPart> for proto::FolderPart {
    fn from(FolderPart { file, data, sha256 }: &FolderPart) -> Self {
        Self { file: file.as_ref().map(Into::into), data: data.clone(), sha256: text(*sha256) }
    }
}

impl From<Event> for proto::CallEvent {
    fn from(event: Event) -> Self {
        let event = match event {
            Event::Call(call) => call_event::Event::Call(Box::new((&*call).into())),
            Event::Output(chunk) => call_event::Event::Output(proto::Output {
                stream: chunk.stream.into(),
                offset: chunk.offset,
                data: chunk.data,
                skipped: chunk.skipped,
            }),
        };
        Self { event: Some(event) }
    }
}
