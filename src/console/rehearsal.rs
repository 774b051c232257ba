//! A command's rehearsal, as its review shows it.

use askama::Template;

use super::{
    listing::Listing,
    preview::{MAX_TEXT_BYTES, Reader, start_of},
    text::{Show, span},
    viewer::Viewer,
};
use crate::model::*;

const PARTS: [(RehearsalPart, &str); 3] =
    [(RehearsalPart::Diff, "Diff"), (RehearsalPart::Stdout, "Output"), (RehearsalPart::Stderr, "Errors")];

#[derive(Template)]
#[template(path = "call_rehearsal.html")]
pub struct Rehearsed<'a> {
    rehearsal: &'a Rehearsal,
    is_pending: bool,
    parts: Vec<Part>,
}

struct Part {
    kind: RehearsalPart,
    title: &'static str,
    source: String,
    listing: Listing,
    note: Option<String>,
}

impl<'a> Rehearsed<'a> {
    /// Without a reader, it has the record alone.
    pub async fn of(viewer: &Viewer, call: &'a ToolCall, reader: Option<&Reader<'_>>) -> Option<Self> {
        let is_pending = call.open_review().is_some();
        let is_of_use = |it: &&Rehearsal| is_pending || it.result.is_some();
        let rehearsal = call.rehearsal.as_ref().filter(is_of_use).filter(|_| viewer.caller.sees_rehearsal_of(call))?;
        let mut parts = Vec::new();
        if let Some(reader) = reader.filter(|_| rehearsal.result.is_some()) {
            for (kind, title) in PARTS {
                parts.push(Part::read(reader, kind, title).await);
            }
        }
        parts.retain(|part| !part.listing.lines.is_empty() || part.note.is_some());
        Some(Self { rehearsal, is_pending, parts })
    }

    fn tone(&self) -> &'static str {
        if self.rehearsal.state == RehearsalState::Complete { "good" } else { "bad" }
    }

    fn ending(&self) -> Option<(&'static str, String)> {
        let exit = self.rehearsal.result.as_ref()?.exit;
        Some((if exit == Some(Exit::Code(0)) { "good" } else { "bad" }, self.rehearsal.outcome?.with_exit(exit)))
    }
}

impl Part {
    async fn read(reader: &Reader<'_>, kind: RehearsalPart, title: &'static str) -> Self {
        let Reader { supervisor, caller, call } = reader;
        let read =
            async { start_of(supervisor.gate.rehearsals().read(caller, &call.id, kind).await?, MAX_TEXT_BYTES).await };
        let (bytes, note) = match read.await {
            Ok(bytes) if bytes.len() > MAX_TEXT_BYTES => {
                (bytes, Some(format!("Only the first {} are shown.", Size(MAX_TEXT_BYTES as u64))))
            }
            Ok(bytes) => (bytes, None),
            Err(error) => (Vec::new(), Some(format!("It cannot be shown: {error}."))),
        };
        let text = String::from_utf8_lossy(&bytes);
        let listing =
            if kind == RehearsalPart::Diff { Listing::of_patch(&text) } else { Listing::of_text(&text, true) };
        Self { kind, title, source: reader.link("rehearsal", ("part", &kind.to_string())), listing, note }
    }
}

fn tone_of(kind: &ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Created => "good",
        ChangeKind::Removed => "bad",
        ChangeKind::Touched => "plain",
        ChangeKind::Changed | ChangeKind::Renamed | ChangeKind::Mode | ChangeKind::Many => "warn",
    }
}
