//! Puts right the sessions of a daemon that has died: this one's last run, or another node.

use super::Sessions;
use crate::{model::*, supervisor::shared::remove_all_but};

impl Sessions {
    /// Suspends what was live, resets what was in memory, and removes the folders that have no record.
    pub(in crate::supervisor) async fn recover(&self) -> anyhow::Result<()> {
        for record in self.shared.store.sessions_to_recover().await? {
            let session = self.find(&record.key).await?;
            let life = &mut *session.life.lock().await;
            if record.state == SessionState::Live {
                // Its latest use may not have been saved.
                session.touch();
                self.rest(&session, life, SessionState::Suspended, None).await?;
            }
            if record.storage == Some(WorkspaceStorage::Memory) {
                session.account.remove(&self.shared.dir.snapshots(&session.id))?;
                self.erase(&session, life, ResetCause::Restarted).await?;
            }
        }
        remove_all_but(&self.shared.dir.sessions(), self.shared.store.session_ids().await?.into_iter().collect())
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
