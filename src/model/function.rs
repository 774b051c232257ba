//! What an agent can do, and how much each thing matters.

use serde::{Deserialize, Serialize};

use super::{Error, Result};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Function {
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

impl Function {
    pub fn effect(self) -> Effect {
        match self {
            Self::ListFiles | Self::ReadFile | Self::ListArtifacts | Self::ReadArtifact => Effect::Read,
            Self::StageFiles | Self::MoveFile | Self::RemoveFile => Effect::Draft,
            Self::ResetWorkspace => Effect::Update,
            Self::RunCommand | Self::RunInteractive | Self::ForwardPort => Effect::Execute,
            Self::PublishFiles => Effect::Send,
        }
    }

    /// Its own entry in a table of restrictions. Without one, `run_interactive` is no way round `run_command`'s.
    pub fn restriction<T>(self, table: &std::collections::BTreeMap<Self, T>) -> Option<(&Self, &T)> {
        table
            .get_key_value(&self)
            .or_else(|| table.get_key_value(&Self::RunCommand).filter(|_| self == Self::RunInteractive))
    }

    /// The others work on a session that is suspended, retired or deleted, and leave it so.
    pub fn uses_workspace(self) -> bool {
        !matches!(self, Self::ListArtifacts | Self::ReadArtifact)
    }
}

impl std::str::FromStr for Function {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = <Self as strum::IntoEnumIterator>::iter().find(|function| function.to_string() == name);
        found.ok_or_else(|| Error::invalid(format_args!("there is no function {name:?}")))
    }
}
