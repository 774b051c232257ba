//! Gives up a node whose lease has ended. Any node does it, several may at once, and each step can be repeated.

use std::sync::Arc;

use crate::{
    model::*,
    supervisor::{cluster::Cluster, gate::Calls, sessions::Sessions, shared::Shared},
};

pub struct Failover {
    pub shared: Arc<Shared>,
    pub cluster: Arc<Cluster>,
    pub sessions: Arc<Sessions>,
    pub calls: Arc<Calls>,
}

impl Failover {
    pub async fn run(self) {
        loop {
            tokio::time::sleep(self.shared.config().cluster.lease / 6).await;
            if let Err(error) = self.give_up_lost_nodes().await {
                tracing::warn!(%error, "the other nodes could not be looked after");
            }
        }
    }

    async fn give_up_lost_nodes(&self) -> Result<()> {
        // After a database outage every lease has ended, so the other nodes get one full lease to come back.
        let is_steady = self.cluster.is_steady();
        let mut nodes = self.cluster.read_nodes().await?;
        let is_lost = |node: &&Node| is_steady && node.state == NodeState::Silent && node.id != self.cluster.node_id();
        for node in nodes.clone().iter().filter(is_lost) {
            let change = Change::new(None, DAEMON, "node.lost", &node.id).with("host", &node.host);
            self.shared.store.declare_lost(&node.id, change).await?;
            nodes = self.cluster.read_nodes().await?;
        }
        for node in nodes.iter().filter(|node| node.state == NodeState::Lost) {
            tracing::warn!(node = node.id, host = node.host, "giving up a lost node's calls and workspaces");
            // The calls end first, so that a repeated request finds its call ended on the session's next node.
            self.calls.abandon_those_of(&node.id).await?;
            self.sessions.abandon_those_of(&node.id).await?;
            self.shared.store.forget_node(&node.id).await?;
            self.cluster.read_nodes().await?;
        }
        Ok(())
    }
}
