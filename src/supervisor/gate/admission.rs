//! The task that takes one call through the gate, from its submission to its last record.

use std::sync::Arc;

use futures::FutureExt;

use super::{
    Gate,
    admitted::{Admission, Screened},
    call::{Call, Job},
    function::{self, Binds, Needs, function_of},
    inputs,
    reader::WorkspaceReader,
    reviews::Locked,
    states,
};
use crate::{
    model::*,
    policy::Verdict,
    resources::{Permit, Work},
    sandbox::PreparedSpawn,
    supervisor::shared::log_failure,
};

impl Gate {
    /// Gives a new, a continued or a recovered call its task.
    pub(super) fn drive(self: &Arc<Self>, job: Job) {
        self.calls.add(&job);
        let this = self.clone();
        self.shared.tasks.spawn(async move {
            let _over = job.call.task_guard();
            let outcome = this.pass(&job).await;
            job.call.set_processes(None);
            if let Err(error) = outcome {
                this.give_up(&job.call, error).await;
            }
            this.clean_up(&job).await;
        });
    }

    async fn pass(&self, job: &Job) -> Result<()> {
        self.freeze_if_needed(job).await?;
        let mut admission = self.admit(job).await?;
        admission.snapshot_for_approver().await?;
        let acting = match admission.rehearsed.take() {
            Some(rehearsed) => self.rehearsals.conclude(admission, rehearsed).boxed(),
            None => {
                self.rehearsals.discard(job).await;
                function::act(admission)
            }
        };
        tokio::join!(biased; acting, self.reviews.remember_approved(job)).0
    }

    /// Policy, record, rehearsal, approval, slot, check again. It starts over if the review has changed since its approval.
    async fn admit(&self, job: &Job) -> Result<Admission> {
        loop {
            if let Some(verdict) = self.approvals.ask_policy(job).await?
                && !self.rehearsals.rehearse_first(job).await?
            {
                self.approvals.await_approval(job, &verdict).await?;
            }
            let slot = self.slots.take(job).await?;
            if let Some(admission) = self.start(job, slot).await? {
                return Ok(admission);
            }
        }
    }

    /// Checks again, and stores the call as running. The store refuses that while the cluster has no slot free.
    async fn start(&self, job: &Job, slot: Option<Permit>) -> Result<Option<Admission>> {
        loop {
            let Some((admission, verdict)) = self.check_again(job).await? else { return Ok(None) };
            match self.store_as_running(&admission, &verdict).await {
                Ok(prepared_spawn) => return Ok(Some(Admission { slot, prepared_spawn, ..admission })),
                Err(full) if full.reason == Reason::ConcurrencyLimit => {
                    drop(admission);
                    self.slots.await_room_in_cluster(job, full).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Time has passed, so policy and the review are checked once more, under the lock that keeps writes out.
    /// `None` means that the call needs approval, for the first time or again.
    async fn check_again(&self, job: &Job) -> Result<Option<(Admission, Verdict)>> {
        self.verdicts.parse_once(job).await?;
        let link = self.connections.pin_definition(job).await?;
        let mut locked = self.reviews.lock(job).await?;
        let (rehearsed, verdict) = match self.rehearsals.harmless(job) {
            Some((rehearsed, verdict)) => (Some(rehearsed), verdict),
            None => match self.approvals.may_start(job, &mut locked).await? {
                Some(verdict) => (self.rehearsals.approved(job, &locked)?, verdict),
                None => return Ok(None),
            },
        };
        job.call.current().check_deadline()?;
        let Locked { sandbox, workspace } = locked;
        let function = function_of(&job.call.request);
        let admission = Admission {
            shared: self.shared.clone(),
            sessions: self.sessions.clone(),
            calls: self.calls.clone(),
            job: job.clone(),
            sandbox,
            workspace,
            may_start_process: rehearsed.is_none()
                && function.needs() == Needs::Process
                && matches!(function.binds(), Binds::Workspace(_)),
            rehearsed,
            slot: None,
            prepared_spawn: None,
            link,
        };
        Ok(Some((admission, verdict)))
    }

    /// Syncing the record is the slowest step of a command's start, so its child is got ready meanwhile.
    async fn store_as_running(&self, admission: &Admission, verdict: &Verdict) -> Result<Option<PreparedSpawn>> {
        let call = &admission.job.call;
        let start = |call: &mut ToolCall| {
            states::note_grounds(call, verdict);
            states::start(call);
            Ok(())
        };
        let prepare = async {
            let live = admission.sandbox.as_ref().filter(|_| admission.may_start_process)?;
            // Yielding lets the store begin its write first.
            tokio::task::yield_now().await;
            live.sandbox.prepare_spawn(call.request.runs_as_root()).ok()
        };
        let (stored, prepared) = tokio::join!(biased; self.calls.update(call, Box::new(start)), prepare);
        stored.map(|_| prepared)
    }

    /// A function whose review binds copies makes them first, unless it has done so before.
    async fn freeze_if_needed(&self, job: &Job) -> Result<()> {
        let Job { session, call } = job;
        if !matches!(function_of(&call.request).binds(), Binds::FrozenCopies) || !call.current().published.is_empty() {
            return Ok(());
        }
        call.check_not_stopped()?;
        self.verdicts.screen_job(job)?;
        let reader = WorkspaceReader::new(self.sessions.resume(session).await?);
        // The workspace may have been lost as the sandbox resumed.
        self.verdicts.screen_job(job)?;
        let request = call.request.clone();
        function::freeze(Screened {
            request,
            shared: self.shared.clone(),
            calls: self.calls.clone(),
            job: job.clone(),
            reader,
        })
        .await
    }

    async fn give_up(&self, call: &Call, error: Error) {
        // If the call was stopped, report why: any later error is only a consequence of the stop.
        let error = Error { started: error.started, ..call.why_stopped().unwrap_or(error) };
        let waits_for_next_daemon =
            self.shared.tasks.is_stopping() && error.reason == Reason::Interrupted && call.current().survives_restart();
        if waits_for_next_daemon {
            return;
        }
        let fail = |call: &mut ToolCall| {
            error.details.get("rule").inspect(|rule| call.rule.clone_from(rule));
            call.abandon(error);
        };
        self.calls.finish(call, Box::new(fail)).await;
    }

    async fn clean_up(&self, job: &Job) {
        self.rehearsals.discard(job).await;
        let record = job.call.current();
        let inputs = inputs::all_of(&self.shared.dir, &record);
        if record.is_finished() && !record.can_be_continued() && !inputs.is_empty() {
            let account = job.session.account.clone();
            let remove = move || inputs.iter().for_each(|input| drop(account.remove(input)));
            let _ = job.session.account.run(Work::Short, remove).await;
        }
        if record.started_at.is_some() {
            job.session.touch();
        }
        self.calls.remove(job);
        if record.started_at.is_some() && record.request.command().is_some() {
            job.session.park_child();
        }
        // A call that waits for the next daemon leaves the session too, and still needs its grant.
        if !self.shared.tasks.is_stopping() {
            log_failure(self.grants.end_spent_edits(&job.session).await);
        }
    }
}
