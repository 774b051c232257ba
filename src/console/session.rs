//! The page of one session, and what an operator can do to it.

use std::sync::Arc;

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    calls::{Describe, recent},
    page::{Answer, ROWS, about},
    sessions::{gauges, tone},
    sign_in::{Nothing, Posted},
    text::{Amount, Show, When, on_behalf, span},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{SessionUse, functions},
};

const RECENT_CALLS: usize = 15;

#[derive(Template)]
#[template(path = "session.html")]
struct SessionPage<'a> {
    viewer: &'a Viewer,
    used: SessionUse,
    running: Vec<(Arc<ToolCall>, Vec<ProcessInfo>)>,
    grants: Vec<Grant>,
    snapshots: Vec<Snapshot>,
    links: Vec<WebLink>,
    recent: Vec<ToolCall>,
}

#[derive(Deserialize)]
pub struct Named {
    name: Name,
}

#[derive(Deserialize)]
pub struct WhichLink {
    id: Id,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(key): Query<SessionKey>) -> Answer {
    let (sessions, caller) = (&supervisor.sessions, &viewer.authorize()?);
    let view = sessions.get(caller, &key).await?;
    let SessionKey { org, conversation } = key.clone();
    let its_links = LinkFilter { org: Some(org.clone()), conversation: Some(conversation.clone()) };
    let its_own = GrantFilter { org: Some(org), conversation: Some(conversation), ..GrantFilter::default() };
    let first = |size| Page { size, before: None };
    let page = SessionPage {
        viewer: &viewer,
        used: sessions.measure(vec![view]).await?.remove(0),
        running: sessions.running(caller, &key, ROWS).await?,
        grants: supervisor.gate.grants().list(&viewer.authorize()?, its_own, &first(100)).await?.0,
        snapshots: sessions.snapshots_of(caller, &key).await?,
        links: supervisor.links.list(&viewer.authorize()?, its_links, &first(ROWS)).await?.0,
        recent: recent(&supervisor, &viewer, &key, first(RECENT_CALLS)).await?,
    };
    viewer.page("/sessions", "Session", &page)
}

pub async fn reset(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    _: Posted<Nothing>,
) -> Answer {
    functions::reset_workspace(&supervisor.gate, viewer.as_operator(key.clone())?).await?;
    back_to(&key)
}

pub async fn restore(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    Posted(Named { name }): Posted<Named>,
) -> Answer {
    functions::restore_snapshot(&supervisor.gate, viewer.as_operator(key.clone())?, name).await?;
    back_to(&key)
}

pub async fn delete_snapshot(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    Posted(Named { name }): Posted<Named>,
) -> Answer {
    functions::delete_snapshot(&supervisor.gate, viewer.as_operator(key.clone())?, name).await?;
    back_to(&key)
}

pub async fn revoke_link(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Posted(WhichLink { id }): Posted<WhichLink>,
) -> Answer {
    back_to(&supervisor.links.revoke(viewer.authorize()?, id).await?.holder.key)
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

fn back_to(key: &SessionKey) -> Answer {
    Ok(Redirect::to(&about("/session", key)).into_response())
}

impl SessionPage<'_> {
    /// The profile, with the limits that are in force.
    fn profile(&self) -> Option<ProfileSummary> {
        Some(ProfileSummary { limits: self.used.limits.clone(), ..self.used.view.profile.clone()? })
    }

    /// Whether the configuration now has limits that the session has not taken up.
    fn has_older_limits(&self) -> bool {
        let of_kernel = |limits: &Limits| (limits.memory, limits.cpus, limits.processes);
        self.used.view.profile.as_ref().is_some_and(|it| of_kernel(&it.limits) != of_kernel(&self.used.limits))
    }
}
