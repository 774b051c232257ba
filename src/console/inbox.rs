//! The calls that wait for a decision.

use std::convert::Infallible;

use askama::Template;
use axum::{
    Extension,
    extract::State,
    response::{
        IntoResponse, Redirect,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{StreamExt, stream::iter};

use super::{
    calls::Describe,
    page::{Answer, SECTIONS, part},
    text::{Show, When},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{Supervisor, rights},
};

const SHOWN: usize = 200;

#[derive(Template)]
#[template(path = "inbox_list.html")]
struct Waiting {
    calls: Vec<ToolCall>,
    more: bool,
}

#[derive(Template)]
#[template(path = "inbox.html")]
struct Inbox<'a> {
    viewer: &'a Viewer,
    waiting: Waiting,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    match SECTIONS.iter().find(|(.., rule)| viewer.may(*rule)) {
        Some((path, ..)) if *path != "/" => Ok(Redirect::to(path).into_response()),
        _ => viewer.page("/", "Inbox", &Inbox { viewer: &viewer, waiting: waiting(&supervisor, &viewer).await? }),
    }
}

pub async fn list(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    part(&waiting(&supervisor, &viewer).await?)
}

/// Sends an event at once, and then whenever the pending list changes. It is for scripts: the page polls, since a stream
/// for each tab would use up a browser's connections.
pub async fn events(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    let changes = supervisor
        .gate
        .calls()
        .watch_pending(viewer.authorize()?, None, None, Vec::new())
        .ready_chunks(SHOWN)
        .map(drop);
    let events = iter([()]).chain(changes).map(|()| Ok::<_, Infallible>(Event::default().data("changed")));
    Ok(Sse::new(viewer.while_signed_in(&supervisor, events)).keep_alive(KeepAlive::default()).into_response())
}

async fn waiting(supervisor: &Supervisor, viewer: &Viewer) -> Result<Waiting> {
    viewer.authorize::<rights::WatchPending>()?;
    let (calls, more) = pending(supervisor, viewer, &Page { size: SHOWN, before: None }).await?;
    Ok(Waiting { calls, more })
}

/// Oldest first.
pub async fn pending(supervisor: &Supervisor, viewer: &Viewer, page: &Page) -> Result<(Vec<ToolCall>, bool)> {
    let filter = CallFilter { state: Some(CallState::Pending), oldest_first: true, ..CallFilter::default() };
    supervisor.gate.calls().list(&viewer.authorize()?, filter, page).await
}
