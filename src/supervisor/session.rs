//! A session that is in use: its record, its sandbox and its calls.
//!
//! Its locks are taken in the order `admission`, `life`, and `workspace` is never held while waiting for either.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Caller, call::Call, links::Links, quota::Permit, workspace::Workspace};
use crate::{
    config::Config,
    egress::Egress,
    model::*,
    sandbox::{Files, Sandbox},
};

pub struct Session {
    pub id: Id,
    pub key: SessionKey,
    record: Mutex<SessionRecord>,
    /// The record has changes that may wait for the janitor: times and transfer counts.
    pub unsaved: AtomicBool,
    /// Set once the record is out of the store.
    pub gone: OnceLock<Error>,
    /// Held to add a call, and for the whole of anything that must find no new ones.
    pub admission: tokio::sync::Mutex<()>,
    /// Held to start or stop the sandbox, and to save the record.
    pub life: tokio::sync::Mutex<Life>,
    /// Held to write, and from the last check of a review until its command has started.
    pub workspace: Arc<tokio::sync::Mutex<Option<Workspace>>>,
    /// Tells pending calls that their reviews may be out of date.
    pub files_changed: watch::Sender<()>,
    pub calls: Mutex<Vec<Arc<Call>>>,
    pub links: Links,
    /// Output stored since old output was last pruned.
    pub new_output: AtomicU64,
}

#[derive(Default)]
pub struct Life {
    pub live: Option<Arc<Live>>,
    /// Counts the session as live. A suspended one whose files are in memory has a sandbox and no permit.
    pub permit: Option<Permit>,
}

/// A running sandbox. While anything but [`Life`] holds it, the session is not idle.
pub struct Live {
    pub sandbox: Sandbox,
    pub egress: Egress,
    /// The limits that the kernel was given.
    pub limits: Limits,
    pub env: BTreeMap<String, String>,
    /// Each connection that is being forwarded holds a clone.
    pub forwarded: Arc<()>,
    pub stopped: CancellationToken,
}

impl Live {
    /// Gives `work` a process that has a command's rights, off the runtime's threads.
    pub async fn with_files<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let live = self.clone();
        tokio::task::spawn_blocking(move || work(&live.sandbox.files()?)).await?
    }

    /// The same with a process to which no mode closes a file.
    pub async fn with_files_for_review<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let live = self.clone();
        tokio::task::spawn_blocking(move || work(&live.sandbox.files_for_review()?)).await?
    }
}

impl Session {
    pub fn new(record: SessionRecord) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            key: record.key.clone(),
            record: Mutex::new(record),
            unsaved: AtomicBool::new(false),
            gone: OnceLock::new(),
            admission: Default::default(),
            life: Default::default(),
            workspace: Arc::default(),
            files_changed: watch::Sender::new(()),
            calls: Mutex::default(),
            links: Links::default(),
            new_output: AtomicU64::new(0),
        })
    }

    pub fn record(&self) -> SessionRecord {
        self.record.lock().clone()
    }

    /// Changes the record in memory. The janitor saves it, unless someone does so first.
    pub fn edit<T>(&self, change: impl FnOnce(&mut SessionRecord) -> T) -> T {
        let result = change(&mut self.record.lock());
        self.unsaved.store(true, Ordering::Release);
        result
    }

    pub fn apply_saved(&self, change: impl FnOnce(&mut SessionRecord)) {
        change(&mut self.record.lock());
    }

    /// Stops every call but `spared` now. The future resolves once they have ended.
    pub fn end_calls(&self, why: Error, spared: Option<&Id>) -> impl Future<Output = ()> + use<> {
        let calls: Vec<_> = self.calls.lock().iter().filter(|call| Some(&call.id) != spared).cloned().collect();
        calls.iter().for_each(|call| call.stop(why.clone()));
        async move {
            for call in calls {
                call.over.cancelled().await;
            }
        }
    }

    /// Whether a command that an approver let run has a process left, in the foreground or the background.
    pub fn has_approved_process(&self) -> bool {
        let approved: Vec<_> =
            self.calls.lock().iter().filter(|call| call.current().decision.is_some()).cloned().collect();
        approved.iter().filter_map(|call| call.processes.lock().clone()).any(|(group, _)| !group.is_empty())
    }

    pub fn is_within_reach_of(&self, caller: &Caller) -> bool {
        caller.reaches(&self.key.org, &self.record.lock().agent)
    }

    pub fn touch(&self) {
        self.edit(|record| record.last_used_at = Timestamp::now());
    }

    pub fn state_and_last_use(&self) -> (SessionState, Timestamp) {
        let record = self.record.lock();
        (record.state, record.last_used_at)
    }

    pub fn spend_in(&self, bytes: u64, limits: &Limits) -> Result<()> {
        self.edit(|record| record.transferred_in.spend(bytes, "transfer_in", limits.transfer_in))
    }

    pub fn spend_out(&self, bytes: u64, limits: &Limits) -> Result<()> {
        self.edit(|record| record.transferred_out.spend(bytes, "transfer_out", limits.transfer_out))
    }

    pub fn check_exists(&self) -> Result<()> {
        self.gone.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.check_exists()?;
        match self.record.lock().state {
            SessionState::Retired => Err(Reason::SessionRetired.because("the session was retired by a Reconcile")),
            _ => Ok(()),
        }
    }

    pub fn claim(&self, kind: Counted, config: &Config) -> Claim {
        config.claim(kind, &self.key.org, &self.record.lock().user)
    }

    pub fn is_idle(&self, life: &Life) -> bool {
        self.calls.lock().is_empty() && life.live.as_ref().is_none_or(|live| Arc::strong_count(live) == 1)
    }
}
