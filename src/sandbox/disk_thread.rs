//! Threads that work on a session's disk from outside its sandbox.

use std::{io, os::fd::BorrowedFd};

use caps::CapSet;
use nix::{
    sched::{CloneFlags, unshare},
    unistd::{setfsgid, setfsuid},
};

/// Runs `work` with `root` as its root directory, so that no path or link that a workload has made leads out of it.
pub fn confined_to<T: Send>(
    root: BorrowedFd,
    root_id: u32,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    in_own_thread(|| {
        unshare(CloneFlags::CLONE_FS)?;
        rustix::process::fchdir(root)?;
        rustix::process::chroot(".")?;
        act_as_root_of(root_id)?;
        work()
    })?
}

/// For work that changes a thread's root, namespace or ids, which must end with it.
pub fn in_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, work)?.join().map_err(|_| io::Error::other("a thread panicked"))
    })
}

/// Has this thread make files as the sandbox's root, since the host's has no id on a mapped disk. It keeps its rights.
pub fn act_as_root_of(root_id: u32) -> io::Result<()> {
    setfsgid(root_id.into());
    setfsuid(root_id.into());
    caps::read(None, CapSet::Permitted)
        .and_then(|all| caps::set(None, CapSet::Effective, &all))
        .map_err(io::Error::other)
}
