//! Waiting for a command slot: first this daemon's, in a fair queue, and then the cluster's.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Supervisor, gate::Job, quota::Permit};
use crate::model::*;

impl Supervisor {
    pub(super) async fn await_slot(&self, job: &Job) -> Result<Permit> {
        let config = self.config();
        let claim = job.session.claim(Counted::Commands, &config);
        let full = match self.running_commands.take(&claim) {
            Ok(slot) => return Ok(slot),
            Err(full) => full,
        };
        let turn = self.running_commands.queue(&claim, config.concurrency.queued_per_user)?;
        self.queued(job, full, async { turn.await.map_err(Error::provider) }).await
    }

    /// Only a call that holds a slot here looks, so a node's lookers are no more than its limits.
    pub(super) async fn await_room(&self, job: &Job, full: Error) -> Result<()> {
        let look = async {
            loop {
                // At random, so that no node is always the first.
                sleep(Duration::from_millis(10 + u64::from(uuid::Uuid::new_v4().as_bytes()[0] % 64))).await;
                match self.store.check_room(&job.session.claim(Counted::Commands, &self.config())).await {
                    Err(error) if error.reason == Reason::ConcurrencyLimit => {}
                    other => return other,
                }
            }
        };
        self.queued(job, full, look).await
    }

    /// Shows the call as queued under the limit that `full` names, until `turn` comes or it is too late.
    async fn queued<T>(&self, Job { call, .. }: &Job, full: Error, turn: impl Future<Output = Result<T>>) -> Result<T> {
        let (record, limit) = (call.current(), full.details.get("limit").cloned());
        if record.queued_by != limit {
            let queued = self.update(call, |call| {
                call.queued_by = limit;
                Ok(())
            });
            queued.await?;
        }
        let (deadline, too_late) = match &record.review {
            Some(review) => (review.expires_at, review.expired()),
            None => (record.created_at + self.config().concurrency.queue_timeout, full),
        };
        call.unless_stopped(timeout(deadline.remaining(), turn)).await?.unwrap_or(Err(too_late))
    }
}
