//! Previews of a review's files. Only raster images are served with their own media type; all else is shown as text or
//! offered as a download.

use std::{pin::pin, sync::Arc, time::Duration};

use askama::Template;
use axum::{
    Extension,
    body::Body,
    extract::{Path, Query, State},
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use serde::Deserialize;
use similar::{ChangeTag, TextDiff};

use super::{
    page::{Answer, link, part},
    text::{Show, Text},
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    supervisor::{Authorized, Supervisor, rights::ReadReviewFile},
};

const MAX_TEXT_BYTES: usize = 128 << 10;
const MAX_LINES: usize = 4000;
const MAX_ROWS: usize = 100;
const MAX_COLUMNS: usize = 40;
const MAX_IMAGE_BYTES: u64 = 8 << 20;
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);
/// The run of asterisks that marks a masked credential, or a part of one, in a file's content.
const MASK: &str = "********";

#[derive(Default, Template)]
#[template(path = "preview.html")]
pub struct Preview {
    /// The URL of the whole file.
    source: String,
    is_image: bool,
    table: Vec<Vec<Text>>,
    lines: Vec<Line>,
    /// The differences from the version that was last approved.
    diff: Vec<Line>,
    /// Notes for the reader, mainly about what the preview leaves out.
    notes: Vec<String>,
}

struct Line {
    class: &'static str,
    number: Option<usize>,
    text: Text,
}

#[derive(Deserialize)]
pub struct Wanted {
    /// Absent for the call's stdin.
    path: Option<WorkspacePath>,
}

pub async fn fragment(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Wanted { path }): Query<Wanted>,
) -> Answer {
    let reader = viewer.authorize()?;
    let call = supervisor.gate.calls().get(&viewer.authorize()?, &id).await?;
    let file = supervisor.gate.reviews().file(&reader, &call, &path.unwrap_or_default()).await?;
    part(&Preview::of(&supervisor, &reader, &call, Some(&file)).await)
}

pub async fn file(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Wanted { path }): Query<Wanted>,
) -> Answer {
    let reader = viewer.authorize()?;
    let call = supervisor.gate.calls().get(&viewer.authorize()?, &id).await?;
    let kind = match &path {
        Some(path) => image_type(&supervisor.gate.reviews().file(&reader, &call, path).await?),
        None => None,
    };
    let content = supervisor.gate.reviews().read_file(&reader, &id, path).await?;
    Ok(inert(kind, viewer.while_signed_in(&supervisor, content)))
}

/// Bytes from a workspace, as a download that runs nothing even if a browser opens it.
pub fn inert(
    image_type: Option<&'static str>,
    content: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> Response {
    let headers = [
        (header::CONTENT_TYPE, image_type.unwrap_or("application/octet-stream")),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'; sandbox"),
    ];
    (headers, Body::from_stream(content)).into_response()
}

fn image_type(file: &FileInfo) -> Option<&'static str> {
    raster_type(&file.path).filter(|_| file.size <= MAX_IMAGE_BYTES)
}

