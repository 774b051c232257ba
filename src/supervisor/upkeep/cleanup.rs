//! Suspension, expiry and retention, on a timer.

use std::{fs, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};

use crate::{
    model::*,
    resources::blocking,
    supervisor::{
        gate::Gate,
        images::Images,
        sessions::Sessions,
        shared::{Shared, log_failure, remove_all_but},
        webhooks::Webhooks,
    },
    sys,
};

const TICK: Duration = Duration::from_secs(1);
/// Times of use and transfer counts are saved this often, so a crash loses at most this much of them.
const TICKS_PER_SAVE: u64 = 10;

/// One part of the cleanup. It is given the number of the tick.
type Step<'a> = Box<dyn Fn(u64) -> BoxFuture<'a, Result<()>> + Send + Sync + 'a>;

pub struct Cleanup {
    pub shared: Arc<Shared>,
    pub sessions: Arc<Sessions>,
    pub gate: Arc<Gate>,
    pub images: Arc<Images>,
    pub webhooks: Arc<Webhooks>,
}

impl Cleanup {
    /// Removes the files that a publish had made, but not recorded, when the last daemon died.
    pub async fn remove_stray_artifacts(&self) -> anyhow::Result<()> {
        if fs::read_dir(self.shared.dir.artifacts())?.next().is_some() {
            remove_all_but(
                &self.shared.dir.artifacts(),
                self.shared.store.artifact_ids().await?.into_iter().collect(),
            )?;
        }
        Ok(())
    }

    /// Each step has a timer of its own, so that one which is slow or stuck delays no other.
    pub async fn run(self) {
        let Self { sessions, images, webhooks, .. } = &self;
        let is_time_to_save = |tick| tick % TICKS_PER_SAVE == 0;
        let steps: [Step; 10] = [
            Box::new(|tick| async move { sessions.suspend_idle(is_time_to_save(tick)) }.map(Ok).boxed()),
            Box::new(|_| sessions.end_leases().boxed()),
            Box::new(|_| sessions.erase_expired().boxed()),
            Box::new(|_| sessions.forget_unused().boxed()),
            Box::new(|_| self.expire_records().boxed()),
            Box::new(|_| self.expire_artifacts().boxed()),
            Box::new(|_| images.remove_unused().boxed()),
            Box::new(|tick| {
                async move { if is_time_to_save(tick) { webhooks.expire().await } else { Ok(()) } }.boxed()
            }),
            Box::new(|_| self.index_commands().boxed()),
            Box::new(|_| self.restore_headroom().boxed()),
        ];
        let loops: Vec<_> = steps.into_iter().map(|step| self.repeat(step)).collect();
        join_all(loops).await;
    }

    async fn repeat<'a>(&self, step: Step<'a>) {
        for tick in 1.. {
            if self.shared.tasks.unless_stopping(tokio::time::sleep(TICK)).await.is_err() {
                return;
            }
            log_failure(step(tick).await);
        }
    }

    /// After an upgrade this can take a minute, which a stop does not wait for.
    async fn index_commands(&self) -> Result<()> {
        self.shared.tasks.unless_stopping(self.shared.store.index_commands()).await.unwrap_or(Ok(()))
    }

    /// Gives free memory back to the host, and makes the database's reserve whole.
    async fn restore_headroom(&self) -> Result<()> {
        let resources = self.shared.resources.clone();
        let restore = move || {
            sys::release_free_memory();
            resources.space.database_reserve.refill();
        };
        blocking(restore).await
    }

    async fn expire_records(&self) -> Result<()> {
        let lifecycle = &self.shared.config().lifecycle;
        let calls_due = Timestamp::now() - lifecycle.keep_tool_calls;
        self.gate.expire_calls(calls_due).await?;
        self.shared.store.expire_workspace_records(calls_due).await?;
        self.shared.store.forget_expired_grants().await?;
        self.shared.store.forget_expired_links().await?;

        let audit_due = Timestamp::now() - lifecycle.keep_audit;
        self.shared.store.expire_remains(audit_due).await?;
        // The log is pruned in batches, since each pruning is an entry itself.
        self.shared.store.prune_audit(audit_due - lifecycle.keep_audit / 100, audit_due).await
    }

    /// The records go last, so that an object which the bucket fails to delete is tried again.
    async fn expire_artifacts(&self) -> Result<()> {
        let due = self
            .shared
            .store
            .artifacts_made_before(Timestamp::now() - self.shared.config().lifecycle.keep_artifacts)
            .await?;
        self.shared.remove_artifact_content(&due).await?;
        self.shared.store.forget_artifacts(&due).await
    }
}
