//! The stored forms of tokens, grants, links, agents, accepted tools, images and nodes.

use std::collections::BTreeMap;

use crate::model::*;

// In format 2, a token may be limited to a user, which an older daemon would overlook.
stored_struct!(Token, format 2 {
    id: Id,
    principal: Name,
    role: Role,
    org: Option<Name>,
    agents: Vec<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    conversation: Option<ConversationId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made_by: Option<Id>,
    created_at: Timestamp,
    expires_at: Timestamp,
    revoked_at: Option<Timestamp>,
});

stored_enum!(Role in "snake_case" { Runtime, Approver, Operator, Admin, Delegator, Session, Visitor });

stored_struct!(Grant, format 1 {
    id: Id,
    holder: Provenance,
    generation: u32,
    scope: Scope,
    commands: Vec<Id>,
    call_id: Id,
    giver: String,
    giver_user: Option<Name>,
    giver_token: Option<Id>,
    created_at: Timestamp,
    expires_at: Timestamp,
});

stored_enum!(Scope in "snake_case" { Prefix(words: Vec<String>), Commands, Edits, Host(rule: String) });

stored_struct!(WebLink, format 1, without uses {
    id: Id,
    holder: Provenance,
    call_id: Id,
    target: LinkTarget,
    maker: Vouched,
    created_at: Timestamp,
    expires_at: Timestamp,
});

stored_enum!(LinkTarget in "snake_case" { Artifact(id: Id), Port(number: u16) });

stored_struct!(Vouched, format 1 {
    principal: String,
    token: Option<Id>,
});

stored_struct!(Agent, format 1 {
    org: Name,
    name: Name,
    reviewed: Option<AgentReport>,
    reported: Option<AgentReport>,
    drifted: bool,
    last_review: Option<(String, Timestamp)>,
});

stored_struct!(AgentReport { owner: String, purpose: String, prompt_digest: String });

stored_struct!(Acceptance, format 1 {
    org: Name,
    function: FunctionName,
    digest: Digest,
    effect: Effect,
    principal: String,
    at: Timestamp,
    lapsed: bool,
});

stored_enum!(Effect in "snake_case" { Read, Draft, Create, Update, Execute, Send, Delete, Privileged });

stored_struct!(ImageRecord, format 1 {
    name: String,
    digest: String,
    state: ImageState,
    source: String,
    size: u64,
    file_count: u64,
    env: BTreeMap<String, String>,
    #[serde(default)]
    working_dir: Option<String>,
    #[serde(default)]
    user: Option<ImageUser>,
    imported_at: Timestamp,
    approved_at: Option<Timestamp>,
});

stored_enum!(ImageState in "snake_case" { Unapproved, Approved, Retired });

stored_struct!(Node, format 1 {
    id: String,
    host: String,
    address: String,
    certificate: String,
    version: String,
    config: Digest,
    images: Vec<String>,
    live_sessions: usize,
    has_room: bool,
    state: NodeState,
});

stored_enum!(NodeState in "snake_case" { Serving, Draining, Away, Silent, Lost });
