//! Pausing a call for a decision, and making that decision.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::select_all};
use tokio::time::{Instant, sleep};

use super::{
    call::Job,
    calls::Calls,
    connections::Connections,
    grants::{Giving, Grants},
    inputs,
    rehearsals::Rehearsals,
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
        shared::{Shared, log_failure},
    },
};

/// How long a write waits for approved commands to end, before it needs confirmation itself.
const WRITE_WAIT: Duration = Duration::from_secs(3);
const WRITE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Approvals {
    shared: Arc<Shared>,
    calls: Arc<Calls>,
    verdicts: Arc<Verdicts>,
    reviews: Arc<Reviews>,
    connections: Arc<Connections>,
    grants: Arc<Grants>,
    rehearsals: Arc<Rehearsals>,
    pending_calls: Quota,
}

impl Approvals {
    pub(super) fn new(
        shared: Arc<Shared>,
        calls: Arc<Calls>,
        verdicts: Arc<Verdicts>,
        reviews: Arc<Reviews>,
        connections: Arc<Connections>,
        grants: Arc<Grants>,
        rehearsals: Arc<Rehearsals>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared,
            calls,
            verdicts,
            reviews,
            connections,
            grants,
            rehearsals,
            pending_calls: Quota::default(),
        })
    }

    pub async fn approve(
        &self,
        caller: &Authorized<rights::ApproveToolCall>,
        id: &Id,
        digest: Digest,
        giving: Giving,
    ) -> Result<Arc<ToolCall>> {
        self.decide(caller, id, Some(digest), Decision::new(true, &caller.principal(), String::new()), giving).await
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
        self.decide(caller, id, digest, Decision::new(false, &caller.principal(), reason), Giving::default()).await
    }

    async fn decide(
        &self,
        caller: &Caller,
        id: &Id,
        seen: Option<Digest>,
        mut decision: Decision,
        giving: Giving,
    ) -> Result<Arc<ToolCall>> {
        let call = self.calls.find_for(caller, id).await?;
        if caller.token().is_some() && caller.made(&call.current()) {
            return Err(Reason::PermissionDenied.because("no principal decides its own call"));
        }
        if decision.approved && !self.calls.refresh_review(&call).await? {
            return Err(Reason::ReviewChanged.because("the workspace has been written to since that review"));
        }
        decision.user = caller.user().cloned();
        if decision.approved && call.current().state == CallState::Pending {
            if giving.snapshot_first {
                decision.snapshot = Some(self.name_snapshot_before(&call.current()).await?);
            }
            decision.grants = self.grants.draft(caller, &call.current(), giving)?;
        }
        let holder = self.calls.sessions.loaded(&call.current().key).filter(|_| !decision.grants.is_empty());
        let (calls, grants) = (self.calls.clone(), self.grants.clone());
        let work = async move {
            let decided = calls.update(&call, Box::new(|call| states::decide(call, seen, decision))).await?;
            if let Some(session) = holder {
                log_failure(grants.read_stored(&session).await);
            }
            Ok(decided)
        };
        self.shared.tasks.detach(work).await
    }

    /// Fails if the snapshot could not be taken, so that the approver hears of it before anything runs.
    async fn name_snapshot_before(&self, call: &ToolCall) -> Result<Name> {
        let sessions = &self.calls.sessions;
        sessions.check_place_before(&*sessions.find(&call.key).await?, call).await?;
        format!("before-{}", &call.id[call.id.len() - 8..]).parse()
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending_calls.taken()
    }

    /// Returns the verdict if the call needs approval, and fails if it may not run at all.
    pub(super) async fn ask_policy(&self, job: &Job) -> Result<Option<Verdict>> {
        self.await_approved_processes(job).await?;
        self.verdicts.parse_once(job).await?;
        let verdict = self.current_verdict(job).await?;
        Ok(states::needs_approval(&job.call.current(), verdict.mode).then_some(verdict))
    }

    /// Stores the call as pending, and returns once it is approved or a grant covers it. Until then its review follows
    /// the session's files.
    pub(super) async fn await_approval(&self, job: &Job, verdict: &Verdict) -> Result<()> {
        let Job { session, call } = job;
        let mut record = call.watch();
        let mut outdated = session.watch_outdated_reviews();
        let mut config = self.shared.watch_config();
        config.mark_unchanged();
        let mut permissions = session.permissions.watch();
        // A grant may have come since the verdict.
        if session.permissions.has_grants() {
            permissions.mark_changed();
        }
        // A rehearsal does not outlast its daemon.
        if call.current().review.is_some() && call.current().rehearsal.is_some() {
            outdated.mark_changed();
        }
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
            let Some(review) = current.open_review() else {
                self.rehearsals.discard_unless_shown(job).await;
                return current.error.clone().map_or(Ok(()), Err);
            };
            // A review shows its profile and the open hosts too.
            let changes = [outdated.changed().boxed(), config.changed().boxed(), permissions.changed().boxed()];
            let is_requested = tokio::select! {
                why = call.stopped() => return Err(why),
                _ = record.changed() => continue,
                _ = select_all(changes) => false,
                () = call.rehearsals.requested() => true,
                // A sleep does not count time while the host is suspended, so expiry is judged by the clock.
                () = sleep(review.expires_at.remaining()) => {
                    review.check_current()?;
                    continue;
                }
            };
            let refreshed = match is_requested {
                true => self.present_rehearsed(job, verdict).await,
                false => self.reconsider(job, verdict).await,
            };
            match refreshed {
                // A failed refresh is safe to skip, since the review is checked again before the call starts.
                Err(error) if error.recoverable() || error.reason == Reason::AlreadyDecided => {}
                other => other?,
            }
        }
    }

    /// The last check before the start. It returns the verdict if the call needs no approval, or has it.
    pub(super) async fn may_start(&self, job: &Job, locked: &mut Locked) -> Result<Option<Verdict>> {
        let verdict = self.current_verdict(job).await?;
        let is_free = !states::needs_approval(&job.call.current(), verdict.mode);
        Ok((is_free || self.is_approved_as_it_is(job, locked).await?).then_some(verdict))
    }

    /// If things have changed since the call's approval, it is pending again.
    async fn is_approved_as_it_is(&self, job: &Job, locked: &mut Locked) -> Result<bool> {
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

    async fn current_verdict(&self, job: &Job) -> Result<Verdict> {
        job.call.check_not_stopped()?;
        // The call may get here before its approver's request has put the new grants in memory.
        match job.call.current().decision.as_ref().is_some_and(|decision| !decision.grants.is_empty()) {
            true => self.grants.read_stored(&job.session).await?,
            false => self.grants.drop_ended(&job.session).await?,
        }
        self.verdicts.screen_job(job)
    }

    /// Releases a pending call if a grant now covers it, and otherwise brings its review up to date.
    async fn reconsider(&self, job: &Job, paused_by: &Verdict) -> Result<()> {
        if job.session.permissions.has_grants() {
            self.verdicts.parse_once(job).await?;
            let verdict = self.current_verdict(job).await?;
            if !verdict.grants.is_empty() && verdict.mode == Mode::Enabled {
                return self.calls.update(&job.call, Box::new(|call| states::release(call, &verdict))).await.map(drop);
            }
        }
        self.present(job, paused_by).await?;
        if self.rehearsals.rehearse_if_due(job).await { self.present(job, paused_by).await } else { Ok(()) }
    }

    /// Rehearses the call for the approvers who have asked, unless its review has a rehearsal that holds.
    async fn present_rehearsed(&self, job: &Job, paused_by: &Verdict) -> Result<()> {
        let mut presented = self.present(job, paused_by).await;
        let mut rehearsed = Ok(());
        if presented.is_ok() {
            rehearsed = self.rehearsals.rehearse_if_asked(job).await;
            presented = self.present(job, paused_by).await;
        }
        job.call.rehearsals.answer_requests(&rehearsed.and(presented.clone()));
        presented
    }

    /// A write needs confirmation while an approved command has a process. Most end soon, so it waits a little first.
    async fn await_approved_processes(&self, job @ Job { session, call }: &Job) -> Result<()> {
        let is_guarded = self.shared.config().policy().edits_while_running(&session.key.org).mode != Mode::Enabled;
        if is_guarded && call.request.function().is_write() && call.current().review.is_none() {
            let deadline = Instant::now() + WRITE_WAIT;
            let is_granted = || self.verdicts.screen_job(job).is_ok_and(|verdict| !verdict.grants.is_empty());
            while !session.running_approved_commands().is_empty() && Instant::now() < deadline && !is_granted() {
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
        if draft.shows_the_same_as(&record) {
            return Ok(());
        }
        self.reviews.remember_shown(job, locked.sandbox.clone(), draft.files()).await;
        let expires_at = record.no_later_than(record.created_at + self.shared.config().approvals.expire_after);
        let proposed = self.verdicts.propose_grants(job).await?;
        let present = |call: &mut ToolCall| {
            if call.review.is_none() {
                call.rule = verdict.rule();
                call.grants.clear();
            }
            if call.decision.is_none() {
                draft.put_in(call, expires_at);
                call.review.iter_mut().for_each(|review| review.proposed_grants.clone_from(&proposed));
            }
            Ok(())
        };
        self.calls.update(&job.call, Box::new(present)).await?;
        self.rehearsals.discard_unless_shown(job).await;
        Ok(())
    }
}
