//! Ending everything in a cgroup, and removing it.

use std::{
    collections::HashSet,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{Cgroup, freeze::thaw_tree, write};

/// How long to wait for killed processes to exit. One may be stuck in a slow disk write.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(1);

impl Cgroup {
    /// The processes in this group, by their ids on the host.
    pub fn members(&self) -> Vec<i32> {
        members(&self.pids)
    }

    pub fn signal(&self, signal: Signal) {
        signal_members(&self.pids, signal);
    }

    /// Kills every process in this group, and waits until they are gone. `processes` is the group's limit.
    pub fn kill(&self, processes: u32) -> Result<()> {
        let began = Instant::now();
        // A step that fails, as when descriptors have run out, is retried by the loop.
        while !self.is_empty() && began.elapsed() < KILL_TIMEOUT {
            if self.unified {
                let _ = write(&self.pids, "cgroup.kill", "1");
            } else {
                // v1 cannot kill a group at once, so its members must first be kept from multiplying.
                let _ = write(&self.pids, "pids.max", "0");
                self.signal(Signal::KILL);
            }
            sleep(POLL);
        }
        write(&self.pids, "pids.max", &processes.to_string())?;
        ensure!(self.is_empty(), "processes in {} outlived SIGKILL", self.pids.display());
        Ok(())
    }
}

/// Removes cgroups with all beneath them, killing what is left in them. One that is already gone is no error.
pub fn remove_trees(dirs: &[PathBuf]) -> Result<()> {
    let began = Instant::now();
    dirs.iter().for_each(|dir| thaw_tree(dir));
    for dir in dirs {
        while let Err(error) = remove_tree(dir) {
            if error.kind() != ErrorKind::ResourceBusy || began.elapsed() > KILL_TIMEOUT {
                return Err(error).with_context(|| format!("remove {}", dir.display()));
            }
            sleep(POLL);
        }
    }
    Ok(())
}

fn remove_tree(dir: &Path) -> std::io::Result<()> {
    let remove = || match fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    };
    remove().or_else(|_| {
        signal_members(dir, Signal::KILL);
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        for child in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            // If a child cannot be removed, removing its parent fails too, and reports the error.
            let _ = remove_tree(&child.path());
        }
        remove()
    })
}

fn members(dir: &Path) -> Vec<i32> {
    let list = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Signals every process in a cgroup. It opens each one's pidfd before checking membership again, so a pid that the
/// host has reused is never signalled.
fn signal_members(dir: &Path, signal: Signal) {
    for batch in members(dir).chunks(128) {
        let pin = |&pid| Some((pid, pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?));
        let pinned: Vec<_> = batch.iter().filter_map(pin).collect();
        let present: HashSet<_> = members(dir).into_iter().collect();
        for (_, pidfd) in pinned.iter().filter(|(pid, _)| present.contains(pid)) {
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }
}
