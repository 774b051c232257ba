//! The built-in image `host`: the host's /usr, with what its programs need of /etc.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::packaged::{PackagedFiles, runtime_folders};
use crate::sandbox::{Root, prepare_root};

/// The host's directories of programs and libraries. On most hosts, those besides /usr are links into it.
const SYSTEM_DIRS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
/// Directories hidden from sandboxes, since their settings and sources may hold tokens.
const MASKS: [&str; 3] = ["/usr/etc", "/usr/local/etc", "/usr/local/src"];
/// The paths to copy from /etc, one to a line. A trailing `*` matches any suffix.
const ETC: &str = include_str!("../../images/host/etc.list");

/// Builds the `host` image. This runs at each start, so that the image follows the host's upgrades.
pub fn build(state_dir: &Path, dir: PathBuf) -> Result<Root> {
    let is_real_dir = |path: &PathBuf| path.canonicalize().is_ok_and(|real| real == *path && real.is_dir());
    let binds: Vec<_> = SYSTEM_DIRS.into_iter().map(PathBuf::from).filter(is_real_dir).collect();
    let exposed = binds.iter().any(|dir| state_dir.starts_with(dir));
    ensure!(!exposed, "sandboxes could read the state directory {}; keep it outside /usr", state_dir.display());

    let root = state_dir.join(&dir);
    fill(&root, &binds).with_context(|| format!("build the host image in {}", root.display()))?;
    prepare_root(&root)?;
    let masks = MASKS.into_iter().map(PathBuf::from).filter(is_real_dir).collect();
    Ok(Root { dir, binds, masks })
}

fn fill(root: &Path, binds: &[PathBuf]) -> io::Result<()> {
    if root.exists() {
        fs::remove_dir_all(root)?;
    }
    fs::create_dir_all(root)?;
    for dir in SYSTEM_DIRS.map(Path::new) {
        match fs::read_link(dir) {
            Ok(target) => symlink(target, within(root, dir))?,
            Err(_) if binds.iter().any(|bind| bind == dir) => fs::create_dir(within(root, dir))?,
            Err(_) => {}
        }
    }
    runtime_folders().iter().try_for_each(|name| fs::create_dir_all(root.join("run").join(name)))?;
    copy_etc(root)
}

/// Copies what the list names, and each file of a package that nobody has changed.
fn copy_etc(root: &Path) -> io::Result<()> {
    let packaged = PackagedFiles::of_host();
    let leads_to_packaged: HashSet<_> = packaged.paths().flat_map(Path::ancestors).collect();
    let wanted: Vec<_> = ETC.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    // Only what every user of the host may read.
    let is_public = |entry: &walkdir::DirEntry| {
        let needed = if entry.file_type().is_dir() { 0o5 } else { 0o4 };
        fs::symlink_metadata(entry.path()).is_ok_and(|found| found.mode() & needed == needed)
    };
    let leads_to_wanted = |entry: &walkdir::DirEntry| {
        let path = entry.path().strip_prefix("/etc").unwrap_or(entry.path());
        wanted.iter().any(|line| match line.strip_suffix('*') {
            Some(prefix) => path.as_os_str().is_empty() || path.to_string_lossy().starts_with(prefix),
            None => path.starts_with(line) || Path::new(line).starts_with(path),
        })
    };
    let is_visited = |entry: &walkdir::DirEntry| leads_to_packaged.contains(entry.path()) || leads_to_wanted(entry);
    for entry in WalkDir::new("/etc").into_iter().filter_entry(|entry| is_visited(entry) && is_public(entry)).flatten()
    {
        let path = entry.path();
        let copy = within(root, path);
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir(copy)?,
            kind if kind.is_symlink() && leads_to_wanted(&entry) => symlink(fs::read_link(path)?, copy)?,
            kind if kind.is_file() && leads_to_wanted(&entry) => drop(fs::copy(path, copy)?),
            kind if kind.is_file() => {
                let Some(content) = packaged.read_public(path) else { continue };
                fs::write(&copy, content)?;
                fs::set_permissions(copy, fs::Permissions::from_mode(fs::metadata(path)?.mode() & 0o755))?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn within(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
