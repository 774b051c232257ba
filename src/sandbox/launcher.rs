//! The daemon's handle on the launcher, the single-threaded process that clones each init.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::Context;
use parking_lot::Mutex;

use super::{
    channel::{Channel, take},
    fault::{Blame, Fault, Mechanism},
    protocol::{Errand, Launched, uptime},
};

/// The argument with which the daemon executes itself as the launcher.
pub const LAUNCHER_ARGUMENT: &str = "__launcher";

pub struct Launcher {
    state_dir: PathBuf,
    cgroups: Vec<PathBuf>,
    running: Mutex<Option<Running>>,
    /// When the launcher is to kill every sandbox, on the [`uptime`] clock.
    deadline: Mutex<Option<Duration>>,
}

struct Running {
    process: Child,
    channel: Channel,
}

impl Launcher {
    /// The launcher removes `cgroups` if the daemon dies.
    pub fn new(state_dir: PathBuf, cgroups: Vec<PathBuf>) -> Self {
        Self { state_dir, cgroups, running: Mutex::default(), deadline: Mutex::default() }
    }

    /// Starts an init that talks on `channel`, and returns its pid and a pidfd. Replaces a launcher that has died.
    /// `owner` is the host's uid that is to own its user namespace, if not the daemon's.
    pub fn launch(&self, channel: BorrowedFd, owner: Option<u32>) -> Result<(i32, OwnedFd), Fault> {
        let mut slot = self.running.lock();
        let running = self.alive(slot.take()).context("start the launcher").blame(Mechanism::Namespaces)?;
        let answer = running
            .channel
            .send(&Errand::Launch { owner }, &[channel])
            .and_then(|()| running.channel.receive::<Launched>());
        let (pid, mut fds) = answer.context("ask the launcher").blame(Mechanism::Namespaces)?;
        *slot = Some(running);
        let pid = pid?;
        let [pidfd] = take(&mut fds).blame(Mechanism::Namespaces)?;
        Ok((pid, pidfd))
    }

    pub fn live_until(&self, limit: Instant) -> io::Result<()> {
        let deadline = uptime() + limit.saturating_duration_since(Instant::now());
        let mut slot = self.running.lock();
        *self.deadline.lock() = Some(deadline);
        let running = self.alive(slot.take())?;
        slot.insert(running).channel.send(&Errand::LiveUntil(deadline), &[])
    }

    fn alive(&self, mut running: Option<Running>) -> io::Result<Running> {
        running.take_if(|running| !matches!(running.process.try_wait(), Ok(None)));
        running.map_or_else(|| self.spawn(), Ok)
    }

    pub fn stop(&self) {
        self.running.lock().take();
    }

    fn spawn(&self) -> io::Result<Running> {
        let (channel, theirs) = Channel::pair(Duration::from_secs(30))?;
        let process = Command::new("/proc/self/exe")
            .arg0("sandboxd")
            .arg(LAUNCHER_ARGUMENT)
            .env_clear()
            .current_dir(&self.state_dir)
            // A separate process group, so that Ctrl-C reaches only the daemon, which stops the rest in order.
            .process_group(0)
            .stdin(theirs.as_fd().try_clone_to_owned()?)
            .stdout(Stdio::null())
            .spawn()?;
        let running = Running { process, channel };
        running.channel.send(&(&self.cgroups, *self.deadline.lock()), &[])?;
        Ok(running)
    }
}

impl Drop for Running {
    /// Kills the launcher before its channel closes, which it would take to mean that the daemon had died.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
