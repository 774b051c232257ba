//! Init: pid 1 of a session. It builds and confines the sandbox, then starts commands and reaps them.
//! When it exits the kernel kills every other process in the session.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
};

use anyhow::Context;
use nix::{
    sched::{CloneFlags, unshare},
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};
use rustix::event::{PollFd, PollFlags, poll};

use super::{accounts, command, confine, cpus, enter_cgroup, file_server, network, rootfs, seccomp::Refusals};
use crate::{
    model::{Exit, WORKSPACE},
    sandbox::{
        channel::{Channel, take},
        fault::{Blame, Fault, Mechanism},
        protocol::{Confinement, Ended, HOST_NAME, Order, Ready, Setup, StartFailure, Storage},
    },
    sys::{self, SingleThreaded},
};

/// A process that init has started. It reaps orphans too, and knows nothing of those.
enum Child {
    /// Has the pipe on which to report its exit.
    Command(OwnedFd),
    FileServer,
}

pub fn main(single: SingleThreaded, daemon: Channel, refusals: &Refusals) {
    // The daemon sends the setup once it has mapped our ids.
    let Ok((setup, fds)) = daemon.receive::<Setup>() else { return };
    let answered = match set_up(&setup, fds, refusals) {
        Ok((confinement, fds)) => {
            daemon.send(&Ready::Ok(confinement), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        }
        Err(fault) => return drop(daemon.send(&Ready::Err(fault), &[])),
    };
    let _ = answered.and_then(|()| serve(single, &daemon, &setup));
}

/// Builds and confines the sandbox. The order matters: each step gives up something that earlier ones need.
fn set_up(setup: &Setup, mut fds: Vec<OwnedFd>, refusals: &Refusals) -> Result<(Confinement, Vec<OwnedFd>), Fault> {
    use Mechanism::*;
    let mut given = rootfs::Given::take(setup, &mut fds).blame(Mounts)?;
    leave_the_launcher().blame(Namespaces)?;
    root_cgroup_namespace(&fds).blame(Cgroups)?;
    // The state directory is closed to everyone but the daemon's user, which we still are.
    rootfs::attach_from_host(setup, &mut given).blame(Mounts)?;
    confine::leave_the_daemons_user().blame(Namespaces)?;
    let working_dir = rootfs::mount_scratch(setup, &mut given).blame(Mounts)?;
    rootfs::mount_proc().blame(Proc)?;
    rootfs::pivot().blame(Mounts)?;
    let (sockets, holds_connections) = network::set_up(setup.socket_buffer).blame(Network)?;
    confine::set_kernel_quotas(&setup.kernel_quotas).blame(Namespaces)?;
    cpus::hide_beyond(setup.cpus).blame(Proc)?;
    rootfs::seal_proc().blame(Proc)?;
    if setup.renames_user {
        accounts::rename_user(setup.writable_root).blame(Mounts)?;
    }
    let late = working_dir.map(|folder| (folder, &setup.working_dir)).into_iter();
    for (folder, path) in late.chain(given.shared_folders.into_iter().zip(setup.mounts.keys())) {
        rootfs::mount_after_pivot(&folder, path).blame(Mounts)?;
    }

    let tmpfs = matches!(setup.storage, Storage::Memory(_)).then(|| File::open(WORKSPACE)).transpose().blame(Mounts)?;

    confine::set_resource_limits().blame(Capabilities)?;
    confine::drop_capabilities(setup.writable_root).blame(Capabilities)?;
    let landlock_abi = confine::apply_landlock(setup).blame(Landlock)?;
    refusals.install().blame(Seccomp)?;
    Ok((Confinement { landlock_abi, holds_connections }, tmpfs.map(OwnedFd::from).into_iter().chain(sockets).collect()))
}

fn leave_the_launcher() -> anyhow::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    rustix::process::setsid()?;
    rustix::process::umask(0o022.into());
    rustix::thread::set_name(c"init")?;
    sys::default_signal_actions();
    nix::unistd::sethostname(HOST_NAME).context("set the host name")
}

