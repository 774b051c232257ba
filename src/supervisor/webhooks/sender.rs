//! Sends one webhook's notices, as fast as its receiver wants them.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use http::StatusCode;
use tokio::time::timeout;

use super::{
    TICK,
    message::{self, Answer},
};
use crate::{
    config::{Webhook, WebhookFormat},
    model::*,
    supervisor::shared::Shared,
};

/// The most requests in flight to one webhook.
const AT_ONCE: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
/// The pause for an overloaded receiver that names none, at most. One notice that keeps failing holds up the others.
const LONGEST_GUESSED_PAUSE: Duration = Duration::from_mins(1);
/// Slack takes about one message a second.
const SLACK_INTERVAL: Duration = Duration::from_secs(1);
const OVERLOADED: [StatusCode; 3] =
    [StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT];

/// Returns when no notice is due. It first sits out any pause that the receiver has asked for, so that a new notice
/// cannot cut it short.
pub async fn deliver_due(shared: &Arc<Shared>, name: &Name) -> Result<()> {
    let mut configs = shared.watch_config();
    let mut at_once = AT_ONCE;
    loop {
        let config = configs.borrow_and_update().clone();
        let Some(receiver) = config.webhooks.get(name) else { return Ok(()) };
        let most = if receiver.format == WebhookFormat::Slack { 1 } else { at_once };
        let due = shared.store.claim_notices(name, most, Timestamp::now() + message::TIMEOUT + 5 * TICK).await?;
        if due.is_empty() {
            return Ok(());
        }
        let client = shared.outbound.client(&config.network)?;
        let answers = join_all(due.iter().map(|notice| message::send(&client, receiver, notice))).await;
        let retries: Vec<_> =
            due.iter().zip(&answers).map(|(notice, answer)| wait_before_retry(notice, answer)).collect();
        let outcomes =
            due.iter().zip(&retries).map(|(it, wait)| (it.id.clone(), wait.map(|wait| Timestamp::now() + wait)));
        shared.store.settle_notices(&outcomes.collect::<Vec<_>>()).await?;

        if answers.iter().flatten().any(|answer| answer.status == StatusCode::GONE) {
            tracing::error!(webhook = %name, "a webhook answered 410 Gone, and gets nothing until the next reload");
            let _ = configs.changed().await;
            continue;
        }
        if let Some((failed, _)) = answers.iter().zip(&retries).find(|(_, wait)| wait.is_some()) {
            let why =
                failed.as_ref().map_or_else(|error| format!("{error:#}"), |it| format!("it answered {}", it.status));
            tracing::warn!(webhook = %name, "a webhook failed, and will be tried again: {why}");
        }
        let asked =
            answers.iter().zip(&retries).filter_map(|(it, wait)| asked_pause(it.as_ref().ok()?, (*wait)?)).max();
        at_once = if asked.is_some() { 1 } else { AT_ONCE.min(at_once + 1) };

        let pause = asked.unwrap_or_else(|| usual_pause(receiver, &retries));
        let has_moved = configs.wait_for(|new| new.webhooks.get(name).is_none_or(|it| it.address != receiver.address));
        let _ = timeout(pause, async { has_moved.await.map(drop) }).await;
    }
}

/// How long the whole webhook pauses, if a failed notice's answer asks it to slow down.
fn asked_pause(answer: &Answer, wait_before_retry: Duration) -> Option<Duration> {
    match answer.retry_after {
        Some(_) => Some(wait_before_retry),
        None => OVERLOADED.contains(&answer.status).then(|| wait_before_retry.min(LONGEST_GUESSED_PAUSE)),
    }
}

/// `None` means that the notice has been delivered.
fn wait_before_retry(notice: &Notice, answer: &anyhow::Result<Answer>) -> Option<Duration> {
    let backoff = TICK * (1 << notice.attempts.clamp(0, 16));
    match answer {
        Ok(answer) if answer.status.is_success() => None,
        Ok(Answer { retry_after: Some(asked), .. }) => Some((*asked).clamp(TICK, LONGEST_WAIT)),
        _ => Some(backoff.min(LONGEST_WAIT)),
    }
}

fn usual_pause(receiver: &Webhook, retries: &[Option<Duration>]) -> Duration {
    match receiver.format {
        WebhookFormat::Slack => SLACK_INTERVAL,
        // However long its backlog, a dead receiver costs one batch in a tick.
        WebhookFormat::Standard if retries.iter().all(Option::is_some) => TICK,
        WebhookFormat::Standard => Duration::ZERO,
    }
}
