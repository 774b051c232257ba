//! The launcher: a fresh, small process from which each init is cloned, so that none holds a copy of the daemon's
//! memory, environment or descriptors.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use caps::CapSet;
use nix::{
    sched::CloneFlags,
    unistd::{seteuid, setfsuid},
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{init, seccomp};
use crate::{
    sandbox::{
        cgroup::remove_trees,
        channel::{Channel, take},
        fault::{Blame, Fault, Mechanism},
        protocol::{Errand, Launched, uptime},
    },
    sys::{self, SingleThreaded},
};

/// The namespaces that init is cloned into. It makes its cgroup namespace itself, once it is in the right group.
const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWUSER
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWNET)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS);

/// Serves the daemon, whose channel is stdin, until the daemon exits or misses its deadline.
pub fn main() -> Result<()> {
    let single = SingleThreaded::take_over_process()?;
    sys::ignore_children();
    let daemon = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ((cgroups, mut deadline), _) =
        daemon.receive::<(Vec<PathBuf>, Option<Duration>)>().context("only the daemon can start a launcher")?;
    let mut daemon = Some(daemon);
    let filters = seccomp::install_allowlist().and_then(|()| seccomp::Refusals::compile());

    while let Some(Ok((errand, fds))) = daemon.as_ref().filter(|it| is_ready_by(it, deadline)).map(Channel::receive) {
        let owner = match errand {
            Errand::Launch { owner } => owner,
            Errand::LiveUntil(later) => {
                deadline = Some(later);
                continue;
            }
        };
        let launched = match &filters {
            Ok(refusals) => launch(single, refusals, &mut daemon, owner, fds),
            Err(error) => Err(Fault { mechanism: Mechanism::Seccomp, cause: format!("{error:#}") }),
        };
        let Some(daemon) = &daemon else { break };
        // If the daemon has gone, the next receive says so.
        let _ = match launched {
            Ok((pid, pidfd)) => daemon.send(&Launched::Ok(pid), &[pidfd.as_fd()]),
            Err(fault) => daemon.send(&Launched::Err(fault), &[]),
        };
    }
    // The daemon was killed or is frozen: in a clean shutdown it would have stopped the launcher first.
    remove_trees(&cgroups)
}

fn is_ready_by(daemon: &Channel, deadline: Option<Duration>) -> bool {
    let left = || deadline.and_then(|at| Timespec::try_from(at.saturating_sub(uptime())).ok());
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(daemon, PollFlags::IN)], left().as_ref())) == Ok(1)
}

fn launch(
    single: SingleThreaded,
    refusals: &seccomp::Refusals,
    daemon: &mut Option<Channel>,
    owner: Option<u32>,
    mut fds: Vec<OwnedFd>,
) -> Result<(i32, OwnedFd), Fault> {
    let [channel] = take(&mut fds).blame(Mechanism::Namespaces)?;
    let child = || {
        // In the child only: init must not be able to speak as the launcher.
        *daemon = None;
        init::main(single, channel.into(), refusals);
    };
    owner.map(take_effective_uid).transpose().context("take the sandbox's uid").blame(Mechanism::Namespaces)?;
    let cloned = single.clone_into(NAMESPACES, child);
    owner.map(|_| take_effective_uid(0)).transpose().context("become root again").blame(Mechanism::Namespaces)?;
    cloned.context("clone into new namespaces").blame(Mechanism::Namespaces)
}

/// Changes root's effective uid, and nothing else about its rights. A user namespace is owned by the effective uid that
/// makes it, and all that its processes take of the kernel's per-user quotas counts against that owner.
fn take_effective_uid(uid: u32) -> Result<()> {
    seteuid(uid.into())?;
    setfsuid(0.into());
    Ok(caps::set(None, CapSet::Effective, &caps::read(None, CapSet::Permitted)?)?)
}
