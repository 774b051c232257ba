//! What an agent reports about itself, and whether that has changed since its review.

use serde::{Deserialize, Serialize};

use super::{Digest, Name, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentReport {
    pub owner: String,
    pub purpose: String,
    pub prompt_digest: String,
}

#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub org: Name,
    pub name: Name,
    pub reviewed: Option<AgentReport>,
    pub reported: Option<AgentReport>,
    /// Whether the report has changed since the review. It stays set if the report changes back, since the agent has
    /// run in the changed form meanwhile.
    pub drifted: bool,
    pub last_review: Option<(String, Timestamp)>,
}

impl Agent {
    pub fn digest(&self) -> Digest {
        Digest::of_value(&(&self.org, &self.name, &self.reported))
    }
}
