//! Pausing a call for a decision, and making that decision.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::select};
use tokio::time::{Instant, sleep};

use super::{
    call::Job,
    calls::Calls,
    connections::Connections,
    inputs,
    reviews::{Locked, Reviews},
    states,
    verdicts::Verdicts,
};
use crate::{
    model::*,
    policy::{Mode, Verdict},
    resources::Quota,
    supervisor::{
        access::{Authorized, Caller, rights},
        shared::Shared,
    },
};

const MAX_REASON_BYTES: usize = 2000;
/// How long a write waits for approved commands to end, before it needs confirmation itself.
const WRITE_WAIT: Duration = Duration::from_secs(3);
const WRITE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Approvals {
    shared: Arc<Shared>,
    calls: Arc<Calls>,
    verdicts: Arc<Verdicts>,
    reviews: Arc<Reviews>,
    connections: Arc<Connections>,
    pending_calls: Quota,
}

impl Approvals {
    pub(super) fn new(
        shared: Arc<Shared>,
        calls: Arc<Calls>,
        verdicts: Arc<Verdicts>,
        reviews: Arc<Reviews>,
        connections: Arc<Connections>,
    ) -> Arc<Self> {
        Arc::new(Self { shared, calls, verdicts, reviews, connections, pending_calls: Quota::default() })
    }

    pub async fn approve(
        &self,
        caller: &Authorized<rights::ApproveToolCall>,
        id: &Id,
        digest: Digest,
    ) -> Result<Arc<ToolCall>> {
        self.decide(caller, id, Some(digest), Decision::new(true, &caller.principal(), String::new())).await
    }

    /// With a digest, only the review that has it is rejected.
    pub async fn reject(
        &self,
        caller: &Authorized<rights::RejectToolCall>,
        id: &Id,
        digest: Option<Digest>,
        reason: String,
    ) -> Result<Arc<ToolCall>> {
        if reason.len() > MAX_REASON_BYTES {
            return Err(Error::invalid(format_args!("a reason is at most {MAX_REASON_BYTES} bytes")));
        }
        self.decide(caller, id, digest, Decision::new(false, &caller.principal(), reason)).await
    }

    async fn decide(
        &self,
        caller: &Caller,
        id: &Id,
        seen: Option<Digest>,
        decision: Decision,
    ) -> Result<Arc<ToolCall>> {
        let call = self.calls.find_for(caller, id).await?;
        if caller.token().is_some() && caller.made(&call.current()) {
            return Err(Reason::PermissionDenied.because("no principal decides its own call"));
        }
        if decision.approved && !self.calls.refresh_review(&call).await? {
            return Err(Reason::ReviewChanged.because("the workspace has been written to since that review"));
        }
        let calls = self.calls.clone();
        let decide = Box::new(move |call: &mut ToolCall| states::decide(call, seen, decision));
        self.shared.tasks.detach(async move { calls.update(&call, decide).await }).await
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending_calls.taken()
    }

    /// Returns the verdict if the call needs approval, and fails if it may not run at all.
    pub(super) async fn ask_policy(&self, job: &Job) -> Result<Option<Verdict>> {
        self.await_approved_processes(job).await?;
        self.verdicts.parse_once(job).await?;
        self.verdict_if_paused(job)
    }

