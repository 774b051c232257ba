//! A command's request and its result.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Denial, Digest, Error, Id, Limit, Outcome, Result, Timestamp, WorkspacePath};

/// The size limit of the command line and environment together. Linux allows 2 MiB, including the image's variables.
const MAX_COMMAND_BYTES: usize = 1536 << 10;
/// The size limit of one argument or variable: Linux's `MAX_ARG_STRLEN`, less the NUL.
pub const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
const MAX_REASON_BYTES: usize = 4096;
const MAX_HOSTS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub program: Program,
    pub cwd: WorkspacePath,
    pub env: BTreeMap<String, String>,
    /// The requested timeout. If absent, the profile's default applies.
    pub timeout: Option<Duration>,
    pub stdin: Stdin,
    pub reason: String,
    pub as_root: bool,
    pub list_changes: bool,
    /// The hosts to open while its processes live, each a rule in its normal form.
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Shell(String),
    Argv(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stdin {
    Null,
    /// The bytes are kept outside the record, and only until the call has finished.
    Bytes {
        size: u64,
        sha256: Digest,
    },
    File(WorkspacePath),
    /// A pipe that the caller writes to while the command runs.
    Open,
    /// A terminal that the caller writes to while the command runs. It also carries the output.
    Terminal(TerminalSize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// How the workspace differs from before a command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub created: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
    pub incomplete: bool,
}

#[derive(Clone, Debug, Default)]
pub struct CommandResult {
    pub exit: Option<Exit>,
    /// The sizes of stdout and stderr.
    pub output: [OutputExtent; 2],
    pub wall_time: Duration,
    pub cpu_time: Duration,
    pub max_rss: u64,
    pub limits_hit: Vec<Limit>,
    pub denials: Vec<Denial>,
    pub left_running: Vec<ProcessInfo>,
    pub changes: Option<Changes>,
    /// How the processes that this command left running have ended, once they have.
    pub background: Option<EndedJob>,
    /// The jobs of earlier commands that were cut short, and that no result has told of before.
    pub ended_jobs: Vec<EndedJob>,
    /// Whether this is the result of the command's rehearsal, after which it did not run again.
    pub is_rehearsed: bool,
}

/// The end of all that one command left running.
#[derive(Clone, Debug)]
pub struct EndedJob {
    pub call_id: Id,
    /// The processes as they were when the command finished.
    pub processes: Vec<ProcessInfo>,
    /// `Exited` if they ended by themselves.
    pub outcome: Outcome,
    pub cause: String,
    pub at: Timestamp,
    /// The sizes of stdout and stderr, with what the job added to them.
    pub output: [OutputExtent; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// How much was written to a stream, and how much of that is kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct OutputExtent {
    pub written: u64,
    pub limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessInfo {
    pub pid: u32,
    pub command: String,
    pub deadline: Timestamp,
}

impl Command {
    /// A command that runs in /workspace, with every option at its default.
    pub fn new(program: Program) -> Self {
        let (cwd, env, reason, hosts) = Default::default();
        Self {
            program,
            cwd,
            env,
            timeout: None,
            stdin: Stdin::Null,
            reason,
            as_root: false,
            list_changes: false,
            hosts,
        }
    }

    pub fn is_interactive(&self) -> bool {
        matches!(self.stdin, Stdin::Open | Stdin::Terminal(_))
    }

    pub fn stdin_path(&self) -> Option<&WorkspacePath> {
        match &self.stdin {
            Stdin::File(path) => Some(path),
            _ => None,
        }
    }

    /// Refuses what the kernel would, before anyone is asked to approve it.
    pub fn check(&self) -> Result<()> {
        let words = self.program.words();
        if words.first().is_none_or(|word| word.is_empty()) {
            return Err(Error::invalid("a command needs a shell line or an argv"));
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(Error::invalid(format_args!("{name:?} cannot be the name of a variable")));
        }
        if words.iter().chain(self.env.keys()).chain(self.env.values()).any(|text| text.contains('\0')) {
            return Err(Error::invalid("a command and its environment hold no NUL"));
        }
        let variables = self.env.iter().map(|(name, value)| name.len() + 1 + value.len());
        let sizes = words.iter().map(String::len).chain(variables);
        if sizes.clone().any(|size| size > MAX_ARGUMENT_BYTES) {
            return Err(Error::invalid("a shell line, argument or variable is under 128 KiB; stage a file instead"));
        }
        // Each string also costs the kernel a NUL and a pointer.
        if sizes.map(|size| size + 9).sum::<usize>() > MAX_COMMAND_BYTES {
            return Err(Error::invalid("a command and its environment are at most 1.5 MiB; stage a file instead"));
        }
        if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::invalid("a timeout must be positive; leave it out for the default"));
        }
        if self.hosts.len() > MAX_HOSTS {
            return Err(Error::invalid(format_args!("a command names at most {MAX_HOSTS} hosts")));
        }
        check_reason(&self.reason)
    }
}

/// Checks the reason that an agent gives for a request.
pub fn check_reason(reason: &str) -> Result<()> {
    match reason.len() > MAX_REASON_BYTES {
        true => Err(Error::invalid(format_args!("a reason is at most {MAX_REASON_BYTES} bytes"))),
        false => Ok(()),
    }
}

impl Program {
    /// The command as one line. An argv is shell-quoted, so that its word boundaries are clear.
    pub fn line(&self) -> String {
        match self {
            Self::Shell(line) => line.clone(),
            Self::Argv(argv) => shlex::try_join(argv.iter().map(String::as_str)).unwrap_or_default(),
        }
    }

    pub fn words(&self) -> &[String] {
        match self {
            Self::Shell(line) => std::slice::from_ref(line),
            Self::Argv(argv) => argv,
        }
    }
}

impl CommandResult {
    /// About how many bytes its lists take in a record.
    pub fn size_of_lists(&self) -> u64 {
        let paths = self.changes.iter().flat_map(|it| [&it.created, &it.changed, &it.removed]).flatten();
        let other_items = self.denials.len() + self.left_running.len() + self.ended_jobs.len();
        (paths.map(|path| path.len() + 3).sum::<usize>() + 300 * other_items) as u64
    }

    /// All the output that is stored: the command's own, and then its background job's.
    pub fn all_output(&self) -> [OutputExtent; 2] {
        self.background.as_ref().map_or(self.output, |job| job.output)
    }
}

impl EndedJob {
    /// Whether an agent needs to be told, since the job did not end by itself.
    pub fn was_cut_short(&self) -> bool {
        self.outcome != Outcome::Exited
    }
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

impl OutputExtent {
    pub fn truncated(self) -> bool {
        self.written > self.limit
    }
}
