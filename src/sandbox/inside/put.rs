//! Puts an upload's files in place, each whole or not at all.

use std::{
    ffi::OsStr,
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{Access, AtFlags, CWD, FileType, OFlags, Timespec, Timestamps},
    io::Errno,
};

use super::paths::{Result, by_descriptor, make_directories, stat, stat_link};
use crate::{
    model::{FileInfo, FileKind, Timestamp},
    sandbox::protocol::{FileError, Stat},
};

/// Their data is in `source`, one after another from `offset`. It stops after the first that fails.
pub fn each(
    files: &[FileInfo],
    source: &OwnedFd,
    mut offset: u64,
    temporary_name: &str,
    disk: Option<u64>,
) -> Vec<Result<Stat>> {
    let mut outcomes = Vec::new();
    for file in files {
        outcomes.push(put(file, source, offset, temporary_name, disk));
        if outcomes.last().is_some_and(Result::is_err) {
            break;
        }
        offset += file.size;
    }
    outcomes
}

fn put(file: &FileInfo, source: &OwnedFd, offset: u64, temporary_name: &str, disk: Option<u64>) -> Result<Stat> {
    let path = Path::new(&file.path);
    let describe = |()| stat_link(&file.path, disk).map_err(FileError::midway);
    if file.kind == FileKind::Directory {
        let made = make_directories(path)?;
        set_time(&made, file.modified)?;
        return file
            .mode
            .map_or(Ok(()), |mode| Ok(rustix::fs::chmod(by_descriptor(&made), mode.into())?))
            .and_then(describe);
    }
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Errno::ISDIR.into()) };
    let dir = make_directories(parent)?;
    if let Some(target) = &file.link_target {
        return place(&dir, name, temporary_name, |name| rustix::fs::symlinkat(target, &dir, name)).and_then(describe);
    }

    let mode = file.mode.map_or_else(|| mode_to_keep(&dir, name), Ok)?;
    let create = |name, flags| rustix::fs::openat(&dir, name, flags | OFlags::WRONLY | OFlags::CLOEXEC, 0o600.into());
    // The file has no name until it is whole, so a failure leaves nothing to clean up.
    let new = match create(".", OFlags::TMPFILE) {
        // An overlay has such files only from Linux 6.10 on.
        Err(Errno::OPNOTSUPP) => {
            let new = create(temporary_name, OFlags::CREATE | OFlags::EXCL)?;
            rename_or_remove(&dir, temporary_name, name, fill(&new, file, mode, source, offset))?;
            new
        }
        unnamed => {
            let new = unnamed?;
            fill(&new, file, mode, source, offset)?;
            place(&dir, name, temporary_name, |name| {
                rustix::fs::linkat(CWD, by_descriptor(&new), &dir, name, AtFlags::SYMLINK_FOLLOW)
            })?;
            new
        }
    };
    let found = File::from(new).metadata().map_err(|error| FileError::from(error).midway())?;
    Ok(stat(path, &found, None, disk))
}

/// Gives a new file its data, its time and its mode.
fn fill(new: &OwnedFd, file: &FileInfo, mode: u32, source: &OwnedFd, offset: u64) -> rustix::io::Result<()> {
    let mut position = offset;
    let end = offset + file.size;
    while position < end {
        let count = (end - position) as usize;
        if rustix::fs::sendfile(new, source, Some(&mut position), count)? == 0 {
            return Err(Errno::IO);
        }
    }
    file.modified.map_or(Ok(()), |time| rustix::fs::futimens(new, &both_times(time)))?;
    rustix::fs::fchmod(new, mode.into())
}

/// The mode of the file that is being replaced, which must be writable, or else the usual one.
fn mode_to_keep(dir: &File, name: &OsStr) -> Result<u32> {
    match rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(old) if FileType::from_raw_mode(old.st_mode) == FileType::RegularFile => {
            rustix::fs::accessat(dir, name, Access::WRITE_OK, AtFlags::EACCESS)?;
            Ok(old.st_mode & 0o777)
        }
        _ => Ok(0o644),
    }
}

fn set_time(file: &impl AsRawFd, modified: Option<Timestamp>) -> Result<()> {
    let Some(time) = modified else { return Ok(()) };
    Ok(rustix::fs::utimensat(CWD, by_descriptor(file), &both_times(time), AtFlags::empty())?)
}

fn both_times(Timestamp(micros): Timestamp) -> Timestamps {
    let time = Timespec { tv_sec: micros.div_euclid(1_000_000), tv_nsec: micros.rem_euclid(1_000_000) * 1000 };
    Timestamps { last_access: time, last_modification: time }
}

/// Has `create` make `name`, or, if that is taken, a temporary name that then replaces it.
fn place(dir: &File, name: &OsStr, temporary: &str, create: impl Fn(&OsStr) -> rustix::io::Result<()>) -> Result<()> {
    match create(name) {
        Err(Errno::EXIST) => {}
        made => return Ok(made?),
    }
    create(temporary.as_ref())?;
    rename_or_remove(dir, temporary, name, Ok(()))
}

/// Renames a temporary file if it has been `written`. Otherwise, or if that fails, it is removed.
fn rename_or_remove(dir: &File, temporary: &str, name: &OsStr, written: rustix::io::Result<()>) -> Result<()> {
    written.and_then(|()| rustix::fs::renameat(dir, temporary, dir, name)).map_err(|error| {
        match rustix::fs::unlinkat(dir, temporary, AtFlags::empty()) {
            Ok(()) => error.into(),
            // What has been left must be found, and shown in reviews.
            Err(_) => FileError::from(error).midway(),
        }
    })
}
