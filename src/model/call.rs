//! The record of a tool call.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::*;

/// The `rule` of a call that an operator has made. No agent's table judges it, and no configuration key has this name.
pub const OPERATOR: &str = "operator";
/// The size limit of the reason for a rejection.
pub const MAX_REASON_BYTES: usize = 2000;

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: Id,
    pub session_id: Id,
    pub key: SessionKey,
    pub user: Name,
    pub agent: Name,
    pub principal: String,
    pub generation: u32,
    pub request_id: RequestId,
    /// The request, with its credentials masked.
    pub request: Request,
    pub credentials: Vec<Credential>,
    /// Salted digests of the credentials that approving this call would let through from then on.
    pub credentials_to_remember: Vec<Digest>,
    /// A digest of the request, which tells a retry from a different request under the same id.
    pub fingerprint: Digest,
    /// The configuration key that gave the call its mode.
    pub rule: String,
    /// The version number of this record. Revision 0 is not stored yet, and must not be shown to anyone.
    pub revision: u32,
    pub state: CallState,
    /// The name of the limit that keeps the call queued.
    pub queued_by: Option<String>,
    pub outcome: Option<Outcome>,
    pub error: Option<Error>,
    pub review: Option<Review>,
    pub decision: Option<Decision>,
    /// The grants that let it run with no decision of its own.
    pub grants: Vec<Grant>,
    /// The command's latest rehearsal.
    pub rehearsal: Option<Rehearsal>,
    pub result: Option<CommandResult>,
    pub published: Vec<Publication>,
    pub tool: Option<ToolPin>,
    /// A page of `list_artifacts`, or the one that `read_artifact` read.
    pub artifacts: Vec<Artifact>,
    /// The snapshots that it listed, or the one that it made or used.
    pub snapshots: Vec<Snapshot>,
    /// Where a listing continues.
    pub next_page: Option<Vec<u8>>,
    /// The call's files. They are stored separately, and absent from listings of calls. For a command's review, this
    /// holds only the first files.
    pub files: Arc<Vec<FileInfo>>,
    pub file_count: usize,
    pub created_at: Timestamp,
    /// When its caller stops waiting for it. It does not start after that.
    pub deadline: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CallState {
    Pending,
    Queued,
    Running,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signaled,
    TimedOut,
    OutOfMemory,
    Succeeded,
    Cancelled,
    Rejected,
    ApprovalExpired,
    ReviewChanged,
    Interrupted,
    Failed,
}

#[derive(Clone, Debug)]
pub struct Review {
    pub digest: Digest,
    pub expires_at: Timestamp,
    pub profile: ProfileSummary,
    pub background: Vec<ProcessInfo>,
    pub changes: u32,
    /// How many approvals were voided because the review changed.
    pub voided: u32,
    /// Present for a command, except in records of format 1, which keep all of the review's files in the call.
    pub workspace: Option<ReviewedWorkspace>,
    /// The grants that would spare the approver more calls like this one.
    pub proposed_grants: Vec<Scope>,
    /// The hosts that earlier approvals have opened to the session.
    pub open_hosts: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub approved: bool,
    pub principal: String,
    /// The user that the approver's token is limited to, if it is.
    pub user: Option<Name>,
    pub reason: String,
    /// The grants that came with an approval.
    pub grants: Vec<Grant>,
    /// The name of the snapshot that the approver wants taken before the call acts.
    pub snapshot: Option<Name>,
    pub at: Timestamp,
}

