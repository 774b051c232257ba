//! Converts protobuf messages to checked types.

use std::{str::FromStr, time::Duration};

use crate::{
    model::*,
    policy::{Host, Rule, guard},
    proto,
    supervisor::{Authorized, Caller, Target, functions::Part},
};

const MAX_PAGE: usize = 1000;
const MAX_PATTERN: usize = 4096;

/// Parses an optional field, in which the empty string means absent.
pub fn optional<T: FromStr<Err = Error>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

pub fn name(text: &str) -> Result<Name> {
    Ok(optional(text)?.unwrap_or_default())
}

pub fn key(caller: &Caller, org: &str, conversation: &str) -> Result<SessionKey> {
    Ok(SessionKey { org: caller.org(optional(org)?)?, conversation: conversation.parse()? })
}

pub fn target<R>(caller: Authorized<R>, session: Option<proto::SessionRef>, request_id: &str) -> Result<Target<R>> {
    let session = session.ok_or_else(|| Error::invalid("the request needs a session"))?;
    Ok(Target {
        key: key(&caller, &session.org, &session.conversation)?,
        as_operator: caller.role() == Some(Role::Operator),
        caller,
        generation: Some(session.generation).filter(|&generation| generation != 0),
        request_id: optional(request_id)?,
        time_limit: span(session.time_limit)?,
    })
}

pub fn lease(lease: Option<proto::Lease>) -> Result<Option<Lease>> {
    let Some(proto::Lease { duration, pauses, resumes_on_use, .. }) = lease else { return Ok(None) };
    let duration = span(duration)?.ok_or_else(|| Error::invalid("a lease needs a duration"))?;
    Lease::new(duration, pauses, resumes_on_use).map(Some)
}

pub fn page(size: u32, token: &str) -> Result<Page> {
    let before = optional(token).map_err(|_| bad_token())?;
    Ok(Page { size: page_size(size), before })
}

pub fn page_size(asked: u32) -> usize {
    if asked == 0 { 100 } else { MAX_PAGE.min(asked as usize) }
}

/// A page token that is a number.
pub fn position<T: FromStr>(token: &str) -> Result<Option<T>> {
    (!token.is_empty()).then(|| token.parse().map_err(|_| bad_token())).transpose()
}

pub fn span(span: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    span.map(Duration::try_from).transpose().map_err(|_| Error::invalid("a length of time must be positive"))
}

pub fn host(text: &str) -> Result<(Host, u16)> {
    let with_port = text.rsplit_once(':').and_then(|(host, port)| Some((host.parse().ok()?, port.parse().ok()?)));
    text.parse().map(|host| (host, 443)).or_else(|problem| with_port.ok_or_else(|| Error::invalid(problem)))
}

/// A host that an agent asks for, in its normal form. A credential is looked for first, since that form is lower-case.
pub fn requested_host(text: &str) -> Result<String> {
    guard::check_names("a host", [text])?;
    Rule::requested(text).map(|rule| rule.text).map_err(Error::invalid)
}

fn bad_token() -> Error {
    Error::invalid("the page token is not one that an earlier page gave")
}

pub fn time(time: prost_types::Timestamp) -> Timestamp {
    Timestamp::from_parts(time.seconds, time.nanos.into())
}

/// The enum variant whose protobuf number is `number`. Zero (unspecified) gives `None`.
pub fn variant<T: strum::IntoEnumIterator + Copy, P: From<T> + Into<i32>>(number: i32) -> Result<Option<T>> {
    let unknown = || Error::invalid(format_args!("{number} is not a value of that enum"));
    (number != 0).then(|| T::iter().find(|&value| P::from(value).into() == number).ok_or_else(unknown)).transpose()
}

pub fn command(command: Option<proto::Command>, has_stdin: bool, folders: &Folders) -> Result<Command> {
    let command = command.unwrap_or_default();
    let program = match (command.shell, command.argv) {
        (line, argv) if argv.is_empty() => Program::Shell(line),
        (line, argv) if line.is_empty() => Program::Argv(argv),
        _ => return Err(Error::invalid("a command has a shell line or an argv, not both")),
    };
    let path = (!command.stdin_path.is_empty()).then(|| folders.resolve(&command.stdin_path)).transpose()?;
    let terminal = command.terminal.map(terminal_size).transpose()?;
    let stdin = match (has_stdin, path, command.open_stdin, terminal) {
        (_, None, false, None) => Stdin::Null,
        (false, Some(path), false, None) => Stdin::File(path),
        (false, None, true, None) => Stdin::Open,
        (false, None, _, Some(size)) => Stdin::Terminal(size),
        _ => return Err(Error::invalid("a command has one of stdin, stdin_path, and open_stdin or a terminal")),
    };
    Ok(Command {
        program,
        cwd: folders.resolve(&command.cwd)?,
        env: command.env.into_iter().collect(),
        timeout: span(command.timeout)?,
        stdin,
        reason: command.reason,
        as_root: command.as_root,
        list_changes: command.list_changes,
        hosts: command.hosts.iter().map(|host| requested_host(host)).collect::<Result<_>>()?,
    })
}

