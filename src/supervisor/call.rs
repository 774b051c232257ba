//! A call in memory, and how its record changes: stored first, then shown. Only its end is shown if the store fails.

use std::{
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Supervisor, guard, interactive::Controls, publishing, reading::Opened, stopping};
use crate::{
    model::*,
    policy::Script,
    sandbox::{Group, Stillness},
    store::SideEffects,
};

pub struct Call {
    pub id: Id,
    pub record: watch::Sender<Arc<ToolCall>>,
    /// The request as it was sent, where the record has it masked.
    pub exact: OnceLock<Request>,
    /// What its command would run, once rules have had to know.
    pub script: OnceLock<Script>,
    /// The digest of the review that was last drafted, if no process ran meanwhile.
    pub drafted: Mutex<Option<(Digest, Stillness)>>,
    /// What `list_files` found, with no name masked, for the request that waits for it.
    pub listed: OnceLock<Arc<Vec<FileInfo>>>,
    pub output: watch::Sender<[OutputExtent; 2]>,
    /// How far each stream's log will have got once the write in progress is done.
    pub output_claimed: [AtomicU64; 2],
    /// Present from the command's start until all its processes are gone.
    pub controls: watch::Sender<Option<Arc<Controls>>>,
    writing: tokio::sync::Mutex<()>,
    why_stopped: OnceLock<Error>,
    stopped: CancellationToken,
    /// Fires when the task that drives the call has ended, and all that the call started with it.
    pub over: CancellationToken,
    /// The command's processes, and their deadline.
    pub processes: Mutex<Option<(Arc<Group>, Timestamp)>>,
    /// The file that `read_file` opened, for the request that waits for it.
    pub opened: Mutex<Option<Opened>>,
}

impl Call {
    pub fn new(record: ToolCall) -> Arc<Self> {
        let over = CancellationToken::new();
        if record.is_finished() {
            over.cancel();
        }
        Arc::new(Self {
            id: record.id.clone(),
            output: watch::Sender::new(record.result.as_ref().map(|result| result.output).unwrap_or_default()),
            record: watch::Sender::new(Arc::new(record)),
            exact: OnceLock::new(),
            script: OnceLock::new(),
            drafted: Mutex::default(),
            listed: OnceLock::new(),
            output_claimed: Default::default(),
            controls: watch::Sender::new(None),
            writing: Default::default(),
            why_stopped: OnceLock::new(),
            stopped: CancellationToken::new(),
            over,
            processes: Mutex::default(),
            opened: Mutex::default(),
        })
    }

    pub fn current(&self) -> Arc<ToolCall> {
        self.record.borrow().clone()
    }

    /// Tells the call's task to end it. The first reason stands.
    pub fn stop(&self, why: Error) {
        let _ = self.why_stopped.set(why);
        self.stopped.cancel();
    }

    pub fn why_stopped(&self) -> Option<Error> {
        self.why_stopped.get().cloned()
    }

    pub async fn stopped(&self) -> Error {
        self.stopped.cancelled().await;
        self.why_stopped().unwrap_or_else(stopping)
    }

    pub async fn unless_stopped<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            why = self.stopped() => Err(why),
            value = wait => Ok(value),
        }
    }

    /// Waits until the call has done its work or needs a decision. If it has failed, that is the error.
    pub async fn settled(&self) -> Result<Arc<ToolCall>> {
        self.reached(|call| matches!(call.state, CallState::Pending | CallState::Finished)).await
    }

    pub async fn reached(&self, holds: impl Fn(&ToolCall) -> bool) -> Result<Arc<ToolCall>> {
        let mut record = self.record.subscribe();
        tokio::select! {
            biased;
            _ = record.wait_for(|call| holds(call)) => {}
            () = self.over.cancelled() => return Err(stopping()),
        }
        let call = self.current();
        call.error.clone().map_or(Ok(call), Err)
    }
}

