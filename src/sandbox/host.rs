//! The host's isolation mechanisms, and the steps that build a sandbox from them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::{TcpListener, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use rustix::process::{getegid, geteuid};

use super::{
    cgroup::delegate::Tree,
    channel::{Channel, take},
    disk::{self, Disk, Flush, Formatter},
    fault::{Blame, Fault, Mechanism, Unfit},
    instance::{Footprint, Sandbox},
    launcher::Launcher,
    layers::{self, Layers},
    overlay::Sources,
    protocol::{
        Confinement, DISK_MOUNT, EMPTY_FOLDER, Ids, ROOT_MOUNT, Ready, Root, SCRATCH, Setup, Storage, WORKING_DIR,
    },
    shared_folders,
    skeleton::add_mount_point,
    sockets,
};
use crate::model::{Layer, Layout, Limits, Size, USER, USERS_HOME, WorkspaceStorage};

/// Sessions take their host uids from here up, one range for each loop device, so no two on a machine share one.
/// systemd leaves 0x7000_0000 to 0x7FFD_FFFF unassigned, and some programs take ids above 2^31 for negative.
const FIRST_UID: u32 = 0x7000_0000;
const UIDS_PER_SESSION: u32 = 1 << 16;
const UID_RANGES: u32 = 0xFFE;

/// The highest score that there is. If the host runs out of memory, sandboxes are killed before the daemon.
const SANDBOX_OOM_SCORE: i32 = 1000;
/// A point counts as a thousandth of the host's memory, so the daemon's larger size does not make up this difference.
const MAX_DAEMON_OOM_SCORE: i32 = 900;

pub struct Host {
    // The fields are dropped in this order.
    launcher: Launcher,
    cgroups: Tree,
    formatter: Formatter,
    state_dir: PathBuf,
    rootless: bool,
    kernel_quotas: Vec<(String, u64)>,
    launched: AtomicU64,
    layers: Vec<Layer>,
}

#[derive(Clone, PartialEq)]
pub struct Spec {
    pub root: Root,
    /// Whether the root is writable. That needs a disk, which a rootless host does not have.
    pub writable_root: bool,
    pub limits: Limits,
    /// It can have a user only if the root is writable.
    pub layout: Layout,
    /// The host's shared folders, by their places in the sandbox.
    pub mounts: BTreeMap<PathBuf, PathBuf>,
}

/// What a new sandbox's writable folders lie on.
enum Ground<'a> {
    Memory,
    Disk(disk::Attached),
    Layers(&'a Layers, Arc<Disk>),
}

impl Spec {
    /// Files in a tmpfs count against the memory limit, and must leave room for the command that removes them.
    pub fn room_in_memory(&self) -> Size {
        Size(self.limits.disk.0.min(self.limits.memory.0 / 2))
    }

    /// The writable folders: each one's name on the disk, and its place in the sandbox.
    pub fn folders(&self) -> Vec<(&'static str, PathBuf)> {
        let scratch = SCRATCH.iter().map(|dir| (dir.name, dir.path.into()));
        scratch.chain(self.layout.is_mounted.then(|| (WORKING_DIR, self.layout.working_dir().into()))).collect()
    }
}

/// Sockets made inside the sandbox's network namespace, for the daemon to serve.
pub struct NetworkSockets {
    pub dns: UdpSocket,
    pub dns_listener: TcpListener,
    /// Every outbound TCP connection arrives here.
    pub listener: TcpListener,
    /// Absent on a kernel that cannot log packets.
    pub hold: Option<HoldSockets>,
}

