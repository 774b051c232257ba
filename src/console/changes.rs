//! What has changed in a command's review since its approver last looked at it.

use askama::Template;

use super::{
    listing::Listing,
    preview::{MAX_TEXT_BYTES, Reader, decode, image_type, looks_binary},
    text::Show,
};
use crate::model::*;

/// The most files that get a diff.
const MAX_DIFFS: usize = 8;

#[derive(Template)]
#[template(path = "call_changes.html")]
pub struct Changes {
    files: Vec<Changed>,
    is_profile_changed: bool,
    /// Whether either review has files beyond its first page, which are not compared.
    is_partial: bool,
}

struct Changed {
    path: String,
    how: &'static str,
    diff: Option<Listing>,
}

impl Changes {
    /// This counts as a look.
    pub async fn since_last_look(reader: &Reader<'_>) -> Option<Self> {
        let Reader { supervisor, caller, call } = reader;
        let reviews = supervisor.gate.reviews();
        let earlier = reviews.note_look(caller, call).await?;
        // The files of any other call are its own, and cannot change.
        let is_command = call.request.command().is_some();
        let [before, after] = [&earlier, *call].map(|it| if is_command { &it.files[..] } else { &[] });
        let is_there = |file: &&FileInfo| file.kind != FileKind::Missing && !file.has(FileMark::Removed);

        let mut pairs = Vec::new();
        for old in before.iter().filter(is_there) {
            let new = reviews.file(caller, call, &old.path.parse().ok()?).await.ok().filter(|new| is_there(&new));
            if new.as_ref().is_none_or(|new| new.content() != old.content()) {
                pairs.push((Some(old), new));
            }
        }
        let is_new = |new: &&FileInfo| before.iter().filter(is_there).all(|old| old.path != new.path);
        pairs.extend(after.iter().filter(is_there).filter(is_new).map(|new| (None, Some(new.clone()))));

        let mut files = Vec::new();
        for (old, new) in pairs {
            let how = match (old, &new) {
                (None, _) => "added",
                (_, None) => "removed",
                (Some(old), Some(new)) if old.sha256 == new.sha256 && old.mode != new.mode => "new mode",
                _ => "changed",
            };
            let diff = if files.len() < MAX_DIFFS { diff_of(reader, old, new.as_ref()).await } else { None };
            files.push(Changed { path: old.or(new.as_ref())?.path.clone(), how, diff });
        }
        Some(Self {
            files,
            is_profile_changed: earlier.review.as_ref()?.profile != call.review.as_ref()?.profile,
            is_partial: before.len() < earlier.file_count || after.len() < call.file_count,
        })
    }
}

/// A file that is not there counts as empty. `None` means that a version is too large, is a picture or a document, or was not kept.
async fn diff_of(reader: &Reader<'_>, old: Option<&FileInfo>, new: Option<&FileInfo>) -> Option<Listing> {
    let Reader { supervisor, caller, call } = reader;
    let before = match old {
        Some(old) => supervisor.gate.reviews().shown_version(caller, call, old).await?,
        None => Vec::new(),
    };
    let after = match new {
        Some(new) if new.size > MAX_TEXT_BYTES as u64 => return None,
        Some(new) => reader.start_of(Some(new), MAX_TEXT_BYTES).await.ok()?,
        None => Vec::new(),
    };
    let is_document = |file: &FileInfo| image_type(file).is_some() || DocumentKind::of(&file.path).is_some();
    if old.or(new).is_some_and(is_document) && looks_binary(if new.is_some() { &after } else { &before }) {
        return None;
    }
    let [before, after] = [&before, &after].map(|bytes| decode(bytes, true, &mut Vec::new()));
    Some(Listing::of_changes(&before, &after, old.iter().chain(&new).any(|file| file.has(FileMark::Credential))))
}
