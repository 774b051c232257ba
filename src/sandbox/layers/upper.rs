//! Reads an overlay's upper layer, in the format that the kernel's `filesystems/overlayfs` describes.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use super::Layer;
use crate::sandbox::{
    attributes,
    tree::{FileTime, MAX_NAME_BYTES, MAX_NODES, Region},
};

/// One name in the upper layer.
pub struct Entry {
    /// Relative to the layer.
    pub path: PathBuf,
    pub kind: Kind,
    pub modified: FileTime,
    /// Whether a folder above it has taken the place of what the lower layer has there.
    is_in_replaced_folder: bool,
}

#[derive(PartialEq)]
pub enum Kind {
    /// What the lower layer has here is removed.
    Whiteout,
    /// Anything but a folder.
    File,
    /// A folder that also shows what the lower one of its name holds, if there is one.
    MergedFolder,
    NewFolder,
    /// A folder that also shows what the lower one at this path holds.
    RenamedFolder(PathBuf),
}

/// Every entry, with each folder before what it holds.
pub fn entries(layer: &Layer) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut name_bytes = 0;
    // Each folder to read, with the lower folder that shows through it.
    let mut folders = vec![(PathBuf::new(), Some(PathBuf::new()), false)];
    while let Some((folder, lower, is_replaced)) = folders.pop() {
        for entry in fs::read_dir(layer.upper.join(&folder))? {
            let entry = entry?;
            let found = entry.metadata()?;
            let path = folder.join(entry.file_name());
            let kind = match found.file_type() {
                kind if kind.is_dir() => kind_of_folder(&entry.path(), lower.as_deref())?,
                kind if kind.is_char_device() => Kind::Whiteout,
                _ => Kind::File,
            };
            match &kind {
                Kind::MergedFolder => {
                    folders.push((
                        path.clone(),
                        lower.as_ref().map(|lower| lower.join(entry.file_name())),
                        is_replaced,
                    ));
                }
                Kind::NewFolder => folders.push((path.clone(), None, true)),
                Kind::RenamedFolder(from) => folders.push((path.clone(), Some(from.clone()), true)),
                Kind::Whiteout | Kind::File => {}
            }
            name_bytes += path.as_os_str().len();
            if entries.len() >= MAX_NODES || name_bytes > MAX_NAME_BYTES {
                return Err(io::Error::other(format!(
                    "it wrote over {MAX_NODES} files, or {} MiB of names",
                    MAX_NAME_BYTES >> 20
                )));
            }
            let modified = (found.mtime(), found.mtime_nsec());
            entries.push(Entry { path, kind, modified, is_in_replaced_folder: is_replaced });
        }
    }
    Ok(entries)
}

/// `lower_parent` is the lower folder that shows through the folder's parent.
fn kind_of_folder(folder: &Path, lower_parent: Option<&Path>) -> io::Result<Kind> {
    if xattr::get(folder, "trusted.overlay.opaque")?.is_some() {
        return Ok(Kind::NewFolder);
    }
    // A redirect is a path from the top of the layer, or a name in the same parent.
    Ok(match (xattr::get(folder, "trusted.overlay.redirect")?.as_deref(), lower_parent) {
        (Some([b'/', path @ ..]), _) => Kind::RenamedFolder(OsStr::from_bytes(path).into()),
        (Some(name), Some(parent)) => Kind::RenamedFolder(parent.join(OsStr::from_bytes(name))),
        (None, Some(_)) => Kind::MergedFolder,
        (_, None) => Kind::NewFolder,
    })
}

/// Adds the paths of the sandbox at which the overlay may differ from its lower layer.
pub fn add_regions(layer: &Layer, regions: &mut Vec<Region>) -> io::Result<()> {
    let rights = |top: &Path| {
        let found = fs::symlink_metadata(top)?;
        io::Result::Ok((found.mode(), found.uid(), found.gid(), attributes::read(top)?))
    };
    if rights(&layer.upper)? != rights(&layer.lower)? {
        regions.push(Region { path: layer.place.clone(), is_deep: false });
    }
    let outermost = entries(layer)?.into_iter().filter(|entry| !entry.is_in_replaced_folder);
    regions
        .extend(outermost.map(|it| Region { path: layer.place.join(it.path), is_deep: it.kind != Kind::MergedFolder }));
    Ok(())
}
