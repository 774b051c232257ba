//! Checks the host's folders that a profile shares with its sessions.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::problem::{Checked, require};
use crate::{model::MOUNT_POINTS, policy::key};

const MAX_MOUNTS: usize = 16;
/// What every image has, and no folder may hide.
const SYSTEM_FOLDERS: [&str; 7] = ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr"];
const KERNELS_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// The host's folders, by their places in a sandbox.
pub type Mounts = BTreeMap<PathBuf, PathBuf>;

pub(super) fn check_places(profile: &str, mounts: &Mounts) -> Checked {
    require(mounts.len() <= MAX_MOUNTS, &["profiles", profile, "mounts"], "must have at most 16 folders")?;
    for place in mounts.keys() {
        let setting = ["profiles", profile, "mounts", &place.to_string_lossy()];
        let is_plain = place.is_absolute() && !place.components().any(|part| part == Component::ParentDir);
        require(is_plain, &setting, "must be an absolute path in the sandbox, such as \"/data\"")?;
        let others = mounts.keys().filter(|other| *other != place).map(PathBuf::as_path);
        let mut taken = MOUNT_POINTS.into_iter().chain(SYSTEM_FOLDERS).map(Path::new).chain(others);
        if let Some(other) = taken.find(|other| other.starts_with(place) || place.starts_with(other)) {
            return Err((
                key(&setting),
                format!("must neither hold {} nor lie in it; use a path such as \"/data\"", other.display()),
            ));
        }
    }
    Ok(())
}

/// Resolves each folder, which is relative to `base`.
pub(super) fn resolve_sources(profile: &str, mounts: &mut Mounts, base: &Path) -> Checked {
    for (place, source) in mounts {
        let setting = ["profiles", profile, "mounts", &place.to_string_lossy()];
        let found = base.join(&source).canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        let (found, path) =
            found.map_err(|error| (key(&setting), format!("cannot be shared: {}: {error}", source.display())))?;
        require(found.is_dir(), &setting, "must name a folder of the host")?;
        require(found.mode() & 0o005 == 0o005, &setting, "must name a folder that everyone may read; use chmod o+rx")?;
        let is_the_kernels = path.parent().is_none() || KERNELS_FOLDERS.iter().any(|own| path.starts_with(own));
        require(!is_the_kernels, &setting, "must name neither / nor a folder in /dev, /proc or /sys")?;
        *source = path;
    }
    Ok(())
}
