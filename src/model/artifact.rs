//! Published files.

use super::{Digest, Error, Id, Name, SessionKey, Timestamp};

#[derive(Clone, Debug)]
pub struct Artifact {
    pub id: Id,
    pub path: String,
    pub size: u64,
    pub sha256: Digest,
    pub media_type: String,
    pub call_id: Id,
    pub created_at: Timestamp,
}

/// Whose an artifact is. It outlasts the session that it was taken from.
#[derive(Clone, Debug)]
pub struct Provenance {
    pub session_id: Id,
    pub key: SessionKey,
    pub user: Name,
    pub agent: Name,
}

/// One file of a publish.
#[derive(Clone, Debug)]
pub struct Publication {
    pub path: String,
    /// Which of the call's files is its frozen copy. Absent if none could be made.
    pub copy: Option<usize>,
    pub artifact: Option<Artifact>,
    pub error: Option<Error>,
}

impl Publication {
    pub fn awaits_release(&self) -> bool {
        self.copy.is_some() && self.artifact.is_none()
    }
}
