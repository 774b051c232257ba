//! Moves and removes files and folders.

use std::{
    fs::{self, File, FileTimes},
    io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, AtFlags, CWD, OFlags, RenameFlags, accessat, renameat_with},
    io::Errno,
};
use walkdir::WalkDir;

use super::paths::{Result, by_descriptor, make_directories, resolve, resolve_directory};
use crate::{
    model::{MoveRequest, RemoveRequest},
    sandbox::protocol::FileError,
};

/// A name in an open directory that this process may write to.
struct Entry {
    _dir: File,
    path: PathBuf,
}

impl Entry {
    fn at(path: &str, open: fn(&Path) -> Result<File>) -> Result<Self> {
        let path = Path::new(path);
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Errno::INVAL.into()) };
        let dir = open(parent)?;
        // Check write access first, so that a folder which cannot be removed, such as /workspace, is not emptied.
        accessat(CWD, by_descriptor(&dir), Access::WRITE_OK, AtFlags::EACCESS)?;
        Ok(Self { path: by_descriptor(&dir).join(name), _dir: dir })
    }

    fn existing(path: &str) -> Result<Self> {
        resolve(path.as_ref(), OFlags::NOFOLLOW)?;
        Self::at(path, resolve_directory)
    }
}

pub fn remove(RemoveRequest { path, recursive }: &RemoveRequest) -> Result<()> {
    let erased = erase(&Entry::existing(path)?.path, *recursive).map_err(FileError::from);
    if *recursive { erased.map_err(FileError::midway) } else { erased }
}

pub fn rename(MoveRequest { path, destination, overwrite }: &MoveRequest, temporary_name: &str) -> Result<()> {
    let from = Entry::existing(path)?;
    let to = Entry::at(destination, make_directories)?;
    let flags = if *overwrite { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    let place = |source: &Path| match renameat_with(CWD, source, CWD, &to.path, flags) {
        Err(Errno::EXIST) if !overwrite => Err(FileError::Exists),
        other => Ok(other?),
    };
    match place(&from.path) {
        // /workspace, /tmp and the home are separate mounts, so a move between them is a copy and a removal.
        Err(FileError::Os(libc::EXDEV)) => {
            let copy = to.path.with_file_name(temporary_name);
            if let Err(error) = copy_tree(&from.path, &copy).and_then(|()| place(&copy)) {
                let is_undone = erase(&copy, true).is_ok() || copy.symlink_metadata().is_err();
                return Err(if is_undone { error } else { error.midway() });
            }
            erase(&from.path, true).map_err(|error| FileError::from(error).midway())
        }
        // Linux leaves both names in place if they are hard links to one file.
        Ok(()) if path != destination && is_same_file(&from.path, &to.path) => {
            fs::remove_file(&from.path).map_err(|error| FileError::from(error).midway())
        }
        moved => moved,
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.symlink_metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

fn erase(path: &Path, recursive: bool) -> io::Result<()> {
    match (path.symlink_metadata()?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if from.is_symlink() {
        return Ok(symlink(fs::read_link(from)?, to)?);
    }
    let mut folders = Vec::new();
    for entry in WalkDir::new(from) {
        let source = entry.map_err(|_| Errno::ACCESS)?.path().to_owned();
        let target: PathBuf = to.iter().chain(source.strip_prefix(from).into_iter().flatten()).collect();
        match source.symlink_metadata()? {
            found if found.is_symlink() => symlink(fs::read_link(&source)?, target)?,
            found if found.is_dir() => folders.push(fs::create_dir(&target).map(|()| (target, found.permissions()))?),
            found if found.is_file() => {
                fs::copy(&source, &target)?;
                File::open(target)?.set_times(FileTimes::new().set_modified(found.modified()?))?;
            }
            _ => return Err(FileError::NotRegular),
        }
    }
    Ok(folders.into_iter().rev().try_for_each(|(folder, mode)| fs::set_permissions(folder, mode))?)
}
