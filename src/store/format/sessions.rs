//! The stored forms of sessions, their profiles and their snapshots.

use std::{collections::BTreeMap, time::Duration};

use crate::model::*;

stored_struct!(SessionRecord, format 1, without node {
    id: Id,
    key: SessionKey,
    user: Name,
    agent: Name,
    profile: Name,
    image: String,
    writable_root: bool,
    #[serde(default = "super::forms::default_of::<Layout>")]
    layout: Layout,
    scope: Name,
    state: SessionState,
    generation: u32,
    last_reset: Option<Reset>,
    storage: Option<WorkspaceStorage>,
    created_at: Timestamp,
    last_used_at: Timestamp,
    last_command_at: Timestamp,
    #[serde(default)]
    approved_position: u64,
    erase_at: Option<Timestamp>,
    transferred_in: Budget,
    transferred_out: Budget,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lease: Option<Lease>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_paused: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    works_in_home: bool,
});

impl super::Stored for Labels {
    type Form = BTreeMap<String, String>;

    fn to_form(&self) -> Self::Form {
        BTreeMap::clone(self)
    }

    fn from_form(form: Self::Form) -> Self {
        Self(form.into())
    }
}

stored_struct!(Lease { duration: Duration, ends_at: Timestamp, pauses: bool, resumes_on_use: bool });

stored_struct!(Layout { working_dir: Option<String>, is_mounted: bool, user: Option<ImageUser> });

stored_struct!(ImageUser { name: String, uid: u32, gid: u32, home: String });

stored_struct!(SessionKey { org: Name, conversation: ConversationId });

stored_enum!(SessionState in "snake_case" { Live, Suspended, Retired });

stored_enum!(WorkspaceStorage in "snake_case" { Disk, Memory });

stored_struct!(Reset {
    cause: ResetCause,
    at: Timestamp,
    lost_files: Vec<String>,
    lost_file_count: usize,
});

stored_enum!(ResetCause in "snake_case" { Requested, Expired, Retired, Damaged, Restarted, NodeLost, Restored });

stored_struct!(Budget { used: u64, renews_at: Timestamp });

stored_struct!(ProfileSummary {
    name: Name,
    image: String,
    image_digest: String,
    limits: Limits,
    allow: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ask: Vec<String>,
    deny: Vec<String>,
    allow_private: Vec<String>,
    writable_root: bool,
    secrets: Vec<SecretSummary>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    working_dir: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<String>,
});

stored_struct!(Limits {
    #[serde(with = "humantime_serde")]
    command_timeout: Duration,
    #[serde(with = "humantime_serde")]
    max_command_timeout: Duration,
    memory: Size,
    cpus: f64,
    processes: u32,
    disk: Size,
    output: Size,
    file_size: Size,
    transfer_in: Size,
    transfer_out: Size,
    files_per_transfer: u32,
    connections: u32,
    #[serde(default = "usual_snapshots", skip_serializing_if = "is_usual_snapshots")]
    snapshots: u32,
});

fn usual_snapshots() -> u32 {
    8
}

fn is_usual_snapshots(count: &u32) -> bool {
    *count == usual_snapshots()
}

stored_struct!(Snapshot, format 1 {
    id: Id,
    name: Name,
    created_at: Timestamp,
    created_by: String,
    before_call: Option<Id>,
    size: u64,
    revision: Digest,
    image: String,
    layout: Layout,
    storage: WorkspaceStorage,
    was_idle: bool,
});

stored_struct!(SecretSummary {
    name: String,
    hosts: Vec<String>,
    header: String,
});