/// With these, an outbound connection reaches the listener only once the daemon lets it.
pub struct HoldSockets {
    /// A netlink socket that gets the first packet of each connection, which the kernel has dropped.
    pub log: OwnedFd,
    /// A raw IP socket, whose packets are not dropped.
    pub raw: OwnedFd,
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("the workspace's disk is missing or damaged")]
    DamagedDisk,
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Host {
    /// Tests every isolation layer by building one sandbox on `root`. `scratch` is a directory for temporary files.
    pub fn start(state_dir: &Path, scratch: &Path, root: Root) -> anyhow::Result<Self> {
        for dir in [ROOT_MOUNT, DISK_MOUNT, EMPTY_FOLDER] {
            fs::create_dir_all(state_dir.join(dir))?;
        }
        Self::prove(state_dir, scratch, root).map_err(|error| match error {
            LaunchError::Fault(fault) => Unfit(fault).into(),
            other => other.into(),
        })
    }

    fn prove(state_dir: &Path, scratch: &Path, root: Root) -> Result<Self, LaunchError> {
        let cgroups = Tree::claim(state_dir.join("cgroups")).blame(Mechanism::Cgroups)?;
        let rootless = !geteuid().is_root();
        cap_own_oom_score();
        let mut host = Self {
            launcher: Launcher::new(state_dir.to_owned(), cgroups.dirs()),
            cgroups,
            formatter: Formatter::new(scratch.to_owned()),
            state_dir: state_dir.to_owned(),
            rootless,
            kernel_quotas: if rootless { parts_of_user_quotas() } else { Vec::new() },
            launched: AtomicU64::new(0),
            layers: Vec::new(),
        };
        let disk = tempfile::TempPath::try_from_path(scratch.join("trial-disk")).blame(Mechanism::Disk)?;
        let (limits, layout, mounts): (Limits, Layout, _) = Default::default();
        let spec = Spec { root, writable_root: false, limits, layout, mounts };
        let (trial, _) = host.launch(&spec, &disk, true)?;
        trial.disk().map(|disk| disk.set_ceiling(0)).transpose().blame(Mechanism::Disk)?;
        host.layers = host.describe(trial.confinement());
        Ok(host)
    }

    /// Ends the launcher and removes the cgroups, with any sandbox still in them.
    pub fn stop(&self) {
        self.launcher.stop();
        self.cgroups.remove();
    }

    /// Has the launcher kill every sandbox at `limit`, even if the daemon is frozen, unless a later call extends it.
    pub fn live_until(&self, limit: std::time::Instant) {
        if let Err(error) = self.launcher.live_until(limit) {
            tracing::warn!(%error, "the launcher was not told of the lease");
        }
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn storage(&self) -> WorkspaceStorage {
        if self.rootless { WorkspaceStorage::Memory } else { WorkspaceStorage::Disk }
    }

    /// Builds a sandbox, blocking for some milliseconds. `disk` is the disk's image, which a rootless
    /// host does not use.
    pub fn launch(&self, spec: &Spec, disk: &Path, is_new: bool) -> Result<(Sandbox, NetworkSockets), LaunchError> {
        let ground = if self.rootless { Ground::Memory } else { Ground::Disk(self.attach_disk(spec, disk, is_new)?) };
        self.build(spec, ground)
    }

    /// Builds a sandbox whose changes go to `layers`, or without those one that has empty folders in memory.
    pub fn launch_beside(
        &self,
        spec: &Spec,
        layers: Option<&Layers>,
    ) -> Result<(Sandbox, NetworkSockets), LaunchError> {
        match layers {
            Some(layers) => self.build(spec, Ground::Layers(layers, layers.disk().blame(Mechanism::Disk)?)),
            None => self.build(spec, Ground::Memory),
        }
    }

    fn build(&self, spec: &Spec, ground: Ground) -> Result<(Sandbox, NetworkSockets), LaunchError> {
        use Mechanism::*;
        let name = self.launched.fetch_add(1, Ordering::Relaxed).to_string();
        let mut footprint = Footprint::new(self.cgroups.top.child(&name), self.cgroups.freezer_for(&name));
        let (work, cgroup_fds) = footprint.make_cgroups(&spec.limits).blame(Cgroups)?;
        let home = spec.layout.is_in_home().then_some(Path::new(USERS_HOME));
        for place in spec.mounts.keys().map(PathBuf::as_path).chain(home) {
            let added = add_mount_point(&self.state_dir.join(&spec.root.dir), place);
            added.with_context(|| format!("make the folder {} in the image", place.display())).blame(Mounts)?;
        }
        let memory = spec.limits.memory.0;
        let (storage, root_id) = match &ground {
            Ground::Memory => (Storage::Memory(spec.room_in_memory().0), None),
            Ground::Disk(disk) => (Storage::Disk, Some(first_id_of_range(disk.number).blame(Namespaces)?)),
            Ground::Layers(_, disk) => (Storage::Layers, Some(disk.root_id)),
        };

        let (channel, theirs) = Channel::pair(Duration::from_secs(60)).blame(Namespaces)?;
        let (pid, pidfd) = self.launcher.launch(theirs.as_fd(), root_id)?;
        drop(theirs);
        footprint.adopt_init(pid, pidfd);
        let process = PathBuf::from(format!("/proc/{pid}"));
        fs::write(process.join("oom_score_adj"), SANDBOX_OOM_SCORE.to_string()).blame(Namespaces)?;
        map_ids(&process, root_id).blame(Namespaces)?;
        let mounts =
            root_id.map(|root_id| self.mounts_for(&process, ground, root_id, spec, &mut footprint)).transpose()?;

        let user =
            spec.layout.user.as_ref().map_or(Ids { uid: USER, gid: USER }, |it| Ids { uid: it.uid, gid: it.gid });
        let setup = Setup {
            user,
            renames_user: spec.layout.is_in_home(),
            working_dir: spec.layout.working_dir().into(),
            mounts_working_dir: spec.layout.is_mounted,
            cpus: spec.limits.cpu_count(),
            root: spec.root.clone(),
            writable_root: spec.writable_root,
            storage,
            mounts: spec.mounts.clone(),
            shm_size: memory / 4,
            socket_buffer: sockets::largest_buffer(memory),
            kernel_quotas: self.kernel_quotas.clone(),
            cgroup_views: work.views(),
        };
        let fds: Vec<_> = mounts.iter().flatten().map(AsFd::as_fd).chain(cgroup_fds.iter().map(AsFd::as_fd)).collect();
        let answer = channel.send(&setup, &fds).and_then(|()| channel.receive::<Ready>());
        let (ready, mut fds) = answer.context("set init up").blame(Namespaces)?;
        let confinement = ready?;
        if let Storage::Memory(_) = storage {
            let [workspace] = take(&mut fds).blame(Mounts)?;
            footprint.tmpfs = Some(workspace);
        }
        let [dns, dns_listener, listener] = take(&mut fds).blame(Network)?;
        let hold = take(&mut fds).ok().map(|[log, raw]| HoldSockets { log, raw });

        // This must wait until now, since init passed through `work` to root its cgroup namespace there.
        work.enable_controllers().blame(Cgroups)?;
        channel.never_block().blame(Namespaces)?;
        let owner = root_id.map(|root_id| root_id + user.uid);
        let sandbox = Sandbox::new(footprint, channel, work, spec.limits.clone(), owner, confinement);
        Ok((
            sandbox,
            NetworkSockets { dns: dns.into(), dns_listener: dns_listener.into(), listener: listener.into(), hold },
        ))
    }

    fn attach_disk(&self, spec: &Spec, path: &Path, is_new: bool) -> Result<disk::Attached, LaunchError> {
        if is_new {
            self.formatter.create(path, spec.limits.disk.0).blame(Mechanism::Mkfs)?;
        }
        disk::attach(path).blame(Mechanism::Disk)?.ok_or(LaunchError::DamagedDisk)
    }

    /// Makes the detached mounts that init gets from a root daemon.
    fn mounts_for(
        &self,
        process: &Path,
        ground: Ground,
        root_id: u32,
        spec: &Spec,
        footprint: &mut Footprint,
    ) -> Result<Vec<OwnedFd>, LaunchError> {
        let user_namespace = &File::open(process.join("ns/user")).blame(Mechanism::Namespaces)?;
        let mount =
            |number| disk::mount(number, user_namespace).blame(Mechanism::Disk)?.ok_or(LaunchError::DamagedDisk);
        let image = spec.writable_root.then_some(&*spec.root.dir);
        let sources = |disk| Sources { state_dir: &self.state_dir, image, disk, user_namespace, root_id };
        let mut mounts = match ground {
            Ground::Memory => Vec::new(),
            Ground::Layers(layers, disk) => layers.mount(sources(mount(disk.number)?)).blame(Mechanism::Mounts)?,
            Ground::Disk(attached) => {
                let mounted = mount(attached.number)?;
                let disk = Arc::new(Disk::new(attached, &mounted, root_id).blame(Mechanism::Disk)?);
                footprint.flush = Some(Flush(disk.clone()));
                match layers::recover(&disk) {
                    Err(error) if is_shortage(&error) => return Err(error).blame(Mechanism::Disk)?,
                    Err(error) => {
                        tracing::error!(%error, "a rehearsal that was being kept cannot be finished");
                        return Err(LaunchError::DamagedDisk);
                    }
                    Ok(()) => {}
                }
                match spec.writable_root {
                    true => sources(mounted).mount_writable_root().blame(Mechanism::Mounts)?,
                    false => vec![mounted],
                }
            }
        };
        mounts.extend(shared_folders::mount_all(&spec.mounts, &self.state_dir).blame(Mechanism::Mounts)?);
        Ok(mounts)
    }

    fn describe(&self, &Confinement { landlock_abi, holds_connections }: &Confinement) -> Vec<Layer> {
        let network = match holds_connections {
            true => "loopback only, with an nftables redirect",
            false => "loopback only, with an nftables redirect; without nft_log, closed ports look open",
        };
        let either = |rootless, root| if self.rootless { rootless } else { root };
        let layers = [
            ("namespaces", "user, mount, pid, network, ipc, uts, cgroup"),
            ("users", either("one host uid, the daemon's", "a range of host uids for each session")),
            ("cgroups", if self.cgroups.top.unified { "v2" } else { "v1" }),
            ("disk", either("tmpfs", "ext4 on a loop device")),
            ("network", network),
            ("capabilities", "none"),
            ("landlock", &format!("ABI {landlock_abi}")),
            ("seccomp", "allowlist"),
        ];
        layers.into_iter().map(|(name, level)| Layer { name, level: level.into() }).collect()
    }
}

/// Whether an error is for lack of the host's memory, threads or descriptors, and so says nothing about a disk.
fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN | libc::EMFILE | libc::ENFILE))
}

