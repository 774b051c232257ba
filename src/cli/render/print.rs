//! Text for terminals. Whatever came from a user or a workload is escaped on its way through here.

use std::{
    fmt::{Arguments, Display},
    io::{self, Write},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    client::{Observer, is_write_beside_process, json as to_json},
    model::{Size, Timestamp, escape},
    proto::{Artifact, File, ToolCall},
};

/// Prints a line. Unlike `println!`, it returns an error on a closed pipe, and does not panic.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(value: &serde_json::Value) -> anyhow::Result<()> {
    line(format_args!("{value:#}"))
}

/// Prints a message from sandboxd itself on stderr, with a prefix that tells it from a command's output.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "sandboxd: {text}");
}

pub fn waiting(call: &ToolCall) {
    note(format_args!("{} waits for approval: sandboxd calls approve {}", call.function, call.id));
    if is_write_beside_process(call) {
        note("an earlier command is still running; a write needs approval while an approved one is");
    }
}

pub fn escape_lines(text: &str) -> String {
    text.split('\n').map(escape).collect::<Vec<_>>().join("\n")
}

/// Columns with no borders. An empty header is left out.
pub fn columns<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    if header.iter().any(|name| !name.is_empty()) {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A listing, as a table or as a JSON array.
pub fn listing<M: prost::Name, const N: usize>(
    as_json: bool,
    items: &[M],
    header: [&str; N],
    row: impl Fn(&M) -> [String; N],
) -> anyhow::Result<()> {
    if as_json { json(&to_json::list(items)) } else { line(columns(header, items.iter().map(row))) }
}

/// Prints a command's result: the message as JSON, or else the sentence.
pub fn outcome(as_json: bool, message: &impl prost::Name, sentence: impl Display) -> anyhow::Result<()> {
    if as_json { json(&to_json::of(message)) } else { line(sentence) }
}

/// Says which files have been moved to or from a workspace.
pub fn transferred(as_json: bool, verb: &str, files: &[File]) -> anyhow::Result<()> {
    let size = size(files.iter().map(|file| file.size).sum());
    match files {
        _ if as_json => json(&to_json::list(files)),
        [only] => line(format_args!("{verb} {} ({size}) {}", escape(&only.path), only.sha256)),
        _ => line(format_args!("{verb} {} files and folders ({size})", files.len())),
    }
}

pub fn artifacts(as_json: bool, artifacts: &[Artifact]) -> anyhow::Result<()> {
    listing(as_json, artifacts, ["ID", "PUBLISHED", "SIZE", "TYPE", "SHA-256", "PATH"], |it| {
        let Artifact { id, create_time, size, media_type, sha256, path, .. } = it.clone();
        [id, time(create_time), self::size(size), media_type, sha256, path]
    })
}

pub fn time(at: Option<prost_types::Timestamp>) -> String {
    at.map(|at| Timestamp::from_parts(at.seconds, at.nanos.into()).to_string()).unwrap_or_default()
}

pub fn span(span: Option<prost_types::Duration>) -> Duration {
    span.and_then(|span| span.try_into().ok()).unwrap_or_default()
}

pub fn size(bytes: u64) -> String {
    Size(bytes).to_string()
}

/// Shows what a client tells its user, on stderr.
pub struct Terminal;

impl Observer for Terminal {
    fn note(&self, text: Arguments) {
        note(text);
    }

    fn waiting(&self, call: &ToolCall) {
        waiting(call);
    }

    /// Draws only on a terminal, and only for a transfer that is long enough to need it.
    fn progress(&self, bytes: u64) -> ProgressBar {
        if bytes < 16 << 20 {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        ProgressBar::new(bytes).with_style(style.expect("a valid template")).with_finish(ProgressFinish::AndClear)
    }
}
