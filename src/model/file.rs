//! Descriptions of workspace files.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Digest, Timestamp, WorkspacePath};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub path: String,
    /// The real name is not UTF-8, so `path` does not reach the file.
    pub lossy_path: bool,
    pub kind: FileKind,
    pub size: u64,
    /// Absent only in an upload that leaves the mode as it is.
    pub mode: Option<u32>,
    pub sha256: Option<Digest>,
    pub link_target: Option<String>,
    pub modified: Option<Timestamp>,
    pub marks: Vec<FileMark>,
    /// For a write: the path that `path` resolves to, if a link or `..` makes them differ.
    pub resolved_path: Option<String>,
    /// In an upload: if `path` is a link, its target is written.
    pub follows_link: bool,
    /// In an upload: the digest that the file at `path` must still have.
    pub replaces: Option<Digest>,
    pub listed: Option<Listed>,
}

/// What only a listing says of a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub uid: u32,
    pub gid: u32,
    /// What it leads to, if it is a link.
    pub target_kind: Option<FileKind>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
    #[default]
    Missing,
}

/// What a review says about a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileMark {
    Binding,
    Named,
    New,
    ChangedSinceStaging,
    ChangedSinceReview,
    Credential,
    Removed,
    BeingWritten,
    /// On the workspace's own folder: all that it holds came from a snapshot or from another session.
    Restored,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReadRequest {
    pub path: WorkspacePath,
    pub offset: u64,
    pub length: Option<u64>,
    /// Whether a folder is read with all that it holds.
    pub recursive: bool,
    /// Only these lines are read. The offset and the length then count within them.
    pub lines: Option<Lines>,
    /// The results of this search beneath `path` are read, in place of a file.
    pub search: Option<Search>,
}

/// Lines of a file, counted from 1. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lines {
    pub first: u64,
    pub last: Option<u64>,
}

/// An empty field matches everything.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Search {
    /// A regular expression for a line.
    pub pattern: String,
    /// A pattern for a path, as in .gitignore.
    pub glob: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListRequest {
    pub path: WorkspacePath,
    pub recursive: bool,
    pub page_size: usize,
    /// The last entry of the page before, relative to `path`.
    pub after: Vec<u8>,
    pub skips_tool_folders: bool,
    /// How many levels are listed, in place of `recursive`. Zero is the path itself.
    pub depth: Option<usize>,
    /// Whether the folder's changes are noted from now on, in place of a listing.
    pub watches: bool,
}

/// A change beneath a folder that is being watched.
#[derive(Clone, Debug, PartialEq)]
pub struct FileEvent {
    pub kind: FileEventKind,
    /// Relative to that folder.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileEventKind {
    Created,
    Written,
    Removed,
    MovedAway,
    Attributes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveRequest {
    pub path: WorkspacePath,
    pub destination: WorkspacePath,
    pub overwrite: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoveRequest {
    pub path: WorkspacePath,
    pub recursive: bool,
}

/// The files of an upload are in its call's record, so it has no arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct StageRequest;

/// The folders that tools fill, and that nobody wants to see first in a project.
pub const TOOL_FOLDERS: [&str; 6] = [".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"];

impl ListRequest {
    /// The first page of all that a folder holds.
    pub fn everything_in(path: &WorkspacePath, page_size: usize) -> Self {
        Self {
            path: path.clone(),
            recursive: true,
            page_size,
            after: Vec::new(),
            skips_tool_folders: false,
            depth: None,
            watches: false,
        }
    }
}

impl ReadRequest {
    /// The bytes that this request covers, of those that it selects: a whole file's, or those of its lines.
    pub fn range(&self, selected: &Range<u64>) -> Range<u64> {
        let start = selected.start.saturating_add(self.offset).min(selected.end);
        start..start.saturating_add(self.length.unwrap_or(u64::MAX)).min(selected.end)
    }
}

impl FileInfo {
    pub fn has(&self, mark: FileMark) -> bool {
        self.marks.contains(&mark)
    }

    /// The digest of a regular file's bytes, or of where a link points.
    pub fn own_digest(&self) -> Option<Digest> {
        self.link_target.as_ref().map(|target| Digest::of_value(&("link", target))).or(self.sha256)
    }

    /// Records `place` as the resolved path, if it differs from `path`.
    pub fn resolved_to(self, place: String) -> Self {
        Self { resolved_path: (place != self.path).then_some(place), ..self }
    }

    /// The fields of the file that an approval is bound to.
    pub fn content(&self) -> impl Serialize + PartialEq {
        (&self.path, self.kind, self.mode, self.sha256, &self.link_target)
    }
}

/// The media type for a file name, if it names a raster image format, which cannot hold scripts.
pub fn raster_type(path: &str) -> Option<&'static str> {
    let guess = mime_guess::from_path(path).first_raw();
    guess.filter(|kind| matches!(*kind, "image/png" | "image/jpeg" | "image/gif" | "image/webp"))
}

/// About how many bytes the descriptions of these files take in the database.
pub fn size_in_records<'a>(files: impl IntoIterator<Item = &'a FileInfo>) -> u64 {
    let size = |file: &FileInfo| 300 + file.path.len() + file.link_target.as_ref().map_or(0, String::len);
    files.into_iter().map(size).sum::<usize>() as u64
}
