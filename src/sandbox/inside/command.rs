//! Turns a child of init into a command.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::Command,
};

use nix::sys::signal::SigSet;

use super::{confine, cpus, enter_cgroup, paths};
use crate::{
    model::Program,
    sandbox::protocol::{Exec, Setup, StartFailure},
};

/// Returns only if the command could not be started.
pub fn exec(setup: &Setup, request: File, stdio: [OwnedFd; 3], cgroup_fds: &[OwnedFd]) -> StartFailure {
    let Err(failure) = try_exec(setup, request, stdio, cgroup_fds);
    failure
}

fn try_exec(
    setup: &Setup,
    request: File,
    stdio: [OwnedFd; 3],
    cgroup_fds: &[OwnedFd],
) -> Result<Infallible, StartFailure> {
    let errno = |error: io::Error| error.raw_os_error().unwrap_or(libc::EINVAL);
    let exec = enter(setup, request, cgroup_fds).map_err(errno).map_err(StartFailure::Enter)?;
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

fn enter(setup: &Setup, mut request: File, cgroup_fds: &[OwnedFd]) -> io::Result<Exec> {
    enter_cgroup(cgroup_fds)?;
    cpus::keep_to(setup.cpus);
    rustix::process::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let mut bytes = Vec::new();
    request.read_to_end(&mut bytes)?;
    let exec: Exec = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
    if exec.as_root { confine::check_root_is_allowed() } else { confine::become_user(setup.user) }.map(|()| exec)
}
