//! What becomes of sessions that nobody uses: they are suspended, then erased, and at last forgotten.
//!
//! Each session is dealt with in a task of its own, so one that is stuck delays no other.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};

use super::{
    Sessions,
    session::{Session, not_found},
};
use crate::{model::*, resources::Work, store::Durability, supervisor::shared::log_failure};

/// How long an unused session keeps its parked child and its cgroups' open files.
const STAYS_WARM: Duration = Duration::from_secs(20);

type Step = for<'a> fn(&'a Sessions, &'a Session) -> BoxFuture<'a, Result<()>>;

impl Sessions {
    /// Suspends the sessions that have been idle for long enough, and drops from memory those that need not be there.
    pub(in crate::supervisor) fn suspend_idle(self: &Arc<Self>, is_time_to_save: bool) {
        self.in_memory.lock().retain(|_, session| is_needed(session));
        self.archives.lock().retain(|_, archive| Arc::strong_count(archive) > 1);
        let is_cold_before = Timestamp::now() - STAYS_WARM;
        for session in self.all_in_memory() {
            if session.state_and_last_use().1 < is_cold_before {
                session.settled_sandbox().inspect(|live| live.sandbox.cool_down());
            }
            let is_save_due = is_time_to_save && session.unsaved.load(Ordering::Acquire);
            if is_save_due || session.check_exists().is_err() || (self.is_stale(&session) && session.call_count() == 0)
            {
                self.start_upkeep(session, |this, session| this.suspend_or_save(session).boxed());
            }
        }
    }

    /// Erases the workspaces that have gone unused for too long, or whose session was retired.
    pub(in crate::supervisor) async fn erase_expired(self: &Arc<Self>) -> Result<()> {
        let due = self.shared.store.sessions_to_erase(self.erase_if_unused_since()).await?;
        self.start_upkeep_of(due, |this, session| this.erase_if_expired(session).boxed()).await;
        Ok(())
    }

    /// A session with no files is forgotten when its last call is.
    pub(in crate::supervisor) async fn forget_unused(self: &Arc<Self>) -> Result<()> {
        let due = self.shared.store.sessions_to_forget(self.forget_if_unused_since()).await?;
        self.start_upkeep_of(due, |this, session| this.forget_if_unused(session).boxed()).await;
        Ok(())
    }

    /// Starts `step` for each of these sessions that can still be found.
    pub(super) async fn start_upkeep_of(self: &Arc<Self>, stored: Vec<SessionRecord>, step: Step) {
        for record in stored {
            if let Ok(session) = self.find(&record.key).await {
                self.start_upkeep(session, step);
            }
        }
    }

    /// Runs `step` in the session's turn. A step that is still waiting when the daemon stops is left to the next one.
    fn start_upkeep(self: &Arc<Self>, session: Arc<Session>, step: Step) {
        // A session has one step under way, and one more waiting behind it, at most.
        let Ok(place) = session.upkeep.clone().try_acquire_owned() else { return };
        let this = self.clone();
        self.shared.tasks.spawn(async move {
            if let Ok(Ok(_turn)) = this.shared.tasks.unless_stopping(session.account.turn(Work::Upkeep)).await {
                log_failure(step(&this, &session).await);
            }
            drop(place);
        });
    }

    /// A session that is busy is left for the next time.
    async fn suspend_or_save(&self, session: &Session) -> Result<()> {
        let (Ok(_admission), Ok(mut life)) = (session.admission.try_lock(), session.life.try_lock()) else {
            return Ok(());
        };
        if session.check_exists().is_err() {
            self.discard(session).await
        } else if self.is_stale(session) && session.is_idle(&life) {
            self.rest(session, &mut life, SessionState::Suspended, None).await
        } else if session.unsaved.load(Ordering::Acquire) {
            self.save_as(Durability::Soon, session, &mut life, None, |_| {}).await
        } else {
            Ok(())
        }
    }

    async fn erase_if_expired(&self, session: &Session) -> Result<()> {
        let _admission = session.admission.lock().await;
        let mut life = session.life.lock().await;
        let record = session.record();
        let cause = match record.erase_at {
            Some(at) if at <= Timestamp::now() => ResetCause::Retired,
            _ if record.storage.is_some() && record.last_used_at < self.erase_if_unused_since() => ResetCause::Expired,
            _ => return Ok(()),
        };
        let may_erase = session.is_idle(&life) && !self.shared.tasks.is_stopping();
        if may_erase { self.erase(session, &mut life, cause).await } else { Ok(()) }
    }

    async fn forget_if_unused(&self, session: &Session) -> Result<()> {
        let _admission = session.admission.lock().await;
        let life = session.life.lock().await;
        let record = session.record();
        if record.last_used_at < self.forget_if_unused_since() && session.is_idle(&life) {
            self.shared.store.forget_session(&session.id, record.change(DAEMON, "session.forgotten")).await?;
            let _ = session.gone.set(not_found(&session.key));
            self.discard(session).await?;
        }
        Ok(())
    }

    /// Whether it is live, and has gone unused for long enough to be suspended.
    fn is_stale(&self, session: &Session) -> bool {
        let (state, last_used_at) = session.state_and_last_use();
        state == SessionState::Live && last_used_at < Timestamp::now() - self.shared.config().lifecycle.suspend_after
    }

    fn erase_if_unused_since(&self) -> Timestamp {
        Timestamp::now() - self.shared.config().lifecycle.expire_after
    }

    fn forget_if_unused_since(&self) -> Timestamp {
        self.erase_if_unused_since() - self.shared.config().lifecycle.keep_tool_calls
    }
}

/// Whether dropping a session from memory would lose anything, or let a second copy of it be loaded.
fn is_needed(session: &Arc<Session>) -> bool {
    let has_sandbox = || !session.life.try_lock().is_ok_and(|life| life.live.is_none());
    // A live session stays even if it has lost its sandbox, since only sessions in memory are ever suspended.
    let is_live = session.state_and_last_use().0 == SessionState::Live;
    // So does one that is gone, until its files have been removed.
    let has_work_left = session.unsaved.load(Ordering::Acquire) || session.check_exists().is_err();
    Arc::strong_count(session) > 1 || has_work_left || is_live || has_sandbox()
}
