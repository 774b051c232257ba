//! What becomes of sessions that nobody uses: they are suspended, then erased, and at last forgotten.

use std::sync::{Arc, atomic::Ordering};

use super::{
    Sessions,
    session::{Session, not_found},
};
use crate::{model::*, supervisor::shared::log_failure};

impl Sessions {
    /// Suspends the sessions that have been idle for long enough, and drops from memory those that need not be there.
    pub(in crate::supervisor) async fn suspend_idle(&self, is_time_to_save: bool) {
        for session in self.all_in_memory() {
            log_failure(self.suspend_or_save(&session, is_time_to_save).await);
        }
        self.in_memory.lock().retain(|_, session| is_needed(session));
        self.archives.lock().retain(|_, archive| Arc::strong_count(archive) > 1);
    }

    /// A session that is busy is left for the next time.
    async fn suspend_or_save(&self, session: &Session, is_time_to_save: bool) -> Result<()> {
        let (Ok(_admission), Ok(mut life)) = (session.admission.try_lock(), session.life.try_lock()) else {
            return Ok(());
        };
        if session.check_exists().is_err() {
            return self.discard(session).await;
        }
        let (state, last_used_at) = session.state_and_last_use();
        let is_stale = last_used_at < Timestamp::now() - self.shared.config().lifecycle.suspend_after;
        if state == SessionState::Live && is_stale && session.is_idle(&life) {
            self.rest(session, &mut life, SessionState::Suspended, None).await?;
        } else if is_time_to_save && session.unsaved.load(Ordering::Acquire) {
            self.save(session, &mut life, None, |_| {}).await?;
        }
        Ok(())
    }

    /// Erases the workspaces that have gone unused for too long, or whose session was retired.
    pub(in crate::supervisor) async fn erase_expired(&self) -> Result<()> {
        let unused_since = Timestamp::now() - self.shared.config().lifecycle.expire_after;
        for stored in self.shared.store.sessions_to_erase(unused_since).await? {
            let Ok(session) = self.find(&stored.key).await else { continue };
            let _admission = session.admission.lock().await;
            let mut life = session.life.lock().await;
            let record = session.record();
            let cause = match record.erase_at {
                Some(at) if at <= Timestamp::now() => ResetCause::Retired,
                _ if record.storage.is_some() && record.last_used_at < unused_since => ResetCause::Expired,
                _ => continue,
            };
            if session.is_idle(&life) && self.shared.tasks.check_running().is_ok() {
                log_failure(self.erase(&session, &mut life, cause).await);
            }
        }
        Ok(())
    }

    /// A session with no files is forgotten when its last call is.
    pub(in crate::supervisor) async fn forget_unused(&self) -> Result<()> {
        let lifecycle = &self.shared.config().lifecycle;
        let unused_since = Timestamp::now() - lifecycle.expire_after - lifecycle.keep_tool_calls;
        for stored in self.shared.store.sessions_to_forget(unused_since).await? {
            let Ok(session) = self.find(&stored.key).await else { continue };
            let _admission = session.admission.lock().await;
            let life = session.life.lock().await;
            if session.record().last_used_at < unused_since && session.is_idle(&life) {
                self.shared.store.forget_session(&session.id, stored.change(DAEMON, "session.forgotten")).await?;
                let _ = session.gone.set(not_found(&session.key));
                self.discard(&session).await?;
            }
        }
        Ok(())
    }
}

/// Whether dropping a session from memory would lose anything, or let a second copy of it be loaded.
fn is_needed(session: &Arc<Session>) -> bool {
    let has_sandbox = || !session.life.try_lock().is_ok_and(|life| life.live.is_none());
    // A live session stays even if it has lost its sandbox, since only sessions in memory are ever suspended.
    let is_live = session.state_and_last_use().0 == SessionState::Live;
    Arc::strong_count(session) > 1 || session.unsaved.load(Ordering::Acquire) || is_live || has_sandbox()
}
