//! The list of tool calls, and how a call is summed up in a row.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};
use serde::Deserialize;
use strum::IntoEnumIterator;

use super::{
    highlight::highlight,
    page::{Answer, about, filled, link, rows_before},
    text::{Show, Text, When},
    viewer::{Shared, Viewing},
};
use crate::{model::*, supervisor::DescribeCall};

const SUMMARY_BYTES: usize = 160;
const PERIODS: [(&str, &str); 4] = [("", "Any time"), ("1h", "Last hour"), ("24h", "Last day"), ("7d", "Last week")];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    org: String,
    conversation: String,
    user: String,
    agent: String,
    function: String,
    /// A state or an outcome.
    status: String,
    period: String,
    before: String,
}

#[derive(Template)]
#[template(path = "calls.html")]
struct Calls {
    filters: Filters,
    statuses: Vec<String>,
    calls: Vec<ToolCall>,
    older: Option<String>,
}

pub trait Describe {
    /// A one-line summary of the request.
    fn what(&self) -> Text;
    /// The CSS class that colours the call's status.
    fn tone(&self) -> &'static str;
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let Filters { org, conversation, user, agent, function, status, period, before } = &filters;
    let filter = CallFilter {
        org: filled(org)?,
        conversation: filled(conversation)?,
        user: filled(user)?,
        agent: filled(agent)?,
        function: filled(function)?,
        state: CallState::iter().find(|state| state.to_string() == *status),
        outcome: Outcome::iter().find(|outcome| outcome.to_string() == *status),
        since: filled::<humantime::Duration>(period)?.map(|period| Timestamp::now() - *period),
        ..CallFilter::default()
    };
    if !status.is_empty() && filter.state.is_none() && filter.outcome.is_none() {
        return Err(Error::invalid(format_args!("{status:?} is no state or outcome")).into());
    }
    let (calls, more) = supervisor.gate.calls().list(&viewer.authorize()?, filter, &rows_before(before)?).await?;
    let older = calls.last().filter(|_| more).map(|last| {
        let whose = [("org", &**org), ("conversation", conversation), ("user", user), ("agent", agent)];
        let which = [("function", &**function), ("status", status), ("period", period), ("before", &last.id)];
        link("/calls", &[whose, which].concat())
    });
    let statuses = CallState::iter().map(|it| it.to_string()).chain(Outcome::iter().map(|it| it.to_string())).collect();
    viewer.page("/calls", "Calls", &Calls { filters, statuses, calls, older })
}

impl Describe for ToolCall {
    fn what(&self) -> Text {
        let summary = self.summary(SUMMARY_BYTES);
        if self.request.command().is_some() { highlight(&summary.replace('\n', " ↵\n")) } else { summary.shown() }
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
