//! Safely opens and describes paths that a workload controls.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use crate::{
    model::{FileInfo, FileKind, Timestamp},
    sandbox::protocol::{FileError, Stamp, Stat},
};

pub type Result<T> = std::result::Result<T, FileError>;

/// Finds a file without opening it, which for a FIFO or a device would have effects. Refuses /proc, which would
/// describe this process, and whose magic links lead to the descriptors that it holds.
pub fn resolve(path: &Path, flags: OFlags) -> Result<File> {
    resolve_with(path, flags, ResolveFlags::NO_MAGICLINKS)
}

/// Opens a directory without following links, so a write lands where it was located even if a link has
/// been added since.
pub fn resolve_directory(path: &Path) -> Result<File> {
    resolve_with(path, OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS)
}

fn resolve_with(path: &Path, flags: OFlags, links: ResolveFlags) -> Result<File> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    let handle = rustix::fs::openat2(CWD, path, flags, Mode::empty(), links)?;
    match rustix::fs::fstatfs(&handle)?.f_type {
        rustix::fs::PROC_SUPER_MAGIC => Err(Errno::ACCESS.into()),
        _ => Ok(handle.into()),
    }
}

pub fn open_regular(path: impl AsRef<Path>) -> Result<File> {
    let handle = resolve(path.as_ref(), OFlags::empty())?;
    match handle.metadata()? {
        found if found.is_file() => open_without_waiting(&handle),
        found if found.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(FileError::NotRegular),
    }
}

/// An ordinary open would wait for most of a minute if a process held a lease on the file.
fn open_without_waiting(handle: &File) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::open(by_descriptor(handle), flags, Mode::empty())?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

pub fn by_descriptor(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub fn describe(path: &Path, found: &Metadata, link_target: Option<&OsStr>) -> FileInfo {
    FileInfo {
        path: path.to_string_lossy().into_owned(),
        lossy_path: path.to_str().is_none(),
        kind: kind_of(found),
        size: if found.is_file() { found.len() } else { 0 },
        mode: Some(found.mode() & 0o7777),
        link_target: link_target.map(|target| target.to_string_lossy().into_owned()),
        modified: Some(Timestamp::from_parts(found.mtime(), found.mtime_nsec())),
        ..FileInfo::default()
    }
}

pub fn kind_of(found: &Metadata) -> FileKind {
    match FileType::from_raw_mode(found.mode()) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

pub fn make_directories(path: &Path) -> Result<File> {
    match (resolve_directory(path), path.parent(), path.file_name()) {
        (Err(FileError::Os(libc::ENOENT)), Some(parent), Some(name)) => {
            match rustix::fs::mkdirat(make_directories(parent)?, name, 0o755.into()) {
                Ok(()) | Err(Errno::EXIST) => resolve_directory(path),
                Err(error) => Err(error.into()),
            }
        }
        (found, ..) => found,
    }
}

/// `disk` is the device whose files have stamps.
pub fn stat(path: &Path, found: &Metadata, link_target: Option<&OsStr>, disk: Option<u64>) -> Stat {
    let stamp = Stamp { inode: found.ino(), size: found.len(), changed: (found.ctime(), found.ctime_nsec()) };
    Stat { info: describe(path, found, link_target), stamp: (Some(found.dev()) == disk).then_some(stamp) }
}

pub fn stat_link(path: &str, disk: Option<u64>) -> Result<Stat> {
    let handle = resolve(path.as_ref(), OFlags::NOFOLLOW)?;
    let found = handle.metadata()?;
    let target = found.is_symlink().then(|| fs::read_link(path)).transpose()?;
    Ok(stat(path.as_ref(), &found, target.as_deref().map(Path::as_os_str), disk))
}
