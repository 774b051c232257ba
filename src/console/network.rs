//! What the network has denied, with who asked for it and which setting decides it.

use std::{collections::BTreeSet, time::Duration};

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};
use serde::Deserialize;

use super::{
    calls::Describe,
    page::{Answer, ROWS, host_in, link},
    text::{Show, When},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{Inquiry, Supervisor},
};

const PERIOD: Duration = Duration::from_hours(7 * 24);
/// A row names the agents of this many of its host's latest calls, and the commands of fewer.
const LATEST_CALLS: usize = 10;
const COMMANDS: usize = 2;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    host: String,
    from: usize,
}

#[derive(Template)]
#[template(path = "network.html")]
struct Network {
    filters: Filters,
    rows: Vec<Row>,
    next: Option<String>,
}

struct Row {
    denied: DeniedHost,
    latest: Vec<ToolCall>,
    /// The key in the configuration that would let it through, if any would.
    setting: Option<String>,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let (since, end) = (Timestamp::now() - PERIOD, filters.from.saturating_add(ROWS));
    let part = Some(host_in(&filters.host)).filter(|part| !part.is_empty());
    let with_one_more = filters.from..end.saturating_add(1);
    let hosts =
        supervisor.gate.calls().denied_hosts(&viewer.authorize()?, since, part.as_deref(), with_one_more).await?;
    let next = (hosts.len() > ROWS).then(|| link("/network", &[("host", &filters.host), ("from", &end.to_string())]));
    let mut rows = Vec::new();
    for denied in hosts.into_iter().take(ROWS) {
        rows.push(Row::new(&supervisor, &viewer, denied).await?);
    }
    viewer.page("/network", "Network", &Network { filters, rows, next })
}

impl Row {
    async fn new(supervisor: &Supervisor, viewer: &Viewer, denied: DeniedHost) -> Result<Self> {
        let filter = CallFilter { denied_host: Some(denied.host.clone()), ..CallFilter::default() };
        let page = Page { size: LATEST_CALLS, before: None };
        let (latest, _) = supervisor.gate.calls().list(&viewer.authorize()?, filter, &page).await?;
        let profile = match latest.first() {
            Some(call) => profile_of(supervisor, viewer, call).await,
            None => None,
        };
        let of_profile = |key| Some(format!("profiles.{}.{key}", profile.as_deref().unwrap_or("NAME")));
        let setting = match &*denied.reason {
            "not_allowed" => of_profile("network.allow"),
            "denied" => of_profile("network.deny"),
            "private_address" => of_profile("network.allow_private"),
            "too_many_connections" => of_profile("limits.connections"),
            "untrusted_server" => Some("network.ca_file".into()),
            _ => None,
        };
        Ok(Self { denied, latest, setting })
    }

    fn agents(&self) -> String {
        let agents: BTreeSet<_> = self.latest.iter().map(|call| &*call.agent).collect();
        Vec::from_iter(agents).join(", ")
    }

    fn link_to_calls(&self) -> String {
        link("/calls", &[("host", &self.denied.host)])
    }
}

/// The profile of a call's session or, once that is gone, the one that its agent gets.
async fn profile_of(supervisor: &Supervisor, viewer: &Viewer, call: &ToolCall) -> Option<Name> {
    for conversation in [Some(call.key.conversation.clone()), None] {
        let (org, agent, function) = (call.key.org.clone(), call.agent.clone(), Some(FunctionName::RunCommand));
        let inquiry = Inquiry { org, agent, conversation, function, ..Inquiry::default() };
        if let Ok(explanation) = supervisor.gate.verdicts().explain(&viewer.authorize().ok()?, inquiry).await {
            return Some(explanation.profile.name);
        }
    }
    None
}
