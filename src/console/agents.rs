//! The agents, and the review of one whose report has changed.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    page::{Answer, link, rows_from},
    sign_in::Posted,
    text::{Show, When},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{
        Supervisor,
        rights::{self, Right},
    },
};

/// The fields of a report, by their names in the audit log and on the page.
const FIELDS: [(&str, &str); 3] = [("owner", "Owner"), ("purpose", "Purpose"), ("prompt_digest", "Prompt digest")];
const EARLIER_REPORTS: usize = 10;

#[derive(Template)]
#[template(path = "agents.html")]
struct Agents<'a> {
    viewer: &'a Viewer,
    drifted: Vec<Drifted>,
    others: Vec<Agent>,
    next: Option<String>,
}

struct Drifted {
    agent: Agent,
    /// The audit log's entries on what it was reported as between its review and its latest report, newest first.
    meanwhile: Vec<AuditEntry>,
}

#[derive(Deserialize)]
pub struct Position {
    #[serde(default)]
    from: usize,
}

#[derive(Deserialize)]
pub struct Accepted {
    org: Name,
    name: Name,
    digest: Digest,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(position): Query<Position>) -> Answer {
    let mut all = supervisor.agents.list(&viewer.authorize()?, None)?;
    all.sort_by_key(|agent| !agent.drifted);
    let (agents, next) = rows_from(all, position.from);
    let mut page = Agents {
        viewer: &viewer,
        drifted: Vec::new(),
        others: Vec::new(),
        next: next.map(|from| link("/agents", &[("from", &from)])),
    };
    for agent in agents {
        match agent.drifted {
            true => page.drifted.push(Drifted::new(&supervisor, &viewer, agent).await?),
            false => page.others.push(agent),
        }
    }
    viewer.page("/agents", "Agents", &page)
}

pub async fn accept(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Posted(Accepted { org, name, digest }): Posted<Accepted>,
) -> Answer {
    supervisor.agents.review(viewer.authorize()?, Some(org), name, digest).await?;
    Ok(Redirect::to("/agents").into_response())
}

impl Drifted {
    async fn new(supervisor: &Supervisor, viewer: &Viewer, agent: Agent) -> Result<Self> {
        let (action, subject) = (Some("agent.".into()), Some(agent.name.to_string()));
        let filter = AuditFilter { org: Some(agent.org.clone()), action, subject, ..AuditFilter::default() };
        let (entries, _) = supervisor.audit.search(&viewer.authorize()?, filter, None, 5 * EARLIER_REPORTS).await?;
        let own = entries.into_iter().filter(|entry| entry.change.subject == *agent.name);
        let meanwhile = own.take_while(|entry| entry.change.action == "agent.drifted").skip(1).take(EARLIER_REPORTS);
        Ok(Self { meanwhile: meanwhile.collect(), agent })
    }

    fn has_changed_back(&self) -> bool {
        self.agent.reviewed == self.agent.reported
    }

    /// Each field of the report: its name, its value when reviewed, and its value now.
    fn now(&self) -> Vec<(&'static str, String, String)> {
        self.compared_with(fields_of(&self.agent.reported))
    }

    /// The same for an earlier report, with only the fields that differed.
    fn then(&self, entry: &AuditEntry) -> Vec<(&'static str, String, String)> {
        let mut fields =
            self.compared_with(FIELDS.map(|(key, _)| entry.change.details.get(key).cloned().unwrap_or_default()));
        fields.retain(|(_, reviewed, then)| reviewed != then);
        fields
    }

    fn compared_with(&self, other: [String; 3]) -> Vec<(&'static str, String, String)> {
        let both = fields_of(&self.agent.reviewed).into_iter().zip(other);
        FIELDS.into_iter().zip(both).map(|((_, name), (reviewed, other))| (name, reviewed, other)).collect()
    }
}

fn fields_of(report: &Option<AgentReport>) -> [String; 3] {
    report.clone().map(|it| [it.owner, it.purpose, it.prompt_digest]).unwrap_or_default()
}
