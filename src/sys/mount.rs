//! `mount_setattr(2)`.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use rustix::mount::MountAttrFlags;

use super::check;

/// Adds `flags` to a mount and to every mount beneath it.
pub fn restrict_mounts(mount: BorrowedFd, flags: MountAttrFlags) -> io::Result<()> {
    set_attributes(mount, flags, 0)
}

/// Shows a detached mount's owners as the same ids inside `user_namespace`.
pub fn idmap_mount(mount: BorrowedFd, user_namespace: BorrowedFd) -> io::Result<()> {
    set_attributes(mount, MountAttrFlags::MOUNT_ATTR_IDMAP, user_namespace.as_raw_fd() as u64)
}

fn set_attributes(mount: BorrowedFd, flags: MountAttrFlags, userns_fd: u64) -> io::Result<()> {
    let attr = libc::mount_attr { attr_set: flags.bits().into(), attr_clr: 0, propagation: 0, userns_fd };
    let at = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the kernel reads the empty string and `attr`, whose size it is told; both outlive the call.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), at, &raw const attr, size_of_val(&attr))
    };
    check(result).map(drop)
}
