//! The proofs that the gate hands to a function, and all that a function can do with them.

use std::{
    any::Any,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::{
    call::Job,
    calls::Calls,
    credentials::{findings_for, weigh_credentials},
    output::{self, OutputLog},
    reader::WorkspaceReader,
    rehearsals::Rehearsed,
};
use crate::{
    config::Profile,
    model::*,
    policy::{Findings, Weighed},
    resources::{Account, Permit, SteadyWrites},
    sandbox::{Files, PreparedSpawn},
    supervisor::{
        sessions::{
            CallHandle, LiveSandbox, OpenHosts, ServerLink, Session, Sessions,
            workspace::{LockedWorkspace, Workspace},
        },
        shared::Shared,
    },
};

/// Proof that this request has passed policy and, where needed, approval, and is stored as running. Only the gate
/// makes one, and nothing else lets a function write to a sandbox or start a process in it.
pub struct Admitted<F> {
    /// The request as it was sent, with nothing masked.
    pub request: F,
    pub(super) admission: Admission,
}

/// The part of an [`Admitted`] that is the same for every function. It has what the function said that it needs.
pub struct Admission {
    pub(super) shared: Arc<Shared>,
    pub(super) sessions: Arc<Sessions>,
    pub(super) calls: Arc<Calls>,
    pub(super) job: Job,
    pub(super) sandbox: Option<Arc<LiveSandbox>>,
    /// The workspace lock, held since the last check. It is absent if the review binds nothing in the workspace.
    pub(super) workspace: Option<LockedWorkspace>,
    pub(super) may_start_process: bool,
    /// The rehearsal whose result the call gives, in place of acting.
    pub(super) rehearsed: Option<Arc<Rehearsed>>,
    pub(super) slot: Option<Permit>,
    pub(super) prepared_spawn: Option<PreparedSpawn>,
    /// The link on which the tool's definition was checked.
    pub(super) link: Option<Arc<ServerLink>>,
}

/// Proof that policy does not refuse this request. It may still need approval, so all that it allows is to copy files
/// into the daemon's own keeping, for the review.
pub struct Screened<F> {
    pub request: F,
    pub(super) shared: Arc<Shared>,
    pub(super) calls: Arc<Calls>,
    pub(super) job: Job,
    pub(super) reader: WorkspaceReader,
}

impl Admission {
    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.job.session
    }

    pub fn handle(&self) -> &Arc<CallHandle> {
        &self.job.call.handle
    }

    pub fn profile(&self) -> Result<Profile> {
        self.shared.profile(&self.job.session.record())
    }

    /// The whole sandbox. Only a function that holds a slot, and whose review binds the whole workspace, may have it.
    pub fn sandbox_for_process(&self) -> Result<Arc<LiveSandbox>> {
        if self.may_start_process { self.sandbox() } else { Err(lacks("right to start a process")) }
    }

    fn sandbox(&self) -> Result<Arc<LiveSandbox>> {
        self.sandbox.clone().ok_or_else(|| lacks("sandbox"))
    }

    pub fn reader(&self) -> Result<WorkspaceReader> {
        self.sandbox().map(WorkspaceReader::new)
    }

    pub fn steady_writes(&self) -> SteadyWrites {
        self.job.steady_writes()
    }

    pub fn link(&self) -> Result<Arc<ServerLink>> {
        self.link.clone().ok_or_else(|| lacks("server"))
    }

    /// The caller lets go of the lock once its command has started.
    pub fn take_workspace(&mut self) -> Result<LockedWorkspace> {
        self.workspace.take().ok_or_else(|| lacks("workspace"))
    }

    pub fn take_prepared_spawn(&mut self) -> Result<PreparedSpawn> {
        match self.prepared_spawn.take() {
            Some(prepared) => Ok(prepared),
            None => Ok(self.sandbox_for_process()?.sandbox.prepare_spawn(self.job.call.request.runs_as_root())?),
        }
    }

    /// Lets the next command start, before this call has finished.
    pub fn release_slot(&mut self) {
        self.slot = None;
    }

    /// Changes the workspace's files, with room for `new_bytes` more. [`LockedWorkspace::write`] explains the two steps.
    pub async fn write<P: Send + 'static, T: Send + 'static>(
        &mut self,
        new_bytes: u64,
        plan: impl FnOnce(&Workspace, &Files) -> Result<(WritePaths, P)> + Send + 'static,
        act: impl FnOnce(&mut Workspace, &Files, P, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if !self.job.call.request.function().is_write() {
            return Err(lacks("right to write"));
        }
        let sandbox = self.sandbox()?;
        let workspace = self.workspace.as_mut().ok_or_else(|| lacks("workspace"))?;
        let allowance = sandbox.allow_writes(new_bytes, drop)?;
        let written = workspace.write(&self.job.call.id, &sandbox, plan, act).await;
        written.map_err(|error| {
            match error.reason == Reason::DiskLimit && allowance.is_some_and(|it| it.has_reached_ceiling()) {
                true => {
                    Error { message: format!("{error}; the host or the organization is short of storage"), ..error }
                }
                false => error,
            }
        })
    }

    /// Erases the workspace, and finishes this call before any new one can begin.
    pub async fn reset_workspace(&self) -> Result<()> {
        let finish = self.finish(|call| call.finish(Outcome::Succeeded));
        self.sessions.reset(&self.job.session, &self.job.call, finish).await
    }

    /// Leaves a value with the call, for the requests that follow it. It is kept in memory only.
    pub fn hand_over(&self, value: impl Any + Send + Sync) {
        self.job.call.handover.send_replace(Some(Arc::new(value)));
    }

    pub fn withdraw_handover(&self) {
        self.job.call.handover.send_replace(None);
    }

    /// A log for one of the call's streams, which keeps `limit` bytes at most.
    pub fn output_log(&self, stream: Stream, limit: u64) -> OutputLog {
        let Job { session, call } = &self.job;
        let path = self.shared.dir.output(&session.id, &call.id, stream);
        OutputLog::new(session, path, call.output.clone(), stream, limit)
    }

    /// Marks the end of the call's own output, and returns how much has gone to each log.
    pub fn finish_output(&self) -> [OutputExtent; 2] {
        self.job.call.output.finish()
    }

    /// Makes room for this call's output, by removing the session's oldest.
    pub async fn prune_output(&self, is_out_of_room: bool) {
        let Job { session, call } = &self.job;
        output::prune(self.shared.dir.outputs(&session.id), session, call.output.extents(), is_out_of_room).await;
    }

    /// Opens the hosts that the call has been approved for, until the result is dropped.
    pub fn open_hosts(&self) -> Option<OpenHosts> {
        let Job { session, call } = &self.job;
        let hosts =
            Some(call.request.hosts()).filter(|hosts| !hosts.is_empty() && call.current().decision.is_some())?;
        Some(session.permissions.open_for(&call.id, hosts))
    }

    /// Records what has been denied to the finished call and to what it left running.
    pub async fn note_denials(&self, denials: Vec<Denial>) {
        self.calls.note_denials(&self.job, denials).await;
    }

    /// Records that everything that the finished call left running has ended.
    pub async fn end_background(&self, outcome: Outcome, cause: &str, denials: Vec<Denial>) {
        self.calls.end_job(&self.job, outcome, cause, denials).await;
    }

    /// `end` gives the call its outcome.
    pub async fn finish(&self, end: impl FnOnce(&mut ToolCall) + Send) {
        self.calls.finish(&self.job.call, Box::new(end)).await;
    }

    /// `describe` puts the result into the record.
    pub async fn succeed(&self, describe: impl FnOnce(&mut ToolCall) + Send) -> Result<()> {
        let end = |call: &mut ToolCall| {
            describe(call);
            call.finish(Outcome::Succeeded);
        };
        self.finish(end).await;
        Ok(())
    }
}

impl<F> Screened<F> {
    pub(super) fn with_request<G>(self, request: G) -> Screened<G> {
        let Self { shared, calls, job, reader, .. } = self;
        Screened { request, shared, calls, job, reader }
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub fn profile(&self) -> Result<Profile> {
        self.shared.profile(&self.job.session.record())
    }

    pub fn steady_writes(&self) -> SteadyWrites {
        self.job.steady_writes()
    }

    pub fn account(&self) -> &Account {
        &self.job.session.account
    }

    pub fn reader(&self) -> &WorkspaceReader {
        &self.reader
    }

    pub fn findings(&self) -> Findings {
        findings_for(&self.shared, &self.job.session.key.org)
    }

    /// The file that is to hold the copies, one after another.
    pub fn path_of_copies(&self) -> std::path::PathBuf {
        self.shared.dir.frozen(&self.job.session.id, &self.job.call.id)
    }

    pub async fn record_copies(
        &self,
        files: Vec<FileInfo>,
        published: Vec<Publication>,
        findings: Findings,
    ) -> Result<()> {
        let function = self.job.call.request.function();
        let Weighed { credentials, to_remember } =
            weigh_credentials(&self.shared, &self.job.session.record(), &function, findings).await?;
        let describe = |call: &mut ToolCall| {
            call.set_files(files);
            call.published = published;
            call.credentials = credentials;
            call.credentials_to_remember = to_remember;
            Ok(())
        };
        self.calls.update(&self.job.call, Box::new(describe)).await.map(drop)
    }
}

impl<F> Deref for Admitted<F> {
    type Target = Admission;

    fn deref(&self) -> &Admission {
        &self.admission
    }
}

impl<F> DerefMut for Admitted<F> {
    fn deref_mut(&mut self) -> &mut Admission {
        &mut self.admission
    }
}

/// The error for a function that uses something which it did not declare that it needs.
fn lacks(what: &str) -> Error {
    Error::provider(format_args!("the call has no {what}"))
}
