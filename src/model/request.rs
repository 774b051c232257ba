//! What a tool call asks for.

use super::*;

/// A function with its arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    RunCommand(Command),
    /// The files are the call's own.
    StageFiles,
    ReadFile(ReadRequest),
    ListFiles(ListRequest),
    ResetWorkspace,
    PublishFiles(Vec<WorkspacePath>),
    ListArtifacts(Page),
    ReadArtifact(Id),
    MoveFile(MoveRequest),
    RemoveFile(RemoveRequest),
    ForwardPort(ForwardRequest),
    CallTool(ToolRequest),
}

impl Request {
    /// Whether bytes come with it that are kept outside its record.
    pub fn has_input(&self) -> bool {
        matches!(self, Self::StageFiles | Self::RunCommand(Command { stdin: Stdin::Bytes { .. }, .. }))
    }

    /// Whether it sets a program to work, ours or another server's. Such a call takes a slot, and has output.
    pub fn is_work(&self) -> bool {
        matches!(self, Self::RunCommand(_) | Self::CallTool(_))
    }

    pub fn function(&self) -> FunctionName {
        match self {
            Self::RunCommand(command) if command.is_interactive() => FunctionName::RunInteractive,
            Self::RunCommand(_) => FunctionName::RunCommand,
            Self::MoveFile(_) => FunctionName::MoveFile,
            Self::RemoveFile(_) => FunctionName::RemoveFile,
            Self::ForwardPort(_) => FunctionName::ForwardPort,
            Self::StageFiles => FunctionName::StageFiles,
            Self::ReadFile(_) => FunctionName::ReadFile,
            Self::ListFiles(_) => FunctionName::ListFiles,
            Self::ResetWorkspace => FunctionName::ResetWorkspace,
            Self::PublishFiles(_) => FunctionName::PublishFiles,
            Self::ListArtifacts(_) => FunctionName::ListArtifacts,
            Self::ReadArtifact(_) => FunctionName::ReadArtifact,
            Self::CallTool(it) => it.function.clone(),
        }
    }

    pub fn command(&self) -> Option<&Command> {
        match self {
            Self::RunCommand(command) => Some(command),
            _ => None,
        }
    }

    pub fn path(&self) -> Option<&WorkspacePath> {
        match self {
            Self::ReadFile(ReadRequest { path, .. })
            | Self::ListFiles(ListRequest { path, .. })
            | Self::MoveFile(MoveRequest { path, .. })
            | Self::RemoveFile(RemoveRequest { path, .. }) => Some(path),
            _ => None,
        }
    }

    /// What was asked besides a command or a path, as text.
    pub fn arguments(&self) -> Vec<(&'static str, String)> {
        match self {
            Self::MoveFile(it) => {
                vec![("destination", it.destination.to_string()), ("overwrite", it.overwrite.to_string())]
            }
            Self::RemoveFile(it) => vec![("recursive", it.recursive.to_string())],
            Self::ForwardPort(it) => {
                let duration = it.duration.map(|span| ("duration", humantime::format_duration(span).to_string()));
                [("port", it.port.to_string())].into_iter().chain(duration).collect()
            }
            Self::ReadFile(it) => {
                let offset = (it.offset > 0).then(|| ("offset", it.offset.to_string()));
                offset.into_iter().chain(it.length.map(|length| ("length", length.to_string()))).collect()
            }
            Self::ListFiles(it) => {
                let after = (!it.after.is_empty()).then(|| ("page_token", hex::encode(&it.after)));
                [("recursive", it.recursive.to_string())].into_iter().chain(after).collect()
            }
            Self::ListArtifacts(page) => page.before.iter().map(|id| ("page_token", id.to_string())).collect(),
            _ => Vec::new(),
        }
    }

    /// How long it asks to run for.
    pub fn timeout(&self) -> Option<std::time::Duration> {
        match self {
            Self::ForwardPort(forward) => forward.duration,
            other => other.command()?.timeout,
        }
    }
}
