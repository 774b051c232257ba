//! One session in memory: its record, its sandbox and its calls.
//!
//! `admission` is locked before `life`. `workspace` is never held while waiting for either.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::{
    call_handle::{CallHandle, Processes},
    live::LiveSandbox,
    permissions::Permissions,
    request_ids::RequestIds,
    server_links::ServerLinks,
    workspace::Workspace,
};
use crate::{
    config::Config,
    model::*,
    resources::{Account, Pace, Permit, Resources, blocking},
    supervisor::access::Caller,
};

/// The most ended jobs in one result, and the most processes of each. The next result has any further jobs.
const JOBS_TOLD: usize = 16;
const PROCESSES_TOLD: usize = 4;
const WITHDRAWALS_KEPT: usize = 64;

pub struct Session {
    pub id: Id,
    pub key: SessionKey,
    pub account: Account,
    record: Mutex<SessionRecord>,
    /// The record has changes that can wait for the next cleanup: times and transfer counts.
    pub(super) unsaved: AtomicBool,
    /// Set once the record is out of the store.
    pub(super) gone: OnceLock<Error>,
    /// Held to add a call, and for the whole of anything that must find no new ones.
    pub(super) admission: tokio::sync::Mutex<()>,
    /// Held to start or stop the sandbox, and to save the record.
    pub(super) life: tokio::sync::Mutex<Life>,
    /// Held to write, and from the last check of a review until its command has started.
    pub(super) workspace: Arc<tokio::sync::Mutex<Option<Workspace>>>,
    reviews_outdated: watch::Sender<()>,
    /// The calls that are unfinished, or have left processes running.
    calls: Mutex<Vec<Arc<CallHandle>>>,
    pub request_ids: RequestIds,
    /// The latest requests that were cancelled before they arrived.
    withdrawn: Mutex<VecDeque<RequestId>>,
    /// Held to make, delete or copy a snapshot. It comes after `workspace`.
    pub(super) snapshots: tokio::sync::Mutex<()>,
    /// The sandbox of its latest rehearsal. The workspace's lock lets only one run at a time.
    pub(super) rehearsal: Mutex<Weak<LiveSandbox>>,
    pub server_links: ServerLinks,
    /// The latest calls that visitors have made for its ports. It is held to make one.
    pub visits: tokio::sync::Mutex<Vec<Arc<CallHandle>>>,
    pub permissions: Arc<Permissions>,
    /// Bytes of output stored since old output was last pruned.
    pub new_output: AtomicU64,
    /// All of its commands' output shares this.
    pub output_pace: Arc<Pace>,
    /// The background jobs that were cut short, and that no result has told of yet.
    untold_jobs: Mutex<Vec<EndedJob>>,
    /// Bounds the tasks that the cleanup has started for this session.
    pub(super) upkeep: Arc<Semaphore>,
}

/// What a session holds of the host while it is awake.
#[derive(Default)]
pub struct Life {
    pub live: Option<Arc<LiveSandbox>>,
    /// Counts the session as live. A suspended one whose files are in memory has a sandbox and no permit.
    pub permit: Option<Permit>,
}

impl Life {
    /// Stops the sandbox, if there is one.
    pub async fn halt(&mut self) {
        self.permit = None;
        if let Some(live) = self.live.take() {
            live.stopped.cancel();
            live.egress.stop();
            let _ = blocking(move || live.stop()).await;
        }
    }
}

