//! Starts a command in a sandbox, and receives the reports of its start and exit.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::fchown, net::UnixStream},
    },
    sync::Arc,
};

use anyhow::{Context, ensure};
use rustix::fs::{MemfdFlags, SealFlags};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe::{Receiver, Sender},
};

use super::{
    cgroup::freeze::Frozen,
    channel::{Channel, to_file},
    files::file_error,
    group::{Group, GroupId, Stillness},
    instance::{Sandbox, is_readable},
    protocol::{Ended, Exec, FileError, Order, StartFailure},
};
use crate::model::{Error, Reason, Result};

/// A child of init that is in its cgroup, has given up its rights, and waits for its command. It exits if this is dropped.
pub struct PreparedSpawn {
    group: Group,
    as_root: bool,
    /// It is sent its command through this, and answers only if it cannot execute that.
    channel: Channel,
    /// The pipes for stdout and stderr.
    output: [(Receiver, OwnedFd); 2],
    waiting: Arc<()>,
}

/// A command that has been handed to init.
pub struct Process {
    pub group: Arc<Group>,
    /// The write end of stdin, if it is an open pipe or a terminal.
    pub stdin: Option<Sender>,
    pub stdout: Receiver,
    pub stderr: Receiver,
    pub status: Status,
}

/// Where a command's stdin comes from.
pub enum Input {
    /// /dev/null, unless the command names a file.
    None,
    Bytes(Vec<u8>),
    Pipe,
    /// The two sides of a terminal, from `Files::terminal`. The terminal also carries the output.
    Terminal([OwnedFd; 2]),
}

/// What init and its child report about a command.
pub struct Status {
    failure: Receiver,
    ended: Receiver,
    /// Until the child has started, its cgroup may still look empty, and no other may be parked.
    waiting: Option<Arc<()>>,
}

impl PreparedSpawn {
    pub fn group_id(&self) -> GroupId {
        self.group.id()
    }

    pub(super) fn is_alive(&self) -> bool {
        !is_readable(self.channel.as_fd(), 0)
    }

    pub(super) fn start_counting(&mut self) {
        self.group.start_counting();
    }
}

impl Sandbox {
    /// `waiting` is held until the child has executed its command.
    pub(super) fn fork_child(&self, as_root: bool, waiting: Arc<()>) -> anyhow::Result<PreparedSpawn> {
        let (mut group, mut cgroup_fds) = self.empty_group()?;
        cgroup_fds.extend(self.freezer.as_ref().map(|it| self.groups.work.entry_fd_of(it)).transpose()?);
        let output = [self.output_pipe()?, self.output_pipe()?];
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (ended, ended_end) = pipe()?;
        self.order(&Order::Prepare { as_root }, &[theirs.as_fd(), ended_end.as_fd()], &cgroup_fds)?;
        group.pending_exit = Some(ended);
        Ok(PreparedSpawn { group, as_root, channel: OwnedFd::from(ours).into(), output, waiting })
    }

    fn output_pipe(&self) -> anyhow::Result<(Receiver, OwnedFd)> {
        let (reader, writer) = pipe()?;
        Ok((Receiver::from_owned_fd_unchecked(reader)?, self.hand_over(writer)?))
    }

    /// Only a pipe's owner can reopen it as /dev/stdout.
    fn hand_over(&self, pipe: OwnedFd) -> anyhow::Result<OwnedFd> {
        fchown(&pipe, self.owner, self.owner).context("hand a pipe over").map(|()| pipe)
    }

