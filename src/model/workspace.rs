//! The record of what has been written to a workspace through the API, which is what a command's review binds.

use std::fmt;

use super::{Digest, FileInfo, FileMark, Id, SessionRecord, ToolCall};

/// The start of a file's temporary name.
pub const STAGING_PREFIX: &str = ".staging-";

/// One generation of a session's files.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkspaceId {
    pub session: Id,
    pub generation: u32,
}

/// The current state of a workspace's record.
#[derive(Clone, Debug)]
pub struct WorkspaceHead {
    /// A hash chain over every write through the API. It never returns to an earlier value.
    pub revision: Digest,
    /// How often a process has been found to have changed a file that reviews bind.
    pub changes_by_processes: u64,
    /// A counter that rises with every change to the entries. No entry has a higher number.
    pub position: u64,
    /// A write that has begun, and whose result is not recorded yet.
    pub unsettled: Option<Write>,
}

/// What a write through the API may touch. Its paths are as the sandbox resolved them.
#[derive(Clone, Debug)]
pub struct Write {
    /// The temporary name that a file has before it is renamed into place.
    pub temporary_name: String,
    pub paths: WritePaths,
}

#[derive(Clone, Debug)]
pub enum WritePaths {
    Stage(Vec<String>),
    Move { from: String, to: String },
    Remove(String),
}

/// One version of a staged file, or a removal. It is stored once, and never changes.
#[derive(Clone, Debug)]
pub struct Entry {
    pub number: u64,
    pub file: FileInfo,
    /// The number of the entry whose write staged the file. It is below `number` if a process has
    /// changed the file since.
    pub written_in: u64,
    /// The file's [`FileInfo::own_digest`] as of that write.
    pub written_digest: Option<Digest>,
}

/// The entries that a command's review refers to. The call's files are those that the command names, and then the other
/// entries that were current at `position`, newest first.
#[derive(Clone, Debug)]
pub struct ReviewedWorkspace {
    pub revision: Digest,
    pub position: u64,
    /// The position when the last approved command started.
    pub approved_position: u64,
    /// The position of this call's first review.
    pub first_position: u64,
    pub named_count: usize,
    /// The numbers of the entries whose files the command names.
    pub named_entries: Vec<u64>,
    /// How many files need attention: the named ones, and those written or changed since `approved_position`.
    pub leading_count: usize,
}

impl WorkspaceId {
    pub fn of_session(session: &SessionRecord) -> Self {
        Self { session: session.id.clone(), generation: session.generation }
    }

    pub fn of_call(call: &ToolCall) -> Self {
        Self { session: call.session_id.clone(), generation: call.generation }
    }

    /// The workspace's revision before any write.
    pub fn first_revision(&self) -> Digest {
        Digest::of(self.to_string().as_bytes())
    }
}

impl fmt::Display for WorkspaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.session, self.generation)
    }
}

impl WorkspaceHead {
    pub fn new(id: &WorkspaceId) -> Self {
        Self { revision: id.first_revision(), changes_by_processes: 0, position: 0, unsettled: None }
    }
}

impl Entry {
    pub fn is_removal(&self) -> bool {
        self.file.has(FileMark::Removed)
    }
}

impl ReviewedWorkspace {
    /// An entry's file, with the marks that it has in this review.
    pub fn show(&self, entry: &Entry) -> FileInfo {
        let is_being_written = entry.file.has(FileMark::BeingWritten);
        let marks = [
            (FileMark::Binding, !entry.is_removal() && !is_being_written),
            (FileMark::Named, self.named_entries.contains(&entry.number)),
            (FileMark::New, entry.written_in > self.approved_position),
            (FileMark::Removed, entry.is_removal()),
            (FileMark::Restored, entry.file.has(FileMark::Restored) && entry.written_in > self.approved_position),
            (FileMark::Credential, entry.file.has(FileMark::Credential)),
            (FileMark::ChangedSinceStaging, is_being_written || entry.file.own_digest() != entry.written_digest),
            (FileMark::ChangedSinceReview, entry.number > self.first_position),
            (FileMark::BeingWritten, is_being_written),
        ];
        let marks = marks.into_iter().filter_map(|(mark, applies)| applies.then_some(mark)).collect();
        FileInfo { marks, ..entry.file.clone() }
    }
}
