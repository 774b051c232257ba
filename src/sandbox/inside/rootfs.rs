//! Assembles the sandbox's file tree. Until the pivot, paths are relative to the state directory.

use std::{
    fs::{self, Permissions},
    io::ErrorKind,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};
use rustix::{
    fs::CWD,
    mount::{MountAttrFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use crate::{
    model::{HOME, WORKSPACE},
    sandbox::protocol::{DEVICES, DISK_MOUNT, ROOT_MOUNT, Setup, USER},
    sys,
};

/// A directory on the session's disk.
pub struct Scratch {
    pub path: &'static str,
    name: &'static str,
    mode: u32,
}

pub const SCRATCH: [Scratch; 4] = [
    Scratch { path: WORKSPACE, name: "workspace", mode: 0o755 },
    Scratch { path: HOME, name: "home", mode: 0o750 },
    Scratch { path: "/tmp", name: "tmp", mode: 0o1777 },
    Scratch { path: "/var/tmp", name: "var-tmp", mode: 0o1777 },
];

/// The files of /proc that are hidden. They describe the host, and no ordinary program needs them.
const MASKED_IN_PROC: [&str; 4] = ["/proc/cmdline", "/proc/kallsyms", "/proc/keys", "/proc/timer_list"];

const PLAIN: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const SEALED: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_RDONLY.union(MountAttrFlags::MOUNT_ATTR_NOSUID).union(MountAttrFlags::MOUNT_ATTR_NODEV);

/// Mounts all that comes from the host, and leaves the working directory at the new root.
pub fn attach_from_host(setup: &Setup, disk: Option<OwnedFd>, overlay: Option<OwnedFd>) -> Result<()> {
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    nix::mount::mount(None::<&str>, "/", None::<&str>, private, None::<&str>).context("make the mounts private")?;
    match (disk, setup.memory_disk) {
        (Some(disk), _) => attach(&disk, DISK_MOUNT.as_ref())?,
        // Each inode costs the kernel about 1 KiB, which the size does not count.
        (None, size) => {
            let size = size.context("no disk")?;
            mount("tmpfs", DISK_MOUNT, PLAIN, &format!("size={size},nr_inodes={},mode=755", size / 8192))?;
        }
    }

    match overlay {
        Some(overlay) => attach_writable(&overlay, &setup.root.dir)?,
        None => bind(&setup.root.dir, ROOT_MOUNT, SEALED)?,
    }
    std::env::set_current_dir(ROOT_MOUNT)?;
    let cpus = PathBuf::from("/sys/devices/system/cpu");
    for dir in setup.root.binds.iter().chain(cpus.exists().then_some(&cpus)) {
        bind(dir, in_root(dir), SEALED)?;
    }
    for (dir, name) in &setup.cgroup_views {
        bind(dir, Path::new("sys/fs/cgroup").join(name), SEALED)?;
    }
    for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
        bind(&device, in_root(&device), SEALED - MountAttrFlags::MOUNT_ATTR_NODEV)?;
    }
    Ok(())
}

/// Mounts the writable root, and makes every parent of a mount point a mount point too. Root in the sandbox then cannot
/// replace one with a link, which the next start's init would follow from outside.
fn attach_writable(overlay: &OwnedFd, image: &Path) -> Result<()> {
    let root = Path::new(ROOT_MOUNT);
    attach(overlay, root)?;
    ["dev", "sys"].into_iter().try_for_each(|dir| bind(image.join(dir), root.join(dir), SEALED))?;
    ["home", "var"].into_iter().try_for_each(|dir| bind(root.join(dir), root.join(dir), MountAttrFlags::empty()))
}

/// Mounts what belongs to this session alone.
pub fn mount_scratch(setup: &Setup) -> Result<()> {
    for dir in &SCRATCH {
        let source = Path::new("../disk").join(dir.name);
        match fs::create_dir(&source) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made
                .and_then(|()| fs::set_permissions(&source, Permissions::from_mode(dir.mode)))
                .and_then(|()| if dir.mode == 0o1777 { Ok(()) } else { chown(&source, Some(USER), Some(USER)) })
                .with_context(|| format!("make {}", dir.path))?,
        }
        bind(&source, in_root(dir.path.as_ref()), MountAttrFlags::empty())?;
    }
    for dir in &setup.root.masks {
        mount("tmpfs", in_root(dir), PLAIN | MsFlags::MS_RDONLY, "mode=755")?;
    }
    // Landlock forbids executing from /dev/shm, except in a writable root, which therefore needs `noexec`.
    let flags = if setup.writable_root { PLAIN | MsFlags::MS_NOEXEC } else { PLAIN };
    mount("tmpfs", "dev/shm", flags, &format!("size={},nr_inodes=16384,mode=1777", setup.shm_size))?;
    mount("devpts", "dev/pts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "newinstance,ptmxmode=666,mode=620,max=128")
}

/// Mounts /proc. This must precede the pivot: the kernel allows a new /proc only where a whole one is visible.
pub fn mount_proc() -> Result<()> {
    mount("proc", "proc", PLAIN | MsFlags::MS_NOEXEC, "")
}

/// Stacks the old root on the new one, and detaches it with everything of the host's.
pub fn pivot() -> Result<()> {
    nix::unistd::pivot_root(".", ".").context("pivot_root")?;
    umount2(".", MntFlags::MNT_DETACH).context("detach the host's mounts")?;
    Ok(std::env::set_current_dir("/")?)
}

pub fn seal_proc() -> Result<()> {
    for file in MASKED_IN_PROC.into_iter().filter(|file| Path::new(file).exists()) {
        bind("/dev/null", file, MountAttrFlags::empty())?;
    }
    bind("/proc/sys", "/proc/sys", SEALED)
}

fn in_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn mount(kind: &str, target: impl AsRef<Path>, flags: MsFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    nix::mount::mount(Some(kind), target, Some(kind), flags, Some(options))
        .with_context(|| format!("mount {kind} on /{}", target.display()))
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>, restrictions: MountAttrFlags) -> Result<()> {
    let source = source.as_ref();
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, source, flags).with_context(|| format!("bind {}", source.display()))?;
    sys::restrict_mounts(tree.as_fd(), restrictions).with_context(|| format!("restrict {}", source.display()))?;
    attach(&tree, target.as_ref())
}

fn attach(tree: &OwnedFd, target: &Path) -> Result<()> {
    move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .with_context(|| format!("mount on {}", target.display()))
}
