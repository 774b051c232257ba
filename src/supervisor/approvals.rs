//! Pausing a call for a decision, and making that decision.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Caller, Supervisor, call::Call, gate::Job, session::Live, writes::WorkspaceLock};
use crate::{model::*, policy::Verdict};

/// The change that ends a call, in place of voiding one more approval.
const LAST_CHANGE: u32 = 3;
const MAX_REASON_BYTES: usize = 2000;
/// How long a reader waits for a review to catch up with a write.
const REFRESH_PATIENCE: Duration = Duration::from_secs(10);

impl Supervisor {
    pub async fn approve(self: &Arc<Self>, caller: &Caller, id: Id, digest: Digest) -> Result<Arc<ToolCall>> {
        let decision = Decision::new(true, &caller.principal, String::new());
        self.decide(caller, id, Some(digest), decision, |call| call.state = CallState::Queued).await
    }

    /// With a digest, only the review that has it is rejected.
    pub async fn reject(
        self: &Arc<Self>,
        caller: &Caller,
        id: Id,
        digest: Option<Digest>,
        reason: String,
    ) -> Result<Arc<ToolCall>> {
        if reason.len() > MAX_REASON_BYTES {
            return Err(Error::invalid(format_args!("a reason is at most {MAX_REASON_BYTES} bytes")));
        }
        let error = Reason::Rejected.because(match reason.as_str() {
            "" => "the approver rejected it".to_owned(),
            reason => format!("the approver rejected it: {reason}"),
        });
        self.decide(caller, id, digest, Decision::new(false, &caller.principal, reason), |call| call.fail(error)).await
    }

    /// Returns once the call, and all that it started, has ended.
    pub async fn cancel(&self, caller: &Caller, id: &Id) -> Result<Arc<ToolCall>> {
        let call = self.call_for(caller, id).await?;
        call.stop(Reason::Cancelled.because(format_args!("cancelled by {}", caller.principal)));
        call.over.cancelled().await;
        Some(call.current()).filter(|call| call.is_finished()).ok_or_else(super::stopping)
    }

    async fn decide(
        self: &Arc<Self>,
        caller: &Caller,
        id: Id,
        digest: Option<Digest>,
        decision: Decision,
        apply: impl FnOnce(&mut ToolCall) + Send + 'static,
    ) -> Result<Arc<ToolCall>> {
        let call = self.call_for(caller, &id).await?;
        if caller.token.is_some() && caller.made(&call.current()) {
            return Err(Reason::PermissionDenied.because("no principal decides its own call"));
        }
        if decision.approved && !self.refresh_review(&call).await? {
            return Err(Reason::ReviewChanged.because("the workspace has been written to since that review"));
        }
        self.detached(async move |this| {
            this.update(&call, |call| {
                let Some(review) = call.review.clone().filter(|_| call.state == CallState::Pending) else {
                    return Err(Reason::AlreadyDecided.because(format_args!("the call is {}, not pending", call.state)));
                };
                review.check_current()?;
                if digest.is_some_and(|digest| digest != review.digest) {
                    return Err(Reason::ReviewChanged.because("that is not the digest of the review as it now stands"));
                }
                call.decision = Some(decision);
                apply(call);
                Ok(())
            })
            .await
        })
        .await
    }

    /// Waits until a pending command's review shows every write so far. Returns false if it still does not.
    pub(super) async fn refresh_review(&self, call: &Call) -> Result<bool> {
        let mut records = call.record.subscribe();
        let record = records.borrow_and_update().clone();
        if record.state != CallState::Pending || record.request.command().is_none() {
            return Ok(true);
        }
        let workspace = WorkspaceId::of_call(&record);
        let reviewed = record.reviewed_workspace().map_or(workspace.first_revision(), |reviewed| reviewed.revision);
        if self.store.revision(&workspace).await? == reviewed {
            return Ok(true);
        }
        // A review that was stored before a restart has had no notice.
        self.in_use(&record.key).inspect(|session| session.files_changed.send_replace(()));
        Ok(timeout(REFRESH_PATIENCE, records.changed()).await.is_ok())
    }

    /// Returns once the call is approved. Until then its review follows the session's files.
    pub(super) async fn await_approval(&self, job: &Job, verdict: &Verdict) -> Result<()> {
        let Job { session, call } = job;
        let (mut record, mut files_changed) = (call.record.subscribe(), session.files_changed.subscribe());
        let claim = session.claim(Counted::Pending, &self.config());
        let _counted = match call.current().review {
            Some(_) => self.pending_calls.take_regardless(&claim),
            None => {
                let counted = self.pending_calls.take(&claim)?;
                self.look_up(job).await?;
                self.sync_inputs(call).await?;
                self.present(job, verdict).await?;
                counted
            }
        };
        loop {
            let current = record.borrow_and_update().clone();
            let (CallState::Pending, Some(review)) = (current.state, &current.review) else {
                return current.error.clone().map_or(Ok(()), Err);
            };
            tokio::select! {
                why = call.stopped() => return Err(why),
                _ = record.changed() => {}
                _ = files_changed.changed() => match self.present(job, verdict).await {
                    // The check before the start catches what this misses.
                    Err(error) if error.recoverable() => {}
                    other => other?,
                },
                // A sleep does not count the time for which the host is suspended, so it is the clock that decides.
                () = sleep(review.expires_at.remaining()) => review.check_current()?,
            }
        }
    }

    /// Makes the call pending with a review of things as they are, unless it has been decided meanwhile.
    async fn present(&self, job: &Job, verdict: &Verdict) -> Result<()> {
        self.parse_once(job).await?;
        let live = self.sandbox_for(job).await?;
        let mut workspace = job.call.unless_stopped(job.session.workspace.clone().lock_owned()).await?;
        let draft = self.draft_review(job, &live, &mut workspace).await?;
        let record = job.call.current();
        self.screen_job(job)?;
        if record.review.as_ref().is_some_and(|review| draft.shows_the_same_as(review, &record.files)) {
            return Ok(());
        }
        self.keep_shown(job, live, &draft.shown.files).await;
        let expires_at = record.created_at + self.config().approvals.expire_after;
        let presented = self.update(&job.call, |call| {
            if call.review.is_none() {
                call.rule = verdict.rule();
            }
            if call.decision.is_none() {
                draft.put_in(call, expires_at);
            }
            Ok(())
        });
        presented.await.map(drop)
    }

    /// The last check before the start: whether the call is approved for things as they are now.
    /// If they have changed, it is pending again.
    pub(super) async fn confirm_approval(
        &self,
        job: &Job,
        live: &Option<Arc<Live>>,
        workspace: &mut WorkspaceLock,
    ) -> Result<bool> {
        let record = job.call.current();
        let (Some(review), Some(Decision { approved: true, .. })) = (&record.review, &record.decision) else {
            return Ok(false);
        };
        review.check_current()?;
        if self.is_as_drafted(job, live, workspace)? {
            return Ok(true);
        }
        let draft = self.draft_review(job, live, workspace).await?;
        if draft.digest == review.digest {
            return Ok(true);
        }
        if review.voided + 1 == LAST_CHANGE {
            return Err(Reason::ReviewChanged.because("what was approved changed three times before it could start"));
        }
        self.keep_shown(job, live.clone(), &draft.shown.files).await;
        let voided = self.update(&job.call, |call| {
            call.decision = None;
            draft.put_in(call, review.expires_at).voided += 1;
            Ok(())
        });
        voided.await.map(|_| false)
    }
}