impl Session {
    pub fn new(record: SessionRecord, resources: &Arc<Resources>) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            key: record.key.clone(),
            account: resources.account(&record.key.org, &record.id),
            record: Mutex::new(record),
            unsaved: AtomicBool::new(false),
            gone: OnceLock::new(),
            admission: Default::default(),
            life: Default::default(),
            workspace: Arc::default(),
            reviews_outdated: watch::Sender::new(()),
            calls: Mutex::default(),
            request_ids: RequestIds::default(),
            withdrawn: Mutex::default(),
            snapshots: Default::default(),
            rehearsal: Mutex::default(),
            server_links: ServerLinks::default(),
            visits: Default::default(),
            permissions: Arc::default(),
            new_output: AtomicU64::new(0),
            output_pace: Pace::output_bytes().into(),
            untold_jobs: Mutex::default(),
            upkeep: Arc::new(Semaphore::new(2)),
        })
    }

    pub fn record(&self) -> SessionRecord {
        self.record.lock().clone()
    }

    /// Changes the record in memory. The next cleanup saves it, unless someone does so first.
    pub fn edit<T>(&self, change: impl FnOnce(&mut SessionRecord) -> T) -> T {
        let result = change(&mut self.record.lock());
        self.unsaved.store(true, Ordering::Release);
        result
    }

    /// Makes a change in memory that is in the store already.
    pub(super) fn apply_saved(&self, change: impl FnOnce(&mut SessionRecord)) {
        change(&mut self.record.lock());
    }

    /// No call is added while this is held.
    pub async fn lock_admission(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.admission.lock().await
    }

    /// The calls that are unfinished or have left processes running, oldest first.
    pub fn calls(&self) -> Vec<Arc<CallHandle>> {
        self.calls.lock().clone()
    }

    pub fn call_count(&self) -> usize {
        self.calls.lock().len()
    }

    pub fn add_call(&self, call: Arc<CallHandle>) {
        self.calls.lock().push(call);
    }

    pub fn remove_call(&self, id: &Id) {
        self.calls.lock().retain(|call| call.id != *id);
    }

    /// Its sandbox, unless that is starting or stopping.
    pub(super) fn settled_sandbox(&self) -> Option<Arc<LiveSandbox>> {
        self.life.try_lock().ok()?.live.clone()
    }

    /// Gets ready for the next command, which often follows soon.
    pub fn park_child(&self) {
        self.settled_sandbox().inspect(|live| live.sandbox.park_child());
    }

    pub fn note_withdrawn(&self, id: RequestId) {
        let mut withdrawn = self.withdrawn.lock();
        withdrawn.push_front(id);
        withdrawn.truncate(WITHDRAWALS_KEPT);
    }

    pub fn is_withdrawn(&self, id: &RequestId) -> bool {
        self.withdrawn.lock().contains(id)
    }

    /// Tells the pending calls that their reviews may be out of date.
    pub fn outdate_reviews(&self) {
        self.reviews_outdated.send_replace(());
    }

    pub fn watch_outdated_reviews(&self) -> watch::Receiver<()> {
        self.reviews_outdated.subscribe()
    }

    /// The processes of each of the session's commands.
    pub fn processes(&self) -> Vec<Processes> {
        self.calls.lock().iter().filter_map(|call| call.processes()).collect()
    }

    /// Has a later result tell of a job, if it was cut short.
    pub fn note_ended_job(&self, mut job: EndedJob) {
        if job.was_cut_short() {
            job.processes.truncate(PROCESSES_TOLD);
            self.untold_jobs.lock().push(job);
        }
    }

    /// The jobs that the next result must tell of.
    pub fn take_untold_jobs(&self) -> Vec<EndedJob> {
        let mut untold = self.untold_jobs.lock();
        let count = untold.len().min(JOBS_TOLD);
        untold.drain(..count).collect()
    }

    /// Stops every call but `spared` now. The future resolves once they have ended.
    pub(super) fn end_calls(&self, why: Error, spared: Option<&Id>) -> impl Future<Output = ()> + use<> {
        let calls: Vec<_> = self.calls.lock().iter().filter(|call| Some(&call.id) != spared).cloned().collect();
        calls.iter().for_each(|call| call.stop(why.clone()));
        async move {
            for call in calls {
                call.over().await;
            }
        }
    }

    /// The commands that an approver let run, and that have a process left in the foreground or the background.
    pub fn running_approved_commands(&self) -> Vec<Id> {
        let approved = self.calls().into_iter().filter(|call| call.current().decision.is_some());
        let running = approved.filter(|call| call.processes().is_some_and(|processes| !processes.group.is_empty()));
        running.map(|call| call.id.clone()).collect()
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.permissions.grants(self.record.lock().generation)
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

    /// Fails as [`Self::spend_out`] would, and spends nothing.
    pub fn check_room_out(&self, bytes: u64, limits: &Limits) -> Result<()> {
        let mut copy = self.record.lock().transferred_out;
        copy.spend(bytes, "transfer_out", limits.transfer_out)
    }

    pub fn check_exists(&self) -> Result<()> {
        self.gone.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.check_exists()?;
        let record = self.record.lock();
        match record.state {
            SessionState::Retired => Err(Reason::SessionRetired.because("the session was retired by a Reconcile")),
            _ if record.is_paused => Err(Reason::SessionPaused.because("the session is paused")),
            _ => Ok(()),
        }
    }

    pub(super) fn would_resume_on_use(&self) -> bool {
        let record = self.record.lock();
        record.is_paused && record.lease.is_some_and(|lease| lease.resumes_on_use)
    }

    pub fn claim(&self, kind: Counted, config: &Config) -> Claim {
        config.claim(kind, &self.key.org, &self.record.lock().user)
    }

    pub(super) fn is_idle(&self, life: &Life) -> bool {
        self.calls.lock().is_empty() && life.live.as_ref().is_none_or(|live| Arc::strong_count(live) == 1)
    }
}

pub fn not_found(key: &SessionKey) -> Error {
    Reason::SessionNotFound.because(format_args!("\"{}\" has no session for {:?}", key.org, &*key.conversation))
}

pub fn deleted() -> Error {
    Reason::ConversationDeleted.because("the conversation was deleted")
}
