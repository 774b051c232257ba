//! Tokens, and the roles that they carry.

use serde::{Deserialize, Serialize};

use super::{Id, Name, Timestamp};

/// Starts every token, so that the credential guard and other scanners know one.
pub const TOKEN_PREFIX: &str = "sbxd_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Runtime,
    Approver,
    Operator,
    Admin,
}

/// Everything about a token but its secret.
#[derive(Clone, Debug)]
pub struct Token {
    pub id: Id,
    pub principal: Name,
    pub role: Role,
    /// Absent for an admin.
    pub org: Option<Name>,
    /// Empty means all.
    pub agents: Vec<Name>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

/// Who a sign-in link, a browser's cookie or another node's request stands for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vouched {
    pub principal: String,
    /// It lasts no longer than this does.
    pub token: Option<Id>,
}
