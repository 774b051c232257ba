//! Network denials, requests for hosts, secrets' placeholders, and port forwarding.

#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub host: String,
    /// Zero for a DNS query.
    pub port: u16,
    pub reason: DenialReason,
    pub count: u32,
    /// The host to ask for, if an approver could open this destination.
    pub ask: Option<String>,
    /// Whether it may be another command's, since the socket's owner could not be told.
    pub is_uncertain: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostRequest {
    /// A rule for one host or a preset, in its normal form.
    pub host: String,
    pub reason: String,
}

/// The denials of one destination, over many calls.
pub struct DeniedHost {
    pub host: String,
    pub port: i64,
    pub reason: String,
    pub attempts: i64,
    pub calls: i64,
    pub last_call: String,
    pub last_at: super::Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum DenialReason {
    NotAllowed,
    Denied,
    PrivateAddress,
    SniMismatch,
    HostMismatch,
    Malformed,
    TooManyConnections,
    UntrustedServer,
}

/// The prefix of the placeholder that a workspace sees instead of a secret.
pub const PLACEHOLDER_PREFIX: &str = "sandboxd-placeholder-";

/// Everything about a secret but its value.
#[derive(Clone, Debug, PartialEq)]
pub struct SecretSummary {
    pub name: String,
    pub hosts: Vec<String>,
    pub header: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForwardRequest {
    pub port: u16,
    pub duration: Option<std::time::Duration>,
    /// It is for a preview link, and not for its caller's own connections.
    pub is_for_link: bool,
}
