//! What a session knows of one of its calls: its record, its processes, and how to end it.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{model::*, sandbox::Group, supervisor::shared::stopping};

pub struct CallHandle {
    pub id: Id,
    record: watch::Receiver<Arc<ToolCall>>,
    why_stopped: OnceLock<Error>,
    stopped: CancellationToken,
    /// Fires when the task that drives the call has ended, and all that the call started with it.
    over: CancellationToken,
    processes: Mutex<Option<Processes>>,
}

/// All that one command has started.
#[derive(Clone)]
pub struct Processes {
    pub group: Arc<Group>,
    pub deadline: Timestamp,
}

impl Processes {
    /// The most processes that a review or a result lists.
    pub const MAX_LISTED: usize = 32;

    /// Lists the processes. This blocks the thread.
    pub fn list(&self) -> Vec<ProcessInfo> {
        self.group.processes(Self::MAX_LISTED, self.deadline)
    }
}

impl CallHandle {
    pub fn new(record: watch::Receiver<Arc<ToolCall>>) -> Arc<Self> {
        let first = record.borrow().clone();
        let over = CancellationToken::new();
        if first.is_finished() {
            over.cancel();
        }
        let (why_stopped, stopped, processes) = Default::default();
        Arc::new(Self { id: first.id.clone(), record, why_stopped, stopped, over, processes })
    }

    pub fn current(&self) -> Arc<ToolCall> {
        self.record.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<ToolCall>> {
        let mut record = self.record.clone();
        record.mark_unchanged();
        record
    }

    pub fn processes(&self) -> Option<Processes> {
        self.processes.lock().clone()
    }

    pub fn set_processes(&self, processes: Option<Processes>) {
        *self.processes.lock() = processes;
    }

    /// Tells the call's task to end it. The first reason stands.
    pub fn stop(&self, why: Error) {
        let _ = self.why_stopped.set(why);
        self.stopped.cancel();
    }

    pub fn why_stopped(&self) -> Option<Error> {
        self.why_stopped.get().cloned()
    }

    pub fn check_not_stopped(&self) -> Result<()> {
        self.why_stopped().map_or(Ok(()), Err)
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

    /// The task that drives the call holds this. The call is over once it is dropped.
    pub fn task_guard(&self) -> DropGuard {
        self.over.clone().drop_guard()
    }

    pub fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    pub async fn over(&self) {
        self.over.cancelled().await;
    }

    pub async fn unless_over<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        self.over.run_until_cancelled(wait).await
    }

    /// Waits until the call has done its work or needs a decision. If it has failed, that is the error.
    pub async fn settled(&self) -> Result<Arc<ToolCall>> {
        self.reached(|call| matches!(call.state, CallState::Pending | CallState::Finished)).await
    }

    /// Waits until the record meets a condition. If the call has failed, that is the error.
    pub async fn reached(&self, condition: fn(&ToolCall) -> bool) -> Result<Arc<ToolCall>> {
        let mut record = self.watch();
        tokio::select! {
            biased;
            _ = record.wait_for(|call| condition(call)) => {}
            () = self.over() => return Err(stopping()),
        }
        let call = self.current();
        call.error.clone().map_or(Ok(call), Err)
    }
}
