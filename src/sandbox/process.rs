//! Starts a command in a sandbox, and receives the reports of its start and exit.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::fchown,
    },
    sync::Arc,
};

use anyhow::Context;
use rustix::fs::{MemfdFlags, SealFlags};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe::{Receiver, Sender},
};

use super::{
    cgroup::freeze::{FreezerGroup, Frozen},
    files::file_error,
    group::{Group, GroupId, Stillness},
    instance::Sandbox,
    protocol::{Ended, Exec, FileError, Order, StartFailure},
};
use crate::model::{Error, Reason, Result};

/// The cgroup and pipes of a command, which can be made before it is allowed to start.
pub struct PreparedSpawn {
    group: Group,
    cgroup_fds: Vec<OwnedFd>,
    /// The pipes for a start failure, the exit report, stdout and stderr.
    pipes: [(Receiver, OwnedFd); 4],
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
}

impl PreparedSpawn {
    pub fn group_id(&self) -> GroupId {
        self.group.id()
    }
}

impl Sandbox {
    pub fn prepare_spawn(&self) -> anyhow::Result<PreparedSpawn> {
        let (group, mut cgroup_fds) = self.empty_group()?;
        cgroup_fds.extend(self.freezer.as_ref().map(FreezerGroup::entry_fd).transpose()?);
        Ok(PreparedSpawn { group, cgroup_fds, pipes: [pipe()?, pipe()?, pipe()?, pipe()?] })
    }

    pub fn spawn(
        &self,
        PreparedSpawn { group, cgroup_fds, pipes }: PreparedSpawn,
        exec: &Exec,
        input: Input,
    ) -> anyhow::Result<Process> {
        let request = sealed_file(&postcard::to_stdvec(exec)?)?;
        let [(failure, failure_end), (ended, ended_end), (mut stdout, stdout_end), (stderr, stderr_end)] = pipes;
        // Only a pipe's owner can reopen it as /dev/stdout.
        let hand_over = |end: OwnedFd| fchown(&end, self.owner, self.owner).context("hand a pipe over").map(|()| end);
        let mut output_ends = [hand_over(stdout_end)?, hand_over(stderr_end)?];
        let (stdin, stdin_end) = match input {
            Input::None => (None, File::open("/dev/null")?.into()),
            Input::Bytes(bytes) => (None, sealed_file(&bytes)?.into()),
            Input::Pipe => {
                let (writer, reader) = tokio::net::unix::pipe::pipe()?;
                (Some(writer), hand_over(reader.into_blocking_fd()?)?)
            }
            Input::Terminal([controller, device]) => {
                rustix::io::ioctl_fionbio(&controller, true)?;
                stdout = Receiver::from_owned_fd_unchecked(controller.try_clone()?)?;
                output_ends = [device.try_clone()?, device.try_clone()?];
                (Some(Sender::from_owned_fd_unchecked(controller)?), device)
            }
        };
        let ends = [&failure_end, &ended_end, &stdin_end].into_iter().chain(&output_ends).map(AsFd::as_fd);
        self.order(&Order::Run, &[request.as_fd()].into_iter().chain(ends).collect::<Vec<_>>(), &cgroup_fds)?;
        let group = Arc::new(group);
        self.spawned.lock().add(&group);
        Ok(Process { group, stdin, stdout, stderr, status: Status { failure, ended } })
    }

    /// The current period without processes, or `None` if a process could be changing the files. A child joins its
    /// cgroup only as it starts, so the caller must ensure that no command is between `spawn` and `Status::started`.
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
        let Some(failure) = read_report(&mut self.failure).await else { return Ok(()) };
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

fn pipe() -> io::Result<(Receiver, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    Ok((Receiver::from_owned_fd_unchecked(reader.into())?, writer.into()))
}

fn sealed_file(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    file.rewind()?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
