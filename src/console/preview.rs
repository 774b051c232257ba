//! Previews of a review's files: text, tables, raster images, and documents that a sandbox has converted.

use std::{borrow::Cow, pin::pin, sync::Arc};

use askama::Template;
use axum::{
    Extension,
    extract::{Path, Query, State},
};
use base64::prelude::*;
use bytes::Bytes;
use encoding_rs::UTF_8;
use futures::{Stream, TryStreamExt};
use serde::Deserialize;

use super::{
    listing::{Listing, line_end},
    page::{Answer, link, part},
    table::{Table, is_table},
    text::Show,
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    policy::masking::mask_for_review,
    resources::blocking,
    supervisor::{Authorized, Supervisor, rights::ReadReviewFile},
};

pub const MAX_TEXT_BYTES: usize = 128 << 10;
pub const MAX_IMAGE_BYTES: usize = 8 << 20;

/// Reads the files of one review, and of no later one.
pub struct Reader<'a> {
    pub supervisor: &'a Arc<Supervisor>,
    pub caller: Authorized<ReadReviewFile>,
    pub call: &'a Arc<ToolCall>,
}

#[derive(Default, Template)]
#[template(path = "preview.html")]
pub struct Preview {
    /// The URL of the whole file.
    source: String,
    /// The URLs of the image, or of a document's pages.
    images: Vec<String>,
    tables: Vec<Table>,
    text: Listing,
    /// The differences from the version that was last approved.
    diff: Listing,
    /// Notes for the reader, mainly about what the preview leaves out.
    notes: Vec<String>,
}

#[derive(Deserialize)]
pub struct Wanted {
    /// Absent for the call's stdin.
    pub path: Option<WorkspacePath>,
    /// That of the review whose page has the link.
    pub digest: Option<Digest>,
}

pub async fn fragment(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Wanted { path, digest }): Query<Wanted>,
) -> Answer {
    let caller = viewer.authorize()?;
    let call = &supervisor.gate.reviews().under_review(&caller, &id, digest).await?;
    let file = supervisor.gate.reviews().file(&caller, call, &path.unwrap_or_default()).await?;
    part(&Preview::of(&Reader { supervisor: &supervisor, caller, call }, Some(&file)).await)
}

impl Reader<'_> {
    /// The URL of one of the call's routes, for this review.
    pub fn link(&self, route: &str, parameter: (&str, &str)) -> String {
        let digest = self.digest().map(|digest| digest.to_string()).unwrap_or_default();
        link(&format!("/calls/{}/{route}", self.call.id), &[parameter, ("digest", &digest)])
    }

    /// The first `limit` bytes of a file, or of stdin, and one more if there is one.
    pub async fn start_of(&self, file: Option<&FileInfo>, limit: usize) -> Result<Vec<u8>> {
        let path = file.map(|file| file.path.parse()).transpose()?;
        let reviews = self.supervisor.gate.reviews();
        start_of(reviews.read_file(&self.caller, &self.call.id, path, self.digest()).await?, limit).await
    }

    fn digest(&self) -> Option<Digest> {
        self.call.review.as_ref().map(|review| review.digest)
    }
}

/// Keeps up to one byte more than `limit`. It reads on to the end, where a file is checked against its digest.
pub async fn start_of(content: impl Stream<Item = Result<Bytes>>, limit: usize) -> Result<Vec<u8>> {
    let mut content = pin!(content);
    let mut bytes = Vec::new();
    while let Some(data) = content.try_next().await? {
        bytes.extend(data.iter().take(limit + 1 - bytes.len()));
    }
    Ok(bytes)
}

pub fn image_type(file: &FileInfo) -> Option<&'static str> {
    raster_type(&file.path).filter(|_| file.size <= MAX_IMAGE_BYTES as u64)
}

impl Preview {
    /// Previews one of the call's files, or its stdin if `file` is `None`. An error becomes a note.
    pub async fn of(reader: &Reader<'_>, file: Option<&FileInfo>) -> Self {
        let source = reader.link("file", ("path", file.map_or("", |file| &file.path)));
        let mut preview = Self { source, ..Self::default() };
        let filled = match file.filter(|it| DocumentKind::of(&it.path).is_some() && !it.has(FileMark::Named)) {
            Some(file) => preview.add_document(reader, file).await,
            None => preview.add_content(reader, file).await,
        };
        preview.notes.extend(filled.err().map(|error| format!("It cannot be shown: {error}.")));
        preview
    }

