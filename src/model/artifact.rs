//! Published files.

use std::time::Duration;

use super::*;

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

/// The owner of an artifact. This record outlasts the session that published it.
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
    /// The index of this file's frozen copy among the call's files. Absent if no copy could be made.
    pub copy: Option<usize>,
    pub artifact: Option<Artifact>,
    pub error: Option<Error>,
}

/// The files and folders to publish.
#[derive(Clone, Debug, PartialEq)]
pub struct PublishRequest(pub Vec<WorkspacePath>);

#[derive(Clone, Debug, PartialEq)]
pub struct ListArtifactsRequest(pub Page);

#[derive(Clone, Debug, PartialEq)]
pub struct ReadArtifactRequest(pub Id);

impl Publication {
    pub fn awaits_release(&self) -> bool {
        self.copy.is_some() && self.artifact.is_none()
    }
}

impl Error {
    /// The error of a publish in which some files have failed.
    pub fn partial_publish(published: &[Publication]) -> Self {
        let failed: Vec<_> = published.iter().filter_map(|it| Some((&it.path, it.error.as_ref()?))).collect();
        let causes: Vec<_> =
            failed.iter().take(5).map(|(path, error)| format!("{path}: {} ({error})", error.reason)).collect();
        let total = published.len();
        let done = total - failed.len();
        let error = Reason::PartialPublish
            .because(format_args!("{done} of {total} files are published; {}", causes.join("; ")));

        // A retry helps only while some copy can still be released.
        let waits = published.iter().filter(|it| it.awaits_release()).map(|it| it.error.as_ref()?.retry_after);
        let retry_after = waits.map(|wait| wait.unwrap_or(Duration::from_secs(1))).min();
        Self { retry_after, ..error.after_start().with("failed_count", failed.len()) }
    }
}
