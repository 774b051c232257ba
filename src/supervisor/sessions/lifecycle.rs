//! Starting, suspending and resetting a session's sandbox.

use std::sync::{Arc, atomic::Ordering};

use super::{
    Sessions,
    call_handle::CallHandle,
    live::LiveSandbox,
    session::{Life, Session},
};
use crate::{
    model::*,
    resources::{Permit, blocking},
    store::Durability,
    supervisor::{images::Hold, shared::stopping},
};

impl Sessions {
    /// Ends the session's other calls and erases its files. `then` runs before any new call can begin.
    pub(in crate::supervisor) async fn reset(
        &self,
        session: &Session,
        call: &CallHandle,
        then: impl Future<Output = ()>,
    ) -> Result<()> {
        let _admission = call.unless_stopped(session.admission.lock()).await?;
        self.evacuate(session, Reason::Cancelled.because("the workspace was reset"), Some(&call.id)).await;
        let principal = &call.current().principal;
        self.erase_for(principal, session, &mut *session.life.lock().await, ResetCause::Requested).await?;
        then.await;
        Ok(())
    }

    /// The session's sandbox, if it has one now.
    pub(in crate::supervisor) async fn running_sandbox(&self, session: &Session) -> Option<Arc<LiveSandbox>> {
        session.life.lock().await.live.clone()
    }

    /// Starts the sandbox of a session that has no record, and that [`Self::end_throwaway`] must end.
    pub(in crate::supervisor) async fn start_throwaway(&self, session: &Session) -> Result<Option<Arc<LiveSandbox>>> {
        let mut life = session.life.lock().await;
        let mut images = self.images.hold().await;
        life.permit = Some(self.permit_to_live(session)?);
        life.live = self.factory.launch(session, &mut images).await?;
        Ok(life.live.clone())
    }

    pub(in crate::supervisor) async fn end_throwaway(&self, session: &Session) -> Result<()> {
        session.life.lock().await.halt().await;
        self.discard(session).await
    }

    /// The session's sandbox, started if need be.
    pub(in crate::supervisor) async fn resume(&self, session: &Arc<Session>) -> Result<Arc<LiveSandbox>> {
        let mut life = session.life.lock().await;
        self.shared.tasks.check_running()?;
        session.check_usable()?;
        if life.live.as_ref().is_some_and(|live| !live.sandbox.is_alive()) {
            tracing::warn!(session = %session.id, "the sandbox has died");
            life.halt().await;
        }
        let permit = life.permit.take().map_or_else(|| self.permit_to_live(session), Ok)?;
        let (live, _image_kept) = match life.live.clone() {
            Some(live) => (live, None),
            None => {
                let mut kept = self.images.hold().await;
                (self.start_sandbox(session, &mut life, &mut kept).await?, Some(kept))
            }
        };
        life.live = Some(live.clone());
        let storage = Some(self.factory.host().storage());
        if (session.record().state, session.record().storage) != (SessionState::Live, storage) {
            let woken = |record: &mut SessionRecord| (record.state, record.storage) = (SessionState::Live, storage);
            // Nothing can write to the workspace before its own record is synced, which takes this one along.
            if let Err(error) = self.save_as(Durability::Soon, session, &mut life, None, woken).await {
                // Files that are in memory last only while their sandbox does.
                if session.record().storage != Some(WorkspaceStorage::Memory) {
                    life.halt().await;
                }
                return Err(error);
            }
        }
        life.permit = Some(permit);
        Ok(live)
    }

    pub(super) fn permit_to_live(&self, session: &Session) -> Result<Permit> {
        self.live_sessions.take(&session.claim(Counted::Sessions, &self.shared.config()))
    }

    /// Resets a workspace that has been lost or damaged, so that the session gets a sandbox either way.
    async fn start_sandbox(
        &self,
        session: &Arc<Session>,
        life: &mut Life,
        images: &mut Hold<'_>,
    ) -> Result<Arc<LiveSandbox>> {
        match session.record().storage {
            Some(WorkspaceStorage::Memory) => self.erase(session, life, ResetCause::Restarted).await?,
            Some(stored) if stored != self.factory.host().storage() => {
                self.erase(session, life, ResetCause::Damaged).await?
            }
            _ => {}
        }
        if let Some(live) = self.factory.launch(session, images).await? {
            return Ok(live);
        }
        self.erase(session, life, ResetCause::Damaged).await?;
        self.factory.launch(session, images).await?.ok_or_else(|| Error::provider("a new disk could not be mounted"))
    }

