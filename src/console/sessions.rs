//! Sessions, with what they use of their limits.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;
use strum::IntoEnumIterator;

use super::{
    calls::Describe,
    page::{Answer, about, filled, link, rows_before},
    sign_in::{Nothing, Posted},
    text::{Show, When, span},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{SessionView, Supervisor, Target, functions},
};

const RECENT_CALLS: usize = 15;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    org: String,
    user: String,
    state: String,
    before: String,
}

#[derive(Template)]
#[template(path = "sessions.html")]
struct Sessions {
    filters: Filters,
    rows: Vec<Row>,
    older: Option<String>,
}

#[derive(Template)]
#[template(path = "session.html")]
struct SessionPage<'a> {
    viewer: &'a Viewer,
    row: Row,
    recent: Vec<ToolCall>,
}

struct Row {
    view: SessionView,
    /// Memory, processes and disk, then the transfers.
    gauges: [Gauge; 5],
    cpu_time: Option<std::time::Duration>,
}

#[derive(Template)]
#[template(path = "gauge.html")]
struct Gauge {
    name: &'static str,
    /// The amount in use, if it is known.
    used: Option<u64>,
    limit: u64,
    is_bytes: bool,
}

pub async fn list(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let Filters { org, user, state, before } = &filters;
    let filter = SessionFilter { org: filled(org)?, user: filled(user)?, state: filled(state)?, agents: Vec::new() };
    let (views, more) = supervisor.sessions.list(&viewer.authorize()?, filter, &rows_before(before)?).await?;
    let older = views
        .last()
        .filter(|_| more)
        .map(|last| link("/sessions", &[("org", org), ("user", user), ("state", state), ("before", &last.record.id)]));
    let rows = views.into_iter().map(|view| Row::new(&supervisor, view)).collect();
    viewer.page("/sessions", "Sessions", &Sessions { filters, rows, older })
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(key): Query<SessionKey>) -> Answer {
    let row = Row::new(&supervisor, supervisor.sessions.get(&viewer.authorize()?, &key).await?);
    let filter = CallFilter { org: Some(key.org), conversation: Some(key.conversation), ..CallFilter::default() };
    let page = Page { size: RECENT_CALLS, before: None };
    let (recent, _) = supervisor.gate.calls().list(&viewer.authorize()?, filter, &page).await?;
    viewer.page("/sessions", "Session", &SessionPage { viewer: &viewer, row, recent })
}

/// A reset is a tool call, which the policy may pause.
pub async fn reset(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    _: Posted<Nothing>,
) -> Answer {
    let caller = viewer.authorize()?;
    let (call, _) =
        functions::reset_workspace(&supervisor.gate, Target { caller, key, generation: None, request_id: None })
            .await?;
    Ok(Redirect::to(&format!("/calls/{}", call.id)).into_response())
}

pub async fn delete(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    _: Posted<Nothing>,
) -> Answer {
    let caller = viewer.authorize()?;
    let key = SessionKey { org: caller.org(Some(key.org))?, ..key };
    supervisor.sessions.delete_conversation(caller, key, false).await?;
    Ok(Redirect::to("/sessions").into_response())
}

impl Row {
    fn new(supervisor: &Supervisor, view: SessionView) -> Self {
        let record = &view.record;
        let (load, disk) = supervisor.sessions.usage(&view);
        let limits = view.profile.as_ref().map(|profile| profile.limits.clone()).unwrap_or_default();
        let bytes = |name, used, Size(limit)| Gauge { name, used, limit, is_bytes: true };
        let processes = load.map(|load| load.processes);
        let gauges = [
            bytes("Memory", load.map(|load| load.memory), limits.memory),
            Gauge { name: "Processes", used: processes, limit: limits.processes.into(), is_bytes: false },
            bytes("Disk", disk, limits.disk),
            bytes("In, this hour", Some(record.transferred_in.used()), limits.transfer_in),
            bytes("Out, this hour", Some(record.transferred_out.used()), limits.transfer_out),
        ];
        Self { view, gauges, cpu_time: load.map(|load| load.cpu_time) }
    }

    fn tone(&self) -> &'static str {
        match self.view.record.state {
            SessionState::Live => "good",
            SessionState::Suspended => "plain",
            SessionState::Retired => "warn",
        }
    }
}

impl Gauge {
    fn figure(&self, amount: &u64) -> String {
        if self.is_bytes { Size(*amount).to_string() } else { amount.to_string() }
    }
}
