//! The forms of a call's page: approving, rejecting, rehearsing and cancelling.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Extension,
    extract::{Path, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    call::show,
    inbox::pending,
    page::{Answer, about, filled, link},
    sign_in::{Nothing, Posted},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{Giving, Supervisor},
};

#[derive(Deserialize)]
pub struct Approval {
    digest: Digest,
    #[serde(default)]
    duration: String,
    snapshot: Option<String>,
    /// Each grant that is ticked, under a name that starts with `grant`.
    #[serde(flatten)]
    others: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Rejection {
    digest: Digest,
    #[serde(default)]
    reason: String,
}

#[derive(Deserialize)]
pub struct Cancellation {
    /// It is set on a session's page, which the viewer then returns to.
    from_session: Option<String>,
}

pub async fn approve(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Posted(approval): Posted<Approval>,
) -> Answer {
    let caller = viewer.authorize()?;
    let call = supervisor.gate.calls().get(&viewer.authorize()?, &id).await?;
    let outcome = supervisor.gate.approvals().approve(&caller, &id, approval.digest, approval.giving(&call)?).await;
    go_on(&supervisor, &viewer, &id, outcome).await
}

pub async fn reject(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Posted(Rejection { digest, reason }): Posted<Rejection>,
) -> Answer {
    let outcome = supervisor.gate.approvals().reject(&viewer.authorize()?, &id, Some(digest), reason).await;
    go_on(&supervisor, &viewer, &id, outcome).await
}

pub async fn rehearse(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    _: Posted<Nothing>,
) -> Answer {
    match supervisor.gate.rehearsals().request(&viewer.authorize()?, &id).await {
        Ok(_) => Ok(Redirect::to(&format!("/calls/{id}")).into_response()),
        Err(error) => explain(&supervisor, &viewer, &id, error).await,
    }
}

pub async fn cancel(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Posted(Cancellation { from_session }): Posted<Cancellation>,
) -> Answer {
    let call = supervisor.gate.calls().cancel(&viewer.authorize()?, &id).await?;
    let back = from_session.map_or_else(|| format!("/calls/{id}"), |_| about("/session", &call.key));
    Ok(Redirect::to(&back).into_response())
}

impl Approval {
    fn giving(&self, call: &ToolCall) -> Result<Giving> {
        let ticked = self.others.iter().filter(|(name, _)| name.starts_with("grant"));
        let scopes: Vec<_> = ticked.map(|(_, scope)| scope.parse()).collect::<Result<_>>()?;
        // The form sends its duration even when nothing is ticked.
        let is_needed = !scopes.is_empty() || matches!(call.request, Request::RequestHost(_));
        let duration = filled::<humantime::Duration>(&self.duration)?.filter(|_| is_needed).map(Into::into);
        Ok(Giving { scopes, duration, snapshot_first: self.snapshot.is_some() })
    }
}

/// After a decision, leads to the next call that waits. With none, it leads to the result.
async fn go_on(supervisor: &Arc<Supervisor>, viewer: &Viewer, id: &Id, outcome: Result<Arc<ToolCall>>) -> Answer {
    if let Err(error) = outcome {
        return explain(supervisor, viewer, id, error).await;
    }
    for before in [Some(id.clone()), None] {
        // The decision stands, so no failure here may look like its own.
        let (calls, _) = pending(supervisor, viewer, &Page { size: 1, before }).await.unwrap_or_default();
        if let Some(next) = calls.first().filter(|next| next.id != *id) {
            return Ok(Redirect::to(&link(&format!("/calls/{}", next.id), &[("decided", id)])).into_response());
        }
    }
    Ok(Redirect::to(&format!("/calls/{id}")).into_response())
}

/// Shows the call as it now stands, with why the form had no effect.
async fn explain(supervisor: &Arc<Supervisor>, viewer: &Viewer, id: &Id, error: Error) -> Answer {
    let call = supervisor.gate.calls().get(&viewer.authorize()?, id).await?;
    let message = match (error.reason, &call.decision, call.outcome) {
        (Reason::ReviewChanged, ..) => {
            "The review changed while you were reading it. This is how it stands now.".into()
        }
        (Reason::ApprovalExpired, ..) | (_, _, Some(Outcome::ApprovalExpired)) => "The review has expired.".into(),
        (Reason::AlreadyDecided, Some(Decision { approved, principal, .. }), _) => {
            format!("{principal} had already {} this call.", if *approved { "approved" } else { "rejected" })
        }
        (Reason::AlreadyDecided, ..) => "The call had already ended.".into(),
        // Whether a failure of the daemon's came before or after the decision, only the record says.
        (_, Some(_), _) => return Err(error.into()),
        _ => format!("That was refused: {}.", error.message),
    };
    show(supervisor, viewer, id, Default::default(), Some(&Error { message, ..error })).await
}
