//! Grants: what an approver lets a conversation do for a while, with no further decision.

use std::{fmt, str::FromStr};

use super::{Error, FunctionName, Id, Name, Provenance, Result, Timestamp};

const MAX_PREFIX_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Grant {
    pub id: Id,
    /// The conversation that it holds in.
    pub holder: Provenance,
    /// The generation of the workspace that it was given for.
    pub generation: u32,
    pub scope: Scope,
    /// For `edits`: the commands during which writes are let through.
    pub commands: Vec<Id>,
    /// The call whose approval it came with.
    pub call_id: Id,
    /// The giver's principal.
    pub giver: String,
    /// The user that the giver's token is limited to, if it is.
    pub giver_user: Option<Name>,
    pub giver_token: Option<Id>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
}

/// What a grant lets through.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// The words that a command starts with.
    Prefix(Vec<String>),
    Commands,
    Edits,
    /// A rule for one host or a preset. Only approving `request_host` gives it.
    Host(String),
}

/// Which grants a listing holds. An absent field matches every grant.
#[derive(Default)]
pub struct GrantFilter {
    pub org: Option<Name>,
    pub conversation: Option<super::ConversationId>,
    pub user: Option<Name>,
    pub agents: Vec<Name>,
}

impl Grant {
    pub fn given_by(&self) -> String {
        describe_approver(&self.giver, self.giver_user.as_deref())
    }
}

/// A user's principal is whatever a delegator has chosen, so it never stands alone.
pub fn describe_approver(principal: &str, user: Option<&str>) -> String {
    match user.filter(|user| !user.is_empty()) {
        Some(user) => format!("{principal} as the user {user}"),
        None => principal.to_owned(),
    }
}

impl Scope {
    /// The function whose calls one must be able to decide, in order to give it.
    pub fn function(&self) -> FunctionName {
        match self {
            Self::Prefix(_) | Self::Commands | Self::Edits => FunctionName::RunCommand,
            Self::Host(_) => FunctionName::RequestHost,
        }
    }

    /// What giving it means, for an approver.
    pub fn meaning(&self) -> &'static str {
        match self {
            Self::Prefix(_) => "It runs again unreviewed, with any arguments, on whatever the workspace then holds",
            Self::Commands => "Any command runs unreviewed, and files can change while one runs",
            Self::Edits => "Files can change while the approved command runs, so it may run what you have not seen",
            Self::Host(_) => "The whole session can reach it, and send it whatever the workspace holds",
        }
    }
}

/// Splits the start of a command, as a rule or a grant gives it.
pub fn prefix_words(text: &str) -> Result<Vec<String>, String> {
    let words = shlex::split(text).filter(|words| !words.is_empty() && !text.contains(|c| "*?|&;<>$`".contains(c)));
    words.ok_or_else(|| format!("{text:?} must be a program and its first arguments, with no pattern or operator"))
}

impl FromStr for Scope {
    type Err = Error;

    /// The grants that an approver can name.
    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("prefix:")) {
            _ if text.len() > MAX_PREFIX_BYTES || text.contains(char::is_control) => {
                Err(Error::invalid(format_args!("a grant is one line of at most {MAX_PREFIX_BYTES} bytes")))
            }
            ("commands", _) => Ok(Self::Commands),
            ("edits", _) => Ok(Self::Edits),
            (_, Some(words)) => prefix_words(words).map(Self::Prefix).map_err(Error::invalid),
            _ => Err(Error::invalid(format_args!("{text:?} is not a grant; use prefix:WORDS, commands or edits"))),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prefix(words) => {
                write!(f, "prefix:{}", shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default())
            }
            Self::Commands => f.write_str("commands"),
            Self::Edits => f.write_str("edits"),
            Self::Host(host) => write!(f, "host:{host}"),
        }
    }
}
