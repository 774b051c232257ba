//! What a runtime sets on a session: its labels, its lease, and whether it is paused.

use std::sync::Arc;

use futures::FutureExt;

use super::{Session, SessionView, Sessions};
use crate::{
    model::*,
    policy::guard,
    supervisor::access::{Authorized, Caller, rights},
};

/// Each part that is present replaces the session's own.
#[derive(Default)]
pub struct Update {
    pub labels: Option<Labels>,
    pub lease: Option<Lease>,
    pub is_paused: Option<bool>,
}

impl Update {
    fn pause() -> Self {
        Self { is_paused: Some(true), ..Self::default() }
    }
}

impl Sessions {
    pub async fn update(
        self: &Arc<Self>,
        caller: Authorized<rights::UpdateSession>,
        key: SessionKey,
        update: Update,
    ) -> Result<SessionView> {
        guard::check_names("a label", update.labels.iter().flat_map(Labels::texts))?;
        let this = self.clone();
        let work = async move {
            let session = this.find_for(&caller, &key).await?;
            let _admission = session.admission.lock().await;
            let is_resuming = session.record().is_paused && update.is_paused == Some(false);
            this.apply(&session, &caller.principal(), update).await?;
            // A session that cannot start, such as one over a limit, stays paused.
            if is_resuming && let Err(error) = this.resume(&session).await {
                this.apply(&session, DAEMON, Update::pause()).await?;
                return Err(error);
            }
            Ok(this.view(session.record()))
        };
        self.shared.tasks.detach(work).await
    }

    /// Ends the pause of a session whose lease lets a call do that.
    pub(in crate::supervisor) async fn resume_on_use(
        self: &Arc<Self>,
        caller: &Caller,
        session: &Arc<Session>,
    ) -> Result<()> {
        if !session.would_resume_on_use() {
            return Ok(());
        }
        let (this, session, principal) = (self.clone(), session.clone(), caller.principal());
        let work = async move {
            let _admission = session.admission.lock().await;
            let is_paused = session.would_resume_on_use().then_some(false);
            this.apply(&session, &principal, Update { is_paused, ..Update::default() }).await
        };
        self.shared.tasks.detach(work).await
    }

    /// Pauses or deletes the sessions whose lease has ended.
    pub(in crate::supervisor) async fn end_leases(self: &Arc<Self>) -> Result<()> {
        let due = self.shared.store.sessions_out_of_lease().await?;
        self.start_upkeep_of(due, |this, session| this.end_lease(session).boxed()).await;
        Ok(())
    }

    async fn end_lease(&self, session: &Session) -> Result<()> {
        let admission = session.admission.lock().await;
        let record = session.record();
        let is_due = record.lease_ends_at().is_some_and(|end| end <= Timestamp::now());
        let is_being_forked =
            session.calls().iter().any(|call| matches!(call.current().request, Request::ForkSession(_)));
        if !is_due || is_being_forked || session.check_exists().is_err() {
            Ok(())
        } else if record.lease.is_some_and(|lease| lease.pauses) {
            self.apply(session, DAEMON, Update::pause()).await
        } else {
            let change = record.change(DAEMON, "conversation.deleted").with("cause", "lease");
            self.delete_session(session, admission, change).await.map(drop)
        }
    }

    /// The caller holds `admission`.
    async fn apply(&self, session: &Session, principal: &str, update: Update) -> Result<()> {
        session.check_exists()?;
        let before = session.record();
        let is_paused = update.is_paused.unwrap_or(before.is_paused);
        let is_pausing = is_paused && !before.is_paused;
        let is_resuming = before.is_paused && !is_paused;
        let action = is_pausing.then_some("session.paused").or(is_resuming.then_some("session.resumed"));
        let labels = update.labels.unwrap_or(before.labels.clone());
        let lease = update.lease.or(if is_resuming { before.lease.map(Lease::renewed) } else { before.lease });
        let change = |record: &mut SessionRecord| {
            record.labels = labels.clone();
            record.lease = lease;
            record.is_paused = is_paused;
            record.last_used_at = Timestamp::now();
        };
        let entry = action.map(|action| before.change(principal, action));
        self.save(session, &mut *session.life.lock().await, entry, change).await?;
        if is_pausing { self.stop_for_pause(session).await } else { Ok(()) }
    }

    async fn stop_for_pause(&self, session: &Session) -> Result<()> {
        session.end_calls(Reason::Cancelled.because("the session was paused"), None).await;
        let life = &mut *session.life.lock().await;
        match session.state_and_last_use().0 {
            SessionState::Live => self.rest(session, life, SessionState::Suspended, None).await,
            SessionState::Suspended | SessionState::Retired => Ok(()),
        }
    }
}
