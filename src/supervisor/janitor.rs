//! The daemon's reconciliation with itself: suspension, expiry and retention, on a timer.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{Supervisor, session::Session, sessions::not_found, state_dir::remove};
use crate::model::*;

const TICK: Duration = Duration::from_secs(1);
/// Times of use and transfer counts are saved this often, so a crash loses at most this much of them.
const TICKS_PER_SAVE: u64 = 10;

impl Supervisor {
    pub(super) async fn keep_house(self: Arc<Self>) {
        for tick in 1.. {
            if self.stopping.run_until_cancelled(tokio::time::sleep(TICK)).await.is_none() {
                return;
            }
            let sessions: Vec<_> = self.sessions.lock().values().cloned().collect();
            for session in sessions {
                report(self.tend(&session, tick % TICKS_PER_SAVE == 0).await);
            }
            self.sessions.lock().retain(|_, session| is_needed(session));
            self.archives.lock().retain(|_, archive| Arc::strong_count(archive) > 1);
            report(self.expire_workspaces().await);
            report(self.expire_records().await);
            report(self.expire_artifacts().await);
            report(self.forget_sessions().await);
            report(self.free_images().await);
            if tick % TICKS_PER_SAVE == 0 {
                report(self.expire_notices().await);
            }
        }
    }

    /// Suspends a session that has been idle for long enough, and saves what waits to be saved.
    async fn tend(&self, session: &Session, is_time_to_save: bool) -> Result<()> {
        let (Ok(_admission), Ok(mut life)) = (session.admission.try_lock(), session.life.try_lock()) else {
            return Ok(());
        };
        if session.check_exists().is_err() {
            return self.discard(session).await;
        }
        let (state, last_used_at) = session.state_and_last_use();
        let is_stale = last_used_at < Timestamp::now() - self.config().lifecycle.suspend_after;
        if state == SessionState::Live && is_stale && session.is_idle(&life) {
            self.rest(session, &mut life, SessionState::Suspended, None).await?;
        } else if is_time_to_save && session.unsaved.load(Ordering::Acquire) {
            self.save(session, &mut life, None, |_| {}).await?;
        }
        Ok(())
    }

    async fn expire_workspaces(&self) -> Result<()> {
        let unused_since = Timestamp::now() - self.config().lifecycle.expire_after;
        for stored in self.store.sessions_to_erase(unused_since).await? {
            let Ok(session) = self.session(&stored.key).await else { continue };
            let (_admission, mut life) = (session.admission.lock().await, session.life.lock().await);
            let record = session.record();
            let cause = match record.erase_at {
                Some(at) if at <= Timestamp::now() => ResetCause::Retired,
                _ if record.storage.is_some() && record.last_used_at < unused_since => ResetCause::Expired,
                _ => continue,
            };
            if session.is_idle(&life) && self.check_running().is_ok() {
                report(self.erase(&session, &mut life, cause).await);
            }
        }
        Ok(())
    }

    async fn expire_records(&self) -> Result<()> {
        let (lifecycle, now) = (&self.config().lifecycle, Timestamp::now());
        for call in self.store.expire_calls(now - lifecycle.keep_tool_calls).await? {
            let outputs = Stream::BOTH.map(|stream| self.dir.output(&call.session_id, &call.id, stream));
            self.inputs_of(&call).iter().chain(&outputs).try_for_each(|path| remove(path))?;
        }
        self.store.expire_workspace_records(now - lifecycle.keep_tool_calls).await?;
        let due = now - lifecycle.keep_audit;
        self.store.expire_remains(due).await?;
        // In batches, since each pruning is an entry itself.
        self.store.prune_audit(due - lifecycle.keep_audit / 100, due).await
    }

    /// The records go last, so that an object which the bucket fails to delete is tried again.
    async fn expire_artifacts(&self) -> Result<()> {
        let due = self.store.artifacts_made_before(Timestamp::now() - self.config().lifecycle.keep_artifacts).await?;
        self.remove_artifacts(&due).await?;
        self.store.forget_artifacts(&due).await
    }

    /// A session with no files is forgotten when its last call is.
    async fn forget_sessions(&self) -> Result<()> {
        let lifecycle = &self.config().lifecycle;
        let unused_since = Timestamp::now() - lifecycle.expire_after - lifecycle.keep_tool_calls;
        for stored in self.store.sessions_to_forget(unused_since).await? {
            let Ok(session) = self.session(&stored.key).await else { continue };
            let (_admission, life) = (session.admission.lock().await, session.life.lock().await);
            if session.record().last_used_at < unused_since && session.is_idle(&life) {
                self.store.forget_session(&session.id, stored.change(DAEMON, "session.forgotten")).await?;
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
    // Even one that has lost its sandbox, since only a session in memory is ever suspended.
    let is_live = session.state_and_last_use().0 == SessionState::Live;
    Arc::strong_count(session) > 1 || session.unsaved.load(Ordering::Acquire) || is_live || has_sandbox()
}

/// The next tick tries again.
fn report(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "housekeeping failed");
    }
}
