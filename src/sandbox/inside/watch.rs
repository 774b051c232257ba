//! Puts inotify's watches on folders, with a command's rights.

use std::{fs, os::fd::OwnedFd, path::Path};

use rustix::{
    fs::{
        OFlags,
        inotify::{self, CreateFlags, WatchFlags},
    },
    io::Errno,
};
use walkdir::WalkDir;

use super::paths::{Result, by_descriptor, resolve};
use crate::sandbox::protocol::{FileError, WatchRequest, Watched};

/// The size limit of one answer.
const MAX_BYTES: usize = 1536 << 10;
const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::DONT_FOLLOW);

/// One that is made here counts toward the sandbox's own quota.
pub fn new_inotify() -> Result<Vec<OwnedFd>> {
    Ok(vec![inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?])
}

pub fn add(inotify: &OwnedFd, WatchRequest { top, recursive, arrivals }: WatchRequest) -> Result<Vec<Watched>> {
    let is_start = arrivals.is_empty();
    match resolve(top.as_ref(), OFlags::DIRECTORY) {
        Ok(top) => std::env::set_current_dir(by_descriptor(&top))?,
        Err(error) => return if is_start { Err(error) } else { Ok(Vec::new()) },
    }
    // Fail if the top folder is unreadable. One below it that is unreadable, or has gone, is passed over.
    fs::read_dir(".")?;
    let starts = if is_start { vec![String::new()] } else { arrivals };
    let walk = |start: &String| {
        let walk = WalkDir::new(Path::new(".").join(start)).follow_root_links(false).same_file_system(true);
        walk.max_depth(if recursive { usize::MAX } else { 0 })
    };
    let mut found = Vec::new();
    let mut bytes = 0;
    for entry in starts.iter().flat_map(walk).flatten().filter(|entry| !is_start || entry.file_type().is_dir()) {
        let is_watched = entry.file_type().is_dir() && (recursive || is_start);
        let number = match is_watched.then(|| inotify::add_watch(inotify, entry.path(), CHANGES)) {
            Some(Err(Errno::NOSPC)) => return Err(FileError::Invalid("the sandbox has no more watches".into())),
            added => added.and_then(|added| added.ok()),
        };
        let path = entry.path().strip_prefix(".").unwrap_or(entry.path()).to_string_lossy().into_owned();
        bytes += path.len() + 8;
        if bytes > MAX_BYTES {
            return Err(FileError::Invalid("the folder holds too much for a watch; watch a smaller one".into()));
        }
        let has_content = entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        found.push(Watched { path, number, has_content });
    }
    Ok(found)
}
