//! Telling webhooks of calls. A call only adds to the stored outbox, so no receiver can delay it.

mod message;
mod sender;

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{sync::Notify, task::JoinHandle, time::timeout};

use super::shared::Shared;
use crate::model::*;

const TICK: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_hours(72);
const MAX_OUTBOX: usize = 100_000;
/// How much of a call's request a notice shows.
const SUMMARY_BYTES: usize = 400;

pub struct Webhooks {
    shared: Arc<Shared>,
    outbox_changed: Notify,
}

impl Webhooks {
    pub fn new(shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self { shared, outbox_changed: Notify::new() })
    }

    /// The notices that a change to a call adds to the outbox. `summarize` takes the most bytes to return.
    pub fn notices(&self, before: &ToolCall, after: &ToolCall, summarize: impl Fn(usize) -> String) -> Vec<Notice> {
        let is_news = before.state != after.state && matches!(after.state, CallState::Pending | CallState::Finished);
        let config = self.shared.config();
        let interested = config.webhooks.iter().filter(|(_, webhook)| is_news && webhook.wants(after));
        let notices = interested.map(|(name, webhook)| {
            let body =
                message::body(webhook.format, after, &summarize(SUMMARY_BYTES), self.shared.console_url.as_ref());
            Notice { id: Id::generate(), webhook: name.to_string(), body, attempts: 0 }
        });
        notices.collect()
    }

    /// Has the outbox looked at now, and not only at the next tick.
    pub fn wake(&self) {
        if !self.shared.config().webhooks.is_empty() {
            self.outbox_changed.notify_one();
        }
    }

    /// Delivers notices until the daemon stops. Each webhook has its own task, so a slow one delays no other.
    pub async fn run(self: Arc<Self>) {
        let mut senders: HashMap<Name, JoinHandle<()>> = HashMap::new();
        while self.shared.tasks.unless_stopping(timeout(TICK, self.outbox_changed.notified())).await.is_ok() {
            senders.retain(|_, sender| !sender.is_finished());
            for name in self.shared.config().webhooks.keys() {
                let shared = self.shared.clone();
                let webhook = name.clone();
                let sender = async move {
                    if let Err(error) = sender::deliver_due(&shared, &webhook).await {
                        tracing::warn!(%webhook, %error, "the outbox cannot be worked on");
                    }
                };
                senders.entry(name.clone()).or_insert_with(|| self.shared.tasks.spawn_until_stopped(sender));
            }
        }
    }

    pub async fn expire(&self) -> Result<()> {
        if let count @ 1.. = self.shared.store.expire_notices(Timestamp::now() - GIVE_UP_AFTER, MAX_OUTBOX).await? {
            tracing::warn!(count, "gave up on notices that no webhook took");
        }
        Ok(())
    }
}
