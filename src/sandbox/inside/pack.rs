//! Writes files to a pack, and puts those of a pack in place. Unlike tar, it keeps holes, times to the nanosecond,
//! attributes and sockets, and can say what is to be removed.
//!
//! A pack is a row of messages. A file's is followed by its extents, each a message with its bytes behind it.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    ops::Range,
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType},
    io::Errno,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    manifest::node_at,
    paths::{Result, open_regular},
};
use crate::sandbox::{
    attributes::{self, Attributes},
    tree::{Node, Packing, for_each_extent},
};

const PIECE: u64 = 256 << 10;
const MAX_MESSAGE: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
enum Item {
    Removal(OsString),
    Node { path: OsString, node: Node, attributes: Attributes },
    HardLink { path: OsString, first_name: OsString },
    End,
}

struct Writer {
    file: BufWriter<File>,
    bytes_left: u64,
}

pub fn pack(Packing { removed, paths, max_bytes }: Packing, file: File) -> Result<()> {
    let mut pack = Writer { file: BufWriter::new(file), bytes_left: max_bytes };
    removed.into_iter().try_for_each(|path| pack.send(&Item::Removal(path)))?;
    let mut first_names = HashMap::new();
    let mut buffer = vec![0; PIECE as usize];
    for path in paths {
        let node = node_at(path.as_ref())?;
        if node.links > 1 && !node.is_folder() {
            let first_name = first_names.entry(node.inode).or_insert_with(|| path.clone()).clone();
            if first_name != path {
                pack.send(&Item::HardLink { path, first_name })?;
                continue;
            }
        }
        let content = node.is_file().then(|| open_regular(&path)).transpose()?;
        pack.send(&Item::Node { attributes: attributes::read(path.as_ref())?, path, node })?;
        if let Some(content) = content {
            for_each_extent(&content, PIECE, |extent| {
                let data = &mut buffer[..(extent.end - extent.start) as usize];
                content.read_exact_at(data, extent.start)?;
                pack.send(&Some(extent)).and_then(|()| pack.write(data))
            })?;
            pack.send(&None::<Range<u64>>)?;
        }
    }
    pack.send(&Item::End)?;
    Ok(pack.file.flush()?)
}

/// `tops` are the folders that the pack covers. No process may be running.
pub fn unpack(file: File, tops: Vec<PathBuf>) -> Result<()> {
    let mut pack = BufReader::with_capacity(PIECE as usize, file);
    open_folders(tops)?;
    let mut folders = Vec::new();
    loop {
        match receive(&mut pack)? {
            Item::Removal(path) => fs::remove_file(&path).or_else(|_| fs::remove_dir(&path))?,
            Item::HardLink { path, first_name } => fs::hard_link(first_name, path)?,
            Item::Node { path, node, attributes } => {
                create(path.as_ref(), &node, &mut pack)?;
                match node.is_folder() {
                    true => folders.push((path, node, attributes)),
                    false => finish(path.as_ref(), &node, &attributes)?,
                }
            }
            Item::End => break,
        }
    }
    Ok(folders.iter().rev().try_for_each(|(path, node, attributes)| finish(path.as_ref(), node, attributes))?)
}

/// Lets this process write in every folder. Each gets its mode from the pack at the end.
fn open_folders(mut folders: Vec<PathBuf>) -> io::Result<()> {
    while let Some(folder) = folders.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        attributes::write(&folder, &Attributes::new())?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    Ok(())
}

fn create(path: &Path, node: &Node, pack: &mut impl Read) -> io::Result<()> {
    match (node.kind(), &node.link_target) {
        (_, Some(target)) => symlink(target, path),
        (FileType::Directory, _) if path.is_dir() => Ok(()),
        (FileType::Directory, _) => fs::create_dir(path),
        (FileType::RegularFile, _) => {
            let mut file = File::create_new(path)?;
            while let Some(Range { start, end }) = receive::<Option<Range<u64>>>(pack)? {
                file.seek(io::SeekFrom::Start(start))?;
                let mut data = vec![0; end.saturating_sub(start).min(PIECE) as usize];
                pack.read_exact(&mut data)?;
                file.write_all(&data)?;
            }
            file.set_len(node.size)
        }
        (kind, _) => Ok(rustix::fs::mknodat(CWD, path, kind, 0o600.into(), 0)?),
    }
}

fn finish(path: &Path, node: &Node, attributes: &Attributes) -> io::Result<()> {
    if node.link_target.is_none() {
        attributes::write(path, attributes)?;
        fs::set_permissions(path, Permissions::from_mode(node.mode & 0o7777))?;
    }
    attributes::set_modified(path, node.modified)
}

impl Writer {
    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        self.write(&(bytes.len() as u32).to_le_bytes()).and_then(|()| self.write(&bytes))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes.len() as u64).ok_or(Errno::FBIG)?;
        self.file.write_all(bytes)
    }
}

fn receive<T: DeserializeOwned>(pack: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    pack.read_exact(&mut length)?;
    let mut message = vec![0; MAX_MESSAGE.min(u32::from_le_bytes(length) as usize)];
    pack.read_exact(&mut message)?;
    postcard::from_bytes(&message).map_err(io::Error::other)
}
