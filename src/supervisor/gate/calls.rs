//! The calls of this daemon, and how a record changes: it is stored first, and then shown.

use std::{collections::HashMap, mem::take, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{
    call::{Call, Job},
    function::function_of,
    states,
};
use crate::{
    model::*,
    policy::guard,
    resources::{Account, DatabaseReserve},
    store::{Durability, SideEffects, format, request_key},
    supervisor::{
        access::{Authorized, Caller, rights},
        cluster::Cluster,
        sessions::{Session, Sessions},
        shared::{Shared, log_failure, stopping},
        webhooks::Webhooks,
    },
};

/// How many changes a watcher of pending calls may fall behind by.
const PENDING_BACKLOG: usize = 1024;
/// How long a reader waits for a review to catch up with a write.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

/// A change to a record. It is boxed so that the code which stores it is compiled once.
type Edit<'a, T> = Box<dyn FnOnce(&mut ToolCall) -> T + Send + 'a>;

pub struct Calls {
    pub(super) shared: Arc<Shared>,
    cluster: Arc<Cluster>,
    pub(super) sessions: Arc<Sessions>,
    webhooks: Arc<Webhooks>,
    /// Summarizes a call's request in at most the given number of bytes.
    pub(super) summarize: fn(&ToolCall, usize) -> String,
    /// The calls that are unfinished, or have left processes running.
    pub(super) active: Mutex<HashMap<Id, Arc<Call>>>,
    /// Every change to or from pending. `None` says that some may have been missed.
    pending_feed: broadcast::Sender<Option<Arc<ToolCall>>>,
}

impl Calls {
    pub(super) fn new(
        shared: Arc<Shared>,
        cluster: Arc<Cluster>,
        sessions: Arc<Sessions>,
        webhooks: Arc<Webhooks>,
        summarize: fn(&ToolCall, usize) -> String,
    ) -> Arc<Self> {
        let pending_feed = broadcast::Sender::new(PENDING_BACKLOG);
        Arc::new(Self { shared, cluster, sessions, webhooks, summarize, active: Mutex::default(), pending_feed })
    }

    pub async fn get(&self, caller: &Authorized<rights::GetToolCall>, id: &Id) -> Result<Arc<ToolCall>> {
        self.with_fresh_review(caller, id).await
    }

    /// One page of calls, and whether another follows.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListToolCalls>,
        filter: CallFilter,
        page: &Page,
    ) -> Result<(Vec<ToolCall>, bool)> {
        self.list_visible(caller, filter, page).await
    }

    pub async fn denied_hosts(
        &self,
        caller: &Authorized<rights::ListSessions>,
        since: Timestamp,
        part_of_host: Option<&str>,
        rows: Range<usize>,
    ) -> Result<Vec<DeniedHost>> {
        self.shared.store.denied_hosts(&caller.org_filter(None)?, since, part_of_host, rows).await
    }

    /// Returns once the call, and all that it started, has ended. It is audited unless a runtime cancels its own.
    pub async fn cancel(&self, caller: &Authorized<rights::CancelToolCall>, id: &Id) -> Result<Arc<ToolCall>> {
        let call = self.find_for(caller, id).await?;
        let record = call.current();
        call.stop(Reason::Cancelled.because(format_args!("cancelled by {}", caller.principal())));
        // A full disk must not keep anyone from stopping a command, so the entry comes second.
        if record.can_be_cancelled() && !caller.is_runtime() {
            let entry = Change::new(Some(&record.key.org), &caller.principal(), "call.cancelled", id);
            let shared = self.shared.clone();
            log_failure(self.shared.tasks.detach(async move { shared.store.audit(entry).await }).await);
        }
        call.over().await;
        Some(call.current()).filter(|call| call.is_finished()).ok_or_else(stopping)
    }

    /// The node that has a call. `None` is this one, which can still read the record of a call whose node is gone.
    pub async fn node_of(&self, id: &Id) -> Result<Option<Node>> {
        if self.active.lock().contains_key(id) {
            return Ok(None);
        }
        let Some(node) = self.shared.store.node_of_call(id).await? else { return Ok(None) };
        Ok(self.cluster.other_node(&node).await.ok().flatten())
    }

    /// A call that the caller may not see is reported as missing.
    pub(in crate::supervisor) async fn find_for(&self, caller: &Caller, id: &Id) -> Result<Arc<Call>> {
        let active = self.active.lock().get(id).cloned();
        let has_task = active.is_some();
        let call = if has_task { active } else { self.shared.store.call(id).await?.map(Call::stored) };
        match call.filter(|call| caller.sees(&call.current(), self.shared.config().policy())) {
            Some(call) if has_task || call.current().is_finished() => Ok(call),
            Some(_) => Err(Reason::Interrupted.because("the daemon that has the call is stopping, or has stopped")),
            None => Err(Reason::CallNotFound.because(format_args!("there is no call {id}"))),
        }
    }

    /// The call that has taken a request id, if one has.
    pub(super) async fn find_by_request(&self, session: &Session, id: Option<&RequestId>) -> Result<Option<Arc<Call>>> {
        let may_be_used = |id: &&RequestId| session.request_ids.may_contain(&request_key(&session.id, id));
        let Some(id) = id.filter(may_be_used) else { return Ok(None) };
        // Memory comes first, since a call leaves it only once its last record is stored.
        let latest = session.calls().into_iter().rfind(|call| call.current().request_id == *id);
        match latest.and_then(|handle| self.active.lock().get(&handle.id).cloned()) {
            Some(call) if call.current().holds_request_id() => Ok(Some(call)),
            failed => {
                let Some(stored) = self.shared.store.call_for_request(&session.id, id).await? else { return Ok(None) };
                // A failure that is shown and not yet stored has not freed the id, and no task follows its old record.
                Ok(Some(failed.filter(|call| call.id == stored.id).unwrap_or_else(|| Call::stored(stored))))
            }
        }
    }

    pub(super) async fn list_visible(
        &self,
        caller: &Caller,
        filter: CallFilter,
        page: &Page,
    ) -> Result<(Vec<ToolCall>, bool)> {
        let filter = caller.narrow(filter, self.shared.config().policy())?;
        let Some(filter) = filter else { return Ok((Vec::new(), false)) };
        self.shared.store.list_calls(&filter, page).await
    }

    pub(super) async fn with_fresh_review(&self, caller: &Caller, id: &Id) -> Result<Arc<ToolCall>> {
        let call = self.find_for(caller, id).await?;
        // A review that cannot be brought up to date can still be read. It cannot be approved.
        let _ = self.refresh_review(&call).await;
        Ok(call.current())
    }

    /// Waits until a pending command's review shows every write so far. Returns false if it still does not.
    pub(super) async fn refresh_review(&self, call: &Call) -> Result<bool> {
        let mut records = call.watch();
        let record = records.borrow_and_update().clone();
        if record.state != CallState::Pending || record.request.command().is_none() {
            return Ok(true);
        }
        let workspace = WorkspaceId::of_call(&record);
        let reviewed = record.reviewed_workspace().map_or(workspace.first_revision(), |reviewed| reviewed.revision);
        if self.shared.store.revision(&workspace).await? == reviewed {
            return Ok(true);
        }
        // A review stored before a restart was never told of the write, so tell it now.
        self.sessions.loaded(&record.key).inspect(|session| session.outdate_reviews());
        Ok(tokio::time::timeout(REFRESH_TIMEOUT, records.changed()).await.is_ok())
    }

    pub(super) fn add(&self, Job { session, call }: &Job) {
        session.request_ids.add(&request_key(&session.id, &call.current().request_id));
        self.active.lock().insert(call.id.clone(), call.clone());
        session.add_call(call.handle.clone());
    }

    pub(super) fn remove(&self, Job { session, call }: &Job) {
        session.remove_call(&call.id);
        self.active.lock().remove(&call.id);
    }

    /// Interrupts every call, for a daemon that is stopping. Pending and approved ones wait for the next start.
    pub(in crate::supervisor) fn stop_all(&self) {
        self.active.lock().values().for_each(|call| call.stop(stopping()));
    }

    /// Stores a change to an unfinished call, then shows it. If `change` or the store fails, nothing has changed.
    pub(super) async fn update(&self, call: &Call, change: Edit<'_, Result<()>>) -> Result<Arc<ToolCall>> {
        let _writing = call.writing.lock().await;
        let before = call.current();
        if let Some(outcome) = before.outcome {
            return Err(Reason::AlreadyDecided.because(format_args!("the call has already finished: {outcome}")));
        }
        let mut after = before.next_revision();
        change(&mut after)?;
        let mut effects = self.seal(&before, &mut after);
        let taken = states::newly_taken(&before, &after, call.takes_slot);
        effects.claim = taken.map(|kind| self.shared.config().claim(kind, &after.key.org, &after.user));
        self.shared.store.save_call(&after, &effects).await?;
        Ok(self.show(call, &before, after))
    }

    /// Ends a call, unless it has ended. What has happened is shown even if the store fails, and stored once it can be.
    /// Only an end that brings artifacts waits for the store, since an artifact that has no record can be lost.
    pub(super) async fn finish(&self, call: &Call, end: Edit<'_, ()>) {
        let writing = call.writing.lock().await;
        let before = call.current();
        if before.is_finished() {
            return;
        }
        let mut after = before.next_revision();
        end(&mut after);
        let effects = self.seal(&before, &mut after);
        let store = &self.shared.store;
        let stored = store.save_call(&after, &effects).await;
        if effects.artifacts.is_empty() {
            let after = self.show(call, &before, after);
            drop(writing);
            self.keep_saving(&call.id, stored, || store.save_call(&after, &effects)).await;
        } else if self.keep_saving(&call.id, stored, || store.save_call(&after, &effects)).await {
            self.show(call, &before, after);
        }
    }

    /// Ends a call that no task drives, and fails at once if that cannot be stored.
    pub(super) async fn finish_stored(
        &self,
        record: ToolCall,
        end: impl FnOnce(&mut ToolCall) + Send,
    ) -> Result<Arc<ToolCall>> {
        let end = |record: &mut ToolCall| {
            end(record);
            Ok(())
        };
        self.update(&Call::stored(record), Box::new(end)).await
    }

    /// Fails the unfinished calls of a node that has been lost.
    pub(in crate::supervisor) async fn abandon_those_of(&self, node: &str) -> Result<()> {
        for before in self.shared.store.unfinished_calls(node).await? {
            let mut after = before.next_revision();
            states::lose_node(&mut after);
            let effects = self.seal(&before, &mut after);
            self.shared.store.abandon_call(&after, &effects).await?;
            if effects.changes_inbox {
                let _ = self.pending_feed.send(Some(Arc::new(after)));
            }
        }
        self.end_jobs_of(node, "its node was lost").await
    }

    pub(super) fn account_of(&self, call: &ToolCall) -> Account {
        self.shared.resources.account(&call.key.org, &call.session_id)
    }

    pub(super) fn subscribe_to_pending(&self) -> broadcast::Receiver<Option<Arc<ToolCall>>> {
        self.pending_feed.subscribe()
    }

    /// Tells this node's watchers of a pending call that another node has changed.
    pub(in crate::supervisor) async fn relay_pending_change(&self, id: &Id) -> Result<()> {
        if self.pending_feed.receiver_count() > 0
            && let Some(call) = self.shared.store.call(id).await?
        {
            let _ = self.pending_feed.send(Some(Arc::new(call)));
        }
        Ok(())
    }

    /// Ends the streams of pending calls, which may have missed a change. Their clients then start afresh.
    pub(in crate::supervisor) fn interrupt_pending_watchers(&self) {
        let _ = self.pending_feed.send(None);
    }

    /// Tries every second to store a call's end. Returns false if the daemon stops first, or if the cluster has
    /// declared this node lost.
    pub(super) async fn keep_saving<F>(&self, call: &Id, mut stored: Result<()>, save: impl Fn() -> F) -> bool
    where
        F: Future<Output = Result<()>>,
    {
        while let Err(error) = stored {
            tracing::error!(%call, %error, "the end of a call is not stored yet");
            let pause = self.shared.tasks.unless_stopping(tokio::time::sleep(Duration::from_secs(1)));
            if error == Error::moved() || pause.await.is_err() {
                return false;
            }
            stored = save().await;
        }
        true
    }

    /// Masks a new version of a record, and works out what is stored in the same transaction.
    fn seal(&self, before: &ToolCall, after: &mut ToolCall) -> SideEffects {
        let files = after.file_count > 0 && (before.revision == 0 || !Arc::ptr_eq(&before.files, &after.files));
        guard::mask_record(after, files);
        self.make_room_for(before, after, files);
        // A user's approval waives no credential for later calls, which may be of functions that are not theirs to decide.
        let is_approved = after.decision.as_ref().is_some_and(|decision| decision.approved && decision.user.is_none());
        let approved_credentials = if is_approved { take(&mut after.credentials_to_remember) } else { Vec::new() };
        SideEffects {
            files,
            approved_credentials,
            grants: states::newly_granted(before, after).into(),
            artifacts: states::newly_published(before, after).cloned().collect(),
            changes: states::audit_entries(before, after),
            denials: after.result.iter().flat_map(|result| result.denials.clone()).collect(),
            notices: self.webhooks.notices(before, after, |max_bytes| (self.summarize)(after, max_bytes)),
            claim: None,
            durability: if states::ends_a_command(before, after) { Durability::Soon } else { Durability::Now },
            changes_inbox: before.state == CallState::Pending || after.state == CallState::Pending,
        }
    }

    /// Counts what a new version of a record adds to the database.
    fn make_room_for(&self, before: &ToolCall, after: &ToolCall, has_new_files: bool) {
        if function_of(&after.request).frees_room() {
            self.shared.resources.space.database_reserve.make_room(DatabaseReserve::FOR_RECORDS);
        }
        let record = if before.revision == 0 { format::size_of_record(&after.request) } else { 0 };
        // A command's review refers to the workspace's entries, and stores few files of its own.
        let own_files = has_new_files && after.reviewed_workspace().is_none();
        let files = if own_files { size_in_records(after.files.iter()) } else { 0 };
        let result = after.result.as_ref().filter(|_| before.result.is_none()).map_or(0, CommandResult::size_of_lists);
        if record + files + result > 0 {
            self.account_of(after).add_record(record + files + result);
        }
    }

    fn show(&self, call: &Call, before: &ToolCall, after: ToolCall) -> Arc<ToolCall> {
        let after = Arc::new(after);
        self.shared.metrics.observe(before, &after);
        call.record.send_replace(after.clone());
        if before.state == CallState::Pending || after.state == CallState::Pending {
            let _ = self.pending_feed.send(Some(after.clone()));
        }
        self.webhooks.wake();
        // The log never gets the request or its output, which may hold anything.
        if matches!(after.state, CallState::Pending | CallState::Finished) {
            let error = after.error.as_ref();
            tracing::info!(
                call = %after.id,
                session = %after.session_id,
                function = %after.request.function(),
                outcome = after.outcome.map(tracing::field::display),
                reason = error.map(|error| tracing::field::display(error.reason)),
                cause = error.filter(|error| error.reason == Reason::ProviderError).map(|error| &error.message),
                "call {}",
                after.state
            );
        }
        after
    }
}
