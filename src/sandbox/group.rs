//! The cgroup of one command, which holds everything that the command starts.

use std::{
    fs::File,
    io::Read,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::Signal;

use super::{
    cgroup::{Cgroup, Counters},
    instance::is_readable,
};
use crate::{
    model::{Limits, ProcessInfo, Timestamp, shorten},
    policy::masking::mask,
};

/// The cgroup of one command. Dropping it while it is empty lets a later command reuse it.
pub struct Group {
    id: GroupId,
    pool: Arc<GroupPool>,
    cgroup: Cgroup,
    before: Counters,
    /// How often the daemon has killed its processes for their sockets' memory.
    killed_for_sockets: AtomicU64,
    /// While its child has no command, the pipe on which init reports that child's exit. The cgroup cannot be reused
    /// before that, since it looks empty until the child has joined.
    pub(super) pending_exit: Option<OwnedFd>,
}

/// Tells one command's group from every other, though their cgroups are reused.
#[derive(Clone, Copy, PartialEq)]
pub struct GroupId(u64);

/// A sandbox's pool of idle command cgroups. They are reused, since making one costs more than starting a command.
pub struct GroupPool {
    pub work: Cgroup,
    pub limits: Limits,
    /// Only the last has its files open.
    idle: Mutex<Vec<Cgroup>>,
    /// The cgroups of children that were never given a command, each with the pipe on which init reports its exit.
    vacating: Mutex<Vec<(Cgroup, OwnedFd)>>,
    made: AtomicU64,
}

/// The programs that a sandbox has been told to run. File servers are not among them.
pub struct Spawned {
    /// The commands' cgroups. Those of commands that have ended may still be listed.
    groups: Vec<Weak<Group>>,
    stillness: Stillness,
}

/// Identifies one period in which a sandbox has no process. If two readings are equal, no process has run in between.
#[derive(Clone, Copy, PartialEq)]
pub struct Stillness(u64);

/// The resources that a command's group has used, and the limits that it has hit.
pub type Usage = Counters;

impl Spawned {
    /// The current period without processes, or `None` if a process is alive.
    pub fn stillness(&self) -> Option<Stillness> {
        self.groups.iter().filter_map(Weak::upgrade).all(|group| group.is_empty()).then_some(self.stillness)
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.groups.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn add(&mut self, group: &Arc<Group>) {
        self.groups.retain(|group| group.strong_count() > 0);
        self.groups.push(Arc::downgrade(group));
        self.end_stillness();
    }

    pub fn end_stillness(&mut self) {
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

impl GroupPool {
    pub fn new(work: Cgroup, limits: Limits) -> Self {
        Self { work, limits, idle: Mutex::default(), vacating: Mutex::default(), made: AtomicU64::new(0) }
    }

    pub fn take(self: &Arc<Self>) -> anyhow::Result<Group> {
        self.reclaim_vacated();
        let idle = self.idle.lock().pop();
        let cgroup = idle.map_or_else(|| self.make(), Ok)?;
        if self.work.files.are_kept() {
            cgroup.files.keep();
        }
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = GroupId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let (before, killed_for_sockets, pending_exit) = Default::default();
        Ok(Group { id, pool: self.clone(), cgroup, before, killed_for_sockets, pending_exit })
    }

    /// That makes each later command's start faster.
    pub fn keep_files_open(&self) {
        self.work.files.keep();
    }

    pub fn close_files(&self) {
        self.reclaim_vacated();
        self.work.files.close();
        self.idle.lock().iter().for_each(|cgroup| cgroup.files.close());
    }

    fn reclaim_vacated(&self) {
        for (cgroup, _) in self.vacating.lock().extract_if(.., |(_, exit)| is_readable(exit.as_fd(), 0)) {
            self.put_back(cgroup);
        }
    }

    fn put_back(&self, cgroup: Cgroup) {
        let mut idle = self.idle.lock();
        idle.last().inspect(|last| last.files.close());
        idle.push(cgroup);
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
    pub fn id(&self) -> GroupId {
        self.id
    }

    pub(super) fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// Leaves all that has happened so far out of its usage.
    pub(super) fn start_counting(&mut self) {
        self.before = self.cgroup.counters(&self.pool.work);
    }

    /// For a group that may live long, and is seldom read.
    pub fn close_files(&self) {
        self.cgroup.files.close();
    }

    pub fn is_empty(&self) -> bool {
        self.cgroup.is_empty()
    }

    pub fn signal(&self, signal: Signal) {
        self.cgroup.signal(signal);
    }

    /// Kills the group's processes, and blocks until all are gone.
    pub(super) fn kill(&self) -> anyhow::Result<()> {
        self.cgroup.kill(self.pool.limits.processes)
    }

    /// Kills the group's processes, and reports that as the kernel's own kills at the memory limit are.
    pub(super) fn kill_for_sockets(&self) {
        if !self.is_empty() {
            self.killed_for_sockets.fetch_add(1, Ordering::Release);
            self.signal(Signal::KILL);
        }
    }

    pub fn usage(&self) -> Usage {
        let now = self.cgroup.counters(&self.pool.work);
        let before = self.before;
        Usage {
            cpu_time: now.cpu_time.saturating_sub(before.cpu_time),
            throttled: now.throttled.saturating_sub(before.throttled),
            oom_kills: now.oom_kills.saturating_sub(before.oom_kills) + self.killed_for_sockets.load(Ordering::Acquire),
            refused_buffers: now.refused_buffers.saturating_sub(before.refused_buffers),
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

    /// Waits until the group is empty. It polls every `interval`, since cgroup v1 sends no notification.
    pub async fn emptied(&self, interval: Duration) {
        while !self.is_empty() {
            tokio::time::sleep(interval).await;
        }
    }

    /// The first `limit` processes. Blocks.
    pub fn processes(&self, limit: usize, deadline: Timestamp) -> Vec<ProcessInfo> {
        let mut waits_left = 20;
        let described = self.cgroup.members().into_iter().filter_map(|pid| describe(pid, &mut waits_left)).take(limit);
        described.map(|(pid, command)| ProcessInfo { pid, command, deadline }).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(exit) = self.pending_exit.take() {
            self.close_files();
            self.pool.vacating.lock().push((self.cgroup.clone(), exit));
        } else if self.is_empty() {
            self.pool.put_back(self.cgroup.clone());
        }
    }
}

/// A process's pid in its sandbox, and its command line or, like `ps`, its name in brackets.
fn describe(host_pid: i32, waits_left: &mut u32) -> Option<(u32, String)> {
    let read = |file: &str, limit| {
        let mut bytes = Vec::new();
        File::open(format!("/proc/{host_pid}/{file}")).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let status = read("status", 8192)?;
    let pid = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().last()?.parse().ok()?;
    // A process has no command line in the middle of `execve`, which is where a job that was just started often is.
    let command_line = || read("cmdline", 4096).map(|line| line.trim_end_matches('\0').replace('\0', " "));
    let mut command = command_line()?;
    while command.trim().is_empty() && *waits_left > 0 {
        *waits_left -= 1;
        std::thread::sleep(Duration::from_millis(1));
        command = command_line()?;
    }
    if command.trim().is_empty() {
        command = format!("[{}]", status.lines().next()?.trim_start_matches("Name:").trim());
    }
    // Mask before shortening, which could leave part of a credential that is no longer recognized.
    Some((pid, shorten(&mask(&command), 256).into_owned()))
}
