//! The audit log: who changed what, in a chain in which each entry covers the one before.

use std::{collections::BTreeMap, fmt::Display};

use super::{Digest, Name, Timestamp};

/// The principal of what the daemon does by itself. No token can have it.
pub const DAEMON: &str = "daemon:";
/// The action that records a pruning. Its entry names the last removed entry, so the chain stays verifiable.
pub const AUDIT_PRUNED: &str = "audit.pruned";

/// A change, to be stored in the same transaction as its entry.
#[derive(Clone, Debug)]
pub struct Change {
    /// The organization. Empty for a change that concerns the whole host.
    pub org: String,
    pub principal: String,
    pub action: String,
    pub subject: String,
    pub details: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct AuditEntry {
    pub sequence: i64,
    pub at: Timestamp,
    pub change: Change,
    pub previous: String,
    pub hash: String,
}

impl Change {
    pub fn new(org: Option<&Name>, principal: &str, action: &str, subject: impl Display) -> Self {
        Self {
            org: org.map(ToString::to_string).unwrap_or_default(),
            principal: principal.into(),
            action: action.into(),
            subject: subject.to_string(),
            details: BTreeMap::new(),
        }
    }

    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        self.details.insert(key.into(), value.to_string());
        self
    }
}

impl AuditEntry {
    /// The entry that follows the one with this sequence number and hash.
    pub fn after((sequence, previous): (i64, String), change: Change) -> Self {
        let entry = Self { sequence: sequence + 1, at: Timestamp::now(), change, previous, hash: String::new() };
        Self { hash: entry.due_hash(), ..entry }
    }

    pub fn due_hash(&self) -> String {
        let Change { org, principal, action, subject, details } = &self.change;
        Digest::of_value(&(self.sequence, self.at, org, principal, action, subject, details, &self.previous))
            .to_string()
    }

    pub fn head(&self) -> String {
        format!("{}:{}", self.sequence, self.hash)
    }
}
