//! One running sandbox.

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Signal, pidfd_send_signal},
};

use super::{
    cgroup::{
        Cgroup,
        freeze::{FreezerGroup, thaw_tree},
        remove_trees,
    },
    channel::Channel,
    disk::{Disk, Flush},
    group::{Group, GroupPool, Spawned},
    owners::SocketOwners,
    parking::Parking,
    protocol::{Confinement, Order},
    sockets,
    weight::Weight,
};
use crate::model::{Limits, Load};

/// A running sandbox. Dropping it stops it.
pub struct Sandbox {
    footprint: Mutex<Option<Footprint>>,
    channel: Channel,
    pub(super) groups: Arc<GroupPool>,
    pub(super) parking: Mutex<Parking>,
    pub(super) spawned: Arc<Mutex<Spawned>>,
    /// The host's id for the sandbox's user, where that is not the daemon's own.
    pub(super) owner: Option<u32>,
    pub(super) freezer: Option<FreezerGroup>,
    confinement: Confinement,
}

/// A sandbox's resources on the host, even if it is half built. Dropping it releases them all: killing init ends every
/// other process, and the last exit frees the namespaces, the mounts and the loop device.
pub struct Footprint {
    cgroup: Cgroup,
    freezer: Option<FreezerGroup>,
    weight: Weight,
    /// Init's pid and pidfd.
    init: Option<(i32, OwnedFd)>,
    /// Syncs the disk when it is dropped, which is after init has died.
    pub flush: Option<Flush>,
    /// The workspace, if it lies in memory. A rootless daemon cannot reach it through init's folder in /proc.
    pub tmpfs: Option<OwnedFd>,
}

impl Sandbox {
    pub(super) fn new(
        footprint: Footprint,
        channel: Channel,
        work: Cgroup,
        limits: Limits,
        owner: Option<u32>,
        confinement: Confinement,
    ) -> Self {
        let groups = Arc::new(GroupPool::new(work, limits));
        let freezer = footprint.freezer.clone();
        Self {
            footprint: Mutex::new(Some(footprint)),
            channel,
            groups,
            parking: Mutex::default(),
            spawned: Arc::default(),
            owner,
            freezer,
            confinement,
        }
    }

    pub(super) fn confinement(&self) -> &Confinement {
        &self.confinement
    }

    /// Stops the sandbox, and blocks until its resources are released.
    pub fn stop(&self) {
        let footprint = self.footprint.lock().take();
        drop(footprint);
    }

    pub fn is_alive(&self) -> bool {
        // Init sends nothing after it is ready, so the channel becomes readable only when it closes.
        self.footprint.lock().is_some() && !is_readable(self.channel.as_fd(), 0)
    }

    pub fn load(&self) -> Load {
        let cores = self.footprint.lock().as_ref().map_or(0.0, |footprint| footprint.weight.cores);
        let load = self.groups.work.load();
        Load { cores, processes: load.processes.saturating_sub(self.has_parked_child().into()), ..load }
    }

