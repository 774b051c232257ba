//! The operators' other pages: denials, images, agents, policy and the audit log.

use std::time::Duration;

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    page::{Answer, ROWS, filled, link},
    sign_in::Posted,
    text::{Amount, Show, When},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    policy::Mode,
    supervisor::{
        ImageView, Inquiry, Ruling,
        rights::{self, Right},
    },
};

const DENIAL_PERIOD: Duration = Duration::from_hours(7 * 24);
const DENIED_HOSTS: usize = 200;

#[derive(Template)]
#[template(path = "network.html")]
struct Denials(Vec<DeniedHost>);

#[derive(Template)]
#[template(path = "images.html")]
struct Images(Vec<ImageView>);

#[derive(Template)]
#[template(path = "agents.html")]
struct Agents<'a> {
    viewer: &'a Viewer,
    drifted: Vec<Agent>,
    others: Vec<Agent>,
    next: Option<String>,
}

#[derive(Template)]
#[template(path = "policy.html")]
struct Grid {
    user: String,
    functions: Vec<String>,
    rows: Vec<(Agent, Vec<Ruling>)>,
    next: Option<String>,
}

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit {
    entries: Vec<AuditEntry>,
    older: Option<i64>,
    /// What a check of the chain found, if one was asked for.
    check: Option<Result<(u64, String)>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Asked {
    user: String,
    from: usize,
    before: Option<i64>,
    verify: bool,
}

#[derive(Deserialize)]
pub struct Accepted {
    org: Name,
    name: Name,
    digest: Digest,
}

pub async fn denials(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    let since = Timestamp::now() - DENIAL_PERIOD;
    let hosts = supervisor.gate.calls().denied_hosts(&viewer.authorize()?, since, DENIED_HOSTS).await?;
    viewer.page("/network", "Network", &Denials(hosts))
}

pub async fn images(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    viewer.page("/images", "Images", &Images(supervisor.images.list(&viewer.authorize()?).await?))
}

pub async fn agents(State(supervisor): Shared, Extension(viewer): Viewing, Query(asked): Query<Asked>) -> Answer {
    let mut all = supervisor.agents.list(&viewer.authorize()?, None)?;
    all.sort_by_key(|agent| !agent.drifted);
    let (page, next) = asked.page_of(all, "/agents");
    let (drifted, others) = page.into_iter().partition(|agent| agent.drifted);
    viewer.page("/agents", "Agents", &Agents { viewer: &viewer, drifted, others, next })
}

pub async fn review_agent(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Posted(Accepted { org, name, digest }): Posted<Accepted>,
) -> Answer {
    supervisor.agents.review(viewer.authorize()?, Some(org), name, digest).await?;
    Ok(Redirect::to("/agents").into_response())
}

pub async fn policy(State(supervisor): Shared, Extension(viewer): Viewing, Query(asked): Query<Asked>) -> Answer {
    let (agents, next) = asked.page_of(supervisor.agents.list_possible(&viewer.authorize()?)?, "/policy");
    let user: Name = filled(&asked.user)?.unwrap_or_default();
    let mut rows = Vec::new();
    for agent in agents {
        let inquiry =
            Inquiry { org: agent.org.clone(), agent: agent.name.clone(), user: user.clone(), ..Inquiry::default() };
        rows.push((agent, supervisor.gate.verdicts().explain(&viewer.authorize()?, inquiry).await?.rulings));
    }
    let mut functions = Vec::new();
    for Ruling { subject, .. } in rows.iter().flat_map(|(_, rulings)| rulings) {
        functions.extend((!functions.contains(subject)).then(|| subject.clone()));
    }
    viewer.page("/policy", "Policy", &Grid { user: asked.user, functions, rows, next })
}

pub async fn audit(State(supervisor): Shared, Extension(viewer): Viewing, Query(asked): Query<Asked>) -> Answer {
    let caller = &viewer.authorize()?;
    let (entries, more) = supervisor.audit.list(caller, None, false, asked.before, ROWS).await?;
    let check = match asked.verify {
        true => Some(supervisor.audit.verify(&viewer.authorize()?, None).await),
        false => None,
    };
    let older = entries.last().filter(|_| more).map(|last| last.sequence);
    viewer.page("/audit", "Audit", &Audit { entries, older, check })
}

impl Asked {
    /// The requested page of `all`, and the link to the next page.
    fn page_of(&self, all: Vec<Agent>, path: &str) -> (Vec<Agent>, Option<String>) {
        let end = self.from.saturating_add(ROWS);
        let next = (end < all.len()).then(|| link(path, &[("user", &self.user), ("from", &end.to_string())]));
        (all.into_iter().skip(self.from).take(ROWS).collect(), next)
    }
}

/// Each field of an agent's report: its name, its value when reviewed, and its value now.
fn compared(agent: &Agent) -> impl Iterator<Item = (&'static str, String, String)> + use<> {
    let fields = |report: &Option<AgentReport>| {
        report.clone().map(|it| [it.owner, it.purpose, it.prompt_digest]).unwrap_or_default()
    };
    let both = fields(&agent.reviewed).into_iter().zip(fields(&agent.reported));
    ["Owner", "Purpose", "Prompt digest"].into_iter().zip(both).map(|(name, (before, now))| (name, before, now))
}

fn ruling_on<'a>(rulings: &'a [Ruling], function: &str) -> Option<&'a Ruling> {
    rulings.iter().find(|ruling| ruling.subject == function)
}
