//! Waiting for a command slot: first this daemon's, in a fair queue, and then the cluster's.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{call::Job, calls::Calls};
use crate::{
    model::*,
    resources::{Permit, Quota},
    supervisor::shared::Shared,
};

pub struct Slots {
    shared: Arc<Shared>,
    calls: Arc<Calls>,
    running_commands: Quota,
}

impl Slots {
    pub fn new(shared: Arc<Shared>, calls: Arc<Calls>) -> Self {
        Self { shared, calls, running_commands: Quota::default() }
    }

    pub fn taken(&self) -> usize {
        self.running_commands.taken()
    }

    pub fn waiting(&self) -> usize {
        self.running_commands.waiting()
    }

    /// Waits for one of this daemon's slots, if the call needs one.
    pub async fn take(&self, job: &Job) -> Result<Option<Permit>> {
        if !job.call.takes_slot {
            return Ok(None);
        }
        let config = self.shared.config();
        let claim = job.session.claim(Counted::Commands, &config);
        let full = match self.running_commands.take(&claim) {
            Ok(slot) => return Ok(Some(slot)),
            Err(full) => full,
        };
        let turn = self.running_commands.queue(&claim, config.concurrency.queued_per_user)?;
        self.queued(job, full, async { turn.await.map_err(Error::provider) }).await.map(Some)
    }

    /// Waits for a slot, and leaves the call's record as it is. Safe to cancel.
    pub async fn take_for_rehearsal(&self, job: &Job) -> Result<Permit> {
        let config = self.shared.config();
        let claim = job.session.claim(Counted::Commands, &config);
        let full = match self.running_commands.take(&claim) {
            Ok(slot) => return Ok(slot),
            Err(full) => full,
        };
        let turn = self.running_commands.queue(&claim, config.concurrency.queued_per_user)?;
        timeout(config.concurrency.queue_timeout, turn).await.map_err(|_| full)?.map_err(Error::provider)
    }

    /// Only calls that hold a local slot poll the database, which bounds the polling.
    pub async fn await_room_in_cluster(&self, job: &Job, full: Error) -> Result<()> {
        let poll = async {
            loop {
                // The interval is random, so that no node is always the first.
                sleep(Duration::from_millis(10 + u64::from(uuid::Uuid::new_v4().as_bytes()[0] % 64))).await;
                match self.shared.store.check_room(&job.session.claim(Counted::Commands, &self.shared.config())).await {
                    Err(error) if error.reason == Reason::ConcurrencyLimit => {}
                    other => return other,
                }
            }
        };
        self.queued(job, full, poll).await
    }

    /// Shows the call as queued under the limit that `full` names, until `turn` comes or it is too late.
    async fn queued<T>(&self, Job { call, .. }: &Job, full: Error, turn: impl Future<Output = Result<T>>) -> Result<T> {
        let record = call.current();
        let limit = full.details.get("limit").cloned();
        if record.queued_by != limit {
            let name_limit = |call: &mut ToolCall| {
                call.queued_by = limit;
                Ok(())
            };
            self.calls.update(call, Box::new(name_limit)).await?;
        }
        let (deadline, too_late) = match &record.review {
            Some(review) => (review.expires_at, review.expired()),
            None => (record.no_later_than(record.created_at + self.shared.config().concurrency.queue_timeout), full),
        };
        call.unless_stopped(timeout(deadline.remaining(), turn)).await?.unwrap_or(Err(too_late))
    }
}
