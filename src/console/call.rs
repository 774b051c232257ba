//! The page of one call: its review and the decision form, or its result.

use std::sync::Arc;

use askama::Template;
use axum::{
    Extension,
    extract::{Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    calls::Describe,
    highlight::highlight,
    page::{Answer, about, link},
    preview::Preview,
    sign_in::{Nothing, Posted},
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

const FILES_PER_PAGE: usize = 100;
/// The most previews that are open from the start.
const OPEN_FILES: usize = 3;
const RECENT_CALLS: usize = 6;

#[derive(Template)]
#[template(path = "call.html")]
struct CallPage<'a> {
    viewer: &'a Viewer,
    call: &'a ToolCall,
    /// Why the decision that was just submitted had no effect.
    notice: Option<String>,
    /// The full command line, highlighted.
    line: Option<Text>,
    stdin: Option<Preview>,
    files: Vec<FileRow<'a>>,
    first_file: usize,
    recent: Vec<ToolCall>,
}

struct FileRow<'a> {
    file: &'a FileInfo,
    /// The URL of the file's preview, if it has one.
    source: Option<String>,
    open: Option<Preview>,
}

#[derive(Deserialize)]
pub struct Position {
    files: Option<usize>,
}

#[derive(Deserialize)]
pub struct Verdict {
    digest: Digest,
    #[serde(default)]
    reason: String,
}

pub async fn page(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(position): Query<Position>,
) -> Answer {
    show(&supervisor, &viewer, &id, position.files, None).await
}

pub async fn approve(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Posted(Verdict { digest, .. }): Posted<Verdict>,
) -> Answer {
    let outcome = supervisor.gate.approvals().approve(&viewer.authorize()?, &id, digest, Default::default()).await;
    conclude(&supervisor, &viewer, &id, outcome).await
}

pub async fn reject(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Posted(Verdict { digest, reason }): Posted<Verdict>,
) -> Answer {
    let outcome = supervisor.gate.approvals().reject(&viewer.authorize()?, &id, Some(digest), reason).await;
    conclude(&supervisor, &viewer, &id, outcome).await
}

pub async fn cancel(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    _: Posted<Nothing>,
) -> Answer {
    let outcome = supervisor.gate.calls().cancel(&viewer.authorize()?, &id).await;
    conclude(&supervisor, &viewer, &id, outcome).await
}

async fn conclude(supervisor: &Arc<Supervisor>, viewer: &Viewer, id: &Id, outcome: Result<Arc<ToolCall>>) -> Answer {
    let Err(error) = outcome else { return Ok(Redirect::to(&format!("/calls/{id}")).into_response()) };
    let call = supervisor.gate.calls().get(&viewer.authorize()?, id).await?;
    let notice = match (error.reason, &call.decision, call.outcome) {
        (Reason::ReviewChanged, ..) => {
            "The review changed while you were reading it. This is how it stands now.".into()
        }
        (Reason::ApprovalExpired, ..) | (_, _, Some(Outcome::ApprovalExpired)) => "The review has expired.".into(),
        (Reason::AlreadyDecided, Some(Decision { approved, principal, .. }), _) => {
            format!("{principal} had already {} this call.", if *approved { "approved" } else { "rejected" })
        }
        (Reason::AlreadyDecided, ..) => "The call had already ended.".into(),
        _ => return Err(error.into()),
    };
    Ok((StatusCode::CONFLICT, show(supervisor, viewer, id, None, Some(notice)).await?).into_response())
}

