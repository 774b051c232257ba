//! This daemon as a node of a cluster: its lease, and what it knows of the other nodes.
//!
//! A daemon with no cluster has one of these too. It then knows no nodes, and has nobody to tell of anything.

mod lease;
mod placement;

use std::{path::PathBuf, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    access::{Authorized, rights},
    shared::Shared,
};
use crate::{model::*, resources::Quota, sandbox::Host};

/// How other nodes reach and recognize this one.
pub struct NodeIdentity {
    pub address: String,
    pub certificate: String,
}

pub struct Cluster {
    shared: Arc<Shared>,
    host: Arc<Host>,
    /// Absent outside a cluster.
    membership: Option<Membership>,
    live_sessions: Quota,
    /// Each known image's digest, and the folder that has its files if this node holds it.
    images: Mutex<Vec<(String, PathBuf)>>,
}

struct Membership {
    identity: NodeIdentity,
    nodes: RwLock<Arc<[Node]>>,
    /// What the others were last told. It is locked while they are being told.
    told: tokio::sync::Mutex<Option<Node>>,
    /// Every renewal since this time has succeeded.
    steady_since: Mutex<Instant>,
    /// Fires when the lease is no longer to be renewed.
    leaving: CancellationToken,
    lapsed: CancellationToken,
}

impl Cluster {
    pub(super) fn new(
        shared: Arc<Shared>,
        host: Arc<Host>,
        identity: Option<NodeIdentity>,
        live_sessions: Quota,
    ) -> Arc<Self> {
        let membership = identity.map(|identity| Membership {
            identity,
            nodes: RwLock::default(),
            told: Default::default(),
            steady_since: Mutex::new(Instant::now()),
            leaving: CancellationToken::new(),
            lapsed: CancellationToken::new(),
        });
        Arc::new(Self { shared, host, membership, live_sessions, images: Mutex::default() })
    }

    pub fn node_id(&self) -> &str {
        self.shared.store.node()
    }

    /// The nodes as they were last read.
    pub fn nodes(&self) -> Arc<[Node]> {
        self.membership.as_ref().map(|membership| membership.nodes.read().clone()).unwrap_or_default()
    }

    pub async fn list_nodes(&self, _: &Authorized<rights::ListNodes>) -> Result<Arc<[Node]>> {
        self.read_nodes().await
    }

    /// A digest of the settings that all nodes should have in common.
    pub fn config_digest(&self) -> Digest {
        self.shared.config().shared_digest()
    }

    pub(super) fn is_member(&self) -> bool {
        self.membership.is_some()
    }

    /// Whether this node has reached the database without a failure for the length of a lease.
    pub(super) fn is_steady(&self) -> bool {
        self.membership
            .as_ref()
            .is_some_and(|it| it.steady_since.lock().elapsed() >= self.shared.config().cluster.lease)
    }

    /// Each renewal of the lease tells the other nodes which of these images have their folder here.
    pub(super) fn set_images(&self, folders: Vec<(String, PathBuf)>) {
        *self.images.lock() = folders;
    }

    pub(super) async fn read_nodes(&self) -> Result<Arc<[Node]>> {
        let Some(membership) = &self.membership else { return Ok(Arc::default()) };
        let nodes: Arc<[Node]> = self.shared.store.nodes().await?.into();
        let before = std::mem::replace(&mut *membership.nodes.write(), nodes.clone());

        let own_config = self.config_digest();
        let is_new = |node: &&Node| !before.iter().any(|known| (&known.id, known.config) == (&node.id, node.config));
        for node in nodes.iter().filter(|node| node.config != own_config && node.id != self.node_id()).filter(is_new) {
            tracing::warn!(node = node.id, host = node.host, "another node's configuration differs");
        }
        Ok(nodes)
    }
}
