//! Telling webhooks of calls. A call only adds to the stored outbox, so no receiver can delay it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{task::JoinHandle, time::timeout};

use super::Supervisor;
use crate::{model::*, webhook};

const TICK: Duration = Duration::from_secs(1);
/// Requests in flight to one webhook.
const AT_ONCE: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
const GIVE_UP_AFTER: Duration = Duration::from_hours(72);
const MAX_OUTBOX: usize = 100_000;

impl Supervisor {
    pub(super) fn notices(&self, before: &ToolCall, after: &ToolCall) -> Vec<Notice> {
        let is_news = before.state != after.state && matches!(after.state, CallState::Pending | CallState::Finished);
        let config = self.config();
        let interested = config.webhooks.iter().filter(|(_, webhook)| is_news && webhook.wants(after));
        let notices = interested.map(|(name, it)| {
            let body = webhook::body(it.format, after, self.console_url());
            Notice { id: Id::generate(), webhook: name.to_string(), body, attempts: 0 }
        });
        notices.collect()
    }

    /// Each webhook has a task of its own, so that a slow one holds up no other.
    pub(super) async fn deliver_notices(self: Arc<Self>) {
        let mut couriers: HashMap<Name, JoinHandle<()>> = HashMap::new();
        while self.stopping.run_until_cancelled(timeout(TICK, self.posted.notified())).await.is_some() {
            couriers.retain(|_, courier| !courier.is_finished());
            for name in self.config().webhooks.keys() {
                let (this, own) = (self.clone(), name.clone());
                let courier = async move {
                    if let Some(Err(error)) = this.stopping.run_until_cancelled(this.deliver_due(&own)).await {
                        tracing::warn!(webhook = %own, %error, "the outbox cannot be worked on");
                    }
                };
                couriers.entry(name.clone()).or_insert_with(|| self.tasks.spawn(courier));
            }
        }
    }

    async fn deliver_due(&self, name: &Name) -> Result<()> {
        loop {
            let config = self.config();
            let Some(receiver) = config.webhooks.get(name) else { return Ok(()) };
            let due = self.store.claim_notices(name, AT_ONCE, Timestamp::now() + webhook::TIMEOUT + 5 * TICK).await?;
            if due.is_empty() {
                return Ok(());
            }
            let client = self.outbound.client(&config.network)?;
            let sent = join_all(due.iter().map(|notice| webhook::send(&client, receiver, notice))).await;
            if let Some(error) = sent.iter().find_map(|outcome| outcome.as_ref().err()) {
                tracing::warn!(webhook = %name, "a webhook failed, and will be tried again: {error:#}");
            }
            let retry_at =
                |notice: &Notice| Timestamp::now() + LONGEST_WAIT.min(TICK * (1 << notice.attempts.clamp(0, 16)));
            let outcomes = due.iter().zip(&sent).map(|(it, sent)| (it.id.clone(), sent.is_err().then(|| retry_at(it))));
            self.store.settle_notices(&outcomes.collect::<Vec<_>>()).await?;
            if sent.iter().all(Result::is_err) {
                // However long its backlog, a dead receiver costs one batch in a tick.
                tokio::time::sleep(TICK).await;
            }
        }
    }

    pub(super) async fn expire_notices(&self) -> Result<()> {
        if let count @ 1.. = self.store.expire_notices(Timestamp::now() - GIVE_UP_AFTER, MAX_OUTBOX).await? {
            tracing::warn!(count, "gave up on notices that no webhook took");
        }
        Ok(())
    }
}