async fn show(
    supervisor: &Arc<Supervisor>,
    viewer: &Viewer,
    id: &Id,
    asked_file: Option<usize>,
    notice: Option<String>,
) -> Answer {
    let caller = &viewer.authorize()?;
    let call = &*supervisor.gate.calls().get(caller, id).await?;
    // Present if the viewer can read the files now.
    let reader = viewer.authorize().ok().filter(|_| call.state == CallState::Pending);
    let command = call.request.command();

    // The files that an earlier approval has covered begin a page of their own.
    let first_file = asked_file.unwrap_or(0);
    let leading_left =
        call.leading_file_count().checked_sub(first_file).filter(|&left| left > 0 || asked_file.is_none());
    let page_size = leading_left.map_or(FILES_PER_PAGE, |left| left.min(FILES_PER_PAGE));
    let page = supervisor.gate.reviews().page_of_files(caller, call, first_file, page_size).await?;
    let mut files = Vec::new();
    let mut opened = 0;
    for file in &page {
        let has_content = reader.is_some() && (file.kind == FileKind::File || file.sha256.is_some());
        let source = has_content.then(|| link(&format!("/calls/{id}/preview"), &[("path", &file.path)]));
        let is_wanted = command.is_none() || file.has(FileMark::Named) || file.has(FileMark::ChangedSinceReview);
        let mut row = FileRow { file, source, open: None };
        if let Some(reader) = reader.as_ref().filter(|_| has_content && is_wanted && opened < OPEN_FILES) {
            row.open = Some(Preview::of(supervisor, reader, call, Some(file)).await);
            opened += 1;
        }
        files.push(row);
    }
    let stdin = match (command.map(|command| &command.stdin), &reader) {
        (Some(Stdin::Bytes { .. }), Some(reader)) => Some(Preview::of(supervisor, reader, call, None).await),
        _ => None,
    };

    let SessionKey { org, conversation } = call.key.clone();
    let filter = CallFilter { org: Some(org), conversation: Some(conversation), ..CallFilter::default() };
    let (recent, _) = supervisor
        .gate
        .calls()
        .list(&viewer.authorize()?, filter, &Page { size: RECENT_CALLS, before: Some(id.clone()) })
        .await?;
    let line = command.map(|command| highlight(&command.program.line()));
    let section = if call.state == CallState::Pending { "/" } else { "/calls" };
    let title = call.request.function().to_string();
    viewer.page(section, &title, &CallPage { viewer, call, notice, line, stdin, files, first_file, recent })
}

impl CallPage<'_> {
    /// The review, while there is a decision to make.
    fn open_review(&self) -> Option<&Review> {
        self.call.review.as_ref().filter(|_| self.call.state == CallState::Pending)
    }

    fn timeout(&self) -> Option<String> {
        let default = self.call.review.as_ref().map(|review| review.profile.limits.command_timeout);
        self.call.request.command()?.timeout.or(default).as_ref().map(span)
    }

    /// How many files on later pages an earlier approval has already covered.
    fn earlier_files(&self) -> Option<usize> {
        Some(self.call.file_count - self.next_file()?.max(self.call.leading_file_count())).filter(|count| *count > 0)
    }

    fn next_file(&self) -> Option<usize> {
        Some(self.first_file.saturating_add(self.files.len())).filter(|next| *next < self.call.file_count)
    }
}

impl FileRow<'_> {
    /// The file's badges, each as a CSS class and a label.
    fn marks(&self) -> Vec<(&'static str, &'static str)> {
        let is_removed = self.file.has(FileMark::Removed);
        let is_unbound = !self.file.marks.is_empty() && !self.file.has(FileMark::Binding) && !is_removed;
        let marks = self.file.marks.iter().filter_map(|mark| match mark {
            FileMark::Binding => None,
            FileMark::Named => Some(("plain", "named")),
            FileMark::New if is_removed => None,
            FileMark::Removed => Some(("warn", "removed")),
            FileMark::BeingWritten => Some(("warn", "being written")),
            FileMark::Restored => Some(("warn", "restored or forked")),
            FileMark::New => Some(("info", "new")),
            FileMark::ChangedSinceStaging => Some(("warn", "changed since staging")),
            FileMark::ChangedSinceReview => Some(("bad", "changed since review")),
            FileMark::Credential => Some(("bad", "credential")),
        });
        let missing =
            (self.file.kind == FileKind::Missing && self.file.has(FileMark::Binding)).then_some(("bad", "missing"));
        marks.chain(missing).chain(is_unbound.then_some(("warn", "not bound"))).collect()
    }
}
