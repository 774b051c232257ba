//! What approvers have given a session beyond its profile: its grants, and the hosts of its running commands.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{model::*, policy::Policy, store::Store};

#[derive(Default)]
pub struct Permissions {
    /// A copy of what is stored.
    grants: Mutex<Vec<Grant>>,
    /// Held to read the stored grants, so that an older reading cannot replace a newer one.
    reading: tokio::sync::Mutex<()>,
    hosts_of_commands: Mutex<Vec<(Id, String)>>,
    changes: watch::Sender<()>,
}

/// Keeps a command's hosts open until it is dropped.
pub struct OpenHosts {
    permissions: Arc<Permissions>,
    command: Id,
}

impl Permissions {
    pub async fn read_stored(&self, store: &Store, session: &Id) -> Result<()> {
        let _reading = self.reading.lock().await;
        let stored = store.grants_of(session).await?;
        let mut grants = self.grants.lock();
        if !grants.iter().map(|grant| &grant.id).eq(stored.iter().map(|grant| &grant.id)) {
            *grants = stored;
            self.changes.send_replace(());
        }
        Ok(())
    }

    pub async fn forget(&self, ended: &Id) {
        let _reading = self.reading.lock().await;
        self.grants.lock().retain(|grant| grant.id != *ended);
        self.changes.send_replace(());
    }

    pub fn has_grants(&self) -> bool {
        !self.grants.lock().is_empty()
    }

    /// The grants that were given for this generation of the workspace. Policy says whether each still holds.
    pub fn grants(&self, generation: u32) -> Vec<Grant> {
        self.grants.lock().iter().filter(|grant| grant.generation == generation).cloned().collect()
    }

    /// The rules that are open now, by a grant or for a command, in order.
    pub fn open_hosts(&self, policy: Policy, generation: u32) -> Vec<String> {
        let mut hosts: Vec<_> = self.hosts_of_commands.lock().iter().map(|(_, host)| host.clone()).collect();
        hosts.extend(granted_hosts(policy, &self.grants(generation)));
        hosts.sort();
        hosts.dedup();
        hosts
    }

    pub fn open_for(self: &Arc<Self>, command: &Id, hosts: &[String]) -> OpenHosts {
        self.hosts_of_commands.lock().extend(hosts.iter().map(|host| (command.clone(), host.clone())));
        self.changes.send_replace(());
        OpenHosts { permissions: self.clone(), command: command.clone() }
    }

    pub fn watch(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}

pub fn granted_hosts(policy: Policy, grants: &[Grant]) -> Vec<String> {
    let host_of = |grant: &Grant| if let Scope::Host(host) = &grant.scope { Some(host.clone()) } else { None };
    grants.iter().filter(|grant| policy.honours(grant)).filter_map(host_of).collect()
}

impl Drop for OpenHosts {
    fn drop(&mut self) {
        self.permissions.hosts_of_commands.lock().retain(|(command, _)| *command != self.command);
        self.permissions.changes.send_replace(());
    }
}
