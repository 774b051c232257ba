//! Each agent's mode for each function, and the rules that can change it for one call.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};
use serde::Deserialize;

use super::{
    page::{Answer, filled, link, or_problem, rows_from},
    text::Show,
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    policy::Mode,
    supervisor::{Inquiry, Ruling},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    user: String,
    from: usize,
}

#[derive(Template)]
#[template(path = "policy.html")]
struct Policy<'a> {
    user: String,
    problem: Option<&'a Error>,
    functions: Vec<String>,
    columns: Vec<(Agent, Vec<Ruling>)>,
    rules: Vec<(String, String)>,
    next: Option<String>,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let caller = &viewer.authorize()?;
    let (agents, next) = rows_from(supervisor.agents.list_possible(caller)?, filters.from);
    let (user, problem) = or_problem(filled(&filters.user));
    let user = user.unwrap_or_else(Name::in_every_team);
    let mut columns = Vec::new();
    for agent in agents.into_iter().filter(|_| problem.is_none()) {
        let inquiry =
            Inquiry { org: agent.org.clone(), agent: agent.name.clone(), user: user.clone(), ..Inquiry::default() };
        columns.push((agent, supervisor.gate.verdicts().explain(&viewer.authorize()?, inquiry).await?.rulings));
    }
    let mut functions = Vec::new();
    for Ruling { subject, .. } in columns.iter().flat_map(|(_, rulings)| rulings) {
        functions.extend((!functions.contains(subject)).then(|| subject.clone()));
    }
    let next = next.map(|from| link("/policy", &[("user", &filters.user), ("from", &from)]));
    let (rules, problem) = (supervisor.configuration.rules(caller), problem.as_ref());
    viewer.page_with(
        problem,
        "/policy",
        "Policy",
        &Policy { user: filters.user, problem, functions, columns, rules, next },
    )
}

fn ruling_on<'a>(rulings: &'a [Ruling], function: &str) -> Option<&'a Ruling> {
    rulings.iter().find(|ruling| ruling.subject == function)
}
