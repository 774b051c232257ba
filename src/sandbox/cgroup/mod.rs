//! Control groups, v2 and v1, always beneath the daemon's own:
//! `sandboxd-<random>/<session>/{init, work/{<command>...}}`.

pub mod delegate;
pub mod freeze;
mod kill;
mod open_files;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cgroups_rs::{MaxValue, cpu::CpuController, memory::MemController, pid::PidController};
pub use kill::remove_trees;
use open_files::OpenFiles;

use crate::model::{Limits, Load};

/// The v1 controllers that a sandbox sees under /sys/fs/cgroup. The JVM ignores the others without `cpuset`.
pub const V1_VIEWS: [&str; 5] = ["memory", "pids", "cpu", "cpuacct", "cpuset"];
/// In spite of its name, it covers UDP too.
const V1_SOCKET_LIMIT: &str = "memory.kmem.tcp.limit_in_bytes";
const CPU_PERIOD_MICROS: u64 = 100_000;

/// One group: its directory for each controller. On v2 they are all the same.
#[derive(Clone, Debug)]
pub struct Cgroup {
    pub unified: bool,
    memory: PathBuf,
    pids: PathBuf,
    cpu: PathBuf,
    cpuacct: PathBuf,
    /// On v1, the cpuset group, which every session shares.
    cpuset: Option<PathBuf>,
    pub files: Arc<OpenFiles>,
}

/// Counters that only rise.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub cpu_time: Duration,
    pub throttled: Duration,
    pub oom_kills: u64,
    /// How often a socket was refused a buffer. Only v1 has a separate limit on those.
    pub refused_buffers: u64,
    pub refused_forks: u64,
}

impl Cgroup {
    /// The child group called `name`. This does not create it.
    pub fn child(&self, name: &str) -> Self {
        let [memory, pids, cpu, cpuacct] = [&self.memory, &self.pids, &self.cpu, &self.cpuacct].map(|d| d.join(name));
        Self { memory, pids, cpu, cpuacct, files: Arc::default(), ..self.clone() }
    }

    pub fn create(&self) -> Result<()> {
        self.dirs().iter().try_for_each(|dir| fs::create_dir(dir).with_context(|| format!("make {}", dir.display())))
    }

    /// The group's directories, without duplicates: v1 may mount several controllers together.
    pub fn dirs(&self) -> Vec<PathBuf> {
        let mut dirs = [&self.memory, &self.pids, &self.cpu, &self.cpuacct].map(PathBuf::clone).to_vec();
        dirs.sort();
        dirs.dedup();
        dirs
    }

    /// On v2, hands the controllers on to the children. The group must hold no process.
    pub fn enable_controllers(&self) -> Result<()> {
        if self.unified { write(&self.memory, "cgroup.subtree_control", "+cpu +memory +pids") } else { Ok(()) }
    }

    /// Files to which a single-threaded process writes `0` to join. On v1 that avoids a lock that costs milliseconds.
    pub fn entry_fds(&self) -> Result<Vec<Arc<File>>> {
        self.dirs().iter().map(|dir| self.entry_fd(dir)).collect()
    }

    /// Like `entry_fds`, for a session's first process, which also joins the cpuset. Its children inherit that.
    pub fn entry_fds_with_cpuset(&self) -> Result<Vec<Arc<File>>> {
        self.dirs().iter().chain(&self.cpuset).map(|dir| self.entry_fd(dir)).collect()
    }

    fn entry_fd(&self, dir: &Path) -> Result<Arc<File>> {
        let path = dir.join(if self.unified { "cgroup.procs" } else { "tasks" });
        let opened = self.files.get(path, |path| File::options().write(true).open(path));
        opened.with_context(|| format!("open {} to join it", dir.display()))
    }

    /// Like `entry_fds`, for the freezer's group on v1, which is not among this group's directories.
    pub fn entry_fd_of(&self, freezer: &freeze::FreezerGroup) -> Result<Arc<File>> {
        self.entry_fd(&freezer.0)
    }

    /// The directories that a sandbox sees, and their names under /sys/fs/cgroup.
    pub fn views(&self) -> Vec<(PathBuf, String)> {
        if self.unified {
            return vec![(self.memory.clone(), String::new())];
        }
        let dirs = [&self.memory, &self.pids, &self.cpu, &self.cpuacct].into_iter().chain(&self.cpuset);
        dirs.cloned().zip(V1_VIEWS.map(String::from)).collect()
    }