    async fn add_document(&mut self, reader: &Reader<'_>, file: &FileInfo) -> Result<()> {
        let reviews = reader.supervisor.gate.reviews();
        let Document { pages, sheets, remarks } =
            reviews.read_document(&reader.caller, &reader.call.id, file.path.parse()?, reader.digest()).await?;
        self.notes = remarks;
        self.images =
            pages.iter().map(|png| format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))).collect();
        self.tables = sheets.into_iter().map(Table::from).collect();
        Ok(())
    }

    /// A file that a command names may be run, whatever its extension says. So it is shown as text if that can be done.
    async fn add_content(&mut self, reader: &Reader<'_>, file: Option<&FileInfo>) -> Result<()> {
        let Reader { supervisor, caller, call } = reader;
        let mut bytes = reader.start_of(file, MAX_TEXT_BYTES).await?;
        let is_cut = bytes.len() > MAX_TEXT_BYTES;
        if is_cut {
            bytes.truncate(whole_length(&bytes[..MAX_TEXT_BYTES]));
        }
        let may_be_run = call.published.is_empty();
        let text = decode(&bytes, may_be_run, &mut self.notes);
        let is_named = file.is_none_or(|file| file.has(FileMark::Named));
        let is_image = file.and_then(image_type).is_some() && looks_binary(&bytes);
        let is_garbled = text.matches(char::REPLACEMENT_CHARACTER).count() > bytes.len() / 3;
        let is_binary = has_nul_in_first_line(text.as_bytes()) || (is_garbled && !is_named);
        let warning = (is_named && (is_image || has_nul_in_first_line(&bytes))).then(|| COULD_BE_RUN.to_owned());
        if is_image || is_binary {
            self.notes.clear();
            match file.filter(|it| DocumentKind::of(&it.path).is_some()) {
                Some(document) => self.add_document(reader, document).await?,
                None if is_image => self.images = vec![self.source.clone()],
                None => self.notes.push(format!("It is not text. If it should be, {OTHER_ENCODING}")),
            }
            self.notes.extend(warning);
            return Ok(());
        }
        self.notes.extend(warning);

        let is_flagged = file.map_or(!call.credentials.is_empty(), |file| file.has(FileMark::Credential));
        self.text = Listing::of_text(&text, is_flagged);
        self.notes.extend((line_end(&text) != "\n").then(|| "Lines end in CRLF.".into()));
        self.notes.extend(self.text.hides_something().then(|| "It holds hidden characters, shown as escapes.".into()));
        if is_cut {
            self.notes.push(format!("Only the first {} are shown.", Size(MAX_TEXT_BYTES as u64)));
        } else if let Some(file) = file
            && let Some(old) = supervisor.gate.reviews().approved_version(caller, call, file).await
        {
            self.diff = Listing::of_changes(&decode(&old, may_be_run, &mut Vec::new()), &text, is_flagged);
        }
        if let Some(path) = file.map(|file| file.path.clone()).filter(|path| is_table(path)) {
            let text = text.into_owned();
            self.tables.extend(blocking(move || Table::of_text(&path, &text, is_flagged)).await?);
        }
        Ok(())
    }
}

const COULD_BE_RUN: &str = "If the command runs it, a shell can find commands in it that are not shown here.";
const OTHER_ENCODING: &str = "it is in an encoding that it does not name, such as Windows-1250, or UTF-16 with no byte \
    order mark. Download it, or have it saved as UTF-8.";

/// Reads UTF-8, or the encoding that a byte order mark names. To a shell that mark is part of the first line, so it is
/// not obeyed in a file that a shell could run.
pub fn decode<'a>(bytes: &'a [u8], may_be_run: bool, notes: &mut Vec<String>) -> Cow<'a, str> {
    let (text, encoding, has_errors) = match may_be_run && !has_nul_in_first_line(bytes) {
        true => (String::from_utf8_lossy(bytes), UTF_8, str::from_utf8(bytes).is_err()),
        false => UTF_8.decode(bytes),
    };
    if encoding != UTF_8 {
        notes.push(format!("It is in {}.", encoding.name()));
        // Only now can a credential in it be recognized.
        return mask_for_review(&text).into_owned().into();
    }
    notes
        .extend(has_errors.then(|| format!("Some bytes are not UTF-8, and are shown as �. Probably {OTHER_ENCODING}")));
    text
}

pub fn looks_binary(bytes: &[u8]) -> bool {
    let invalid = bytes.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty());
    has_nul_in_first_line(bytes) || invalid.count() > bytes.len() / 8
}

fn has_nul_in_first_line(bytes: &[u8]) -> bool {
    bytes.iter().take_while(|byte| **byte != b'\n').any(|byte| *byte == 0)
}
