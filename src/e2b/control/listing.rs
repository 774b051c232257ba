//! Listing sandboxes, a page at a time.

use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Account, SCOPE,
    labels::{self, label},
    lifecycle::state_of,
};
use crate::{
    e2b::{
        body::json_response,
        ids::SandboxId,
        inside::check_alive,
        problem::{Answer, Kind},
    },
    proto::*,
};

const LARGEST_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Listing {
    /// A query string of its own, whose names and values are escaped once more.
    metadata: Option<String>,
    /// Separated by commas.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    #[serde(default)]
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

/// Which sessions a page holds.
#[derive(Default)]
pub struct Paging {
    pub limit: Option<usize>,
    pub token: Option<String>,
    pub oldest_first: bool,
}

pub struct Page {
    pub sessions: Vec<Session>,
    has_more: bool,
}

impl Account {
    pub(super) async fn list(&self, asked: Listing) -> Answer {
        let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let metadata = url::form_urlencoded::parse(asked.metadata.as_deref().unwrap_or_default().as_bytes());
        let metadata =
            metadata.map(|(name, value)| (format!("{}{}", labels::METADATA, unescape(&name)), unescape(&value)));
        let wanted: Vec<_> = metadata.chain(asked.template.map(|name| (labels::TEMPLATE.into(), name))).collect();
        let states: Vec<_> = asked.state.as_deref().unwrap_or("running,paused").split(',').collect();
        if states.iter().any(|state| !matches!(*state, "running" | "paused")) {
            return Err(Kind::Invalid.because("a state is running or paused"));
        }
        let since = asked.started_after.map(|time| time.parse::<prost_types::Timestamp>()).transpose();
        let since = since.map_err(|_| Kind::Invalid.because("startedAfter is a time in RFC 3339"))?;
        let instant = |time: Option<prost_types::Timestamp>| time.map(|time| (time.seconds, time.nanos));
        let matches = |session: &Session| {
            SandboxId::parse(&session.conversation).is_ok()
                && states.contains(&state_of(session))
                && instant(session.create_time) >= instant(since)
                && wanted.iter().all(|(name, value)| label(session, name) == Some(value))
        };
        let paging = Paging { limit: asked.limit, token: asked.next_token, oldest_first: asked.order == Order::Asc };
        Ok(self.page(paging, matches).await?.into_response(|session| self.describe(session)))
    }

    /// A full page of the sandboxes and snapshots that match, however many others lie between them.
    pub(super) async fn page(&self, paging: Paging, matches: impl Fn(&Session) -> bool) -> Answer<Page> {
        let size = paging.limit.unwrap_or(LARGEST_PAGE).clamp(1, LARGEST_PAGE);
        let mut request = ListSessionsRequest {
            scope: SCOPE.into(),
            oldest_first: paging.oldest_first,
            page_size: 250,
            page_token: paging.token.unwrap_or_default(),
            ..Default::default()
        };
        let mut sessions = Vec::new();
        loop {
            let listed = self.client.sandbox().list_sessions(request.clone()).await?.into_inner();
            sessions.extend(listed.sessions.into_iter().filter(|it| check_alive(it).is_ok() && matches(it)));
            let has_more = sessions.len() > size;
            if has_more || listed.next_page_token.is_empty() {
                sessions.truncate(size);
                return Ok(Page { sessions, has_more });
            }
            request.page_token = listed.next_page_token;
        }
    }
}

impl Page {
    pub fn into_response(self, describe: impl Fn(&Session) -> Value) -> Response {
        let next = self.sessions.last().filter(|_| self.has_more).map(|last| [("x-next-token", last.id.clone())]);
        (next, json_response(&self.sessions.iter().map(describe).collect())).into_response()
    }
}
