//! The one error type that callers see: a stable reason, what happened, and what to do about it.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use super::shorten;

/// The names of the two limits on the state disk.
pub const MIN_FREE: &str = "min_free";
pub const SIZE_PER_ORG: &str = "size_per_org";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// Whether the function may have had an effect.
    pub started: bool,
    pub retry_after: Option<Duration>,
    pub details: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    InvalidArgument,
    Unauthenticated,
    PermissionDenied,
    UnknownRpc,
    NotFound,
    AgentNotAllowed,
    ImageNotApproved,
    SessionNotFound,
    SessionMismatch,
    SessionRetired,
    SessionPaused,
    ConversationDeleted,
    WorkspaceReset,
    CallNotFound,
    RequestIdReused,
    FunctionDisabled,
    CredentialDetected,
    Rejected,
    ApprovalExpired,
    ReviewChanged,
    AlreadyDecided,
    Cancelled,
    Interrupted,
    CommandNotFound,
    CommandEnded,
    PortClosed,
    FileExists,
    ConcurrencyLimit,
    TransferLimit,
    DiskLimit,
    FileNotFound,
    FileAccessDenied,
    FileChanged,
    IsADirectory,
    NotADirectory,
    NotARegularFile,
    PartialPublish,
    ToolFailed,
    AuditBroken,
    Draining,
    ProviderError,
}

/// How a failed request may be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Retry {
    SameId,
    NewId,
    Never,
}

impl Reason {
    pub fn because(self, message: impl Display) -> Error {
        // An error travels in an HTTP/2 trailer, and clients drop those above 8 KiB.
        let message = shorten(&message.to_string(), 1024).into_owned();
        Error { reason: self, message, started: false, retry_after: None, details: BTreeMap::new() }
    }

    /// Whether the same request can succeed later, with no change of policy.
    pub fn recoverable(self) -> bool {
        use Reason::*;
        matches!(self, WorkspaceReset | ProviderError | PartialPublish | ConcurrencyLimit | Interrupted | Draining)
    }

    /// One sentence on what to do next.
    fn advice(self) -> &'static str {
        match self {
            Self::InvalidArgument => "Correct the request.",
            Self::Unauthenticated => "Send a valid token, or use the Unix socket as root or as the daemon's user.",
            Self::PermissionDenied => "Use a token with the right role.",
            Self::UnknownRpc => "Upgrade the daemon, or check the name.",
            Self::NotFound => "Check the name or id against a listing.",
            Self::AgentNotAllowed => "Ask an operator to list it in the configuration.",
            Self::ImageNotApproved => "Ask an admin to import and approve an image for the profile.",
            Self::CredentialDetected => {
                "Take the credential out, and ask an operator to bind a secret to the host instead."
            }
            Self::PartialPublish => "Mend what each file's error names, then send it again as `retry` says.",
            Self::ToolFailed => "Follow the tool's own message, and check what it had done before calling it again.",
            Self::AuditBroken => "Compare the database with an export or a backup.",
            Self::Draining => "Retry once the daemon is back in service.",
            Self::SessionNotFound => "Open the session first.",
            Self::SessionMismatch => "Use another conversation id, or the identity that opened this one.",
            Self::SessionRetired => "List the conversation in a Reconcile to restore it.",
            Self::SessionPaused => "Resume it with UpdateSession.",
            Self::ConversationDeleted => "Use a new conversation id.",
            Self::WorkspaceReset => "Stage the files that are missing, then retry with the new generation.",
            Self::CallNotFound => "Check the id; records are kept for a limited time.",
            Self::RequestIdReused => "Use a new request id for a new request.",
            Self::FunctionDisabled => "Do without it, or ask an operator to change the policy.",
            Self::Rejected => "Do not repeat it unchanged; follow the approver's reason.",
            Self::ApprovalExpired => "Ask again when an approver is at hand.",
            Self::ReviewChanged => "Read the review again, and let nothing change the staged files while it waits.",
            Self::AlreadyDecided => "Read the call to see how it was decided.",
            Self::Cancelled => "Send it again if it is still wanted.",
            Self::Interrupted => "Check what it had done before sending it again.",
            Self::CommandNotFound => "Check the program's name, and that it is installed and executable.",
            Self::CommandEnded => "Read the call to see how it ended.",
            Self::PortClosed => "Start a server on that port of the sandbox's loopback, with a long timeout.",
            Self::FileExists => "Choose another destination, or set `overwrite`.",
            Self::ConcurrencyLimit => "Retry when other work has finished.",
            Self::TransferLimit => "Transfer less, or ask an operator to raise the limit.",
            Self::DiskLimit => "Remove files from the workspace, then send it again.",
            Self::FileNotFound => {
                "Check the path; a relative one starts at the working directory, by default /workspace."
            }
            Self::FileAccessDenied => "Use a path under /workspace, /home/sandbox or /tmp, and check its mode.",
            Self::FileChanged => "Read it again under a new request id.",
            Self::IsADirectory => "Name a file in it, or list it.",
            Self::NotADirectory => "Check each part of the path.",
            Self::NotARegularFile => "Only regular files can be transferred; use a command to read others.",
            Self::ProviderError => "The host failed, not the request: retry, and tell an operator if it persists.",
        }
    }
}

