//! The threads for work that blocks. Tenants share only some of them, so that the daemon always has others for its
//! lease, and for starting and stopping sandboxes.

use std::num::NonZero;

use tokio::sync::oneshot;

use super::{
    Account,
    quota::{Demand, Permit, Quota},
};
use crate::model::{Error, Result};

/// The size of the runtime's pool. Threads are started only as they are needed.
pub const MAX_BLOCKING_THREADS: usize = 1024;
/// The most threads that all tenants together have for one kind of work.
const PER_KIND: usize = 192;

/// Each kind has threads of its own, so that none waits behind a slower one.
#[derive(Clone, Copy)]
pub enum Work {
    /// Work whose length a tenant chooses: anything in a workspace, and copying whole files.
    Long,
    /// Work of a bounded size, such as reading or writing one chunk.
    Short,
    /// Asking the host's resolver about a name that a sandbox chose.
    Lookup,
    /// Suspending or erasing a session.
    Upkeep,
}

pub struct Threads {
    quotas: [Quota; 4],
    long_per_org: usize,
}

impl Default for Threads {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { quotas: Default::default(), long_per_org: (2 * cores).clamp(8, PER_KIND / 3) }
    }
}

impl Threads {
    pub fn busy(&self) -> usize {
        self.quotas.iter().map(Quota::taken).sum()
    }

    /// For a session, its organization and the host.
    fn limits(&self, work: Work) -> [usize; 3] {
        match work {
            Work::Long => [2, self.long_per_org, PER_KIND],
            Work::Short => [4, 32, PER_KIND],
            Work::Lookup => [8, 64, PER_KIND],
            Work::Upkeep => [1, 8, PER_KIND],
        }
    }
}

impl Account {
    /// Waits until it is the session's turn to use a thread. The turn lasts as long as the permit.
    pub async fn turn(&self, work: Work) -> Result<Permit> {
        let threads = &self.resources.threads;
        let demand =
            Demand { resource: "threads", tenant: self.tenant.clone(), limits: threads.limits(work), amount: 1 };
        threads.quotas[work as usize].wait_for(demand).await
    }

    /// Like [`blocking`], in the session's turn.
    pub async fn run<T: Send + 'static>(&self, work: Work, task: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        self.turn(work).await?.run(task).await
    }
}

impl Permit {
    /// Like [`blocking`]. The thread keeps the permit until it is done, even if nobody waits for it any more.
    pub async fn run<T: Send + 'static>(self, task: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        blocking(move || {
            let _turn = self;
            task()
        })
        .await
    }
}

/// Runs the daemon's own work off the runtime's threads. It goes on to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, mut outcome) = oneshot::channel();
    // The task is boxed, since tokio would otherwise be compiled once more for each caller.
    let task: Box<dyn FnOnce() + Send> = Box::new(move || drop(sender.send(task())));
    tokio::task::spawn_blocking(task).await?;
    outcome.try_recv().map_err(Error::provider)
}