impl Preview {
    /// Previews one of the call's files, or its stdin if `file` is `None`. A read error becomes a note.
    pub async fn of(
        supervisor: &Arc<Supervisor>,
        caller: &Authorized<ReadReviewFile>,
        call: &ToolCall,
        file: Option<&FileInfo>,
    ) -> Self {
        let path = file.map_or("", |file| &file.path);
        let mut preview =
            Self { source: link(&format!("/calls/{}/file", call.id), &[("path", path)]), ..Self::default() };
        let bytes = match start_of(supervisor, caller, &call.id, path).await {
            Ok(bytes) => bytes,
            Err(error) => return Self { notes: vec![format!("It cannot be shown: {error}.")], ..preview },
        };
        // A shell runs any bytes whose first line has no NUL, so such a file is text if the command names it.
        let may_be_script = file.is_none_or(|file| file.has(FileMark::Named) && image_type(file).is_none());
        let is_binary = bytes.split(|&byte| byte == b'\n').next().is_some_and(|line| line.contains(&0))
            || !may_be_script
                && bytes.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty()).count() > bytes.len() / 8;
        if is_binary {
            preview.is_image = file.and_then(image_type).is_some();
            preview.notes.extend((!preview.is_image).then(|| "It is not text.".into()));
            return preview;
        }
        let is_flagged = file.map_or(!call.credentials.is_empty(), |file| file.has(FileMark::Credential));
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]);
        preview.add_text(path, &text, is_flagged);
        if bytes.len() > MAX_TEXT_BYTES {
            preview.notes.push(format!("Only the first {} are shown.", Size(MAX_TEXT_BYTES as u64)));
        } else if let Some(file) = file {
            let approved = supervisor.gate.reviews().approved_version(caller, call, file).await;
            approved.inspect(|old| preview.add_diff(&String::from_utf8_lossy(old), &text, is_flagged));
        }
        preview
    }

    fn add_text(&mut self, path: &str, text: &str, is_flagged: bool) {
        let delimiter = match path.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase()).as_deref() {
            Some("csv") => Some(b','),
            Some("tsv") => Some(b'\t'),
            _ => None,
        };
        // To a shell a BOM or a CR is part of the line, so one is left out only where it can mislead nobody.
        let text = text.strip_prefix('\u{feff}').filter(|_| delimiter.is_some()).unwrap_or(text);
        let line_end = line_end(text);
        self.notes.extend((line_end != "\n").then(|| "Lines end in CRLF.".into()));
        let numbered = text.split_terminator(line_end).zip(1..).take(MAX_LINES);
        self.lines =
            numbered.map(|(line, at)| Line { class: "", number: Some(at), text: mark(line, is_flagged) }).collect();
        if text.lines().count() > MAX_LINES {
            self.notes.push(format!("Only the first {MAX_LINES} lines are shown."));
        }
        if self.lines.iter().any(|line| line.text.hides_something()) {
            self.notes.push("It holds hidden characters, shown here as escapes.".into());
        }
        let Some(delimiter) = delimiter else { return };
        let mut reader = csv::ReaderBuilder::new();
        let rows = reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let rows: Vec<_> = rows.into_records().flatten().take(MAX_ROWS + 1).collect();
        if rows.len() > MAX_ROWS || rows.iter().any(|row| row.len() > MAX_COLUMNS) {
            self.notes.push(format!("The table has only the first {MAX_ROWS} rows and {MAX_COLUMNS} columns."));
        }
        let cells = |row: &csv::StringRecord| row.iter().take(MAX_COLUMNS).map(|cell| mark(cell, is_flagged)).collect();
        self.table = rows.iter().take(MAX_ROWS).map(cells).collect();
    }

    fn add_diff(&mut self, old: &str, new: &str, is_flagged: bool) {
        let end = if line_end(old) == line_end(new) { line_end(new) } else { "\n" };
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new);
        for group in diff.grouped_ops(3) {
            self.diff.extend((!self.diff.is_empty()).then(|| Line { class: "gap", number: None, text: "⋯".shown() }));
            self.diff.extend(group.iter().flat_map(|op| diff.iter_changes(op)).map(|change| {
                let class = match change.tag() {
                    ChangeTag::Equal => "",
                    ChangeTag::Delete => "removed",
                    ChangeTag::Insert => "added",
                };
                let text = mark(change.value().trim_end_matches(end), is_flagged);
                Line { class, number: change.new_index().map(|at| at + 1), text }
            }));
        }
        if self.diff.len() > MAX_LINES {
            self.diff.truncate(MAX_LINES);
            self.notes.push(format!("Only the first {MAX_LINES} lines of the changes are shown."));
        }
    }
}

/// Reads the start of a file: up to one byte more than can be shown, so that truncation can be detected.
async fn start_of(
    supervisor: &Arc<Supervisor>,
    caller: &Authorized<ReadReviewFile>,
    id: &Id,
    path: &str,
) -> Result<Vec<u8>> {
    let path = (!path.is_empty()).then(|| path.parse()).transpose()?;
    let mut content = pin!(supervisor.gate.reviews().read_file(caller, id, path).await?);
    let mut bytes = Vec::new();
    while bytes.len() <= MAX_TEXT_BYTES
        && let Some(data) = content.try_next().await?
    {
        bytes.extend(data);
    }
    bytes.truncate(MAX_TEXT_BYTES + 1);
    Ok(bytes)
}

/// The text's line ending. It is CRLF only if every line ends in CRLF, and no CR follows a backslash.
fn line_end(text: &str) -> &'static str {
    let crlf = text.matches("\r\n").count();
    let all = text.matches('\n').count();
    if crlf > 0 && crlf == all && !text.contains("\\\r") { "\r\n" } else { "\n" }
}

fn mark(line: &str, is_flagged: bool) -> Text {
    let mut text = Text::default();
    let mut rest = line;
    while let Some(at) = rest.find(MASK).filter(|_| is_flagged) {
        let after = rest[at..].trim_start_matches('*');
        text.push("", &rest[..at]);
        text.push("credential", &rest[at..rest.len() - after.len()]);
        rest = after;
    }
    text.push("", rest);
    text
}
