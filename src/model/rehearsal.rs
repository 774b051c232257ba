//! Rehearsals: what a command did in a throwaway sandbox, before anyone decided on it.

use super::{CommandResult, Id, Outcome, Timestamp};

/// All of it is kept from the agent.
#[derive(Clone, Debug)]
pub struct Rehearsal {
    pub id: Id,
    pub state: RehearsalState,
    /// The approver who asked for it, or the daemon.
    pub asked_by: String,
    pub started_at: Timestamp,
    /// Why it is not complete.
    pub gaps: Vec<String>,
    /// Both are absent if the command did not start.
    pub outcome: Option<Outcome>,
    pub result: Option<CommandResult>,
    /// Every change or, where they are many, their sums by folder.
    pub changes: Vec<FileChange>,
    pub change_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum RehearsalState {
    Running,
    /// Approving keeps its changes and its output.
    Complete,
    /// Approving runs the command.
    Incomplete,
    /// It was cut off, or the workspace has changed since. It counts for nothing.
    Void,
}

#[derive(Clone, Debug)]
pub struct FileChange {
    pub kind: ChangeKind,
    pub path: String,
    /// The rest, in words: what it is, its old name, its new mode, or a folder's sums.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Changed,
    Removed,
    Renamed,
    /// Only its mode, owner or extended attributes differ.
    Mode,
    /// Only its modification time differs.
    Touched,
    /// The sum of many changes in a folder.
    Many,
}

/// What an approver can read of a rehearsal, besides its record.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum RehearsalPart {
    Stdout,
    Stderr,
    Diff,
}

impl Rehearsal {
    pub fn begin(asked_by: &str) -> Self {
        Self {
            id: Id::generate(),
            state: RehearsalState::Running,
            asked_by: asked_by.to_owned(),
            started_at: Timestamp::now(),
            gaps: Vec::new(),
            outcome: None,
            result: None,
            changes: Vec::new(),
            change_count: 0,
        }
    }

    /// Leaves only that it took place.
    pub fn void(&mut self) {
        let Self { id, started_at, .. } = self.clone();
        *self = Self { id, started_at, state: RehearsalState::Void, ..Self::begin(&self.asked_by) };
    }

    /// What approving the call now does, for an approver.
    pub fn notice(&self) -> String {
        match self.state {
            RehearsalState::Running => "It is being rehearsed. Approving now runs it for real.".into(),
            RehearsalState::Complete => "Approving keeps exactly this. The command does not run again.".into(),
            RehearsalState::Incomplete => format!("Approving runs it FOR REAL, since {}.", self.gaps.join(", and ")),
            RehearsalState::Void => "Its rehearsal no longer holds. Approving runs it FOR REAL.".into(),
        }
    }
}