    /// The bytes in use on the workspace's file system.
    pub fn disk_used(&self) -> Option<u64> {
        if let Some(disk) = self.disk() {
            return Some(disk.usage().ok()?.blocks);
        }
        let tmpfs = rustix::fs::fstatvfs(self.footprint.lock().as_ref()?.tmpfs.as_ref()?).ok()?;
        Some((tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize)
    }

    /// Whether any of its processes has opened a connection or sent a datagram, on loopback too. If that cannot be told, one has.
    pub fn has_used_network(&self) -> bool {
        self.init_pid().and_then(sockets::attempts) != Some(0)
    }

    /// Its disk, which a rootless sandbox lacks. Whoever holds that keeps it mounted, even once the sandbox has stopped.
    pub fn disk(&self) -> Option<Arc<Disk>> {
        Some(self.footprint.lock().as_ref()?.flush.as_ref()?.0.clone())
    }

    /// Kills every command if the sandbox's sockets hold more than they may, and returns whether they do. This blocks.
    pub fn enforce_socket_limit(&self) -> bool {
        let groups = self.spawned.lock().groups();
        let Some(pid) = self.init_pid().filter(|_| !groups.is_empty()) else { return false };
        // If init is still alive after the count, its pid was not another process's.
        let is_over = sockets::hold_too_much(pid, self.groups.limits.memory.0) && self.is_alive();
        if is_over {
            groups.iter().for_each(|group| group.kill_for_sockets());
        }
        is_over
    }

    /// Sets its [weight](super::weight) by how busy it has been since the last call. This blocks.
    pub fn adjust_weight(&self, has_processes: bool) {
        if let Some(Footprint { cgroup, weight, .. }) = &mut *self.footprint.lock() {
            weight.adjust(cgroup, has_processes);
        }
    }

    pub fn socket_owners(&self) -> SocketOwners {
        SocketOwners { init_pid: self.init_pid().unwrap_or_default(), spawned: self.spawned.clone() }
    }

    fn init_pid(&self) -> Option<i32> {
        Some(self.footprint.lock().as_ref()?.init.as_ref()?.0)
    }

    /// An empty cgroup for one child, and the descriptors through which the child joins it.
    pub(super) fn empty_group(&self) -> Result<(Group, Vec<Arc<File>>)> {
        let group = self.groups.take()?;
        group.cgroup().entry_fds().map(|cgroup_fds| (group, cgroup_fds))
    }

    /// Has init start a child, which enters its cgroup through `cgroup_fds`.
    pub(super) fn order(&self, order: &Order, fds: &[BorrowedFd], cgroup_fds: &[Arc<File>]) -> Result<()> {
        let fds: Vec<_> = fds.iter().copied().chain(cgroup_fds.iter().map(AsFd::as_fd)).collect();
        self.channel.send(order, &fds).context("reach the sandbox's init")
    }
}

impl Footprint {
    pub fn new(cgroup: Cgroup, freezer: Option<FreezerGroup>) -> Self {
        Self { cgroup, freezer, weight: Weight::default(), init: None, flush: None, tmpfs: None }
    }

    /// Creates the session's cgroups. Returns `work`, and the descriptors through which init joins that
    /// and then its own group.
    pub fn make_cgroups(&self, limits: &Limits) -> Result<(Cgroup, Vec<Arc<File>>)> {
        let init = self.cgroup.child("init");
        let work = self.cgroup.child("work");
        self.cgroup.create()?;
        self.cgroup.enable_controllers()?;
        init.create()?;
        work.create()?;
        work.limit(limits)?;
        let mut of_work = work.entry_fds_with_cpuset()?;
        let mut of_init = init.entry_fds_with_cpuset()?;
        if let Some(freezer) = &self.freezer {
            std::fs::create_dir_all(&freezer.0).context("make the freezer's cgroup")?;
            of_work.push(work.entry_fd_of(freezer)?);
            of_init.push(init.entry_fd_of(&freezer.parent())?);
        }
        Ok((work, of_work.into_iter().chain(of_init).collect()))
    }

    pub fn adopt_init(&mut self, pid: i32, pidfd: OwnedFd) {
        self.init = Some((pid, pidfd));
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        let freezer = self.freezer.take().map(|freezer| freezer.0).inspect(|dir| thaw_tree(dir));
        if let Some((_, init)) = &self.init {
            let _ = pidfd_send_signal(init, Signal::KILL);
            is_readable(init.as_fd(), 60);
        }
        if let Err(error) = remove_trees(&self.cgroup.dirs().into_iter().chain(freezer).collect::<Vec<_>>()) {
            tracing::error!("a sandbox's cgroup stays until the daemon stops: {error:#}");
        }
    }
}

pub(super) fn is_readable(fd: BorrowedFd, within_seconds: i64) -> bool {
    let timeout = Timespec { tv_sec: within_seconds, tv_nsec: 0 };
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout))) == Ok(1)
}
