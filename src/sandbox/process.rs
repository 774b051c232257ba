//! Starting a command in a sandbox, and following everything that it starts.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::fchown,
    },
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, SealFlags},
    process::Signal,
};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe::{Receiver, Sender},
};

pub use super::protocol::Ended;
use super::{
    Sandbox,
    cgroup::{Cgroup, Counters},
    files::file_error,
    protocol::{Exec, FileError, Order, StartFailure},
};
use crate::{
    model::{Error, Limits, ProcessInfo, Reason, Result, Timestamp, shorten},
    policy::masking::mask,
};

/// What a command needs that can be made before it may start.
pub struct PreparedSpawn {
    group: Group,
    cgroup_fds: Vec<OwnedFd>,
    /// For a failure to start, the end, stdout and stderr.
    pipes: [(Receiver, OwnedFd); 4],
}

/// A command that has been handed to init.
pub struct Process {
    pub group: Arc<Group>,
    /// For open stdin, or a terminal.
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
    /// The two sides that `Files::terminal` gives. It takes the output too.
    Terminal([OwnedFd; 2]),
}

/// What init and its child report about a command.
pub struct Status {
    failure: Receiver,
    ended: Receiver,
}

/// The cgroup of one command. Dropping it while it is empty lets a later command reuse it.
pub struct Group {
    pool: Arc<GroupPool>,
    cgroup: Cgroup,
    before: Counters,
}

/// A sandbox's idle command cgroups: making one costs more than starting a command does.
pub struct GroupPool {
    pub work: Cgroup,
    limits: Limits,
    idle: Mutex<Vec<Cgroup>>,
    made: AtomicU64,
}

/// The programs that a sandbox has been told to run. File servers are not among them.
pub struct Spawned {
    /// One that has ended may still be here.
    groups: Vec<Weak<Group>>,
    stillness: Stillness,
}

/// Names one stretch of time in which one sandbox has no process. Whoever sees the same one twice knows that no process
/// has run in between.
#[derive(Clone, Copy, PartialEq)]
pub struct Stillness(u64);

/// What a command's group has used and run into.
pub type Usage = Counters;

impl Sandbox {
    pub fn prepare_spawn(&self) -> anyhow::Result<PreparedSpawn> {
        let (group, cgroup_fds) = self.empty_group()?;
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

    /// `None` means that a process could be changing the files. A child is in its group only once it has started, so the
    /// caller keeps out whoever is between `spawn` and that.
    pub fn stillness(&self) -> Option<Stillness> {
        let spawned = self.spawned.lock();
        spawned.groups.iter().filter_map(Weak::upgrade).all(|group| group.is_empty()).then_some(spawned.stillness)
    }
}

impl Spawned {
    fn add(&mut self, group: &Arc<Group>) {
        self.groups.retain(|group| group.strong_count() > 0);
        self.groups.push(Arc::downgrade(group));
        self.stillness = Stillness::new();
    }
}

impl Default for Spawned {
    fn default() -> Self {
        Self { groups: Vec::new(), stillness: Stillness::new() }
    }
}

impl Stillness {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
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

impl GroupPool {
    pub fn new(work: Cgroup, limits: Limits) -> Self {
        Self { work, limits, idle: Mutex::default(), made: AtomicU64::new(0) }
    }

    pub fn take(self: &Arc<Self>) -> anyhow::Result<Group> {
        let idle = self.idle.lock().pop();
        let cgroup = idle.map_or_else(|| self.make(), Ok)?;
        Ok(Group { pool: self.clone(), before: cgroup.counters(&self.work), cgroup })
    }

    fn make(&self) -> anyhow::Result<Cgroup> {
        let cgroup = self.work.child(&self.made.fetch_add(1, Ordering::Relaxed).to_string());
        cgroup.create()?;
        // `work` enforces the limits. They are repeated here because Node reads only its own group's.
        cgroup.limit(&self.limits)?;
        Ok(cgroup)
    }
}

impl Group {
    pub(super) fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn is_empty(&self) -> bool {
        self.cgroup.is_empty()
    }

    pub fn signal(&self, signal: Signal) {
        self.cgroup.signal(signal);
    }

    /// Blocks until every process is gone.
    pub(super) fn kill(&self) -> anyhow::Result<()> {
        self.cgroup.kill(self.pool.limits.processes)
    }

    pub fn usage(&self) -> Usage {
        let (now, before) = (self.cgroup.counters(&self.pool.work), self.before);
        Usage {
            cpu_time: now.cpu_time.saturating_sub(before.cpu_time),
            throttled: now.throttled.saturating_sub(before.throttled),
            oom_kills: now.oom_kills.saturating_sub(before.oom_kills),
            refused_forks: now.refused_forks.saturating_sub(before.refused_forks),
        }
    }

    /// Asks every process to end, gives them `grace`, kills the rest, and waits until they are gone.
    pub async fn end(self: &Arc<Self>, grace: Duration) {
        if self.is_empty() {
            return;
        }
        if !grace.is_zero() {
            self.cgroup.signal(Signal::TERM);
            let _ = tokio::time::timeout(grace, self.emptied(Duration::from_millis(5))).await;
        }
        let group = self.clone();
        let killed = tokio::task::spawn_blocking(move || group.kill()).await;
        if let (Ok(Err(error)), false) = (killed, self.is_empty()) {
            tracing::error!("could not kill a command: {error:#}");
        }
    }

    /// Looks every `interval`, since cgroup v1 gives no notice.
    pub async fn emptied(&self, interval: Duration) {
        while !self.is_empty() {
            tokio::time::sleep(interval).await;
        }
    }

    /// The first `limit` processes. Blocks.
    pub fn processes(&self, limit: usize, deadline: Timestamp) -> Vec<ProcessInfo> {
        let described = self.cgroup.members().into_iter().filter_map(describe).take(limit);
        described.map(|(pid, command)| ProcessInfo { pid, command, deadline }).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.is_empty() {
            self.pool.idle.lock().push(self.cgroup.clone());
        }
    }
}

fn describe(host_pid: i32) -> Option<(u32, String)> {
    let read = |file: &str, limit| {
        let mut bytes = Vec::new();
        File::open(format!("/proc/{host_pid}/{file}")).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let status = read("status", 8192)?;
    let pid = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().last()?.parse().ok()?;
    // Masked before it is cut, which could leave part of a credential that is no longer known for one.
    let command = read("cmdline", 4096)?.trim_end_matches('\0').replace('\0', " ");
    Some((pid, shorten(&mask(&command), 256).into_owned()))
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
