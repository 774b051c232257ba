//! Sessions: which are in memory, and the life of each one's sandbox and workspace.
//!
//! Front doors get the use cases that act on whole sessions. A sandbox is handed only to the gate.

mod call_handle;
mod conversion;
mod copies;
mod delete;
mod expiry;
mod fork;
mod inspect;
mod key_locks;
mod launch;
mod leases;
mod lifecycle;
mod live;
mod open;
mod permissions;
mod policing;
mod reconcile;
mod recovery;
mod registry;
mod rehearsal;
mod request_ids;
mod restore;
mod seed;
mod server_links;
mod session;
mod snapshots;
mod spares;
pub mod workspace;

use std::{collections::HashMap, sync::Arc};

pub use call_handle::{CallHandle, Processes};
pub use copies::Copier;
pub use inspect::{Ranking, SessionUse};
use key_locks::KeyLocks;
pub use launch::SandboxFactory;
pub use leases::Update;
pub use live::{LiveSandbox, search_path};
pub use open::{Opening, SessionView};
use parking_lot::Mutex;
pub use permissions::{OpenHosts, granted_hosts};
pub use reconcile::Reconciliation;
pub use rehearsal::{RehearsalSandbox, Side};
pub use server_links::ServerLink;
pub use session::{Session, not_found};
pub use snapshots::Wanted;
pub use spares::Spares;

use super::{cluster::Cluster, governance::Agents, images::Images, shared::Shared};
use crate::{
    model::{Id, SessionKey},
    resources::Quota,
};

pub struct Sessions {
    shared: Arc<Shared>,
    cluster: Arc<Cluster>,
    agents: Arc<Agents>,
    images: Arc<Images>,
    factory: Arc<SandboxFactory>,
    live_sessions: Quota,
    /// The sessions in memory. Each key has at most one, which is the truth about it.
    in_memory: Mutex<HashMap<SessionKey, Arc<Session>>>,
    /// A conversation's lock is held while its session enters `in_memory`.
    loading: KeyLocks,
    /// Stand-ins for sessions that are gone, through which their artifacts are read.
    archives: Mutex<HashMap<Id, Arc<Session>>>,
    conversions: conversion::Turns,
}

impl Sessions {
    pub(super) fn new(
        shared: Arc<Shared>,
        cluster: Arc<Cluster>,
        agents: Arc<Agents>,
        images: Arc<Images>,
        factory: Arc<SandboxFactory>,
        live_sessions: Quota,
    ) -> Arc<Self> {
        let (in_memory, loading, archives, conversions) = Default::default();
        Arc::new(Self {
            shared,
            cluster,
            agents,
            images,
            factory,
            live_sessions,
            in_memory,
            loading,
            archives,
            conversions,
        })
    }

    /// How many sessions count toward the host's limit.
    pub fn live_count(&self) -> usize {
        self.live_sessions.taken()
    }

    pub(super) fn all_in_memory(&self) -> Vec<Arc<Session>> {
        self.in_memory.lock().values().cloned().collect()
    }
}
