//! Changing how the daemon runs: reloading its configuration, and draining it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio::sync::{Mutex, watch};

use crate::{
    config::{Config, RootMode},
    model::*,
    policy::masking::mask,
    sandbox::check_shared_folder,
    supervisor::{
        access::{Authorized, rights},
        cluster::Cluster,
        shared::{Hook, Shared, Switches},
    },
};

/// How many changed keys a reload reports.
const MAX_REPORTED: usize = 1000;
/// How much of each value it reports.
const MAX_VALUE_BYTES: usize = 1000;

/// How the keys start of the host's settings that can change a mode for one call.
const HOST_RULE_KEYS: [&str; 3] = ["commands.", "approvals.", "credentials."];

pub struct Configuration {
    shared: Arc<Shared>,
    cluster: Arc<Cluster>,
    switches: Switches,
    /// Held to reload or to drain.
    changing: Mutex<()>,
    workspace_storage: WorkspaceStorage,
    after_reload: Hook,
}

impl Configuration {
    pub(in crate::supervisor) fn new(
        shared: Arc<Shared>,
        cluster: Arc<Cluster>,
        switches: Switches,
        workspace_storage: WorkspaceStorage,
        after_reload: Hook,
    ) -> Arc<Self> {
        Arc::new(Self { shared, cluster, switches, changing: Mutex::default(), workspace_storage, after_reload })
    }

    /// Reads the file again. Returns each key that has changed, with its old and its new value.
    pub async fn reload(
        self: &Arc<Self>,
        caller: Authorized<rights::ReloadConfig>,
    ) -> Result<BTreeMap<String, String>> {
        let this = self.clone();
        let work = async move {
            let changing = this.changing.lock().await;
            let current = this.shared.config();
            let path = current.path.as_deref().ok_or_else(|| Error::invalid("the daemon was started with no file"))?;
            let refuse = |problem: anyhow::Error| Error::invalid(mask(&format!("nothing was changed: {problem:#}")));
            let config = Config::load(Some(path)).map_err(refuse)?;
            if let Some(setting) = current.needs_restart(&config) {
                return Err(Error::invalid(format_args!("nothing was changed: a change to {setting} needs a restart")));
            }
            let changes = this.put_in_force(Arc::new(config), &caller.principal()).await?;
            this.cluster.announce().await;
            drop(changing);
            (this.after_reload)().await;
            tracing::info!(changes = changes.len(), "configuration reloaded");
            Ok(changes.into_iter().take(MAX_REPORTED).collect())
        };
        self.shared.tasks.detach(work).await
    }

    /// Puts a configuration in force, once the audit log says how it differs from the last.
    pub(in crate::supervisor) async fn put_in_force(
        &self,
        config: Arc<Config>,
        principal: &str,
    ) -> Result<BTreeMap<String, String>> {
        let writable = config.profiles.iter().find(|(_, profile)| profile.root == RootMode::Writable);
        if let Some((name, _)) = writable.filter(|_| self.workspace_storage != WorkspaceStorage::Disk) {
            return Err(Error::invalid(format_args!("profiles.{name}.root can be writable only under a root daemon")));
        }
        for (name, profile) in &config.profiles {
            for (place, source) in &profile.mounts {
                let refuse =
                    |why| Error::invalid(format_args!("profiles.{name}.mounts.{place:?} cannot be shared: {why:#}"));
                check_shared_folder(source, self.shared.dir.path()).map_err(refuse)?;
            }
        }
        let old = self.shared.store.settings().await?;
        let new: BTreeMap<_, _> =
            config.settings().into_iter().map(|(key, value)| (key, mask(&value).into_owned())).collect();
        let mut entries = Vec::new();
        let mut changes = BTreeMap::new();
        for key in old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)).collect::<BTreeSet<_>>() {
            let [from, to] = [&old, &new].map(|settings| settings.get(key).map_or("unset", String::as_str));
            // An organization's operators read the entries on its own settings.
            let org = org_of(&config, key);
            let action =
                if org.is_some() && key.contains(".agents.") { "assignment.changed" } else { "config.changed" };
            entries.push(
                Change::new(org, principal, action, key)
                    .with("from", shorten(from, 1 << 18))
                    .with("to", shorten(to, 1 << 18)),
            );
            changes
                .insert(key.clone(), format!("{} -> {}", shorten(from, MAX_VALUE_BYTES), shorten(to, MAX_VALUE_BYTES)));
        }
        if !entries.is_empty() {
            self.shared.store.save_settings(&new, entries).await?;
        }
        self.switches.config.send_replace(config);
        Ok(changes)
    }

    /// The settings that have a say in the caller's agents' modes, apart from those that name a mode for a function.
    pub fn rules(&self, caller: &Authorized<rights::ListAgents>) -> Vec<(String, String)> {
        let config = self.shared.config();
        let is_a_rule = |key: &str| match org_of(&config, key) {
            Some(org) => {
                let tables = [".commands.", ".restrict.", ".teams.", ".credentials.", ".self_approval"];
                caller.reaches_org(org) && tables.iter().any(|table| key.contains(table))
            }
            None => HOST_RULE_KEYS.iter().any(|start| key.starts_with(start)),
        };
        let rules = config.settings().into_iter().filter(|(key, _)| is_a_rule(key));
        rules.map(|(key, value)| (key, mask(&value).into_owned())).collect()
    }

    pub async fn set_draining(&self, caller: &Authorized<rights::Drain>, draining: bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        if self.is_draining() != draining {
            let action = if draining { "drain.started" } else { "drain.ended" };
            self.shared.store.audit(Change::new(None, &caller.principal(), action, "host")).await?;
            self.switches.draining.send_replace(draining);
            self.cluster.announce().await;
        }
        Ok(())
    }

    pub fn is_draining(&self) -> bool {
        self.shared.is_draining()
    }

    pub fn watch_draining(&self) -> watch::Receiver<bool> {
        self.switches.draining.subscribe()
    }
}

/// The organization whose table has this key.
fn org_of<'a>(config: &'a Config, key: &str) -> Option<&'a Name> {
    let is_its_key = |org: &&Name| {
        let table = if org.contains('.') { format!("orgs.{:?}.", &***org) } else { format!("orgs.{org}.") };
        key.starts_with(&table)
    };
    config.orgs.keys().find(is_its_key)
}
