//! Reads and sets extended attributes and times. Nothing here follows a link at the end of a path.

use std::{collections::BTreeMap, ffi::OsString, io, path::Path};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

use super::tree::FileTime;

pub type Attributes = BTreeMap<OsString, Vec<u8>>;

/// The attributes that a workload can set: its own, and access control lists.
pub fn read(path: &Path) -> io::Result<Attributes> {
    let is_the_workloads = |name: &OsString| {
        ["user.", "system.posix_acl_"].iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    let with_value = |name| xattr::get(path, &name).map(|value| (name, value.unwrap_or_default()));
    xattr::list(path)?.filter(is_the_workloads).map(with_value).collect()
}

/// Makes these the file's only attributes, of those that [`read`] gives.
pub fn write(path: &Path, attributes: &Attributes) -> io::Result<()> {
    for name in read(path)?.keys().filter(|name| !attributes.contains_key(*name)) {
        xattr::remove(path, name)?;
    }
    // An access control list may take away the right to set the others, and sorts before them.
    attributes.iter().rev().try_for_each(|(name, value)| xattr::set(path, name, value))
}

pub fn set_modified(path: &Path, (tv_sec, tv_nsec): FileTime) -> io::Result<()> {
    let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    let times = Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
