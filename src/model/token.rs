//! Tokens, and the roles that they carry.

use serde::{Deserialize, Serialize};

use super::{ConversationId, Id, Name, Timestamp};

/// The prefix of a token, by which the credential guard and other scanners recognize one.
pub const TOKEN_PREFIX: &str = "sbxd_";
/// The prefix of a token for programs that insist on the form of E2B's keys.
pub const E2B_TOKEN_PREFIX: &str = "e2b_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Runtime,
    Approver,
    Operator,
    Admin,
    Delegator,
    Session,
    Visitor,
}

impl Role {
    /// Whether a token of this role is made by a runtime, for one of its sessions.
    pub fn is_for_one_session(self) -> bool {
        matches!(self, Self::Session | Self::Visitor)
    }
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
    /// The user that an approver's token is limited to.
    pub user: Option<Name>,
    /// The conversation that it is limited to.
    pub conversation: Option<ConversationId>,
    /// The delegator's or the runtime's token that made it. Revoking that revokes this one.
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
