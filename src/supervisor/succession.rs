//! Gives up a node whose lease has ended. Any node does it, several may at once, and each step can be repeated.

use std::sync::Arc;

use super::{Supervisor, call::next_revision};
use crate::model::*;

impl Supervisor {
    pub(super) async fn watch_over_nodes(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.config().cluster.lease / 6).await;
            if let Err(error) = self.succeed_the_lost().await {
                tracing::warn!(%error, "the other nodes could not be looked after");
            }
        }
    }

    async fn succeed_the_lost(&self) -> Result<()> {
        // After an outage of the database every lease has ended, and the others get a whole one to come back in.
        let is_steady =
            self.membership.as_ref().is_some_and(|it| it.steady_since.lock().elapsed() >= self.config().cluster.lease);
        let mut nodes = self.read_nodes().await?;
        for node in nodes
            .clone()
            .iter()
            .filter(|node| is_steady && node.state == NodeState::Silent && node.id != self.node_id())
        {
            let change = Change::new(None, DAEMON, "node.lost", &node.id).with("host", &node.host);
            self.store.declare_lost(&node.id, change).await?;
            nodes = self.read_nodes().await?;
        }
        for node in nodes.iter().filter(|node| node.state == NodeState::Lost) {
            tracing::warn!(node = node.id, host = node.host, "giving up a lost node's calls and workspaces");
            // The calls first, so that a repeated request which reaches the session's next node finds its call ended.
            self.abandon_calls(&node.id).await?;
            self.abandon_sessions(&node.id).await?;
            self.store.forget_node(&node.id).await?;
            self.read_nodes().await?;
        }
        Ok(())
    }

    async fn abandon_calls(&self, node: &str) -> Result<()> {
        for before in self.store.unfinished_calls(node).await? {
            let mut after = next_revision(&before);
            after.fail(match before.started_at {
                Some(_) => Reason::Interrupted.because("the node was lost before the call had finished").after_start(),
                None => {
                    Reason::WorkspaceReset.because("the node was lost, with the workspace, before the call started")
                }
            });
            let effects = self.seal(&before, &mut after);
            self.store.abandon_call(&after, &effects).await?;
            if effects.changes_inbox {
                let _ = self.pending_feed.send(Some(Arc::new(after)));
            }
        }
        Ok(())
    }

    async fn abandon_sessions(&self, node: &str) -> Result<()> {
        loop {
            let sessions = self.store.sessions_on(node).await?;
            if sessions.is_empty() {
                return Ok(());
            }
            for mut session in sessions {
                session.start_generation(self.store.describe_reset(&session, ResetCause::NodeLost).await?);
                let change = session.change(DAEMON, "session.reset").with("cause", ResetCause::NodeLost);
                self.store.abandon_session(&session, change).await?;
            }
        }
    }
}