    /// Moves a session with no calls to `state`, keeping its files and as little else as it can.
    pub(super) async fn rest(
        &self,
        session: &Session,
        life: &mut Life,
        state: SessionState,
        change: Option<Change>,
    ) -> Result<()> {
        session.server_links.clear();
        if self.factory.host().storage() == WorkspaceStorage::Disk {
            life.halt().await;
            self.sync_workspace(session).await;
        }
        life.permit = None;
        let erase_at =
            (state == SessionState::Retired).then(|| Timestamp::now() + self.shared.config().lifecycle.retire_grace);
        self.save(session, life, change, |record| (record.state, record.erase_at) = (state, erase_at)).await?;
        tracing::info!(session = %session.id, %state, "session at rest");
        Ok(())
    }

    /// Ends every call but `spared`, and the sandbox. The caller holds `admission`.
    pub(super) async fn evacuate(&self, session: &Session, why: Error, spared: Option<&Id>) {
        let ending = session.end_calls(why, spared);
        // This frees the calls that wait on the sandbox. One of them may start it again, hence the second halt.
        session.life.lock().await.halt().await;
        ending.await;
        session.server_links.clear();
        session.life.lock().await.halt().await;
    }

    /// Starts a new generation, with no files.
    pub(super) async fn erase(&self, session: &Session, life: &mut Life, cause: ResetCause) -> Result<()> {
        self.erase_for(DAEMON, session, life, cause).await
    }

    async fn erase_for(&self, principal: &str, session: &Session, life: &mut Life, cause: ResetCause) -> Result<()> {
        life.halt().await;
        session.check_exists()?;
        let reset = self.shared.store.describe_reset(&session.record(), cause).await?;
        let with_folder = matches!(cause, ResetCause::Expired | ResetCause::Retired);
        // After a crash between this and the record, the missing disk brings the same reset about.
        self.remove_files(session, with_folder).await?;

        let apply = |record: &mut SessionRecord| record.start_generation(reset.clone());
        let mut next = session.record();
        apply(&mut next);
        self.shared.store.reset_session(&next, next.change(principal, "session.reset").with("cause", cause)).await?;
        session.edit(apply);
        tracing::info!(session = %session.id, %cause, "workspace reset");
        Ok(())
    }

    /// Removes what is left of a session whose record is gone.
    pub(super) async fn discard(&self, session: &Session) -> Result<()> {
        self.remove_files(session, true).await?;
        session.account.close();
        self.in_memory.lock().retain(|_, own| own.id != session.id);
        Ok(())
    }

    /// Removes a stopped session's disk and, `with_folder`, its output, snapshots and copies too.
    async fn remove_files(&self, session: &Session, with_folder: bool) -> Result<()> {
        let account = session.account.clone();
        let disk = self.shared.dir.disk(&session.id);
        let folder = with_folder.then(|| self.shared.dir.session(&session.id));
        let arrivals = self.shared.dir.arrivals(&session.id);
        let remove = move || {
            account.remove(&arrivals)?;
            account.remove_disk(&disk)?;
            folder.map_or(Ok(()), |folder| account.remove(&folder))
        };
        Ok(blocking(remove).await??)
    }

    /// Stores a change, and only then makes it. The `Life` shows that the caller holds its lock.
    pub(super) async fn save(
        &self,
        session: &Session,
        life: &mut Life,
        entry: Option<Change>,
        change: impl Fn(&mut SessionRecord),
    ) -> Result<()> {
        self.save_as(Durability::Now, session, life, entry, change).await
    }

    pub(super) async fn save_as(
        &self,
        durability: Durability,
        session: &Session,
        _: &mut Life,
        entry: Option<Change>,
        change: impl Fn(&mut SessionRecord),
    ) -> Result<()> {
        session.check_exists()?;
        session.unsaved.store(false, Ordering::Release);
        let mut next = session.record();
        let was_live = next.state == SessionState::Live;
        change(&mut next);
        let claim = (!was_live && next.state == SessionState::Live)
            .then(|| session.claim(Counted::Sessions, &self.shared.config()));
        let saved = self.shared.store.save_session(&next, entry, claim, durability).await;
        saved.inspect_err(|_| session.unsaved.store(true, Ordering::Release))?;
        session.apply_saved(change);
        Ok(())
    }

    /// Interrupts what is running and suspends every session, for a daemon that is stopping.
    pub(in crate::supervisor) async fn suspend_all(&self) {
        futures::future::join_all(self.all_in_memory().iter().map(|session| self.suspend_for_stop(session))).await;
    }

    async fn suspend_for_stop(&self, session: &Session) {
        let _admission = session.admission.lock().await;
        self.evacuate(session, stopping(), None).await;
        if session.record().state == SessionState::Live {
            self.sync_workspace(session).await;
        }
        let suspend = |record: &mut SessionRecord| {
            if record.state == SessionState::Live {
                record.state = SessionState::Suspended;
            }
        };
        if let Err(error) = self.save(session, &mut *session.life.lock().await, None, suspend).await {
            tracing::warn!(session = %session.id, %error, "the next start will suspend the session");
        }
    }
}
