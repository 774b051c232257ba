//! The list of sessions, with what each uses of its limits.

use std::sync::Arc;

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};
use serde::Deserialize;
use strum::IntoEnumIterator;

use super::{
    page::{Answer, ROWS, about, filled, link, or_problem, rows_before},
    text::{Show, When, on_behalf},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{Ranking, SessionUse, Supervisor},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    org: String,
    user: String,
    state: String,
    sort: String,
    before: String,
}

#[derive(Template)]
#[template(path = "sessions.html")]
struct Sessions<'a> {
    filters: Filters,
    problem: Option<&'a Error>,
    rows: Vec<SessionUse>,
    older: Option<String>,
}

#[derive(Template)]
#[template(path = "gauge.html")]
pub struct Gauge {
    pub name: &'static str,
    /// The amount in use, if it is known.
    used: Option<u64>,
    limit: u64,
    figure: fn(u64) -> String,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let ((rows, more), problem) = or_problem(filters.find(&supervisor, &viewer).await);
    let older = rows.last().filter(|_| more).map(|last| filters.link_with(("before", &last.view.record.id)));
    let problem = problem.as_ref();
    viewer.page_with(problem, "/sessions", "Sessions", &Sessions { filters, problem, rows, older })
}

impl Filters {
    async fn find(&self, supervisor: &Arc<Supervisor>, viewer: &Viewer) -> Result<(Vec<SessionUse>, bool)> {
        let Self { org, user, state, sort, before } = self;
        let (sessions, caller) = (&supervisor.sessions, &viewer.authorize()?);
        let unknown = |text| move |_| Error::invalid(format_args!("{text:?} is not in the list"));
        let state = filled(state).map_err(unknown(state))?;
        let filter = SessionFilter { org: filled(org)?, user: filled(user)?, state, ..SessionFilter::default() };
        if let Some(ranking) = filled(sort).map_err(unknown(sort))? {
            return Ok((sessions.rank(caller, filter, ranking, ROWS).await?, false));
        }
        let (views, more) = sessions.list(caller, filter, &rows_before(before)?).await?;
        Ok((sessions.measure(views).await?, more))
    }

    fn link_with(&self, parameter: (&str, &str)) -> String {
        link("/sessions", &[("org", &self.org), ("user", &self.user), ("state", &self.state), parameter])
    }

    /// Each order, with its column's title and its link.
    fn orders(&self) -> Vec<(String, &'static str, String)> {
        let titles = Ranking::iter().map(|it| it.to_string()).zip(["CPU", "Memory", "Processes", "Disk", "Last used"]);
        titles.map(|(order, title)| (order.clone(), title, self.link_with(("sort", &order)))).collect()
    }
}

/// CPU, memory, processes and disk, then the transfers.
pub fn gauges(SessionUse { view, load, disk, limits }: &SessionUse) -> [Gauge; 6] {
    let bytes = |name, used, Size(limit)| Gauge { name, used, limit, figure: |bytes| Size(bytes).to_string() };
    let percent = |cores: f64| (cores * 100.0).round() as u64;
    let (cpu, processes) = (load.map(|load| percent(load.cores)), load.map(|load| load.processes));
    [
        Gauge { name: "CPU", used: cpu, limit: percent(limits.cpus), figure: |percent| format!("{percent}%") },
        bytes("Memory", load.map(|load| load.memory), limits.memory),
        Gauge { name: "Processes", used: processes, limit: limits.processes.into(), figure: |count| count.to_string() },
        bytes("Disk", *disk, limits.disk),
        bytes("In, this hour", Some(view.record.transferred_in.used()), limits.transfer_in),
        bytes("Out, this hour", Some(view.record.transferred_out.used()), limits.transfer_out),
    ]
}

pub fn tone(state: &SessionState) -> &'static str {
    match state {
        SessionState::Live => "good",
        SessionState::Suspended => "plain",
        SessionState::Retired => "warn",
    }
}

impl Gauge {
    fn figure(&self, amount: &u64) -> String {
        (self.figure)(*amount)
    }
}