    /// Sets each limit and reads it back.
    pub fn limit(&self, limits: &Limits) -> Result<()> {
        let v2 = self.unified;
        let bytes = limits.memory.0 as i64;
        let memory = MemController::new(self.memory.clone(), v2);
        memory.set_limit(bytes).context("set the memory limit")?;
        // A kernel that does not account for swap lacks the file. On v1 the figure includes memory.
        if self.memory.join(if v2 { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" }).exists() {
            memory.set_memswap_limit(if v2 { 0 } else { bytes }).context("turn swap off")?;
        } else if !v2 {
            memory.set_swappiness(0).context("turn swap off")?;
        }
        let in_force = self.number(&self.memory, if v2 { "memory.max" } else { "memory.limit_in_bytes" }, "");
        ensure!((1..=limits.memory.0).contains(&in_force), "the memory limit did not take effect");
        // v1 counts sockets' buffers apart from other memory, and only once they have been given a limit.
        if !v2 && self.memory.join(V1_SOCKET_LIMIT).exists() {
            write(&self.memory, V1_SOCKET_LIMIT, &(bytes / 4).to_string())?;
        }

        let pids = self.pid_controller();
        let max = MaxValue::Value(limits.processes.into());
        pids.set_pid_max(max).context("set the process limit")?;
        ensure!(pids.get_pid_max()? == max, "the process limit did not take effect");

        let cpu = CpuController::new(self.cpu.clone(), v2);
        let quota = self.cpu_ceiling().min((limits.cpus * CPU_PERIOD_MICROS as f64) as i64);
        cpu.set_cfs_quota_and_period(Some(quota), Some(CPU_PERIOD_MICROS)).context("set the CPU limit")?;
        ensure!(cpu.cfs_quota()? == quota, "the CPU limit did not take effect");
        Ok(())
    }

    /// Gives the group a sixteenth of the usual weight against its siblings, or the usual weight again.
    pub fn set_low_weight(&self, is_low: bool) -> Result<()> {
        let (file, usual) = if self.unified { ("cpu.weight", 100) } else { ("cpu.shares", 1024) };
        write(&self.cpu, file, &(if is_low { usual / 16 } else { usual }).to_string())
    }

    pub fn cpu_time(&self) -> Duration {
        match self.unified {
            true => Duration::from_micros(self.number(&self.cpu, "cpu.stat", "usage_usec")),
            false => Duration::from_nanos(self.number(&self.cpuacct, "cpuacct.usage", "")),
        }
    }

    /// v1 refuses a quota above an ancestor's, where v2 applies the lower one by itself.
    fn cpu_ceiling(&self) -> i64 {
        let ancestors = self.cpu.ancestors().skip(1).take_while(|dir| !self.unified && dir.join("tasks").exists());
        let quotas = ancestors.filter_map(|dir| match self.number(dir, "cpu.cfs_quota_us", "") {
            0 => None,
            quota => (quota * CPU_PERIOD_MICROS).checked_div(self.number(dir, "cpu.cfs_period_us", "")),
        });
        quotas.min().map_or(i64::MAX, |quota| quota as i64)
    }

    fn pid_controller(&self) -> PidController {
        PidController::new(self.pids.clone(), self.unified)
    }

    /// Whether the group has no process. A removed group counts as empty, and a temporarily unreadable one does not.
    pub fn is_empty(&self) -> bool {
        match self.read_number(&self.pids, "pids.current", "") {
            Ok(count) => count == 0,
            Err(error) => !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)),
        }
    }

    pub fn load(&self) -> Load {
        // Memory use excludes the inactive file cache, which the kernel would drop first.
        let (usage, cache) = match self.unified {
            true => ("memory.current", "inactive_file"),
            false => ("memory.usage_in_bytes", "total_inactive_file"),
        };
        Load {
            cores: 0.0,
            memory: self.number(&self.memory, usage, "").saturating_sub(self.number(
                &self.memory,
                "memory.stat",
                cache,
            )),
            processes: self.number(&self.pids, "pids.current", ""),
            cpu_time: self.cpu_time(),
        }
    }

    /// This group's counters. Limit events include those of `parent`, which has the same limits, since kernels differ
    /// on where they count them.
    pub fn counters(&self, parent: &Self) -> Counters {
        let both = |dir: fn(&Self) -> &Path, file, key| {
            self.number(dir(self), file, key) + parent.number(dir(parent), file, key)
        };
        let refused_forks = both(|group| &group.pids, "pids.events", "max");
        match self.unified {
            true => Counters {
                cpu_time: self.cpu_time(),
                throttled: Duration::from_micros(both(|group| &group.cpu, "cpu.stat", "throttled_usec")),
                oom_kills: self.number(&self.memory, "memory.events", "oom_kill"),
                refused_buffers: 0,
                refused_forks,
            },
            false => Counters {
                cpu_time: self.cpu_time(),
                throttled: Duration::from_nanos(both(|group| &group.cpu, "cpu.stat", "throttled_time")),
                oom_kills: self.number(&self.memory, "memory.oom_control", "oom_kill"),
                refused_buffers: self.number(&self.memory, "memory.kmem.tcp.failcnt", ""),
                refused_forks,
            },
        }
    }

    /// The number after `key` in a cgroup's file. Zero if it has none, or if the group is gone.
    fn number(&self, dir: &Path, file: &str, key: &str) -> u64 {
        self.read_number(dir, file, key).unwrap_or(0)
    }

    fn read_number(&self, dir: &Path, file: &str, key: &str) -> io::Result<u64> {
        // One read from the start gives the whole file, as it is now.
        let mut bytes = [0; 8192];
        let length = self.files.get(dir.join(file), |path| File::open(path))?.read_at(&mut bytes, 0)?;
        let mut lines = str::from_utf8(&bytes[..length]).unwrap_or_default().lines();
        Ok(lines.find_map(|line| line.strip_prefix(key)?.trim().parse().ok()).unwrap_or(0))
    }
}

fn write(dir: &Path, file: &str, value: &str) -> Result<()> {
    let path = dir.join(file);
    let written = File::options().write(true).open(&path).and_then(|mut f| f.write(value.as_ref()));
    written.map(drop).with_context(|| format!("write {value:?} to {}", path.display()))
}
