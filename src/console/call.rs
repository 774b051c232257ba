//! The page of one call: its review and the decision form, or its result.

use std::{sync::Arc, time::Duration};

use askama::Template;
use axum::{
    Extension,
    extract::{Path, Query, State},
};
use serde::Deserialize;

use super::{
    calls::{Describe, recent},
    changes::Changes,
    highlight::highlight,
    page::{Answer, about, link, part},
    preview::{Preview, Reader},
    rehearsal::Rehearsed,
    review_files::Files,
    text::{Amount, Show, Text, When, span},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    model::*,
    supervisor::{
        DescribeCall, Supervisor,
        rights::{self, Right},
    },
};

const RECENT_CALLS: usize = 6;
const GRANT_DURATIONS: [Duration; 3] = [Duration::from_mins(15), Duration::from_hours(1), Duration::from_hours(4)];

#[derive(Template)]
#[template(path = "call.html")]
struct CallPage<'a> {
    viewer: &'a Viewer,
    call: &'a ToolCall,
    /// Why the form that was just submitted had no effect.
    problem: Option<&'a Error>,
    arrival: Arrival,
    /// The call that the viewer has just decided.
    decided: Option<ToolCall>,
    /// The command's lines, highlighted.
    lines: Vec<Text>,
    stdin: Option<Preview>,
    changes: Option<Changes>,
    rehearsed: Option<Rehearsed<'a>>,
    files: Files<'a>,
    recent: Vec<ToolCall>,
    may_rehearse: bool,
    /// How long a grant usually lasts, and at most.
    durations: [Duration; 2],
    is_output_erased: bool,
}

/// The parts of the page that follow the call.
#[derive(Template)]
#[template(ext = "html", source = r#"{% include "call_summary.html" %}{% include "call_result.html" %}"#)]
struct CallStatus<'a> {
    viewer: &'a Viewer,
    call: &'a ToolCall,
}

/// What the link to the page says.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arrival {
    /// The first file to show.
    files: Option<usize>,
    /// The digest of the review that the viewer has been reading.
    digest: Option<Digest>,
    decided: Option<Id>,
    /// The viewer sent a form while signed out.
    undone: bool,
}

pub async fn page(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(arrival): Query<Arrival>,
) -> Answer {
    show(&supervisor, &viewer, &id, arrival, None).await
}

pub async fn status(State(supervisor): Shared, Extension(viewer): Viewing, Path(id): Path<Id>) -> Answer {
    part(&CallStatus { viewer: &viewer, call: &*supervisor.gate.calls().get(&viewer.authorize()?, &id).await? })
}

pub async fn show(
    supervisor: &Arc<Supervisor>,
    viewer: &Viewer,
    id: &Id,
    arrival: Arrival,
    problem: Option<&Error>,
) -> Answer {
    let calls = supervisor.gate.calls();
    let caller = &viewer.authorize()?;
    let call = &calls.get(caller, id).await?;
    let command = call.request.command();
    // Present if the viewer can read the files now.
    let reader = viewer.authorize().ok().filter(|_| call.open_review().is_some());
    let reader = reader.map(|caller| Reader { supervisor, caller, call });
    let mut page = CallPage {
        viewer,
        call,
        problem,
        decided: None,
        lines: command.map(|command| highlight(&command.program.line()).into_lines()).unwrap_or_default(),
        stdin: None,
        changes: None,
        rehearsed: Rehearsed::of(viewer, call, reader.as_ref()).await,
        files: Files::page(supervisor, caller, call, reader.as_ref(), arrival.files).await?,
        recent: recent(supervisor, viewer, &call.key, Page { size: RECENT_CALLS, before: Some(id.clone()) }).await?,
        may_rehearse: supervisor.gate.rehearsals().check_possible(call).is_ok()
            && call.rehearsal.as_ref().is_none_or(|it| it.result.is_none()),
        durations: supervisor.gate.grants().durations(),
        is_output_erased: calls.is_output_erased(call),
        arrival,
    };
    if let Some(decided) = &page.arrival.decided {
        let filter = CallFilter { ids: vec![decided.clone()], ..CallFilter::default() };
        let (found, _) = calls.list(&viewer.authorize()?, filter, &Page { size: 1, before: None }).await?;
        page.decided = found.into_iter().next();
    }
    if let Some(reader) = &reader {
        if matches!(command.map(|command| &command.stdin), Some(Stdin::Bytes { .. })) {
            page.stdin = Some(Preview::of(reader, None).await);
        }
        if !page.is_stale() && page.arrival.files.is_none() {
            page.changes = Changes::since_last_look(reader).await;
        }
    }
    let section = if call.state == CallState::Pending { "/" } else { "/calls" };
    viewer.page_with(problem, section, &call.request.function().to_string(), &page)
}

impl CallPage<'_> {
    /// The digest that a decision on this page is for.
    fn digest(&self) -> Option<Digest> {
        self.arrival.digest.or(self.call.review.as_ref().map(|review| review.digest))
    }

    /// Whether the viewer has come from an earlier page of a review that has changed since.
    fn is_stale(&self) -> bool {
        self.call.open_review().is_some_and(|review| Some(review.digest) != self.digest())
    }

    /// The review, if the viewer can decide it.
    fn to_decide(&self) -> Option<&Review> {
        self.call.open_review().filter(|_| self.viewer.may(rights::ApproveToolCall::RULE))
    }

    fn is_kept_on_approval(&self) -> bool {
        self.call.rehearsal.as_ref().is_some_and(|it| it.state == RehearsalState::Complete)
    }

    fn opens_a_host(&self) -> bool {
        matches!(self.call.request, Request::RequestHost(_))
    }

    fn hides_something(&self) -> bool {
        self.lines.iter().any(Text::hides_something)
    }

    /// The times for which a grant can be given, each with whether it is the usual one.
    fn grant_durations(&self) -> Vec<(String, bool)> {
        let [usual, longest] = self.durations;
        let shorter = GRANT_DURATIONS.into_iter().filter(|it| *it < longest);
        shorter.chain([longest]).map(|it| (span(&it), it == usual)).collect()
    }

    fn timeout(&self) -> Option<String> {
        let default = self.call.review.as_ref().map(|review| review.profile.limits.command_timeout);
        self.call.request.command()?.timeout.or(default).as_ref().map(span)
    }
}

fn artifact_link(call: &ToolCall, artifact: &Artifact) -> String {
    link("/session/artifact", &[("org", &call.key.org), ("conversation", &call.key.conversation), ("id", &artifact.id)])
}