/// Commands should see `work` as the root of the cgroup tree, and init should be outside its limits.
fn root_cgroup_namespace(cgroup_fds: &[OwnedFd]) -> anyhow::Result<()> {
    let (work, init) = cgroup_fds.split_at(cgroup_fds.len() / 2);
    enter_cgroup(work).context("enter the session's cgroup")?;
    unshare(CloneFlags::CLONE_NEWCGROUP).context("make a cgroup namespace")?;
    enter_cgroup(init).context("enter init's cgroup")
}

/// Runs the daemon's orders and reaps children, until the daemon closes the channel.
fn serve(single: SingleThreaded, daemon: &Channel, setup: &Setup) -> io::Result<()> {
    let mask = SigSet::from(Signal::SIGCHLD);
    mask.thread_block()?;
    let children = SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // Block SIGPIPE, so that writing a report to a pipe that the daemon has closed is harmless.
    SigSet::from(Signal::SIGPIPE).thread_block()?;
    let mut own_children = HashMap::new();
    loop {
        let mut events = [PollFd::new(daemon, PollFlags::IN), PollFd::new(&children, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        if !events[1].revents().is_empty() {
            children.read_signal()?;
            while let Some(child) = sys::reap() {
                handle_change(&mut own_children, &child);
            }
        }
        if !events[0].revents().is_empty() {
            let (order, fds) = daemon.receive()?;
            own_children.extend(handle_order(single, setup, order, fds)?);
        }
    }
}

/// Deals with a process that has ended or has been stopped.
fn handle_change(own_children: &mut HashMap<i32, Child>, child: &sys::Reaped) {
    if child.status.stopped_signal().is_none() {
        if let Some(Child::Command(pipe)) = own_children.remove(&child.pid) {
            report(&pipe, &ended(child));
        }
    } else if let Some(Child::FileServer) = own_children.get(&child.pid) {
        // Under a rootless daemon a command can stop a file server, for which a thread of the daemon is waiting.
        let _ = kill(Pid::from_raw(child.pid), Signal::SIGKILL);
    }
}

/// Carries out one order, and returns the child that it has started.
fn handle_order(
    single: SingleThreaded,
    setup: &Setup,
    order: Order,
    mut fds: Vec<OwnedFd>,
) -> io::Result<Option<(i32, Child)>> {
    match order {
        Order::Prepare { as_root } => {
            let [channel, ended] = take(&mut fds)?;
            let channel = Channel::from(channel);
            let forked = single.fork(|| report(&channel, &command::exec(setup, as_root, &channel, fds)));
            if let Err(error) = &forked {
                report(&channel, &StartFailure::Enter(error.raw_os_error().unwrap_or(libc::EIO)));
            }
            Ok(forked.ok().map(|pid| (pid, Child::Command(ended))))
        }
        Order::ServeFiles(rights) => {
            let [channel] = take(&mut fds)?;
            // On failure the daemon finds the channel closed.
            let forked = single.fork(|| drop(file_server::serve(setup, &channel.into(), rights, &fds)));
            Ok(forked.ok().map(|pid| (pid, Child::FileServer)))
        }
    }
}

fn ended(child: &sys::Reaped) -> Ended {
    let exit = child.status.signal().map_or(Exit::Code(child.status.code().unwrap_or_default()), Exit::Signal);
    let nearly_full = |disk: rustix::fs::StatVfs| disk.f_bavail * disk.f_frsize < 1 << 20 || disk.f_favail == 0;
    Ended { exit, max_rss: child.max_rss, disk_full: rustix::fs::statvfs(WORKSPACE).is_ok_and(nearly_full) }
}

fn report(pipe: impl AsFd, message: &impl serde::Serialize) {
    if let Ok(bytes) = postcard::to_slice(message, &mut [0; 64]) {
        let _ = rustix::io::write(pipe, bytes);
    }
}
