//! Makes overlays, such as a writable root: the image, under a layer of changes that lies on the session's disk.
//!
//! The daemon mounts those that can be written to, since one mounted inside a user namespace cannot rename a lower
//! directory.

use std::{
    fs::{self, File},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use nix::{
    mount::MsFlags,
    sched::{CloneFlags, unshare},
};
use rustix::{fs::CWD, mount::*};

use super::{
    disk_thread::{act_as_root_of, in_own_thread},
    protocol::{DISK_MOUNT, ROOT_CHANGES, ROOT_MOUNT},
};
use crate::sys;

/// What the overlays of one sandbox are made from.
pub struct Sources<'a> {
    pub state_dir: &'a Path,
    /// Present for a writable root. It is relative to the state directory.
    pub image: Option<&'a Path>,
    pub disk: OwnedFd,
    pub user_namespace: &'a File,
    /// The host's id for that namespace's root.
    pub root_id: u32,
}

impl Sources<'_> {
    /// Returns detached mounts of the disk and of the writable root.
    pub fn mount_writable_root(self) -> Result<Vec<OwnedFd>> {
        let mount = || {
            let [upper, work] = [ROOT_CHANGES, "root-work"].map(|name| format!("{DISK_MOUNT}/{name}"));
            [&upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
            let layers = [("lowerdir", ROOT_MOUNT), ("upperdir", &upper), ("workdir", &work)];
            let root =
                create(&[&layers[..], &[("redirect_dir", "on"), ("index", "off")]].concat(), MountAttrFlags::empty())?;
            Ok(vec![copy(DISK_MOUNT.as_ref())?, root])
        };
        self.while_attached(mount).context("mount the writable root")
    }

    /// Runs `work` with the disk at `DISK_MOUNT` and the image at `ROOT_MOUNT`, since older kernels accept only attached
    /// layers. That is in a thread, whose mount namespace and ids end with it.
    pub fn while_attached<T: Send>(self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        in_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS)?;
            nix::mount::mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
            std::env::set_current_dir(self.state_dir)?;
            let attach = |mount, place| move_mount(mount, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
            if let Some(image) = self.image.map(copy).transpose()? {
                sys::idmap_mount(image.as_fd(), self.user_namespace.as_fd()).context("map the image's owners")?;
                attach(image, ROOT_MOUNT)?;
            }
            attach(self.disk, DISK_MOUNT)?;
            // An overlay writes as whoever mounted it.
            act_as_root_of(self.root_id)?;
            work()
        })?
    }
}

/// A detached overlay. An option with no value is a flag.
pub fn create(options: &[(&str, &str)], flags: MountAttrFlags) -> Result<OwnedFd> {
    let context = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC).context("open overlayfs")?;
    for &(option, value) in options {
        let set = if value.is_empty() {
            fsconfig_set_flag(&context, option)
        } else {
            fsconfig_set_string(&context, option, value)
        };
        set.with_context(|| format!("set an overlay's {option}"))?;
    }
    fsconfig_create(&context)?;
    let flags = flags | MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

fn copy(path: &Path) -> rustix::io::Result<OwnedFd> {
    open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
}
