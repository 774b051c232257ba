//! The stored forms of what has been written to workspaces.

use crate::model::*;

stored_struct!(WorkspaceHead, format 1 {
    revision: Digest,
    changes_by_processes: u64,
    position: u64,
    unsettled: Option<Write>,
});

stored_struct!(Write { temporary_name: String, paths: WritePaths });

stored_enum!(WritePaths in "snake_case" {
    Stage(paths: Vec<String>),
    Move { from: String, to: String },
    Remove(path: String),
});

stored_struct!(Entry, format 1 {
    number: u64,
    file: FileInfo,
    written_in: u64,
    written_digest: Option<Digest>,
});

stored_struct!(ReviewedWorkspace {
    revision: Digest,
    position: u64,
    approved_position: u64,
    first_position: u64,
    named_count: usize,
    named_entries: Vec<u64>,
    leading_count: usize,
});
