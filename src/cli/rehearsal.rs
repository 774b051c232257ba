//! A rehearsal as an approver reads it: how the command ended, what it changed and what it printed.

use std::time::Duration;

use anyhow::Result;
use humantime::format_duration;
use serde_json::Value;

use super::render::{
    print::{columns, size, span},
    report::{self, Sheet},
};
use crate::{
    client::{Client, json},
    proto::*,
};

const PARTS: [(RehearsalPart, &str); 3] =
    [(RehearsalPart::Diff, "Diff"), (RehearsalPart::Stdout, "Output"), (RehearsalPart::Stderr, "Errors")];
/// The most of one part that is fetched.
const MAX_BYTES: usize = 64 << 20;
/// How much of each part a review shows by itself.
const FIRST_LINES: usize = 20;
const FIRST_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Start,
    Whole,
}

/// Whether the call's rehearsal has output and a diff that can be read now.
pub fn is_readable(call: &ToolCall) -> bool {
    call.state() == CallState::Pending && call.rehearsal.as_ref().is_some_and(|it| it.result.is_some())
}

/// Empty unless the command has run in a rehearsal.
pub async fn describe(client: &Client, call: &ToolCall, extent: Extent) -> Result<String> {
    let mut sheet = Sheet::default();
    let Some(rehearsal @ Rehearsal { result: Some(result), .. }) = &call.rehearsal else { return Ok(String::new()) };
    let took = Duration::from_millis(span(result.wall_time).as_millis().max(1) as u64);
    let ending = report::ending(rehearsal.outcome(), Some(result));
    sheet.add("Rehearsal", format!("{ending} after {}", format_duration(took)));
    let ran_into = CommandResult { changes: None, ..result.clone() };
    report::remarks(&ran_into).iter().for_each(|remark| sheet.add("  note", remark));

    let row = |it: &FileChange| [json::word("ChangeKind", it.kind), it.path.clone(), it.detail.clone()];
    match rehearsal.changes.is_empty() {
        true => sheet.add("Changes", "none"),
        false => sheet.add_lines("Changes", &columns([""; 3], rehearsal.changes.iter().map(row))),
    }
    if is_readable(call) {
        for (part, label) in PARTS {
            let (text, left_out) = read(client, call, part, extent).await?;
            sheet.add_lines(label, text.strip_suffix('\n').unwrap_or(&text));
            if left_out > 0 {
                sheet.add("", format!("{} more are not shown; `calls rehearse` prints up to 64 MiB", size(left_out)));
            }
        }
        sheet.add("Effect", &rehearsal.notice);
    }
    Ok(sheet.text())
}

/// The call, with its rehearsal's output and diff as text.
pub async fn as_json(client: &Client, call: &ToolCall) -> Result<Value> {
    let mut whole = json::of(&client.whole(call.clone()).await?);
    for (part, _) in PARTS.into_iter().filter(|_| is_readable(call)) {
        whole["rehearsal"][json::word("RehearsalPart", part.into())] =
            read(client, call, part, Extent::Whole).await?.0.into();
    }
    Ok(whole)
}

/// Returns the text, and how many bytes come after it.
async fn read(client: &Client, call: &ToolCall, part: RehearsalPart, extent: Extent) -> Result<(String, u64)> {
    let (lines, bytes) = if extent == Extent::Start { (FIRST_LINES, FIRST_BYTES) } else { (usize::MAX, MAX_BYTES) };
    let request = ReadReviewFileRequest { id: call.id.clone(), rehearsal_part: part.into(), ..Default::default() };
    let (data, size) = client.read_for_review(request, 0, bytes).await?;
    let length = data.split_inclusive(|byte| *byte == b'\n').take(lines).map(<[u8]>::len).sum();
    Ok((String::from_utf8_lossy(&data[..length]).into_owned(), size - length as u64))
}
