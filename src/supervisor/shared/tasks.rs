//! The daemon's own tasks, which a clean stop waits for.
//!
//! Work is boxed on its way to tokio, which would otherwise be compiled once more for each caller.

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::oneshot, task::JoinHandle};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::model::{Error, Reason, Result};

/// Lets one part of the supervisor set off work in a part that is built on top of it.
pub type Hook = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub struct Tasks {
    tracker: TaskTracker,
    stopping: CancellationToken,
}

impl Tasks {
    /// The task must end by itself once the daemon is stopping.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.tracker.spawn(task.boxed())
    }

    /// The task is dropped, wherever it has got to, once the daemon is stopping.
    pub fn spawn_until_stopped(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.spawn(self.stopping.clone().run_until_cancelled_owned(task.boxed()).map(drop))
    }

    pub fn spawn_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        self.tracker.spawn_blocking(work)
    }

    /// Runs a use case to its end even if its caller hangs up, so that none is left half done.
    pub async fn detach<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.check_running()?;
        let (sender, mut outcome) = oneshot::channel();
        self.spawn(work.map(|result| drop(sender.send(result)))).await?;
        outcome.try_recv().map_err(Error::provider)?
    }

    pub async fn unless_stopping<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        self.stopping.run_until_cancelled(wait).await.ok_or_else(stopping)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    pub fn check_running(&self) -> Result<()> {
        if self.is_stopping() { Err(stopping()) } else { Ok(()) }
    }

    /// Fires once the daemon is stopping.
    pub fn stop_token(&self) -> CancellationToken {
        self.stopping.child_token()
    }

    pub fn begin_stopping(&self) {
        self.stopping.cancel();
    }

    /// Waits until every task has ended.
    pub async fn wait(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// The error for whatever a stop of the daemon cuts short.
pub fn stopping() -> Error {
    Reason::Interrupted.because("the daemon is stopping")
}

/// Logs the failure of a cleanup step. The next round tries that step again.
pub fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "housekeeping failed");
    }
}
