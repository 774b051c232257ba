//! One page of a call's files, and which of their previews start open.

use askama::Template;

use super::{
    page::link,
    preview::{Preview, Reader},
    table::is_table,
    text::{Amount, Show},
};
use crate::{
    model::*,
    supervisor::{Authorized, Supervisor, rights::GetToolCall},
};

const FILES_PER_PAGE: usize = 100;
/// The most previews that are open from the start.
const OPEN_FILES: usize = 3;
/// A preview reads its whole file, to check its digest. That of a larger file is fetched once the page is there.
const MAX_INLINE_BYTES: u64 = 4 << 20;
const SCRIPTS: [&str; 14] = ["awk", "bash", "go", "java", "js", "lua", "mjs", "php", "pl", "py", "r", "rb", "sh", "ts"];
const DATA: [&str; 7] = ["json", "jsonl", "log", "md", "parquet", "txt", "xml"];

#[derive(Template)]
#[template(path = "call_files.html")]
pub struct Files<'a> {
    call: &'a ToolCall,
    rows: Vec<Row>,
    first: usize,
}

struct Row {
    file: FileInfo,
    is_open: bool,
    /// Its preview, or else the URL of that, if it has one.
    preview: Option<Preview>,
    source: Option<String>,
}

impl<'a> Files<'a> {
    pub async fn page(
        supervisor: &Supervisor,
        caller: &Authorized<GetToolCall>,
        call: &'a ToolCall,
        reader: Option<&Reader<'_>>,
        asked: Option<usize>,
    ) -> Result<Self> {
        // The files that an earlier approval has covered begin a page of their own.
        let first = asked.unwrap_or(0);
        let leading_left = call.leading_file_count().checked_sub(first).filter(|&left| left > 0 || asked.is_none());
        let size = leading_left.map_or(FILES_PER_PAGE, |left| left.min(FILES_PER_PAGE));
        let mut files = supervisor.gate.reviews().page_of_files(caller, call, first, size).await?;
        let line = call.request.command().map(|command| command.program.line());
        if let Some(line) = &line {
            files.sort_by_cached_key(|file| place_in_review(file, line));
        }

        let mut rows = Vec::<Row>::new();
        for file in files {
            let mut row = Row { file, is_open: false, preview: None, source: None };
            let file = &row.file;
            if let Some(reader) = reader.filter(|_| file.kind == FileKind::File || file.sha256.is_some()) {
                let is_wanted = line.is_none() || file.has(FileMark::Named) || file.has(FileMark::ChangedSinceReview);
                row.is_open = is_wanted && rows.iter().filter(|row| row.is_open).count() < OPEN_FILES;
                match row.is_open && file.size <= MAX_INLINE_BYTES && DocumentKind::of(&file.path).is_none() {
                    true => row.preview = Some(Preview::of(reader, Some(file)).await),
                    false => row.source = Some(reader.link("preview", ("path", &file.path))),
                }
            }
            rows.push(row);
        }
        Ok(Self { call, rows, first })
    }

    /// How many files on later pages an earlier approval has already covered.
    fn earlier(&self) -> Option<usize> {
        Some(self.call.file_count - self.next()?.max(self.call.leading_file_count())).filter(|count| *count > 0)
    }

    fn next(&self) -> Option<usize> {
        Some(self.first.saturating_add(self.rows.len())).filter(|next| *next < self.call.file_count)
    }

    /// It names the review, so that the next page can tell if that has changed.
    fn link_to(&self, first: &usize) -> String {
        let digest = self.call.open_review().map(|review| review.digest.to_string()).unwrap_or_default();
        link(&format!("/calls/{}", self.call.id), &[("files", &first.to_string()), ("digest", &digest)])
    }
}

/// The files that a command names come first, in its own order: scripts, then what may be one, then plain data.
fn place_in_review(file: &FileInfo, line: &str) -> (u8, Option<usize>) {
    if !file.has(FileMark::Named) {
        return (3, None);
    }
    let path = file.path.to_ascii_lowercase();
    let ends_in = |extensions: &[&str]| path.rsplit_once('.').is_some_and(|(_, it)| extensions.contains(&it));
    let is_data = is_table(&path) || raster_type(&path).is_some() || DocumentKind::of(&path).is_some();
    let is_script = ends_in(&SCRIPTS) || file.mode.is_some_and(|mode| mode & 0o111 != 0);
    let rank = if is_script { 0 } else { 1 + u8::from(is_data || ends_in(&DATA)) };
    (rank, file.path.rsplit('/').next().and_then(|name| line.find(name)))
}

impl Row {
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