    /// Stores the call as pending, and returns once it is approved. Until then its review follows the session's files.
    pub(super) async fn await_approval(&self, job: &Job, verdict: &Verdict) -> Result<()> {
        let Job { session, call } = job;
        let mut record = call.watch();
        let mut outdated = session.watch_outdated_reviews();
        let mut config = self.shared.watch_config();
        config.mark_unchanged();
        let claim = session.claim(Counted::Pending, &self.shared.config());
        let _counted = match call.current().review {
            Some(_) => self.pending_calls.take_regardless(&claim),
            None => {
                let counted = self.pending_calls.take(&claim)?;
                self.connections.pin_definition(job).await?;
                inputs::sync(&self.shared.dir, job).await?;
                self.present(job, verdict).await?;
                counted
            }
        };
        loop {
            let current = record.borrow_and_update().clone();
            let (CallState::Pending, Some(review)) = (current.state, &current.review) else {
                return current.error.clone().map_or(Ok(()), Err);
            };
            // A review shows its profile too, which a reload may change.
            let may_have_changed = select(outdated.changed().boxed(), config.changed().boxed());
            tokio::select! {
                why = call.stopped() => return Err(why),
                _ = record.changed() => {}
                _ = may_have_changed => match self.present(job, verdict).await {
                    // A failed refresh is safe to skip, since the review is checked again before the call starts.
                    Err(error) if error.recoverable() => {}
                    other => other?,
                },
                // A sleep does not count time while the host is suspended, so expiry is judged by the clock.
                () = sleep(review.expires_at.remaining()) => review.check_current()?,
            }
        }
    }

    /// The last check before the start: whether the call needs no approval, or is approved for things as they are now.
    /// If they have changed since its approval, it is pending again.
    pub(super) async fn may_start(&self, job: &Job, locked: &mut Locked) -> Result<bool> {
        if self.verdict_if_paused(job)?.is_none() {
            return Ok(true);
        }
        let record = job.call.current();
        let (Some(review), Some(Decision { approved: true, .. })) = (&record.review, &record.decision) else {
            return Ok(false);
        };
        review.check_current()?;
        if self.reviews.is_as_drafted(job, locked)? {
            return Ok(true);
        }
        let draft = self.reviews.draft(job, locked).await?;
        if draft.digest == review.digest {
            return Ok(true);
        }
        self.reviews.remember_shown(job, locked.sandbox.clone(), draft.files()).await;
        let void = |call: &mut ToolCall| {
            states::void_approval(call)?;
            draft.put_in(call, review.expires_at);
            Ok(())
        };
        self.calls.update(&job.call, Box::new(void)).await.map(|_| false)
    }

    fn verdict_if_paused(&self, job: &Job) -> Result<Option<Verdict>> {
        job.call.check_not_stopped()?;
        let verdict = self.verdicts.screen_job(job)?;
        Ok(states::needs_approval(&job.call.current(), verdict.mode).then_some(verdict))
    }

    /// A write needs confirmation while an approved command has a process. Most end soon, so it waits a little first.
    async fn await_approved_processes(&self, Job { session, call }: &Job) -> Result<()> {
        let is_guarded = self.shared.config().policy().edits_while_running(&session.key.org).mode != Mode::Enabled;
        if is_guarded && call.request.function().is_write() && call.current().review.is_none() {
            let deadline = Instant::now() + WRITE_WAIT;
            while session.has_approved_process() && Instant::now() < deadline {
                call.unless_stopped(sleep(WRITE_POLL_INTERVAL)).await?;
            }
        }
        Ok(())
    }

    /// Makes the call pending with a review of things as they are, unless it has been decided meanwhile.
    async fn present(&self, job: &Job, verdict: &Verdict) -> Result<()> {
        self.verdicts.parse_once(job).await?;
        let mut locked = self.reviews.lock(job).await?;
        let draft = self.reviews.draft(job, &mut locked).await?;
        let record = job.call.current();
        self.verdicts.screen_job(job)?;
        if record.review.as_ref().is_some_and(|review| draft.shows_the_same_as(review, &record.files)) {
            return Ok(());
        }
        self.reviews.remember_shown(job, locked.sandbox.clone(), draft.files()).await;
        let expires_at = record.created_at + self.shared.config().approvals.expire_after;
        let present = |call: &mut ToolCall| {
            if call.review.is_none() {
                call.rule = verdict.rule();
            }
            if call.decision.is_none() {
                draft.put_in(call, expires_at);
            }
            Ok(())
        };
        self.calls.update(&job.call, Box::new(present)).await.map(drop)
    }
}
