//! The code that runs outside the daemon's process: the launcher, each session's init, and init's children.
//! All of it is single-threaded.

mod changes;
mod command;
mod confine;
mod file_server;
mod init;
pub mod launcher;
mod listing;
mod locate;
mod moving;
mod netlink;
mod network;
mod rootfs;
mod seccomp;
mod syscalls;

use std::{io, os::fd::OwnedFd};

/// Moves this process into the cgroup whose doors these are.
fn enter_cgroup(doors: &[OwnedFd]) -> io::Result<()> {
    if doors.is_empty() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(doors.iter().try_for_each(|door| rustix::io::write(door, b"0").map(drop))?)
}
