//! Snapshots: copies of a whole workspace, which can be restored or forked.

use super::{ConversationId, Digest, Id, Layout, Name, Timestamp, WorkspaceStorage};

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub id: Id,
    pub name: Name,
    pub created_at: Timestamp,
    pub created_by: String,
    /// If an approver asked for it: the call that it was taken before.
    pub before_call: Option<Id>,
    /// The bytes that it counts for on the state disk.
    pub size: u64,
    pub revision: Digest,
    /// What the workspace depends on.
    pub image: String,
    pub layout: Layout,
    pub storage: WorkspaceStorage,
    /// Whether no process was running, so that none had a deleted file open.
    pub was_idle: bool,
}

/// Without a name, the snapshot gets a number.
#[derive(Clone, Debug, PartialEq)]
pub struct CreateSnapshotRequest(pub Option<Name>);

#[derive(Clone, Debug, PartialEq)]
pub struct ListSnapshotsRequest;

#[derive(Clone, Debug, PartialEq)]
pub struct RestoreSnapshotRequest(pub Name);

#[derive(Clone, Debug, PartialEq)]
pub struct DeleteSnapshotRequest(pub Name);

#[derive(Clone, Debug, PartialEq)]
pub struct ForkRequest {
    pub conversation: ConversationId,
    /// Without one, the workspace is copied as it is.
    pub snapshot: Option<Name>,
    /// The fork's user, if it is not its parent's.
    pub user: Option<Name>,
}
