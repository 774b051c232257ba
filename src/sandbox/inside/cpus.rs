//! Makes a sandbox look like a machine with as many CPUs as its limit, so that programs size their pools by that.
//!
//! The C library counts the CPUs that sysfs lists as online, Node those in /proc/stat, and most others those in their
//! affinity mask. None of this is a limit: the cgroup's quota is.

use std::fs;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::rootfs::replace_file;

/// Replaces the files that list the host's CPUs, if it has more than `count`.
pub fn hide_beyond(count: usize) -> Result<()> {
    let statistics = fs::read_to_string("/proc/stat")?;
    let is_of_one_cpu = |line: &&str| line.starts_with("cpu") && !line.starts_with("cpu ");
    let cpus: Vec<_> = statistics.lines().filter(is_of_one_cpu).filter_map(|line| line.split_once(' ')).collect();
    if cpus.len() <= count {
        return Ok(());
    }
    let mut lines: Vec<_> = statistics.lines().filter(|line| !is_of_one_cpu(line)).map(String::from).collect();
    lines.splice(1..1, cpus.iter().take(count).enumerate().map(|(number, (_, times))| format!("cpu{number} {times}")));
    replace_file("/proc/stat", &(lines.join("\n") + "\n"))?;
    let online = if count == 1 { "0\n".into() } else { format!("0-{}\n", count - 1) };
    replace_file("/sys/devices/system/cpu/online", &online)
}

/// Narrows this process's affinity to `count` CPUs. They begin with the one that the kernel has just chosen for it, the
/// least busy, so commands spread over the host.
pub fn keep_to(count: usize) {
    let Some(allowed) = sched_getaffinity(None).ok().filter(|allowed| allowed.count() as usize > count) else { return };
    let current = sched_getcpu().min(CpuSet::MAX_CPU);
    let mut chosen = CpuSet::new();
    (current..CpuSet::MAX_CPU)
        .chain(0..current)
        .filter(|&cpu| allowed.is_set(cpu))
        .take(count)
        .for_each(|cpu| chosen.set(cpu));
    let _ = sched_setaffinity(None, &chosen);
}
