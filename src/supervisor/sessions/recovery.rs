//! Puts right the sessions of a daemon that has died: this one's last run, or another node.
//!
//! A workspace's disk has no journal, and is synced only as its session comes to rest. So a crash of the host can leave a
//! live session with any mixture of old and new files, which a check of the disk would not notice.

use super::{Session, Sessions};
use crate::{
    model::*,
    resources::blocking,
    sandbox::{await_unmounted, sync_with_name},
    supervisor::shared::{log_failure, remove_all_but},
};

impl Sessions {
    /// Suspends what was live, resets what was in memory or was in use when the host crashed, and removes the folders
    /// that have no record.
    pub(in crate::supervisor) async fn recover(&self) -> anyhow::Result<()> {
        let has_host_restarted = self.shared.dir.was_used_in_another_boot();
        for record in self.shared.store.sessions_to_recover().await? {
            let session = self.find(&record.key).await?;
            let life = &mut *session.life.lock().await;
            if record.state == SessionState::Live {
                // Its latest use may not have been saved.
                session.touch();
                if has_host_restarted && record.storage == Some(WorkspaceStorage::Disk) {
                    self.erase(&session, life, ResetCause::Damaged).await?;
                }
                let disk = self.shared.dir.disk(&session.id);
                blocking(move || await_unmounted(&disk)).await?;
                self.rest(&session, life, SessionState::Suspended, None).await?;
            }
            if record.storage == Some(WorkspaceStorage::Memory) {
                session.account.remove(&self.shared.dir.snapshots(&session.id))?;
                self.erase(&session, life, ResetCause::Restarted).await?;
            }
        }
        log_failure(self.shared.dir.note_boot().map_err(Error::provider));
        remove_all_but(&self.shared.dir.sessions(), self.shared.store.session_ids().await?.into_iter().collect())
    }

    /// Makes the workspace of a session that is not live safe from a crash of the host. It must have no sandbox.
    pub(super) async fn sync_workspace(&self, session: &Session) {
        let disk = self.shared.dir.disk(&session.id);
        let synced = blocking(move || sync_with_name(&disk)).await;
        log_failure(synced.and_then(|synced| synced.map_err(Error::provider)));
    }

    /// Resets each session of a lost node, and leaves it for another node to take.
    pub(in crate::supervisor) async fn abandon_those_of(&self, node: &str) -> Result<()> {
        loop {
            let sessions = self.shared.store.sessions_on(node).await?;
            if sessions.is_empty() {
                return Ok(());
            }
            for mut session in sessions {
                session.start_generation(self.shared.store.describe_reset(&session, ResetCause::NodeLost).await?);
                let change = session.change(DAEMON, "session.reset").with("cause", ResetCause::NodeLost);
                self.shared.store.abandon_session(&session, change).await?;
            }
        }
    }
}
