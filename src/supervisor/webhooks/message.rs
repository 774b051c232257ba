//! What a webhook is sent, and how it is signed: <https://www.standardwebhooks.com>.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use base64::prelude::*;
use http::{StatusCode, header::RETRY_AFTER};
use ring::hmac;
use serde_json::{Value, json};
use url::Url;

use crate::{
    config::{Webhook, WebhookFormat},
    model::{CallState, Decision, Notice, Timestamp, ToolCall, escape},
};

pub const TIMEOUT: Duration = Duration::from_secs(15);

/// The record has its credentials masked already, and holds no output.
pub fn body(format: WebhookFormat, call: &ToolCall, summary: &str, console: Option<&Url>) -> String {
    let url = console.map(|console| format!("{console}calls/{}", call.id));
    match format {
        WebhookFormat::Standard => standard(call, summary, url),
        WebhookFormat::Slack => slack(call, summary, url),
    }
    .to_string()
}

fn standard(call: &ToolCall, summary: &str, url: Option<String>) -> Value {
    let data = json!({
        "id": call.id,
        "org": call.key.org,
        "conversation": call.key.conversation,
        "user": call.user,
        "agent": call.agent,
        "function": call.request.function(),
        "summary": summary,
        "rule": call.rule,
        "expire_time": call.review.as_ref().map(|review| review.expires_at.to_string()),
        "outcome": call.outcome.map(|outcome| outcome.to_string()),
        "status": call.status(),
        "decided_by": call.decision.as_ref().map(Decision::made_by),
        "hosts": call.request.hosts(),
        "url": url,
    });
    json!({ "type": format!("tool_call.{}", call.state), "timestamp": Timestamp::now().to_string(), "data": data })
}

/// What an agent chose goes only into `plain_text`, where Slack makes no link or mention of it.
fn slack(call: &ToolCall, summary: &str, url: Option<String>) -> Value {
    let function = call.request.function();
    let is_pending = call.state == CallState::Pending;
    let headline = match is_pending {
        true => format!("{function} waits for approval"),
        false => format!("{function} has ended: {}", call.status().replace('_', " ")),
    };
    let plain = |text: &str| {
        let text = escape(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        json!({ "type": "plain_text", "text": crate::model::shorten(&text, 2900), "emoji": false })
    };
    let link = url.map(|url| format!("  <{url}|{}>", if is_pending { "Review" } else { "Open" })).unwrap_or_default();
    let who = format!("{} for {} in {}, conversation {}", call.agent, call.user, call.key.org, call.key.conversation);
    let blocks = json!([
        { "type": "section", "text": { "type": "mrkdwn", "text": format!("*{headline}*{link}") } },
        { "type": "section", "text": plain(summary) },
        { "type": "context", "elements": [plain(&who)] },
    ]);
    json!({ "text": headline, "blocks": blocks })
}

pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
}

/// Makes one attempt. Its error never holds the URL, which may be a secret.
pub async fn send(client: &reqwest::Client, webhook: &Webhook, Notice { id, body, .. }: &Notice) -> Result<Answer> {
    let id = format!("msg_{id}");
    let seconds = Timestamp::now().0 / 1_000_000;
    let mut request = client.post(&webhook.address.0).timeout(TIMEOUT).header("content-type", "application/json");
    if let Some(key) = webhook.signing_key() {
        request = request.header("webhook-signature", signature(&key, &id, seconds, body));
    }
    let request = request.header("webhook-id", id).header("webhook-timestamp", seconds).body(body.clone());
    let response = request.send().await.map_err(reqwest::Error::without_url)?;
    let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
    Ok(Answer { status: response.status(), retry_after })
}

/// `Retry-After` is a number of seconds, or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let until_date =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn signature(key: &[u8], id: &str, seconds: i64, body: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), format!("{id}.{seconds}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}
