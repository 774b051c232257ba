//! Running the daemon: reloading its configuration, and draining it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::sync::watch;

use super::{Caller, Supervisor};
use crate::{
    config::{Config, RootMode},
    model::*,
    policy::masking::mask,
};

/// Of the keys that change at once, and of each value.
const MAX_REPORTED: usize = 1000;
const MAX_VALUE_BYTES: usize = 1000;

impl Supervisor {
    /// Returns what has changed.
    pub async fn reload(self: &Arc<Self>, principal: String) -> Result<BTreeMap<String, String>> {
        self.detached(async move |this| {
            let governing = this.governing.lock().await;
            let current = this.config();
            let path = current.path.as_deref().ok_or_else(|| Error::invalid("the daemon was started with no file"))?;
            let refuse = |problem: anyhow::Error| Error::invalid(mask(&format!("nothing was changed: {problem:#}")));
            let config = Config::load(Some(path)).map_err(refuse)?;
            if let Some(setting) = current.needs_restart(&config) {
                return Err(Error::invalid(format_args!("nothing was changed: a change to {setting} needs a restart")));
            }
            let changes = this.adopt(Arc::new(config), &principal).await?;
            this.announce().await;
            drop(governing);
            this.restock_spares().await;
            tracing::info!(changes = changes.len(), "configuration reloaded");
            Ok(changes.into_iter().take(MAX_REPORTED).collect())
        })
        .await
    }

    /// Puts a configuration in force, once the audit log says how it differs from the last.
    pub(super) async fn adopt(&self, config: Arc<Config>, principal: &str) -> Result<BTreeMap<String, String>> {
        let writable = config.profiles.iter().find(|(_, profile)| profile.root == RootMode::Writable);
        if let Some((name, _)) = writable.filter(|_| self.host.storage() != WorkspaceStorage::Disk) {
            return Err(Error::invalid(format_args!("profiles.{name}.root can be writable only under a root daemon")));
        }
        let old = self.store.settings().await?;
        let new: BTreeMap<_, _> =
            config.settings().into_iter().map(|(key, value)| (key, mask(&value).into_owned())).collect();
        let (mut entries, mut changes) = (Vec::new(), BTreeMap::new());
        for key in old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)).collect::<BTreeSet<_>>() {
            let [from, to] = [&old, &new].map(|settings| settings.get(key).map_or("unset", String::as_str));
            // An organization's operators read the entries on its own settings.
            let org = config.orgs.keys().find(|org| {
                key.starts_with(&format!("orgs.{org}.")) || key.starts_with(&format!("orgs.{:?}.", &***org))
            });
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
            self.store.save_settings(&new, entries).await?;
        }
        *self.config.write() = config;
        // A pending call's review shows its profile.
        self.sessions.lock().values().for_each(|session| session.files_changed.send_replace(()));
        Ok(changes)
    }

    pub async fn drain(&self, caller: &Caller, draining: bool) -> Result<()> {
        let _governing = self.governing.lock().await;
        if *self.draining.borrow() != draining {
            let action = if draining { "drain.started" } else { "drain.ended" };
            self.store.audit(Change::new(None, &caller.principal, action, "host")).await?;
            self.draining.send_replace(draining);
            self.announce().await;
        }
        Ok(())
    }

    pub fn commands_at_work(&self) -> usize {
        let is_at_work = |call: Arc<ToolCall>| call.request.is_work() && call.state != CallState::Pending;
        self.calls.lock().values().filter(|call| is_at_work(call.current())).count()
    }

    pub fn watch_draining(&self) -> watch::Receiver<bool> {
        self.draining.subscribe()
    }

    pub(super) fn check_in_service(&self) -> Result<()> {
        match *self.draining.borrow() {
            true => Err(Reason::Draining.because("the daemon is draining").retry_after(Duration::from_secs(5))),
            false => Ok(()),
        }
    }
}
