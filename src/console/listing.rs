//! Untrusted text as numbered lines, or as the lines of a diff.

use std::time::Duration;

use askama::Template;
use similar::{ChangeTag, TextDiff};

use super::text::{Show, Text};

const MAX_LINES: usize = 4000;
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);
/// The run of asterisks that marks a masked credential, or a part of one, in a file's content.
const MASK: &str = "********";

#[derive(Default, Template)]
#[template(path = "listing.html")]
pub struct Listing {
    pub lines: Vec<Line>,
    is_cut: bool,
}

pub struct Line {
    class: &'static str,
    number: Option<usize>,
    text: Text,
}

impl Listing {
    /// `is_flagged` says that the text may hold masked credentials.
    pub fn of_text(text: &str, is_flagged: bool) -> Self {
        let numbered = text.split_terminator(line_end(text)).zip(1..);
        numbered.map(|(line, at)| Line { class: "", number: Some(at), text: mark(line, is_flagged) }).collect()
    }

    pub fn of_changes(old: &str, new: &str, is_flagged: bool) -> Self {
        let end = if line_end(old) == line_end(new) { line_end(new) } else { "\n" };
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new);
        let mut lines = Vec::new();
        for group in diff.grouped_ops(3) {
            lines.extend((!lines.is_empty()).then(|| Line { class: "gap", number: None, text: "⋯".shown() }));
            lines.extend(group.iter().flat_map(|op| diff.iter_changes(op)).map(|change| {
                let class = match change.tag() {
                    ChangeTag::Equal => "",
                    ChangeTag::Delete => "removed",
                    ChangeTag::Insert => "added",
                };
                let text = mark(change.value().trim_end_matches(end), is_flagged);
                Line { class, number: change.new_index().map(|at| at + 1), text }
            }));
        }
        lines.into_iter().collect()
    }

    /// A rehearsal's diff, in which a line that starts with a word names a file.
    pub fn of_patch(patch: &str) -> Self {
        let line = |line: &str| {
            let (class, text) = match line.split_at_checked(1) {
                Some(("+", text)) => ("added", text),
                Some(("-", text)) => ("removed", text),
                Some((" ", text)) => ("", text),
                Some(("@" | "\\" | "[", _)) => ("gap", line),
                _ => ("title", line),
            };
            Line { class, number: None, text: mark(text, true) }
        };
        patch.split_terminator('\n').map(line).collect()
    }

    pub fn hides_something(&self) -> bool {
        self.lines.iter().any(|line| line.text.hides_something())
    }
}

impl FromIterator<Line> for Listing {
    fn from_iter<T: IntoIterator<Item = Line>>(lines: T) -> Self {
        let mut lines = lines.into_iter();
        Self { lines: lines.by_ref().take(MAX_LINES).collect(), is_cut: lines.next().is_some() }
    }
}

/// The text's line ending. It is CRLF only if every line ends in CRLF, and no CR follows a backslash.
pub fn line_end(text: &str) -> &'static str {
    let crlf = text.matches("\r\n").count();
    let all = text.matches('\n').count();
    if crlf > 0 && crlf == all && !text.contains("\\\r") { "\r\n" } else { "\n" }
}

/// Has the masks in a text stand out.
pub fn mark(line: &str, is_flagged: bool) -> Text {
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
