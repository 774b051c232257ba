//! The code that runs outside the daemon's process: the launcher, each session's init, and init's children.
//! All of it is single-threaded.

mod accounts;
mod changes;
mod command;
mod confine;
mod cpus;
mod file_server;
mod init;
pub mod launcher;
mod listing;
mod locate;
mod manifest;
mod move_remove;
mod netlink;
mod network;
mod nftables;
mod pack;
mod paths;
mod put;
mod rootfs;
mod search;
mod seccomp;
mod syscalls;
mod watch;
mod workbook;

use std::{io, os::fd::OwnedFd};

/// Moves this process into a cgroup, by writing to its `cgroup.procs` or `tasks` files.
fn enter_cgroup(cgroup_fds: &[OwnedFd]) -> io::Result<()> {
    if cgroup_fds.is_empty() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(cgroup_fds.iter().try_for_each(|fd| rustix::io::write(fd, b"0").map(drop))?)
}
