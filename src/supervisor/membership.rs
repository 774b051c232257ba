//! Being a node: holding a lease, knowing the others, and giving up in time.
//!
//! Counted from a renewal being sent, the daemon gives up after two thirds of the lease. If it is frozen, the launcher
//! kills every sandbox after five sixths. Only after the whole of it can another node take a conversation.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Supervisor;
use crate::model::*;

/// How other nodes reach and know this one.
pub struct NodeIdentity {
    pub address: String,
    pub certificate: String,
}

pub struct Membership {
    seat: NodeIdentity,
    nodes: RwLock<Arc<[Node]>>,
    /// What the others were last told. Locked while they are being told.
    told: tokio::sync::Mutex<Option<Node>>,
    /// Since when every renewal has succeeded.
    pub steady_since: Mutex<Instant>,
    /// The lease is no longer to be renewed.
    leaving: CancellationToken,
    lapsed: CancellationToken,
}

impl Membership {
    pub fn new(seat: NodeIdentity) -> Self {
        let (nodes, told, leaving, lapsed) = Default::default();
        Self { seat, nodes, told, steady_since: Mutex::new(Instant::now()), leaving, lapsed }
    }
}

impl Supervisor {
    /// As last read. Empty outside a cluster.
    pub fn nodes(&self) -> Arc<[Node]> {
        self.membership.as_ref().map(|membership| membership.nodes.read().clone()).unwrap_or_default()
    }

    pub fn node_id(&self) -> &str {
        self.store.node()
    }

    /// Resolves once the lease cannot be kept, with every sandbox killed. The process must then end or start afresh.
    pub async fn lease_lapsed(&self) {
        match &self.membership {
            Some(membership) => membership.lapsed.cancelled().await,
            None => std::future::pending().await,
        }
    }

    pub async fn read_nodes(&self) -> Result<Arc<[Node]>> {
        let Some(membership) = &self.membership else { return Ok(Arc::default()) };
        let (nodes, own): (Arc<[Node]>, _) = (self.store.nodes().await?.into(), self.config().shared_digest());
        let before = std::mem::replace(&mut *membership.nodes.write(), nodes.clone());
        let is_new = |node: &&Node| !before.iter().any(|known| (&known.id, known.config) == (&node.id, node.config));
        for node in nodes.iter().filter(|node| node.config != own && node.id != self.node_id()).filter(is_new) {
            tracing::warn!(node = node.id, host = node.host, "another node's configuration differs");
        }
        Ok(nodes)
    }

    pub(super) async fn join(self: &Arc<Self>) -> Result<()> {
        if self.membership.is_none() {
            return Ok(());
        }
        let asked = Instant::now();
        self.renew(None).await?;
        self.read_nodes().await?;
        tracing::info!(node = self.node_id(), "joined the cluster");
        tokio::spawn(self.clone().hold_lease(asked));
        for task in [self.clone().follow_signals().boxed(), self.clone().watch_over_nodes().boxed()] {
            self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
        }
        Ok(())
    }

    /// Tells the others at once of something that matters in placing sessions.
    pub(super) async fn announce(&self) {
        let told = async {
            self.renew(None).await?;
            self.read_nodes().await
        };
        if let Err(error) = told.await {
            tracing::warn!(%error, "the other nodes learn of a change only at the next renewal");
        }
    }

    /// For a daemon whose sessions have all stopped.
    pub(super) async fn leave(&self) {
        self.membership.iter().for_each(|membership| membership.leaving.cancel());
        let grace = self.config().cluster.restart_grace;
        if !matches!(tokio::time::timeout(Duration::from_secs(5), self.renew(Some(grace))).await, Ok(Ok(()))) {
            tracing::warn!("the cluster was not told of the stop, so the workspaces wait only as long as the lease");
        }
    }

    async fn renew(&self, away_for: Option<Duration>) -> Result<()> {
        let (Some(membership), config) = (&self.membership, self.config()) else { return Ok(()) };
        let mut told = membership.told.lock().await;
        let (live_sessions, digests) =
            (self.live_sessions.taken(), self.images.lock().iter().map(|it| it.digest.clone()).collect::<Vec<_>>());
        let node = Node {
            id: self.node_id().into(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            address: membership.seat.address.clone(),
            certificate: membership.seat.certificate.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            config: config.shared_digest(),
            images: digests.into_iter().filter(|digest| self.holds_image(digest)).collect(),
            live_sessions,
            has_room: live_sessions < config.concurrency.sessions_per_host
                && self.dir.check_free_space(config.storage.min_free).is_ok(),
            state: match (away_for, *self.draining.borrow() || self.stopping.is_cancelled()) {
                (Some(_), _) => NodeState::Away,
                (_, true) => NodeState::Draining,
                _ => NodeState::Serving,
            },
        };
        let is_news = told.as_ref().is_none_or(|told| Node { live_sessions, ..told.clone() } != node);
        let lease = away_for.unwrap_or(config.cluster.lease);
        self.store.renew(&node, lease, told.is_none(), is_news).await?.then_some(()).ok_or_else(Error::moved)?;
        *told = Some(node);
        Ok(())
    }

    async fn hold_lease(self: Arc<Self>, mut renewed: Instant) {
        let (Some(membership), lease) = (&self.membership, self.config().cluster.lease) else { return };
        let hold = async {
            loop {
                let (host, limit) = (self.host.clone(), (renewed + lease * 5 / 6).into_std());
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
            self.stopping.cancel();
            let host = self.host.clone();
            let _ = tokio::task::spawn_blocking(move || host.stop()).await;
            membership.lapsed.cancel();
        }
    }

    async fn follow_signals(self: Arc<Self>) {
        let mut signals = pin!(self.store.signals());
        while let Some(mut signal) = signals.next().await {
            while let Err(error) = self.heed(&signal).await {
                tracing::warn!(%error, "another node's change could not be read");
                signal = Signal::Gap;
                sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn heed(&self, signal: &Signal) -> Result<()> {
        match signal {
            Signal::Pending(id) if self.pending_feed.receiver_count() > 0 => {
                self.store.call(id).await?.map(|call| self.pending_feed.send(Some(Arc::new(call))));
            }
            Signal::Pending(_) => {}
            Signal::Nodes => drop(self.read_nodes().await?),
            Signal::Governance => {
                self.revocations.send_replace(());
                self.read_governance().await?;
            }
            Signal::Gap => {
                let _ = self.pending_feed.send(None);
                self.revocations.send_replace(());
                self.read_nodes().await?;
                self.read_governance().await?;
            }
        }
        Ok(())
    }
}
