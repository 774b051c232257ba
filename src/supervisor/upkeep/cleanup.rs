//! Suspension, expiry and retention, on a timer.

use std::{fs, sync::Arc, time::Duration};

use crate::{
    model::*,
    supervisor::{
        gate::Gate,
        images::Images,
        sessions::Sessions,
        shared::{Shared, log_failure, remove_all_but},
        webhooks::Webhooks,
    },
};

const TICK: Duration = Duration::from_secs(1);
/// Times of use and transfer counts are saved this often, so a crash loses at most this much of them.
const TICKS_PER_SAVE: u64 = 10;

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

    pub async fn run(self) {
        for tick in 1.. {
            if self.shared.tasks.unless_stopping(tokio::time::sleep(TICK)).await.is_err() {
                return;
            }
            let is_time_to_save = tick % TICKS_PER_SAVE == 0;
            self.sessions.suspend_idle(is_time_to_save).await;
            log_failure(self.sessions.erase_expired().await);
            log_failure(self.expire_records().await);
            log_failure(self.expire_artifacts().await);
            log_failure(self.sessions.forget_unused().await);
            log_failure(self.images.remove_unused().await);
            if is_time_to_save {
                log_failure(self.webhooks.expire().await);
            }
        }
    }

    async fn expire_records(&self) -> Result<()> {
        let lifecycle = &self.shared.config().lifecycle;
        let calls_due = Timestamp::now() - lifecycle.keep_tool_calls;
        self.gate.expire_calls(calls_due).await?;
        self.shared.store.expire_workspace_records(calls_due).await?;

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