    pub fn spawn(&self, prepared: PreparedSpawn, exec: &Exec, input: Input) -> anyhow::Result<Process> {
        let PreparedSpawn { mut group, as_root, channel, output, waiting } = prepared;
        ensure!(as_root == exec.as_root, "the child was prepared for another user");
        let [(mut stdout, stdout_end), (stderr, stderr_end)] = output;
        let mut output_ends = [stdout_end, stderr_end];
        let (stdin, stdin_end) = match input {
            Input::None => (None, File::open("/dev/null")?.into()),
            Input::Bytes(bytes) => (None, sealed_file(&bytes)?.into()),
            Input::Pipe => {
                let (writer, reader) = tokio::net::unix::pipe::pipe()?;
                (Some(writer), self.hand_over(reader.into_blocking_fd()?)?)
            }
            Input::Terminal([controller, device]) => {
                rustix::io::ioctl_fionbio(&controller, true)?;
                stdout = Receiver::from_owned_fd_unchecked(controller.try_clone()?)?;
                output_ends = [device.try_clone()?, device.try_clone()?];
                (Some(Sender::from_owned_fd_unchecked(controller)?), device)
            }
        };
        // All that can fail comes first, so that no command starts with nobody to watch it.
        let status = Status {
            failure: Receiver::from_owned_fd_unchecked(channel.as_fd().try_clone_to_owned()?)?,
            ended: Receiver::from_owned_fd_unchecked(group.pending_exit.as_ref().context("no child")?.try_clone()?)?,
            waiting: Some(waiting),
        };
        let request = to_file(exec)?;
        let ends = [&stdin_end].into_iter().chain(&output_ends).map(AsFd::as_fd);
        match channel.send(&(), &[request.as_fd()].into_iter().chain(ends).collect::<Vec<_>>()) {
            // A child that has gone has left its reports.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            sent => sent.context("reach the sandbox's child")?,
        }
        group.pending_exit = None;
        let group = Arc::new(group);
        self.spawned.lock().add(&group);
        Ok(Process { group, stdin, stdout, stderr, status })
    }

    /// The current period without processes, or `None` if a process could be changing the files. A child may not
    /// have joined its cgroup yet, so the caller must ensure that no command is between `spawn` and `Status::started`.
    pub fn stillness(&self) -> Option<Stillness> {
        self.spawned.lock().stillness()
    }

    /// Says that the files are changing as if a process had run.
    pub fn end_stillness(&self) {
        self.spawned.lock().end_stillness();
    }

    /// Holds every command's processes still, until the result is dropped. File servers go on. This blocks.
    pub fn freeze(&self) -> anyhow::Result<Frozen> {
        let groups = self.spawned.lock().groups();
        Frozen::new(groups.iter().map(|group| group.cgroup()), self.freezer.as_ref())
    }
}

impl Status {
    /// Waits until the program has been executed, or has failed to be.
    pub async fn started(&mut self, exec: &Exec) -> Result<()> {
        let failure = read_report(&mut self.failure).await;
        self.waiting = None;
        let Some(failure) = failure else { return Ok(()) };
        let os = io::Error::from_raw_os_error;
        Err(match failure {
            StartFailure::Enter(errno) => Error::provider(format_args!("start a process: {}", os(errno))),
            StartFailure::Cwd(errno) => {
                file_error(&format!("the working directory {}", exec.cwd), FileError::Os(errno))
            }
            StartFailure::Stdin(error) => file_error(exec.stdin_path.as_deref().unwrap_or_default(), error),
            StartFailure::Exec(errno) => {
                let program = exec.program.words().first().map_or("", String::as_str);
                Reason::CommandNotFound.because(format_args!("cannot run {program:?}: {}", os(errno)))
            }
        })
    }

    /// Waits for the command's first process to end. `None` means that the sandbox died. Safe to cancel.
    pub async fn ended(&mut self) -> Option<Ended> {
        read_report(&mut self.ended).await
    }
}

/// A report is one small write, so it arrives whole.
async fn read_report<T: DeserializeOwned>(pipe: &mut Receiver) -> Option<T> {
    let mut report = [0; 64];
    let length = pipe.read(&mut report).await.ok()?;
    postcard::from_bytes(&report[..length]).ok()
}

/// A pipe whose reading end does not block.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    Ok((reader.into(), writer.into()))
}

fn sealed_file(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    file.rewind()?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
