//! Tokens, and the roles that they carry.

use serde::{Deserialize, Serialize};

use super::{ConversationId, Id, Name, Timestamp};

/// The prefix of every token, by which the credential guard and other scanners recognize one.
pub const TOKEN_PREFIX: &str = "sbxd_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Runtime,
    Approver,
    Operator,
    Admin,
    Delegator,
}

/// Everything about a token but its secret.
#[derive(Clone, Debug)]
pub struct Token {
    pub id: Id,
    pub principal: Name,
    pub role: Role,
    /// Absent for an admin.
    pub org: Option<Name>,
    /// The agents that the token is limited to. Empty means all.
    pub agents: Vec<Name>,
    /// The user, and the conversation, that an approver's token is limited to.
    pub user: Option<Name>,
    pub conversation: Option<ConversationId>,
    /// The delegator's token that made it. Revoking that revokes this one.
    pub made_by: Option<Id>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

/// The identity behind a sign-in link, a browser's cookie or a request that another node forwarded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vouched {
    pub principal: String,
    /// The token behind this identity, if any. The identity is valid only while the token is.
    pub token: Option<Id>,
}