impl ToolCall {
    /// A new call, not yet stored.
    pub fn new(
        session: &SessionRecord,
        principal: String,
        request: Request,
        request_id: Option<RequestId>,
        fingerprint: Digest,
    ) -> Self {
        let id = Id::generate();
        Self {
            request_id: request_id.unwrap_or_else(|| RequestId::from(&id)),
            id,
            session_id: session.id.clone(),
            key: session.key.clone(),
            user: session.user.clone(),
            agent: session.agent.clone(),
            principal,
            generation: session.generation,
            request,
            credentials: Vec::new(),
            credentials_to_remember: Vec::new(),
            fingerprint,
            rule: String::new(),
            revision: 0,
            state: CallState::Queued,
            queued_by: None,
            outcome: None,
            error: None,
            review: None,
            decision: None,
            grants: Vec::new(),
            rehearsal: None,
            result: None,
            published: Vec::new(),
            tool: None,
            artifacts: Vec::new(),
            snapshots: Vec::new(),
            next_page: None,
            files: Arc::default(),
            file_count: 0,
            created_at: Timestamp::now(),
            deadline: None,
            started_at: None,
            finished_at: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.state == CallState::Finished
    }

    /// `time`, or its deadline if that is earlier.
    pub fn no_later_than(&self, time: Timestamp) -> Timestamp {
        self.deadline.map_or(time, |deadline| deadline.min(time))
    }

    pub fn check_deadline(&self) -> Result<()> {
        match self.deadline.is_some_and(|deadline| deadline <= Timestamp::now()) {
            true => Err(Reason::Cancelled.because("its time limit passed before it could start")),
            false => Ok(()),
        }
    }

    pub fn is_by_operator(&self) -> bool {
        self.rule == OPERATOR
    }

    /// Whether it is unfinished, or has left a process running.
    pub fn can_be_cancelled(&self) -> bool {
        !self.is_finished() || self.result.as_ref().is_some_and(|result| !result.left_running.is_empty())
    }

    /// The review, while there is a decision to make.
    pub fn open_review(&self) -> Option<&Review> {
        self.review.as_ref().filter(|_| self.state == CallState::Pending)
    }

    /// A recoverable failure before anything started leaves the request id free for the retry.
    pub fn holds_request_id(&self) -> bool {
        self.error.as_ref().is_none_or(|error| error.started || error.retry() != Retry::SameId)
    }

    /// Whether the call is pending, or approved but not started. Such a call is kept across a restart.
    pub fn survives_restart(&self) -> bool {
        self.review.is_some() && self.started_at.is_none()
    }

    /// Whether this is a partial publish whose remaining approved copies a retry would release.
    pub fn can_be_continued(&self) -> bool {
        let is_partial = self.error.as_ref().is_some_and(|error| error.reason == Reason::PartialPublish);
        is_partial && self.published.iter().any(Publication::awaits_release)
    }

    /// The state or, once there is one, the outcome.
    pub fn status(&self) -> String {
        let exit = self.result.as_ref().and_then(|result| result.exit);
        self.outcome.map_or_else(|| self.state.to_string(), |outcome| outcome.with_exit(exit))
    }

    pub fn provenance(&self) -> Provenance {
        let user = self.user.clone();
        let agent = self.agent.clone();
        Provenance { session_id: self.session_id.clone(), key: self.key.clone(), user, agent }
    }

    /// What approving it does to the network, for an approver.
    pub fn host_notice(&self) -> Option<String> {
        let hosts = Some(self.request.hosts()).filter(|hosts| !hosts.is_empty())?.join(", ");
        let span = if self.request.command().is_some() { "this command's processes live" } else { "the grant lasts" };
        Some(format!("While {span}, the whole session can reach {hosts} and send out whatever the workspace holds."))
    }

    pub fn reviewed_workspace(&self) -> Option<&ReviewedWorkspace> {
        self.review.as_ref()?.workspace.as_ref()
    }

    /// How many files at the start of the list need the approver's attention.
    pub fn leading_file_count(&self) -> usize {
        self.reviewed_workspace().map_or(self.file_count, |reviewed| reviewed.leading_count)
    }

    pub fn set_files(&mut self, files: Vec<FileInfo>) {
        self.file_count = files.len();
        self.files = Arc::new(files);
    }

    pub fn finish(&mut self, outcome: Outcome) {
        self.state = CallState::Finished;
        self.queued_by = None;
        self.outcome = Some(outcome);
        self.credentials_to_remember.clear();
        self.rehearsal.iter_mut().filter(|it| it.state == RehearsalState::Running).for_each(Rehearsal::void);
        self.finished_at = Some(Timestamp::now());
    }

    /// Records that everything that the command left running has ended.
    pub fn end_background(&mut self, outcome: Outcome, cause: &str, output: [OutputExtent; 2]) {
        let Some(result) = &mut self.result else { return };
        let processes = std::mem::take(&mut result.left_running);
        let call_id = self.id.clone();
        result.background =
            Some(EndedJob { call_id, processes, outcome, cause: cause.into(), at: Timestamp::now(), output });
    }

    pub fn ended_job(&self) -> Option<&EndedJob> {
        self.result.as_ref()?.background.as_ref()
    }

    pub fn fail(&mut self, error: Error) {
        self.finish(Outcome::of_error(&error));
        self.error = Some(error.with("call_id", &self.id));
    }

    /// Fails a call that could not go on. A publish that had started keeps its request id, and can be continued if the
    /// error is recoverable.
    pub fn abandon(&mut self, error: Error) {
        if self.published.is_empty() || self.started_at.is_none() {
            return self.fail(error);
        } else if !error.recoverable() {
            return self.fail(error.after_start());
        }
        self.published.iter_mut().filter(|it| it.awaits_release()).for_each(|it| it.error = Some(error.clone()));
        self.fail(Error::partial_publish(&self.published));
    }

    /// A copy of the record with the next revision number, to which the next change is applied.
    pub fn next_revision(&self) -> Self {
        Self { revision: self.revision + 1, ..self.clone() }
    }
}

impl Outcome {
    /// Its name, with the exit code or the signal if it has one.
    pub fn with_exit(self, exit: Option<Exit>) -> String {
        match (self, exit) {
            (Self::Exited | Self::Signaled, Some(Exit::Code(n) | Exit::Signal(n))) => format!("{self} {n}"),
            _ => self.to_string(),
        }
    }

    pub fn of_error(error: &Error) -> Self {
        match error.reason {
            Reason::Cancelled => Self::Cancelled,
            Reason::Rejected => Self::Rejected,
            Reason::ApprovalExpired => Self::ApprovalExpired,
            Reason::ReviewChanged => Self::ReviewChanged,
            Reason::Interrupted => Self::Interrupted,
            _ => Self::Failed,
        }
    }
}

impl Review {
    pub fn check_current(&self) -> Result<()> {
        if self.expires_at <= Timestamp::now() { Err(self.expired()) } else { Ok(()) }
    }

    pub fn expired(&self) -> Error {
        Reason::ApprovalExpired.because(format_args!("the call was not approved and started by {}", self.expires_at))
    }
}

impl Decision {
    pub fn made_by(&self) -> String {
        describe_approver(&self.principal, self.user.as_deref())
    }

    pub fn new(approved: bool, principal: &str, reason: String) -> Self {
        let (user, grants, snapshot) = Default::default();
        Self { approved, principal: principal.to_owned(), user, reason, grants, snapshot, at: Timestamp::now() }
    }
}
