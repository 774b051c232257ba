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

use super::paths::{by_descriptor, make_directories};
use crate::{
    sandbox::{
        channel::take_some,
        protocol::{DEVICES, DISK_MOUNT, Ids, ROOT_MOUNT, SCRATCH, Setup, Storage, WORKING_DIR},
        shared_folders,
    },
    sys,
};

/// The detached mounts that come with a [`Setup`].
pub struct Given {
    storage: Vec<OwnedFd>,
    writable_root: Option<OwnedFd>,
    pub shared_folders: Vec<OwnedFd>,
}

/// The files of /proc that are hidden. They describe the host, and no ordinary program needs them.
const MASKED_IN_PROC: [&str; 4] = ["/proc/cmdline", "/proc/kallsyms", "/proc/keys", "/proc/timer_list"];

const PLAIN: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const SEALED: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_RDONLY.union(MountAttrFlags::MOUNT_ATTR_NOSUID).union(MountAttrFlags::MOUNT_ATTR_NODEV);

impl Given {
    pub fn take(setup: &Setup, fds: &mut Vec<OwnedFd>) -> Result<Self> {
        let (storage, shared_folders) = match setup.storage {
            Storage::Disk => (1, setup.mounts.len()),
            Storage::Layers => (setup.folders().len(), setup.mounts.len()),
            Storage::Memory(_) => (0, 0),
        };
        Ok(Self {
            storage: take_some(fds, storage)?,
            writable_root: take_some(fds, setup.writable_root.into())?.pop(),
            shared_folders: take_some(fds, shared_folders)?,
        })
    }
}

/// Mounts all that comes from the host, and leaves the working directory at the new root.
pub fn attach_from_host(setup: &Setup, given: &mut Given) -> Result<()> {
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    nix::mount::mount(None::<&str>, "/", None::<&str>, private, None::<&str>).context("make the mounts private")?;
    match setup.storage {
        Storage::Disk => attach(&given.storage.remove(0), DISK_MOUNT.as_ref())?,
        Storage::Layers => {}
        Storage::Memory(size) => {
            // Each inode costs the kernel about 1 KiB, which the size does not count.
            mount("tmpfs", DISK_MOUNT, PLAIN, &format!("size={size},nr_inodes={},mode=755", size / 8192))?;
            // A rootless daemon can mount nothing itself.
            given.shared_folders = shared_folders::mount_all(&setup.mounts, ".".as_ref())?;
        }
    }

    match given.writable_root.take() {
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

/// Mounts what belongs to this session alone. If the working directory has a folder on the disk, that is returned as a
/// detached mount.
pub fn mount_scratch(setup: &Setup, given: &mut Given) -> Result<Option<OwnedFd>> {
    let mut layers = given.storage.drain(..);
    let mut folder = |name, mode| layers.next().map_or_else(|| copy_of_mount(&on_disk(name, mode, setup.user)?), Ok);
    for dir in &SCRATCH {
        attach(&folder(dir.name, dir.mode)?, in_root(dir.path.as_ref()))?;
    }
    if !setup.writable_root {
        mount_run(setup.shm_size / 4, setup.user)?;
    }
    for dir in &setup.root.masks {
        mount("tmpfs", in_root(dir), PLAIN | MsFlags::MS_RDONLY, "mode=755")?;
    }
    // Landlock forbids executing from /dev/shm, except in a writable root, which therefore needs `noexec`.
    let flags = if setup.writable_root { PLAIN | MsFlags::MS_NOEXEC } else { PLAIN };
    mount("tmpfs", "dev/shm", flags, &format!("size={},nr_inodes=16384,mode=1777", setup.shm_size))?;
    mount("devpts", "dev/pts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "newinstance,ptmxmode=666,mode=620,max=128")?;
    setup.mounts_working_dir.then(|| folder(WORKING_DIR, 0o755)).transpose()
}

/// A folder of the disk, which is made if it is missing.
fn on_disk(name: &str, mode: u32, user: Ids) -> Result<PathBuf> {
    let folder = Path::new("../disk").join(name);
    match make_folder(&folder, mode, (mode != 0o1777).then_some(user)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error).context(format!("make the folder {name}")),
        _ => Ok(folder),
    }
}

fn make_folder(path: &Path, mode: u32, owner: Option<Ids>) -> std::io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    owner.map_or(Ok(()), |owner| chown(path, Some(owner.uid), Some(owner.gid)))
}

/// Mounts an empty /run with the folders that the image's has, in which servers expect to put their sockets.
fn mount_run(size: u64, user: Ids) -> Result<()> {
    let entries = fs::read_dir("run").context("list /run")?.flatten();
    let folders: Vec<_> = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).take(256).collect();
    mount("tmpfs", "run", PLAIN, &format!("size={size},nr_inodes=4096,mode=1777"))?;
    folders.iter().try_for_each(|folder| make_folder(&folder.path(), 0o755, Some(user))).context("fill /run")
}

/// This follows no link, since root in the sandbox may have replaced a folder on the way.
pub fn mount_after_pivot(folder: &OwnedFd, path: &Path) -> Result<()> {
    let place = make_directories(path).ok().with_context(|| format!("{} is not a folder", path.display()))?;
    attach(folder, &by_descriptor(&place).join("."))
}

/// Mounts a file with this content over one of the kernel's, if that exists.
pub fn replace_file(path: &str, content: &str) -> Result<()> {
    const TEMPORARY: &str = "/dev/shm/replacement";
    if Path::new(path).exists() {
        fs::write(TEMPORARY, content)?;
        bind(TEMPORARY, path, SEALED)?;
        fs::remove_file(TEMPORARY)?;
    }
    Ok(())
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
    let tree = copy_of_mount(source)?;
    sys::restrict_mounts(tree.as_fd(), restrictions).with_context(|| format!("restrict {}", source.display()))?;
    attach(&tree, target.as_ref())
}

fn copy_of_mount(source: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    open_tree(CWD, source, flags).with_context(|| format!("bind {}", source.display()))
}

fn attach(tree: &OwnedFd, target: &Path) -> Result<()> {
    move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .with_context(|| format!("mount on {}", target.display()))
}
