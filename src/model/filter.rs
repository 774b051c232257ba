//! What listings are narrowed and paged by.

use std::{fmt, str::FromStr};

use strum::IntoEnumIterator;

use super::*;

/// Which calls a listing holds. An absent field matches every call.
#[derive(Clone, Debug, Default)]
pub struct CallFilter {
    pub org: Option<Name>,
    pub conversation: Option<ConversationId>,
    pub user: Option<Name>,
    pub agent: Option<Name>,
    /// If not empty, the call's agent must also be one of these.
    pub agents: Vec<Name>,
    pub principal: Option<String>,
    pub function: Option<FunctionName>,
    /// If not empty, the call's function must also be one of these.
    pub functions: Vec<String>,
    pub state: Option<CallState>,
    pub is_unfinished: bool,
    pub outcome: Option<Outcome>,
    /// If not empty, the call must also have one of these.
    pub statuses: Vec<Status>,
    /// A host that it was denied.
    pub denied_host: Option<String>,
    /// A part of its command, in either case.
    pub text: Option<String>,
    /// If not empty, it must be one of these.
    pub ids: Vec<Id>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Reverses the order. A page's `before` then means "after".
    pub oldest_first: bool,
}

/// How a call stands or has ended, as an operator searches for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    /// Any end that is neither a success nor somebody's choice.
    WentWrong,
    State(CallState),
    ExitedZero,
    ExitedNonZero,
    Outcome(Outcome),
}

/// Which entries of the audit log a listing holds. The texts match any part, in either case.
#[derive(Default)]
pub struct AuditFilter {
    pub org: Option<Name>,
    /// With an organization, changes to the host's settings whose keys start with one of these are listed too.
    pub host_keys: &'static [&'static str],
    pub action: Option<String>,
    pub principal: Option<String>,
    pub subject: Option<String>,
}

/// Which sessions a listing holds.
#[derive(Clone, Debug, Default)]
pub struct SessionFilter {
    pub org: Option<Name>,
    pub user: Option<Name>,
    pub agents: Vec<Name>,
    pub state: Option<SessionState>,
    pub scope: Option<Name>,
    /// Reverses the order. A page's `before` then means "after".
    pub oldest_first: bool,
}

/// Up to `size` records, newest first, from below the id `before`.
#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    pub size: usize,
    pub before: Option<Id>,
}

impl Status {
    pub fn all() -> impl Iterator<Item = Self> {
        let states = CallState::iter().map(Self::State);
        let ends = [Self::ExitedZero, Self::ExitedNonZero].into_iter().chain(Outcome::iter().map(Self::Outcome));
        [Self::WentWrong].into_iter().chain(states).chain(ends)
    }

    /// The statuses that it stands for, none of which stands for others.
    pub fn parts(self) -> Vec<Self> {
        use Outcome::*;
        let faults = [Signaled, TimedOut, OutOfMemory, ReviewChanged, Interrupted, Failed].map(Self::Outcome);
        if self == Self::WentWrong { [&[Self::ExitedNonZero][..], &faults].concat() } else { vec![self] }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WentWrong => f.write_str("went_wrong"),
            Self::State(state) => state.fmt(f),
            Self::ExitedZero => f.write_str("exited_0"),
            Self::ExitedNonZero => f.write_str("exited_non-zero"),
            Self::Outcome(outcome) => outcome.fmt(f),
        }
    }
}

impl FromStr for Status {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::all().find(|status| status.to_string() == text);
        found.ok_or_else(|| Error::invalid(format_args!("there is no status {text:?}; choose from the list")))
    }
}
