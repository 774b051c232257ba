//! The host's folders that a profile mounts, read-only.
//!
//! A bind mount would let a process connect to a socket in one, or write to a FIFO. So each is the lower layer of an overlay,
//! whose sockets and FIFOs are its own, and which shows no mount that lies beneath it. File data still comes from the
//! host's page cache.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountAttrFlags;

use super::{overlay, protocol::EMPTY_FOLDER};

/// Returns a detached mount for each.
pub(super) fn mount_all(mounts: &BTreeMap<PathBuf, PathBuf>, state_dir: &Path) -> Result<Vec<OwnedFd>> {
    let mount = |(place, source): (&PathBuf, &PathBuf)| {
        mount(source, state_dir).with_context(|| format!("mount the shared folder {}", place.display()))
    };
    mounts.iter().map(mount).collect()
}

/// Fails, with the cause, if this daemon cannot mount the folder.
pub fn check_shared_folder(source: &Path, state_dir: &Path) -> Result<()> {
    let overlaps = state_dir.starts_with(source) || source.starts_with(state_dir);
    ensure!(!overlaps, "it must neither hold the state directory nor lie in it");
    if rustix::process::geteuid().is_root() {
        return mount(source, state_dir).map(drop).context("it cannot be the lower layer of an overlay");
    }
    // The kernel lets no user namespace see what a mount covers. In this table, a space is written as `\040`.
    let beneath = format!("{}/", source.display()).replace(' ', "\\040");
    let table = fs::read_to_string("/proc/self/mountinfo")?;
    let nested = table.lines().filter_map(|row| row.split(' ').nth(4)).find(|place| place.starts_with(&beneath));
    ensure!(nested.is_none(), "only a root daemon can share a folder that has a mount in it, as {nested:?} is");
    Ok(())
}

/// An overlay with no upper layer needs two lower ones. They are named by descriptor, so that no name needs escaping.
fn mount(source: &Path, state_dir: &Path) -> Result<OwnedFd> {
    let layers = [File::open(source)?, File::open(state_dir.join(EMPTY_FOLDER))?];
    let names = layers.each_ref().map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd())).join(":");
    overlay::create(&[("lowerdir", &names)], MountAttrFlags::MOUNT_ATTR_RDONLY)
}
