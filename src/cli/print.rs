//! Text for terminals. Whatever came from a user or a workload is escaped on its way through here.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    client::is_write_beside_process,
    model::{Size, Timestamp, escape},
    proto::ToolCall,
};

/// Unlike `println!`, a closed pipe is an error and no panic.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(value: &serde_json::Value) -> anyhow::Result<()> {
    line(format_args!("{value:#}"))
}

/// A word from sandboxd itself, apart from any command's output.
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
    if as_json { json(&super::json::list(items)) } else { line(columns(header, items.iter().map(row))) }
}

/// What a command has done: the message as JSON, or a sentence.
pub fn outcome(as_json: bool, message: &impl prost::Name, sentence: impl Display) -> anyhow::Result<()> {
    if as_json { json(&super::json::of(message)) } else { line(sentence) }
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

/// Draws only on a terminal, and only for a transfer that is long enough to need it.
pub fn progress(bytes: u64) -> ProgressBar {
    if bytes < 16 << 20 {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    ProgressBar::new(bytes).with_style(style.expect("a valid template")).with_finish(ProgressFinish::AndClear)
}
