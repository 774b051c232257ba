//! What the network refused, and why.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub host: String,
    /// Zero for a DNS query.
    pub port: u16,
    pub reason: DenialReason,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DenialReason {
    NotAllowed,
    Denied,
    PrivateAddress,
    SniMismatch,
    HostMismatch,
    Malformed,
    TooManyConnections,
}