impl Error {
    pub fn invalid(message: impl Display) -> Self {
        Reason::InvalidArgument.because(message)
    }

    /// A failure of the host. `{:#}` prints the whole chain of causes. Only the log gets the paths in it.
    pub fn provider(cause: impl Display) -> Self {
        let cause = format!("{cause:#}");
        let message = without_paths(&cause);
        if message != cause {
            tracing::warn!(cause, "the host failed");
        }
        Self::transient(message)
    }

    /// Like `provider`, for a message that may name paths, since they are a sandbox's or another server's.
    pub fn transient(message: impl Display) -> Self {
        Reason::ProviderError.because(message).retry_after(Duration::from_secs(1))
    }

    /// The error for hitting a limit. `limit` is its name in the configuration.
    pub fn limit(reason: Reason, limit: &str, message: impl Display) -> Self {
        reason.because(format_args!("{message} ({limit})")).with("limit", limit)
    }

    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        self.details.insert(key.to_owned(), value.to_string());
        self
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub fn after_start(self) -> Self {
        Self { started: true, ..self }
    }

    /// Whether the state disk had no room, by the host's floor or by the organization's limit.
    pub fn is_about_storage(&self) -> bool {
        self.details.get("limit").is_some_and(|limit| limit == MIN_FREE || limit == SIZE_PER_ORG)
    }

    pub fn recoverable(&self) -> bool {
        self.reason.recoverable() || self.retry_after.is_some()
    }

    pub fn advice(&self) -> &'static str {
        match self.reason {
            Reason::ProviderError if self.started => "It may have had its effect: check that before sending it again.",
            Reason::DiskLimit if self.details.get("limit").is_some_and(|it| it == "snapshots") => {
                "Delete a snapshot, then send it again."
            }
            reason => reason.advice(),
        }
    }

    pub fn retry(&self) -> Retry {
        use Reason::*;
        match self.reason {
            _ if self.recoverable() && !self.started => Retry::SameId,
            // Only copies that were made can be released later.
            PartialPublish if self.retry_after.is_some() => Retry::SameId,
            PortClosed => Retry::SameId,
            CommandEnded => Retry::Never,
            PermissionDenied | UnknownRpc | NotFound | AgentNotAllowed | CredentialDetected | AuditBroken => {
                Retry::Never
            }
            InvalidArgument | Unauthenticated | SessionMismatch | ConversationDeleted | CallNotFound
            | FunctionDisabled | Rejected | AlreadyDecided => Retry::Never,
            _ => Retry::NewId,
        }
    }
}

/// Cuts each cause in a chain short where an absolute path begins. A path may have spaces, so its end is not known.
fn without_paths(chain: &str) -> String {
    let without_path = |cause: &str| {
        let starts = [" /", "\"/", "'/"].into_iter().filter_map(|start| cause.find(start));
        match starts.chain(cause.starts_with('/').then_some(0)).min() {
            Some(at) => format!("{} [a path on the host]", cause[..at].trim_end()).trim_start().to_owned(),
            None => cause.to_owned(),
        }
    };
    chain.split(": ").map(without_path).collect::<Vec<_>>().join(": ")
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(Self::provider)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::provider(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_the_host_names_none_of_its_paths() {
        for (cause, message) in [
            ("disk: write /var/my state/disk: No space left", "disk: write [a path on the host]: No space left"),
            ("No space left at path \"/var/spool/.tmp1\"", "No space left at path [a path on the host]"),
            ("/var/lib: gone", "[a path on the host]: gone"),
            ("I/O error at https://example.org/a", "I/O error at https://example.org/a"),
        ] {
            assert_eq!(Error::provider(cause).message, message);
        }
    }
}