impl Supervisor {
    /// Stores a change to an unfinished call, then shows it. If `change` or the store fails, nothing has changed.
    pub(super) async fn update(
        &self,
        call: &Call,
        change: impl FnOnce(&mut ToolCall) -> Result<()>,
    ) -> Result<Arc<ToolCall>> {
        let _writing = call.writing.lock().await;
        let before = call.current();
        if let Some(outcome) = before.outcome {
            return Err(Reason::AlreadyDecided.because(format_args!("the call has already finished: {outcome}")));
        }
        let mut after = next_revision(&before);
        change(&mut after)?;
        let effects = self.seal(&before, &mut after);
        self.store.save_call(&after, &effects).await?;
        Ok(self.show(call, &before, after))
    }

    /// Ends a call, unless it has ended. What has happened is shown even if the store fails, and stored once it can be.
    /// Only artifacts wait, since one that has no record can be lost.
    pub(super) async fn finish(&self, call: &Call, end: impl FnOnce(&mut ToolCall)) {
        let writing = call.writing.lock().await;
        let before = call.current();
        if before.is_finished() {
            return;
        }
        let mut after = next_revision(&before);
        end(&mut after);
        let effects = self.seal(&before, &mut after);
        let stored = self.store.save_call(&after, &effects).await;
        if effects.artifacts.is_empty() {
            let after = self.show(call, &before, after);
            drop(writing);
            self.keep_saving(&after, &effects, stored).await;
        } else if self.keep_saving(&after, &effects, stored).await {
            self.show(call, &before, after);
        }
    }

    /// Returns false if the daemon stops first, or this node has been given up for lost.
    async fn keep_saving(&self, call: &ToolCall, effects: &SideEffects, mut stored: Result<()>) -> bool {
        while let Err(error) = stored {
            tracing::error!(call = %call.id, %error, "the end of a call is not stored yet");
            let pause = self.stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1)));
            if error == Error::moved() || pause.await.is_none() {
                return false;
            }
            stored = self.store.save_call(call, effects).await;
        }
        true
    }

    /// Masks a new version of a record, and works out what is stored along with it.
    pub(super) fn seal(&self, before: &ToolCall, after: &mut ToolCall) -> SideEffects {
        let files = after.file_count > 0 && (before.revision == 0 || !Arc::ptr_eq(&before.files, &after.files));
        guard::mask_record(after, files);
        let mut effects = SideEffects { files, ..SideEffects::default() };
        if let (None, Some(decision), Some(review)) = (&before.decision, &after.decision, &after.review) {
            let action = if decision.approved { "call.approved" } else { "call.rejected" };
            let change = Change::new(Some(&after.key.org), &decision.principal, action, &after.id);
            let change = change.with("function", after.request.function()).with("rule", &after.rule);
            effects.changes.push(change.with("digest", review.digest).with("reason", &decision.reason));
        }
        publishing::released(before, after, &mut effects);
        effects.denials = after.result.iter().flat_map(|result| result.denials.clone()).collect();
        effects.notices = self.notices(before, after);
        effects.changes_inbox = before.state == CallState::Pending || after.state == CallState::Pending;
        let taken = match after.state {
            CallState::Pending if before.review.is_none() => Some(Counted::Pending),
            CallState::Running if before.state != CallState::Running && after.request.is_work() => {
                Some(Counted::Commands)
            }
            _ => None,
        };
        effects.claim = taken.map(|kind| self.config().claim(kind, &after.key.org, &after.user));
        effects
    }

    fn show(&self, call: &Call, before: &ToolCall, after: ToolCall) -> Arc<ToolCall> {
        let after = Arc::new(after);
        self.metrics.observe(before, &after);
        call.record.send_replace(after.clone());
        if before.state == CallState::Pending || after.state == CallState::Pending {
            let _ = self.pending_feed.send(Some(after.clone()));
        }
        if !self.config().webhooks.is_empty() {
            self.posted.notify_one();
        }
        // Never the request or its output, which may hold anything.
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

pub(super) fn next_revision(call: &ToolCall) -> ToolCall {
    ToolCall { revision: call.revision + 1, ..call.clone() }
}
