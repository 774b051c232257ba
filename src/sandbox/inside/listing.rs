//! Lists a directory one page at a time, in an order that lets the next page start from a name.

use std::{
    ffi::OsStr,
    fs::{self, Metadata},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use rustix::fs::OFlags;
use walkdir::WalkDir;

use super::paths::{by_descriptor, describe, kind_of, resolve};
use crate::{
    model::{FileInfo, FileKind, ListRequest, Listed, TOOL_FOLDERS},
    sandbox::protocol::{FileError, Listing},
};

/// The size limit of the names on one page. With the rest of each entry, a page stays well under gRPC's 4 MiB.
const PAGE_BYTES: usize = 512 << 10;

pub fn list(
    ListRequest { path, recursive, page_size, after, skips_tool_folders, depth, .. }: ListRequest,
) -> Result<Listing, FileError> {
    let path = Path::new(&*path);
    let top = resolve(path, if depth == Some(0) { OFlags::NOFOLLOW } else { OFlags::empty() })?;
    let found = top.metadata()?;
    if !found.is_dir() || depth == Some(0) {
        return Ok(Listing { files: vec![entry_for(path, path, &found)], next: None });
    }
    std::env::set_current_dir(by_descriptor(&top))?;
    // Fail if the top directory is unreadable. Unreadable directories below it are listed without their content.
    fs::read_dir(".")?;

    // Paths compare part by part, which is the order of this walk.
    let after = Path::new(".").join(OsStr::from_bytes(&after));
    let proc = fs::metadata("/proc")?.dev();
    let mut walk = WalkDir::new(".")
        .min_depth(1)
        .max_depth(depth.unwrap_or(if recursive { usize::MAX } else { 1 }))
        .sort_by(|a, b| a.file_name().cmp(b.file_name()))
        .into_iter();
    let mut files = Vec::new();
    let mut bytes = 0;
    let mut last = Vec::new();
    while let Some(entry) = walk.next() {
        let Ok(entry) = entry else { continue };
        let local = entry.path();
        let is_dir = entry.file_type().is_dir();
        if is_dir && skips_tool_folders && TOOL_FOLDERS.iter().any(|name| local.ends_with(name)) {
            walk.skip_current_dir();
            continue;
        }
        if local <= after.as_path() {
            if is_dir && !after.starts_with(local) {
                walk.skip_current_dir();
            }
            continue;
        }
        let Ok(found) = fs::symlink_metadata(local) else { continue };
        if files.len() >= page_size || bytes > PAGE_BYTES {
            return Ok(Listing { files, next: Some(last) });
        }
        if is_dir && found.dev() == proc {
            walk.skip_current_dir();
        }
        let relative = local.strip_prefix(".").unwrap_or(local);
        let info = entry_for(&path.join(relative), local, &found);
        bytes += info.path.len() + info.link_target.as_ref().map_or(0, String::len);
        files.push(info);
        last = relative.as_os_str().as_bytes().to_vec();
    }
    Ok(Listing { files, next: None })
}

/// Describes a file that is reached by the path `local`, and is shown as `path`.
fn entry_for(path: &Path, local: &Path, found: &Metadata) -> FileInfo {
    let target = found.is_symlink().then(|| fs::read_link(local).ok()).flatten();
    let target_kind = target.as_ref().map(|_| {
        let followed = resolve(local, OFlags::empty()).ok().and_then(|target| target.metadata().ok());
        followed.map_or(FileKind::Missing, |found| kind_of(&found))
    });
    let listed = Some(Listed { uid: found.uid(), gid: found.gid(), target_kind });
    FileInfo { listed, ..describe(path, found, target.as_deref().map(Path::as_os_str)) }
}
