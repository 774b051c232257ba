//! What every part of the supervisor works with: the configuration in force, the storage, resources and tasks.

mod metrics;
mod state_dir;
mod storage;
mod tasks;

use std::{sync::Arc, time::Duration};

pub use metrics::{Gauge, Metrics};
pub use state_dir::{StateDir, remove_all_but};
pub use storage::{Storage, migrate};
pub use tasks::{Hook, Tasks, log_failure, stopping};
use tokio::sync::watch;
use url::Url;

use crate::{
    config::{Config, Profile},
    egress::Outbound,
    model::*,
    resources::{Resources, blocking},
    store::{Bucket, Owned, Store},
};

pub struct Shared {
    config: watch::Receiver<Arc<Config>>,
    draining: watch::Receiver<bool>,
    pub store: Store,
    pub dir: StateDir,
    /// Where artifacts go, if not into the state directory.
    pub bucket: Option<Bucket>,
    pub resources: Arc<Resources>,
    pub tasks: Tasks,
    pub metrics: Metrics,
    /// Makes the daemon's own HTTP clients, for webhooks and connections.
    pub outbound: Outbound,
    /// Where people reach the console, if there is one.
    pub console_url: Option<Url>,
}

/// The only way to change what [`Shared`] says about the configuration and about draining.
pub struct Switches {
    pub config: watch::Sender<Arc<Config>>,
    pub draining: watch::Sender<bool>,
}

impl Shared {
    pub fn new(config: Config, storage: Storage, console_url: Option<Url>) -> (Arc<Self>, Switches) {
        let switches = Switches { config: watch::Sender::new(Arc::new(config)), draining: watch::Sender::new(false) };
        let resources = Resources::new(storage.dir.path(), storage.dir.open_reserve(), switches.config.subscribe());
        let shared = Self {
            config: switches.config.subscribe(),
            draining: switches.draining.subscribe(),
            store: storage.store,
            dir: storage.dir,
            bucket: storage.bucket,
            resources,
            tasks: Tasks::default(),
            metrics: Metrics::default(),
            outbound: Outbound::default(),
            console_url,
        };
        (Arc::new(shared), switches)
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn watch_config(&self) -> watch::Receiver<Arc<Config>> {
        self.config.clone()
    }

    pub fn is_draining(&self) -> bool {
        *self.draining.borrow()
    }

    pub fn check_in_service(&self) -> Result<()> {
        match self.is_draining() {
            true => Err(Reason::Draining.because("the daemon is draining").retry_after(Duration::from_secs(5))),
            false => Ok(()),
        }
    }

    /// The session's profile as the configuration now has it.
    pub fn profile(&self, session: &SessionRecord) -> Result<Profile> {
        let missing = || format!("the session's profile \"{}\" is no longer in the configuration", session.profile);
        self.config().profiles.get(&session.profile).cloned().ok_or_else(|| Reason::SessionMismatch.because(missing()))
    }

    /// The profile of a new session. An agent that has been assigned one has no choice.
    pub fn profile_for(&self, org: &Name, agent: &Name, asked: Option<Name>) -> Result<(Name, Profile)> {
        let config = self.config();
        let name = match (config.policy().assigned_profile(org, agent), asked) {
            (Some(own), Some(asked)) if *own != asked => {
                return Err(Reason::SessionMismatch
                    .because(format_args!("the agent's profile is \"{own}\""))
                    .with("profile", asked));
            }
            (own, asked) => asked.or(own.cloned()).unwrap_or_default(),
        };
        let unknown =
            || Error::invalid(format_args!("the configuration has no profile \"{name}\"")).with("profile", &name);
        let profile = config.profiles.get(&name).ok_or_else(unknown)?.clone();
        Ok((name, profile))
    }

    /// Removes the artifacts' files and objects, and leaves their records.
    pub async fn remove_artifact_content(&self, artifacts: &[Owned]) -> Result<()> {
        let file_of = |it: &Owned| (self.resources.account(&it.org, &it.session), self.dir.artifact(&it.id));
        let files: Vec<_> = artifacts.iter().map(file_of).collect();
        if !files.is_empty() {
            blocking(move || files.iter().try_for_each(|(account, path)| account.remove(path))).await??;
        }
        if let Some(bucket) = &self.bucket {
            for artifact in artifacts {
                bucket.remove(&artifact.id).await?;
            }
        }
        Ok(())
    }
}
