//! The functions that an agent can call, and the effect of each.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::*;

/// The connection that the built-in functions come from.
pub const SANDBOX: &str = "sandbox";

/// The one list of the built-in functions. It passes its rows to the macro `$then`.
///
/// A row has the function's name, the type of its arguments, its effect, and whether it is a write: a change to a
/// workspace's files on the agent's word. That type implements the gate's trait `Function`, which says all the rest.
/// The effect is here because policy and clients need it too. Listings are in the order of the rows.
macro_rules! with_built_in_functions {
    ($then:ident) => {
        $then! {
            ListFiles(ListRequest): Read, is_write = false;
            ReadFile(ReadRequest): Read, is_write = false;
            ListArtifacts(ListArtifactsRequest): Read, is_write = false;
            ReadArtifact(ReadArtifactRequest): Read, is_write = false;
            ListSnapshots(ListSnapshotsRequest): Read, is_write = false;
            StageFiles(StageRequest): Draft, is_write = true;
            MoveFile(MoveRequest): Draft, is_write = true;
            RemoveFile(RemoveRequest): Draft, is_write = true;
            CreateSnapshot(CreateSnapshotRequest): Draft, is_write = false;
            ForkSession(ForkRequest): Draft, is_write = false;
            ResetWorkspace(ResetRequest): Update, is_write = false;
            RestoreSnapshot(RestoreSnapshotRequest): Update, is_write = false;
            DeleteSnapshot(DeleteSnapshotRequest): Update, is_write = false;
            RunCommand(Command) or RunInteractive: Execute, is_write = false;
            ForwardPort(ForwardRequest): Execute, is_write = false;
            PublishFiles(PublishRequest): Send, is_write = false;
            RequestHost(HostRequest): Send, is_write = false;
        }
    };
}
pub(crate) use with_built_in_functions;

macro_rules! declare_functions {
    ($($name:ident($arguments:ident) $(or $other_name:ident)?: $effect:ident, is_write = $is_write:literal;)+) => {
        /// A function as policy and records name it.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumIter)]
        #[serde(try_from = "String", into = "String")]
        #[strum(serialize_all = "snake_case")]
        pub enum FunctionName {
            $($name, $($other_name,)?)+
            /// Another MCP server's tool, named `CONNECTION.tool`.
            #[strum(to_string = "{0}")]
            Tool(Arc<str>),
        }

        /// A function with its arguments.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(clippy::enum_variant_names, reason = "each variant has its function's name")]
        pub enum Request {
            $($name($arguments),)+
            CallTool(ToolRequest),
        }

        impl FunctionName {
            /// The function's effect. Another server's tool counts as an update until an operator accepts it.
            pub fn effect(&self) -> Effect {
                match self {
                    $(Self::$name $(| Self::$other_name)? => Effect::$effect,)+
                    Self::Tool(_) => Effect::Update,
                }
            }

            /// Whether the function is a write: it changes workspace files as the agent asks, and so
            /// advances the revision.
            pub fn is_write(&self) -> bool {
                match self {
                    $(Self::$name $(| Self::$other_name)? => $is_write,)+
                    Self::Tool(_) => false,
                }
            }
        }

        impl Request {
            pub fn function(&self) -> FunctionName {
                match self {
                    Self::RunCommand(command) if command.is_interactive() => FunctionName::RunInteractive,
                    $(Self::$name(_) => FunctionName::$name,)+
                    Self::CallTool(request) => request.function.clone(),
                }
            }
        }

        $(impl From<$arguments> for Request {
            fn from(arguments: $arguments) -> Self {
                Self::$name(arguments)
            }
        })+
    };
}
with_built_in_functions!(declare_functions);

impl From<ToolRequest> for Request {
    fn from(arguments: ToolRequest) -> Self {
        Self::CallTool(arguments)
    }
}

impl Request {
    pub fn command(&self) -> Option<&Command> {
        if let Self::RunCommand(command) = self { Some(command) } else { None }
    }

    pub fn runs_as_root(&self) -> bool {
        self.command().is_some_and(|command| command.as_root)
    }

    /// The existing snapshot that it is about.
    pub fn snapshot(&self) -> Option<&Name> {
        if let Self::RestoreSnapshot(RestoreSnapshotRequest(name)) | Self::DeleteSnapshot(DeleteSnapshotRequest(name)) =
            self
        {
            return Some(name);
        }
        if let Self::ForkSession(request) = self { request.snapshot.as_ref() } else { None }
    }

    /// The hosts that approving it would open.
    pub fn hosts(&self) -> &[String] {
        match self {
            Self::RequestHost(request) => std::slice::from_ref(&request.host),
            other => other.command().map_or(&[], |command| &command.hosts),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Read,
    /// A change to the workspace that sends nothing outside it.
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

    /// For another server's tool: the name of the connection, and the tool's name on that server.
    pub fn tool(&self) -> Option<(&str, &str)> {
        if let Self::Tool(name) = self { name.split_once('.').or(Some(("", ""))) } else { None }
    }

    pub fn connection(&self) -> &str {
        self.tool().map_or(SANDBOX, |(connection, _)| connection)
    }

    /// The function's entry in a table of restrictions. One that could be used to get around another's restriction
    /// inherits that, unless it has its own.
    pub fn restriction<'a, T>(&self, table: &'a BTreeMap<Self, T>) -> Option<(&'a Self, &'a T)> {
        table.get_key_value(self).or_else(|| {
            let heirs = [(Self::RunInteractive, Self::RunCommand), (Self::RestoreSnapshot, Self::ResetWorkspace)];
            table.get_key_value(&heirs.iter().find(|(heir, _)| heir == self)?.1)
        })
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
