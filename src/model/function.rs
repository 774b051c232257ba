//! What an agent can do, and how much each thing matters.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{Error, Result};

/// The connection that the built-in functions come from.
pub const SANDBOX: &str = "sandbox";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumIter)]
#[serde(try_from = "String", into = "String")]
#[strum(serialize_all = "snake_case")]
pub enum FunctionName {
    ListFiles,
    ReadFile,
    ListArtifacts,
    ReadArtifact,
    StageFiles,
    MoveFile,
    RemoveFile,
    ResetWorkspace,
    RunCommand,
    RunInteractive,
    ForwardPort,
    PublishFiles,
    /// Another server's, as `CONNECTION.tool`.
    #[strum(to_string = "{0}")]
    Tool(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Read,
    /// Scratch work, from which nothing leaves.
    Draft,
    Create,
    Update,
    Execute,
    /// Sending or publishing.
    Send,
    Delete,
    /// Spending money, or granting rights.
    Privileged,
}

impl FunctionName {
    pub fn built_in() -> impl Iterator<Item = Self> {
        Self::iter().filter(|function| function.tool().is_none())
    }

    /// A tool has this one until it is accepted.
    pub fn effect(&self) -> Effect {
        match self {
            Self::ListFiles | Self::ReadFile | Self::ListArtifacts | Self::ReadArtifact => Effect::Read,
            Self::StageFiles | Self::MoveFile | Self::RemoveFile => Effect::Draft,
            Self::ResetWorkspace | Self::Tool(_) => Effect::Update,
            Self::RunCommand | Self::RunInteractive | Self::ForwardPort => Effect::Execute,
            Self::PublishFiles => Effect::Send,
        }
    }

    /// The connection and the name there, of another server's.
    pub fn tool(&self) -> Option<(&str, &str)> {
        if let Self::Tool(name) = self { name.split_once('.').or(Some(("", ""))) } else { None }
    }

    pub fn connection(&self) -> &str {
        self.tool().map_or(SANDBOX, |(connection, _)| connection)
    }

    /// Its own entry in a table of restrictions. Without one, `run_interactive` is no way round `run_command`'s.
    pub fn restriction<'a, T>(&self, table: &'a BTreeMap<Self, T>) -> Option<(&'a Self, &'a T)> {
        let inherited = || table.get_key_value(&Self::RunCommand).filter(|_| *self == Self::RunInteractive);
        table.get_key_value(self).or_else(inherited)
    }

    /// Whether it changes a workspace's files on the agent's word, and so moves the revision.
    pub fn is_write(&self) -> bool {
        matches!(self, Self::StageFiles | Self::MoveFile | Self::RemoveFile)
    }

    /// The others work on a session that is suspended, retired or deleted, and leave it so.
    pub fn uses_workspace(&self) -> bool {
        !matches!(self, Self::ListArtifacts | Self::ReadArtifact)
    }
}

pub fn is_connection_name(name: &str) -> bool {
    (1..=32).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

impl std::str::FromStr for FunctionName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte);
        let is_tool = name.split_once('.').is_some_and(|(connection, tool)| {
            is_connection_name(connection) && (1..=128).contains(&tool.len()) && tool.bytes().all(is_plain)
        });
        let found =
            is_tool.then(|| Self::Tool(name.into())).or_else(|| Self::built_in().find(|it| it.to_string() == name));
        found.ok_or_else(|| {
            Error::invalid(format_args!(
                "there is no function {name:?}; another server's is \"CONNECTION.tool\", quoted"
            ))
        })
    }
}

impl TryFrom<String> for FunctionName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<FunctionName> for String {
    fn from(function: FunctionName) -> Self {
        function.to_string()
    }
}

impl std::str::FromStr for Effect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = || Self::iter().map(|effect| effect.to_string()).collect::<Vec<_>>().join(", ");
        let found = Self::iter().find(|effect| effect.to_string() == name);
        found.ok_or_else(|| Error::invalid(format_args!("an effect is one of {}", all())))
    }
}
