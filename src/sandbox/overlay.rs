//! A writable root: the image, under an overlay whose changes lie on the session's disk.
//!
//! The daemon mounts it, since one mounted inside a user namespace cannot rename the image's directories.

use std::{
    fs::{self, File},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use caps::CapSet;
use nix::{
    mount::MsFlags,
    sched::{CloneFlags, unshare},
    unistd::{setfsgid, setfsuid},
};
use rustix::{fs::CWD, mount::*};

use super::protocol::{DISK_MOUNT, ROOT_MOUNT};
use crate::sys;

pub struct Layers<'a> {
    pub state_dir: &'a Path,
    /// Relative to the state directory.
    pub image: &'a Path,
    pub disk: OwnedFd,
    pub user_namespace: &'a File,
    /// The host's id for that namespace's root.
    pub root_id: u32,
}

impl Layers<'_> {
    /// Returns detached mounts of the disk and of the overlay.
    pub fn mount(self) -> Result<Vec<OwnedFd>> {
        // Older kernels accept only attached layers. Attach them in a thread, whose mount namespace and
        // ids end with it.
        let mounted = std::thread::scope(|scope| scope.spawn(|| self.mount_privately()).join());
        mounted.map_err(|_| anyhow!("the mounting thread panicked"))?.context("mount the writable root")
    }

    fn mount_privately(&self) -> Result<Vec<OwnedFd>> {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS)?;
        nix::mount::mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        std::env::set_current_dir(self.state_dir)?;
        let copy =
            |path: &Path| open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC);
        let image = copy(self.image)?;
        sys::idmap_mount(image.as_fd(), self.user_namespace.as_fd()).context("map the image's owners")?;
        for (mount, place) in [(&image, ROOT_MOUNT), (&self.disk, DISK_MOUNT)] {
            move_mount(mount, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        }

        // The overlay writes as whoever mounted it, and the host's root has no id on a mapped disk.
        setfsgid(self.root_id.into());
        setfsuid(self.root_id.into());
        caps::set(None, CapSet::Effective, &caps::read(None, CapSet::Permitted)?)?;
        let context = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC).context("open overlayfs")?;
        fsconfig_set_string(&context, "lowerdir", ROOT_MOUNT)?;
        for (option, name) in [("upperdir", "root"), ("workdir", "root-work")] {
            let dir = Path::new(DISK_MOUNT).join(name);
            fs::create_dir_all(&dir)?;
            fsconfig_set_string(&context, option, dir)?;
        }
        for (option, value) in [("redirect_dir", "on"), ("index", "off")] {
            fsconfig_set_string(&context, option, value)?;
        }
        fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        Ok(vec![copy(DISK_MOUNT.as_ref())?, fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?])
    }
}
