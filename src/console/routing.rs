//! Finds the call or conversation in a page's URL, so that a cluster can route the request to the right node.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Query, Request, State},
    middleware::Next,
};

use super::{page::Answer, viewer::Viewing};
use crate::{cluster::Peers, model::About};

pub async fn route(
    State(peers): State<Option<Arc<Peers>>>,
    Extension(viewer): Viewing,
    request: Request,
    next: Next,
) -> Answer {
    let Some(peers) = peers else { return Ok(next.run(request).await) };
    let about = match request.uri().path().split('/').collect::<Vec<_>>()[..] {
        ["", "calls", id, ..] => id.parse().ok().map(About::Call),
        ["", "session", ..] => Query::try_from_uri(request.uri()).ok().map(|Query(key)| About::Conversation {
            key,
            agent: Default::default(),
            profile: None,
        }),
        _ => None,
    };
    Ok(peers.relay(about, &viewer.caller, request, next).await?)
}
