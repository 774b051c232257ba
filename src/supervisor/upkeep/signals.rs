//! Follows what other nodes change in the database, and brings this node's copies up to date.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;

use crate::{
    model::{Result, Signal},
    supervisor::{
        access::Tokens,
        cluster::Cluster,
        gate::Calls,
        governance::{AcceptedTools, Agents},
        images::Images,
        shared::Shared,
    },
};

pub struct Signals {
    pub shared: Arc<Shared>,
    pub cluster: Arc<Cluster>,
    pub tokens: Arc<Tokens>,
    pub agents: Arc<Agents>,
    pub accepted_tools: Arc<AcceptedTools>,
    pub images: Arc<Images>,
    pub calls: Arc<Calls>,
}

impl Signals {
    pub async fn run(self) {
        let mut signals = pin!(self.shared.store.signals());
        while let Some(mut signal) = signals.next().await {
            while let Err(error) = self.handle(&signal).await {
                tracing::warn!(%error, "another node's change could not be read");
                signal = Signal::Gap;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    /// Reads all that governance keeps a copy of. Every daemon does this at its start.
    pub async fn read_governance(&self) -> Result<()> {
        self.agents.read_stored().await?;
        self.accepted_tools.read_stored().await?;
        self.images.read_stored().await
    }

    async fn handle(&self, signal: &Signal) -> Result<()> {
        match signal {
            Signal::Pending(id) => self.calls.relay_pending_change(id).await,
            Signal::Nodes => self.cluster.read_nodes().await.map(drop),
            Signal::Governance => {
                self.tokens.announce_revocation();
                self.read_governance().await
            }
            Signal::Gap => {
                self.calls.interrupt_pending_watchers();
                self.tokens.announce_revocation();
                self.cluster.read_nodes().await?;
                self.read_governance().await
            }
        }
    }
}
