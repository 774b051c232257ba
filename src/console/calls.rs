//! The list of tool calls, and how a call is summed up in a row.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};

use super::{
    highlight::highlight,
    page::{Answer, about, filled, host_in, link, or_problem, rows_before},
    text::{Show, Text, When, on_behalf},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{DescribeCall, Supervisor},
};

const SUMMARY_BYTES: usize = 160;
const PERIODS: [(&str, &str); 4] = [("", "Any time"), ("1h", "Last hour"), ("24h", "Last day"), ("7d", "Last week")];
const FIELDS: [&str; 10] =
    ["agent", "before", "conversation", "function", "host", "org", "period", "status", "text", "user"];

/// The fields of the form, in which `status` may come several times.
struct Filters(Vec<(String, String)>);

#[derive(Template)]
#[template(path = "calls.html")]
struct Calls<'a> {
    filters: Filters,
    problem: Option<&'a Error>,
    calls: Vec<ToolCall>,
    older: Option<String>,
}

pub trait Describe {
    /// A one-line summary of the request.
    fn what(&self) -> Text;
    /// Whose act it is: the agent's, or an operator's.
    fn actor(&self) -> Text;
    fn on_behalf(&self) -> Text;
    /// The CSS class that colours the call's status.
    fn tone(&self) -> &'static str;
}

pub async fn page(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(fields): Query<Vec<(String, String)>>,
) -> Answer {
    let filters = Filters(fields);
    let ((calls, more), problem) = or_problem(filters.find(&supervisor, &viewer).await);
    let older = calls.last().filter(|_| more).map(|last| filters.link_before(&last.id));
    let problem = problem.as_ref();
    viewer.page_with(problem, "/calls", "Calls", &Calls { filters, problem, calls, older })
}

/// The latest calls of a conversation.
pub async fn recent(supervisor: &Supervisor, viewer: &Viewer, key: &SessionKey, page: Page) -> Result<Vec<ToolCall>> {
    let SessionKey { org, conversation } = key.clone();
    let filter = CallFilter { org: Some(org), conversation: Some(conversation), ..CallFilter::default() };
    Ok(supervisor.gate.calls().list(&viewer.authorize()?, filter, &page).await?.0)
}

impl Filters {
    async fn find(&self, supervisor: &Supervisor, viewer: &Viewer) -> Result<(Vec<ToolCall>, bool)> {
        if let Some((name, _)) = self.0.iter().find(|(name, _)| !FIELDS.contains(&&**name)) {
            return Err(Error::invalid(format_args!("there is no filter {name:?}; use the form")));
        }
        let filter = CallFilter {
            org: filled(self.get("org").trim())?,
            conversation: filled(self.get("conversation"))?,
            user: filled(self.get("user").trim())?,
            agent: filled(self.get("agent").trim())?,
            function: filled(self.get("function").trim())?,
            statuses: self.statuses().map(str::parse).collect::<Result<_>>()?,
            denied_host: filled(&host_in(self.get("host")))?,
            text: filled(self.get("text"))?,
            since: filled::<humantime::Duration>(self.get("period"))?.map(|period| Timestamp::now() - *period),
            ..CallFilter::default()
        };
        supervisor.gate.calls().list(&viewer.authorize()?, filter, &rows_before(self.get("before"))?).await
    }

    fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value)
    }

    fn statuses(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(name, value)| name == "status" && !value.is_empty()).map(|(_, value)| &**value)
    }

    /// Each status on offer, and whether it is chosen. Two others stand for `exited`, unless a link asks for it.
    fn choices(&self) -> Vec<(String, bool)> {
        let all = Status::all().map(|status| status.to_string());
        let with_choice = all.map(|status| (status.clone(), self.statuses().any(|chosen| chosen == status)));
        with_choice.filter(|(status, is_chosen)| *is_chosen || status != "exited").collect()
    }

    /// The periods on offer, with any other that a link asks for.
    fn periods(&self) -> Vec<(&str, &str)> {
        let asked = self.get("period");
        let other = PERIODS.iter().all(|(period, _)| *period != asked).then_some((asked, asked));
        PERIODS.into_iter().chain(other).collect()
    }

    fn link_before(&self, id: &Id) -> String {
        let kept = self.0.iter().filter(|(name, _)| name != "before").map(|(name, value)| (&**name, &**value));
        link("/calls", &kept.chain([("before", &**id)]).collect::<Vec<_>>())
    }
}

impl Describe for ToolCall {
    fn what(&self) -> Text {
        let summary = self.summary(SUMMARY_BYTES);
        if self.request.command().is_some() { highlight(&summary.replace('\n', " ↵\n")) } else { summary.shown() }
    }

    fn actor(&self) -> Text {
        if self.is_by_operator() { self.principal.shown() } else { self.agent.shown() }
    }

    fn on_behalf(&self) -> Text {
        if self.is_by_operator() { "as an operator".shown() } else { on_behalf(&self.user, &self.key.org) }
    }

    fn tone(&self) -> &'static str {
        let exit = self.result.as_ref().and_then(|result| result.exit);
        match self.outcome {
            None if self.state == CallState::Pending => "warn",
            None => "info",
            Some(Outcome::Succeeded) => "good",
            Some(Outcome::Exited) if exit == Some(Exit::Code(0)) => "good",
            Some(Outcome::Cancelled | Outcome::ApprovalExpired) => "plain",
            Some(_) => "bad",
        }
    }
}