/// The host's id for the root of the sandbox that has this loop device.
fn first_id_of_range(range: u32) -> anyhow::Result<u32> {
    anyhow::ensure!(range < UID_RANGES, "all {UID_RANGES} ranges of host uids are in use");
    Ok(FIRST_UID + range * UIDS_PER_SESSION)
}

/// Maps the ids of init's namespace to the host's from `root_id` on, or else to the daemon's own one id.
fn map_ids(process: &Path, root_id: Option<u32>) -> anyhow::Result<()> {
    let write = |file: &str, text: &str| fs::write(process.join(file), text).with_context(|| format!("write {file}"));
    let Some(root_id) = root_id else {
        write("setgroups", "deny")?;
        write("uid_map", &format!("{USER} {} 1", geteuid().as_raw()))?;
        return write("gid_map", &format!("{USER} {} 1", getegid().as_raw()));
    };
    ["uid_map", "gid_map"].into_iter().try_for_each(|map| write(map, &format!("0 {root_id} {UIDS_PER_SESSION}")))
}

/// Lowers the daemon's own score if it is near the top, as the kubelet makes it in a pod that requests little memory.
/// Sandboxes have the top score, so they are killed first.
fn cap_own_oom_score() {
    let path = "/proc/self/oom_score_adj";
    let own = fs::read_to_string(path).ok().and_then(|score| score.trim().parse::<i32>().ok());
    if own > Some(MAX_DAEMON_OOM_SCORE) && fs::write(path, MAX_DAEMON_OOM_SCORE.to_string()).is_err() {
        tracing::warn!("if the host runs out of memory, the daemon may be killed first; lower its oom_score_adj");
    }
}

/// A rootless daemon's sandboxes all count toward its user's quotas, so each gets a quarter of them at most.
fn parts_of_user_quotas() -> Vec<(String, u64)> {
    let part_of = |name: &str| {
        let whole: u64 = fs::read_to_string(Path::new("/proc/sys/user").join(name)).ok()?.trim().parse().ok()?;
        Some((name.to_owned(), whole.div_ceil(4)))
    };
    ["max_inotify_instances", "max_inotify_watches"].into_iter().filter_map(part_of).collect()
}