pub fn link_target(target: Option<proto::create_link_request::Target>) -> Result<LinkTarget> {
    match target.ok_or_else(|| Error::invalid("a link needs an artifact_id or a port"))? {
        proto::create_link_request::Target::ArtifactId(id) => id.parse().map(LinkTarget::Artifact),
        proto::create_link_request::Target::Port(port) => positive(port, "a port").map(LinkTarget::Port),
    }
}

pub fn terminal_size(size: proto::TerminalSize) -> Result<TerminalSize> {
    Ok(TerminalSize {
        rows: positive(size.rows, "a terminal's height")?,
        columns: positive(size.columns, "a terminal's width")?,
    })
}

pub fn positive(number: u32, what: &str) -> Result<u16> {
    u16::try_from(number).ok().filter(|&it| it > 0).ok_or_else(|| Error::invalid(format_args!("{what} is 1 to 65535")))
}

/// Parses a required path. An empty one is an error here, and does not mean the whole workspace.
pub fn path(text: &str, folders: &Folders) -> Result<WorkspacePath> {
    if text.is_empty() { Err(Error::invalid("a path is missing")) } else { folders.resolve(text) }
}

pub fn listing(request: &proto::ListFilesRequest, folders: &Folders) -> Result<ListRequest> {
    if request.recursive && request.depth.is_some() {
        return Err(Error::invalid("a listing is recursive or has a depth, not both"));
    }
    Ok(ListRequest {
        depth: request.depth.map(|depth| depth as usize),
        watches: false,
        path: folders.resolve(&request.path)?,
        recursive: request.recursive,
        skips_tool_folders: request.skip_tool_folders,
        page_size: if request.page_size == 0 { MAX_PAGE } else { MAX_PAGE.min(request.page_size as usize) },
        after: hex::decode(&request.page_token).ok().filter(|after| after.len() < 8192).ok_or_else(bad_token)?,
    })
}

pub fn reading(request: &proto::ReadFileRequest, folders: &Folders) -> Result<ReadRequest> {
    let &proto::ReadFileRequest { offset, length, recursive, start_line, end_line, .. } = request;
    let lines = Lines { first: start_line.max(1), last: Some(end_line).filter(|&line| line != 0) };
    let lines = (start_line != 0 || end_line != 0).then_some(lines);
    let search = request.search.clone().map(|proto::Search { pattern, glob }| Search { pattern, glob });
    let problem = match (&lines, &search) {
        _ if recursive && (offset > 0 || length.is_some() || lines.is_some() || search.is_some()) => {
            "a recursive read has no range and no search"
        }
        (Some(lines), _) if lines.last.is_some_and(|last| last < lines.first) => "end_line is before start_line",
        (_, Some(it)) if it.pattern.len().max(it.glob.len()) > MAX_PATTERN => "a pattern is at most 4096 bytes",
        _ => {
            return Ok(ReadRequest { path: folders.resolve(&request.path)?, offset, length, recursive, lines, search });
        }
    };
    Err(Error::invalid(problem))
}

pub fn part(part: proto::FilePart, follow_links: bool, folders: &Folders) -> Result<Part> {
    let sha256 = optional(&part.sha256)?;
    let replaces = optional(&part.replaces_sha256)?;
    if part.path.is_empty() {
        return match (part.kind, part.mode, part.link_target.as_str(), part.modify_time, replaces) {
            (0, None, "", None, None) => Ok(Part { file: None, data: part.data, sha256 }),
            _ => Err(Error::invalid("all but `data` and `sha256` belongs in the part that has the path")),
        };
    }
    let path = folders.resolve(&part.path)?;
    let kind = variant::<FileKind, proto::FileKind>(part.kind)?.unwrap_or(FileKind::File);
    let link_target = Some(part.link_target).filter(|target| !target.is_empty());
    let problem = match kind {
        FileKind::Other | FileKind::Missing => Some("must be a file, a directory or a symbolic link"),
        _ if link_target.is_some() != (kind == FileKind::Symlink) => {
            Some("has a link target if, and only if, it is a link")
        }
        _ if link_target.as_ref().is_some_and(|target| target.len() > 4000) => {
            Some("has a link target over 4000 bytes")
        }
        _ if part.mode.is_some_and(|mode| mode > 0o777) => Some("has a mode above 0777"),
        FileKind::Symlink if part.modify_time.is_some() => Some("is a link, whose time cannot be set"),
        _ if replaces.is_some() && kind != FileKind::File => {
            Some("is not a regular file, so it has no replaces_sha256")
        }
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(Error::invalid(format_args!("{path} {problem}")));
    }
    let file = FileInfo {
        path: path.to_string(),
        kind,
        mode: part.mode,
        link_target,
        modified: part.modify_time.map(time),
        follows_link: follow_links && kind == FileKind::File,
        replaces,
        ..FileInfo::default()
    };
    Ok(Part { file: Some(file), data: part.data, sha256 })
}
