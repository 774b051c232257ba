//! Turns a child of init into a command.

use std::{
    convert::Infallible,
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::Command,
};

use nix::sys::signal::SigSet;

use super::{confine, cpus, enter_cgroup, paths};
use crate::{
    model::Program,
    sandbox::{
        channel::{Channel, from_file, take},
        protocol::{Exec, Setup, StartFailure},
    },
};

/// Gets ready, waits for a command, and executes it. Returns only if none comes, or if it cannot be started.
pub fn exec(setup: &Setup, as_root: bool, daemon: &Channel, cgroup_fds: Vec<OwnedFd>) -> StartFailure {
    match get_ready(setup, as_root, cgroup_fds).and_then(|()| receive_command(daemon)) {
        Ok((exec, stdio)) => {
            let Err(failure) = try_exec(setup, &exec, stdio);
            failure
        }
        Err(error) => StartFailure::Enter(errno(error)),
    }
}

fn get_ready(setup: &Setup, as_root: bool, cgroup_fds: Vec<OwnedFd>) -> io::Result<()> {
    enter_cgroup(&cgroup_fds)?;
    rustix::process::setsid()?;
    rustix::thread::set_name(c"waiting")?;
    SigSet::empty().thread_set_mask()?;
    if as_root { confine::check_root_is_allowed() } else { confine::become_user(setup.user) }
}

fn receive_command(daemon: &Channel) -> io::Result<(Exec, [OwnedFd; 3])> {
    let ((), mut fds) = daemon.receive()?;
    let [request] = take(&mut fds)?;
    Ok((from_file(request)?, take(&mut fds)?))
}

fn try_exec(setup: &Setup, exec: &Exec, stdio: [OwnedFd; 3]) -> Result<Infallible, StartFailure> {
    cpus::keep_to(setup.cpus);
    std::env::set_current_dir(&exec.cwd).map_err(errno).map_err(StartFailure::Cwd)?;
    let [mut stdin, stdout, stderr] = stdio;
    if let Some(path) = &exec.stdin_path {
        stdin = paths::open_regular(path).map_err(StartFailure::Stdin)?.into();
    }

    let argv: Vec<&str> = match &exec.program {
        // Bash reads ~/.bashrc even for `-c` when it takes its stdin for a remote shell's socket.
        Program::Shell(line) if Path::new("/bin/bash").exists() => vec!["/bin/bash", "--norc", "-c", "--", line],
        Program::Shell(line) => vec!["/bin/sh", "-c", line],
        Program::Argv(argv) => argv.iter().map(String::as_str).collect(),
    };
    if exec.on_terminal {
        rustix::process::ioctl_tiocsctty(&stdin).map_err(|error| StartFailure::Enter(error.raw_os_error()))?;
    }
    let (program, arguments) = argv.split_first().ok_or(StartFailure::Exec(libc::EINVAL))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(&exec.env).stdin(stdin).stdout(stdout).stderr(stderr);
    Err(StartFailure::Exec(errno(command.exec())))
}

fn errno(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}
