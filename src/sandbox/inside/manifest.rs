//! Describes parts of the sandbox's tree exactly, and hashes files.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use super::paths::{Result, open_regular};
use crate::{
    model::{Digest, Hasher},
    sandbox::{
        attributes,
        protocol::FileError,
        tree::{MAX_NAME_BYTES, MAX_NODES, Manifest, Node, Region, for_each_extent},
    },
};

const BLOCK: usize = 4096;

/// A path that is not there is left out.
pub fn describe(mut regions: Vec<Region>) -> Result<Manifest> {
    let mut manifest = Manifest::new();
    let mut name_bytes = 0;
    while let Some(Region { path, is_deep }) = regions.pop() {
        let node = match node_at(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
            other => other?,
        };
        if is_deep && node.is_folder() {
            for entry in fs::read_dir(&path)? {
                regions.push(Region { path: entry?.path(), is_deep });
            }
        }
        name_bytes += path.as_os_str().len() + node.link_target.as_ref().map_or(0, |target| target.len());
        if manifest.len() + regions.len() >= MAX_NODES || name_bytes > MAX_NAME_BYTES {
            let problem = format!("there are over {MAX_NODES} files, or {} MiB of names", MAX_NAME_BYTES >> 20);
            return Err(FileError::Invalid(problem));
        }
        manifest.insert(path.into(), node);
    }
    Ok(manifest)
}

pub fn node_at(path: &Path) -> io::Result<Node> {
    let found = fs::symlink_metadata(path)?;
    let attributes = attributes::read(path)?;
    let attribute_bytes: usize = attributes.iter().map(|(name, value)| 16 + name.len() + value.len()).sum();
    Ok(Node {
        mode: found.mode(),
        owner: (found.uid(), found.gid()),
        size: if found.is_file() { found.len() } else { 0 },
        stored: found.blocks() * 512 + attribute_bytes as u64,
        modified: (found.mtime(), found.mtime_nsec()),
        changed: (found.ctime(), found.ctime_nsec()),
        inode: found.ino(),
        links: found.nlink(),
        link_target: found.is_symlink().then(|| fs::read_link(path)).transpose()?.map(Into::into),
        attributes: (!attributes.is_empty()).then(|| Digest::of_value(&Vec::from_iter(&attributes))),
    })
}

/// Digests that are equal for files of one size exactly if their bytes are, wherever their holes lie. No file is read twice, and
/// no hole at all, so the work is bounded by the size of the disk.
pub fn digests(paths: Vec<OsString>) -> Result<Vec<Digest>> {
    let mut known = HashMap::new();
    let mut buffer = vec![0; 64 * BLOCK];
    let digest = |path: OsString| {
        let file = open_regular(&path)?;
        let identity = file.metadata().map(|found| (found.dev(), found.ino()))?;
        let digest = known.get(&identity).copied().map_or_else(|| digest_of(&file, &mut buffer), Ok)?;
        known.insert(identity, digest);
        Ok(digest)
    };
    paths.into_iter().map(digest).collect()
}

fn digest_of(file: &File, buffer: &mut [u8]) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    for_each_extent(file, buffer.len() as u64, |extent| {
        let data = &mut buffer[..(extent.end - extent.start) as usize];
        file.read_exact_at(data, extent.start)?;
        for (offset, block) in extent.step_by(BLOCK).zip(data.chunks(BLOCK)) {
            if *block != [0; BLOCK][..block.len()] {
                hasher.update(&offset.to_le_bytes());
                hasher.update(block);
            }
        }
        Ok(())
    })?;
    Ok(hasher.finish())
}
