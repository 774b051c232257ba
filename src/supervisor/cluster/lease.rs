//! Holding this node's lease, and giving up in time if that fails.
//!
//! Counted from the sending of a renewal, the daemon gives up after two thirds of the lease. If it is frozen, the
//! launcher kills every sandbox after five sixths. Only after the whole lease can another node take a conversation.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::Cluster;
use crate::{model::*, resources::blocking};

impl Cluster {
    /// Resolves once the lease cannot be kept, with every sandbox killed. The process must then end or start afresh.
    pub async fn lease_lapsed(&self) {
        match &self.membership {
            Some(membership) => membership.lapsed.cancelled().await,
            None => std::future::pending().await,
        }
    }

    pub(in crate::supervisor) async fn join(self: &Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        self.renew(None).await?;
        self.read_nodes().await?;
        tracing::info!(node = self.node_id(), "joined the cluster");
        tokio::spawn(self.clone().hold_lease(asked));
        Ok(())
    }

    /// Tells the others at once of something that matters in placing sessions.
    pub(in crate::supervisor) async fn announce(&self) {
        let told = async {
            self.renew(None).await?;
            self.read_nodes().await
        };
        if let Err(error) = told.await {
            tracing::warn!(%error, "the other nodes learn of a change only at the next renewal");
        }
    }

    /// Tells the others to keep this node's workspaces for it. All of its sessions have stopped by now.
    pub(in crate::supervisor) async fn leave(&self) {
        self.membership.iter().for_each(|membership| membership.leaving.cancel());
        let grace = self.shared.config().cluster.restart_grace;
        if !matches!(tokio::time::timeout(Duration::from_secs(5), self.renew(Some(grace))).await, Ok(Ok(()))) {
            tracing::warn!("the cluster was not told of the stop, so the workspaces wait only as long as the lease");
        }
    }

    /// Stores what this node is like now, and extends its lease, by `away_for` if it is stopping.
    async fn renew(&self, away_for: Option<Duration>) -> Result<()> {
        let Some(membership) = &self.membership else { return Ok(()) };
        let config = self.shared.config();
        let mut told = membership.told.lock().await;
        let live_sessions = self.live_sessions.taken();
        let images =
            self.images.lock().iter().filter(|(_, folder)| folder.exists()).map(|(digest, _)| digest.clone()).collect();
        let node = Node {
            id: self.node_id().into(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            address: membership.identity.address.clone(),
            certificate: membership.identity.certificate.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            config: config.shared_digest(),
            images,
            live_sessions,
            has_room: live_sessions < config.concurrency.sessions_per_host && self.shared.resources.space.room() > 0,
            state: match (away_for, self.shared.is_draining() || self.shared.tasks.is_stopping()) {
                (Some(_), _) => NodeState::Away,
                (_, true) => NodeState::Draining,
                _ => NodeState::Serving,
            },
        };
        let is_news = told.as_ref().is_none_or(|told| Node { live_sessions, ..told.clone() } != node);
        let lease = away_for.unwrap_or(config.cluster.lease);
        self.shared.store.renew(&node, lease, told.is_none(), is_news).await?.then_some(()).ok_or_else(Error::moved)?;
        *told = Some(node);
        Ok(())
    }

    async fn hold_lease(self: Arc<Self>, mut renewed: Instant) {
        let Some(membership) = &self.membership else { return };
        let lease = self.shared.config().cluster.lease;
        let hold = async {
            loop {
                let host = self.host.clone();
                let limit = (renewed + lease * 5 / 6).into_std();
                tokio::task::spawn_blocking(move || host.live_until(limit));
                let deadline = renewed + lease * 2 / 3;
                let renewal = async {
                    sleep(lease / 6).await;
                    loop {
                        let asked = Instant::now();
                        match self.renew(None).await {
                            Err(error) if error != Error::moved() => {
                                tracing::warn!(%error, "the lease was not renewed")
                            }
                            outcome => return outcome.map(|()| asked),
                        }
                        *membership.steady_since.lock() = Instant::now();
                        sleep(lease / 30).await;
                    }
                };
                match timeout_at(deadline, renewal).await {
                    Ok(Ok(asked)) if Instant::now() < deadline => renewed = asked,
                    _ => return,
                }
            }
        };
        if membership.leaving.run_until_cancelled(hold).await.is_some() {
            tracing::error!("the lease cannot be kept, so every session stops now");
            self.shared.tasks.begin_stopping();
            let host = self.host.clone();
            let _ = blocking(move || host.stop()).await;
            membership.lapsed.cancel();
        }
    }
}
