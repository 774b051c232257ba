//! Exact descriptions of a sandbox's files, by which two trees are compared and one is copied.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FileType, SeekFrom, seek},
    io::Errno,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::Digest;

/// The most files in one comparison or copy, and the most bytes of their paths and links.
pub const MAX_NODES: usize = 300_000;
pub const MAX_NAME_BYTES: usize = 48 << 20;

/// Files by their paths. A folder comes before what it holds.
pub type Manifest = BTreeMap<OsString, Node>;

/// Seconds and nanoseconds since 1970.
pub type FileTime = (i64, i64);

/// A file, folder, link, FIFO or socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    /// Its type and its permissions.
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: u64,
    /// The bytes that its data and its extended attributes take.
    pub stored: u64,
    pub modified: FileTime,
    pub changed: FileTime,
    pub inode: u64,
    pub links: u64,
    pub link_target: Option<OsString>,
    /// Stands for its extended attributes, if it has any.
    pub attributes: Option<Digest>,
}

/// A path to describe, alone or with all that lies beneath it.
#[derive(Serialize, Deserialize)]
pub struct Region {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub is_deep: bool,
}

/// What goes into a pack, which is how files get from one sandbox without a disk to another.
#[derive(Serialize, Deserialize)]
pub struct Packing {
    /// What unpacking removes first, in this order.
    pub removed: Vec<OsString>,
    /// What it then puts in place. Every folder must be among these, before what it holds.
    pub paths: Vec<OsString>,
    pub max_bytes: u64,
}

impl Node {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }
}

impl Packing {
    pub fn new<'a>(removed: Vec<OsString>, files: impl Iterator<Item = (&'a OsString, &'a Node)>) -> Self {
        let mut max_bytes = 4096 + removed.iter().map(|path| 16 + path.len() as u64).sum::<u64>();
        let mut paths = Vec::new();
        for (path, node) in files {
            let target = node.link_target.as_ref().map_or(0, |target| target.len());
            // A further name of a file is stored with the first one's.
            let first_name = if node.links > 1 && !node.is_folder() { libc::PATH_MAX as usize } else { 0 };
            max_bytes += node.stored + node.stored / 64 + (256 + path.len() + target + first_name) as u64;
            paths.push(path.clone());
        }
        Self { removed, paths, max_bytes }
    }
}

/// Serializes a path as its bytes. By itself, serde refuses one that is not UTF-8.
pub mod any_path {
    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

/// Calls `visit` for each part of a file that is no hole, in pieces of at most `piece` bytes.
pub fn for_each_extent(file: &File, piece: u64, mut visit: impl FnMut(Range<u64>) -> io::Result<()>) -> io::Result<()> {
    let mut next = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(next)) {
            Err(Errno::NXIO) => return Ok(()),
            other => other?,
        };
        next = seek(file, SeekFrom::Hole(start))?;
        (start..next).step_by(piece as usize).try_for_each(|at| visit(at..next.min(at + piece)))?;
    }
}

/// The time by the clock that stamps files. A file that is changed from now on has no earlier `changed`.
pub fn file_clock() -> FileTime {
    let tick = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    (tick.tv_sec, tick.tv_nsec)
}
