//! Making processes without executing a new program.

use std::{
    fs, io,
    marker::PhantomData,
    os::fd::{FromRawFd, OwnedFd},
    panic::{self, AssertUnwindSafe},
    ptr,
};

use nix::sched::CloneFlags;

use super::check;

/// Proof that this process has one thread, so that a copy of it inherits no lock that another thread holds.
/// Code that has one starts no thread.
#[derive(Clone, Copy)]
pub struct SingleThreaded(PhantomData<*const ()>);

/// How a child ended, or that it was stopped.
pub struct Reaped {
    pub pid: i32,
    pub status: std::process::ExitStatus,
    pub max_rss: u64,
}

impl SingleThreaded {
    /// Checks that the process has one thread, and closes every inherited descriptor above 2. Call it first in `main`,
    /// before anything owns one.
    pub fn take_over_process() -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("the process has more than one thread"));
        }
        // SAFETY: the process has just started, so no Rust value owns a descriptor in this range.
        check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })?;
        Ok(Self(PhantomData))
    }

    /// Runs `child` in a copy of this process, in new `namespaces`. Returns its pid and a pidfd.
    pub fn clone_into(self, namespaces: CloneFlags, child: impl FnOnce()) -> io::Result<(i32, OwnedFd)> {
        let flags = libc::c_long::from(namespaces.bits() | libc::CLONE_PIDFD | libc::SIGCHLD);
        let mut pidfd: libc::c_int = -1;
        // SAFETY: with no CLONE_VM and no stack this is a fork, of a process that has one thread. The pidfd goes to
        // `parent_tid`, which is the third argument on both x86_64 and aarch64.
        let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0usize, 0usize) })?;
        if pid == 0 {
            finish_with(child);
        }
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok((pid as i32, unsafe { OwnedFd::from_raw_fd(pidfd) }))
    }

    /// Runs `child` in a copy of this process. Returns its pid.
    pub fn fork(self, child: impl FnOnce()) -> io::Result<i32> {
        // SAFETY: the process has one thread.
        match check(unsafe { libc::fork() }.into())? {
            0 => finish_with(child),
            pid => Ok(pid as i32),
        }
    }
}

/// Runs `child` and exits, since a forked child must never return or unwind into its parent's code.
fn finish_with(child: impl FnOnce()) -> ! {
    let failed = panic::catch_unwind(AssertUnwindSafe(child)).is_err();
    // SAFETY: `_exit` touches no memory of the process.
    unsafe { libc::_exit(failed.into()) }
}

/// Reaps one child that has ended, or reports one that has been stopped, if there is one.
pub fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to locals that outlive the call.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED, &raw mut usage) };
    (pid > 0).then(|| Reaped {
        pid,
        status: std::os::unix::process::ExitStatusExt::from_raw(status),
        max_rss: usage.ru_maxrss.unsigned_abs() * 1024,
    })
}

/// Has the kernel reap this process's children.
pub fn ignore_children() {
    // SAFETY: SIG_IGN installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Gives every signal its default action. The raw call also reaches the two signals that glibc keeps to itself,
/// which its `posix_spawn` leaves ignored.
pub fn default_signal_actions() {
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: 32 zero bytes are a kernel `sigaction` with SIG_DFL, which installs no handler. SIGKILL and SIGSTOP
        // fail harmlessly.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), ptr::null::<u8>(), 8usize) };
    }
}
