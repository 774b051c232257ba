//! The part of the configuration that says who may do what.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::Deserialize;

use super::{
    exemptions::{ExemptKinds, ExemptPaths},
    rehearsal::{Discard, Rehearse},
};
use crate::model::{Error, FunctionName, Name, Size, prefix_words};

pub const EDITS_WHILE_RUNNING: &str = "edits_while_running";

/// The parts of a dotted configuration key, unquoted.
pub type Key = Vec<String>;

pub fn key(parts: &[&str]) -> Key {
    parts.iter().map(ToString::to_string).collect()
}

/// Whether a function runs, needs approval or is refused, in rising order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Enabled,
    Confirm,
    Disabled,
}

/// The host's own settings, and its organizations'.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub functions: &'a BTreeMap<FunctionName, Mode>,
    pub commands: &'a CommandRules,
    pub credentials: &'a Responses,
    pub edits_while_running: Mode,
    pub max_grant: Duration,
    pub orgs: &'a BTreeMap<Name, Org>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Org {
    /// The connections that the organization may use. If unset, only the sandbox.
    pub connections: Option<BTreeSet<Name>>,
    pub concurrency: OrgConcurrency,
    pub storage: OrgStorage,
    /// Minimum strictness for functions, which no setting below the organization can loosen.
    pub overrides: Overrides,
    pub commands: CommandRules,
    pub credentials: Responses,
    /// The functions whose calls a user may decide for their own agent.
    pub self_approval: BTreeSet<FunctionName>,
    /// The users in each team.
    pub teams: BTreeMap<Name, BTreeSet<Name>>,
    pub restrict: Restrictions,
    pub agents: BTreeMap<Name, Assignment>,
}

/// A table whose keys are functions, and `edits_while_running`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "BTreeMap<Overridden, Mode>")]
pub struct Overrides {
    pub functions: BTreeMap<FunctionName, Mode>,
    pub edits_while_running: Option<Mode>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
enum Overridden {
    Function(FunctionName),
    EditsWhileRunning,
}

/// An organization's concurrency limits, which replace the host's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OrgConcurrency {
    pub commands_per_user: Option<usize>,
    pub commands_per_org: Option<usize>,
    pub sessions_per_user: Option<usize>,
    pub sessions_per_org: Option<usize>,
}

/// An organization's storage limit, which replaces the host's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OrgStorage {
    pub size_per_org: Option<Size>,
}

/// The teams that each function, profile or connection is limited to.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Restrictions {
    pub functions: BTreeMap<FunctionName, Vec<Name>>,
    pub profiles: BTreeMap<Name, Vec<Name>>,
    pub connections: BTreeMap<Name, Vec<Name>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Assignment {
    pub profile: Name,
    /// The agent's functions, with their modes. If set, every other function is disabled.
    pub functions: Option<BTreeMap<FunctionName, Mode>>,
    pub commands: CommandRules,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CommandRules {
    pub allow: Vec<CommandRule>,
    pub confirm: Vec<CommandRule>,
    pub deny: Vec<CommandRule>,
    /// The variables that an allowed command may be given.
    pub variables: BTreeSet<String>,
    /// Whether a command whose rehearsal changes nothing needs no decision.
    pub allow_harmless: bool,
    pub rehearse: Option<Rehearse>,
    #[serde(with = "humantime_serde")]
    pub rehearsal_timeout: Option<Duration>,
    /// The changes that leave a command harmless.
    pub discard: Option<Discard>,
}

/// The words that a command starts with.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandRule {
    pub text: String,
    pub words: Vec<String>,
}

/// The response to a recognized credential. An unset field falls back to the host's setting, then to the default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Responses {
    /// The response to one in a command, its environment, stdin or reason, or in a publish.
    pub in_requests: Option<Response>,
    pub in_staged_files: Option<Response>,
    /// The strictest response to one that may be only an example.
    pub doubtful: Option<Response>,
    pub exempt_kinds: Option<ExemptKinds>,
    pub exempt_paths: Option<ExemptPaths>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Allow,
    Confirm,
    Refuse,
}

impl TryFrom<String> for Overridden {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        if name == EDITS_WHILE_RUNNING { Ok(Self::EditsWhileRunning) } else { name.parse().map(Self::Function) }
    }
}

impl From<BTreeMap<Overridden, Mode>> for Overrides {
    fn from(table: BTreeMap<Overridden, Mode>) -> Self {
        let mut overrides = Self::default();
        for (overridden, mode) in table {
            match overridden {
                Overridden::Function(function) => drop(overrides.functions.insert(function, mode)),
                Overridden::EditsWhileRunning => overrides.edits_while_running = Some(mode),
            }
        }
        overrides
    }
}

impl TryFrom<String> for CommandRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self { words: prefix_words(&text)?, text })
    }
}
