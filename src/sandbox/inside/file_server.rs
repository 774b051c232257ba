//! Opens and writes files, terminals and sockets on the daemon's behalf, with a command's rights.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use rustix::{
    fs::{Access, AtFlags, CWD, FileType, OFlags, Timespec, Timestamps},
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    changes, confine, enter_cgroup, listing,
    locate::Locator,
    manifest, move_remove, pack,
    paths::{Result, by_descriptor, describe, make_directories, open_regular, resolve},
    search::search,
    watch, workbook,
};
use crate::{
    model::{FileInfo, FileKind, Timestamp},
    sandbox::{
        channel::{Channel, from_file, take, to_file},
        protocol::{FileError, FileRequest, Rights, Setup, Stamp, Stat},
    },
};

/// Serves file requests until the daemon closes the channel.
pub fn serve(setup: &Setup, daemon: &Channel, rights: Rights, cgroup_fds: &[OwnedFd]) -> io::Result<()> {
    enter_cgroup(cgroup_fds)?;
    confine::act_as_user(setup.user)?;
    if rights == Rights::Review {
        confine::override_read_permissions()?;
    }
    let mut locator = Locator::default();
    let on_disk = rustix::fs::statfs(crate::model::WORKSPACE)?.f_type == libc::EXT4_SUPER_MAGIC;
    // tmpfs leaves a file's times alone when it is written through a mapping, so only the disk gives stamps.
    let disk = on_disk.then(|| fs::metadata(crate::model::WORKSPACE)).transpose()?.map(|found| found.dev());
    loop {
        let (request, mut fds) = daemon.receive()?;
        match request {
            FileRequest::Open(path) => match open_regular(&path).and_then(|file| Ok((file.metadata()?, file))) {
                Ok((found, file)) => daemon.send(&Result::Ok(stat(path.as_ref(), &found, None, disk)), &[file.as_fd()]),
                Err(error) => daemon.send(&Result::<Stat>::Err(error), &[]),
            },
            FileRequest::Search(path, asked) => match search(&path, &asked) {
                Ok((info, file)) => daemon.send(&Result::Ok(Stat { info, stamp: None }), &[file.as_fd()]),
                Err(error) => daemon.send(&Result::<Stat>::Err(error), &[]),
            },
            FileRequest::Stat(paths) => {
                let found: Vec<_> = paths.iter().map(|path| stat_link(path, disk).ok()).collect();
                daemon.send(&Result::Ok(found), &[])
            }
            FileRequest::Locate(placements) => {
                let places: Vec<_> = placements.iter().map(|placement| locator.locate(placement)).collect();
                daemon.send(&Result::Ok(places), &[])
            }
            FileRequest::Move { request, temporary_name } => {
                daemon.send(&move_remove::rename(&request, &temporary_name), &[])
            }
            FileRequest::Remove(request) => daemon.send(&move_remove::remove(&request), &[]),
            FileRequest::Snapshot => {
                daemon.send(&take(&mut fds).map(|[file]| changes::snapshot(file.into(), &setup.working_dir))?, &[])
            }
            FileRequest::Compare => {
                daemon.send(&take(&mut fds).map(|[file]| changes::compare(file.into(), &setup.working_dir))?, &[])
            }
            FileRequest::Describe => hand_over(daemon, through_files(&mut fds, manifest::describe)),
            FileRequest::Hash => hand_over(daemon, through_files(&mut fds, manifest::digests)),
            FileRequest::ReadWorkbook => hand_over(daemon, through_files(&mut fds, workbook::read)),
            FileRequest::Pack => {
                let [packing, file] = take(&mut fds)?;
                daemon.send(&pack::pack(from_file(packing)?, file.into()), &[])
            }
            FileRequest::Unpack => {
                daemon.send(&take(&mut fds).map(|[file]| pack::unpack(file.into(), setup.folders()))?, &[])
            }
            FileRequest::Inotify => hand_over(daemon, watch::new_inotify()),
            FileRequest::Watch => {
                let [inotify] = take(&mut fds)?;
                hand_over(daemon, through_files(&mut fds, |asked| watch::add(&inotify, asked)))
            }
            FileRequest::Terminal => hand_over(daemon, terminal()),
            FileRequest::Sockets => hand_over(daemon, sockets()),
            FileRequest::List(request) => daemon.send(&listing::list(request), &[]),
            FileRequest::Put { files, offset, temporary_name } => {
                let [source] = take(&mut fds)?;
                daemon.send(&Result::Ok(put_each(&files, &source, offset, &temporary_name, disk)), &[])
            }
        }?;
    }
}

fn hand_over(daemon: &Channel, made: Result<Vec<OwnedFd>>) -> io::Result<()> {
    match made {
        Ok(fds) => daemon.send(&Result::Ok(()), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
        Err(error) => daemon.send(&Result::<()>::Err(error), &[]),
    }
}

/// Does work whose input and output are too large for messages.
fn through_files<I: DeserializeOwned, O: Serialize>(
    fds: &mut Vec<OwnedFd>,
    work: impl FnOnce(I) -> Result<O>,
) -> Result<Vec<OwnedFd>> {
    let [input] = take(fds)?;
    Ok(vec![to_file(&work(from_file(input)?)?)?.into()])
}

fn terminal() -> Result<Vec<OwnedFd>> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = openpt(flags)?;
    unlockpt(&controller)?;
    let device = ioctl_tiocgptpeer(&controller, flags)?;
    Ok(vec![controller, device])
}

fn sockets() -> Result<Vec<OwnedFd>> {
    let make = |family| socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
    Ok([make(AddressFamily::INET)?].into_iter().chain(make(AddressFamily::INET6)).collect())
}

fn stat(path: &Path, found: &Metadata, link_target: Option<&OsStr>, disk: Option<u64>) -> Stat {
    let stamp = Stamp { inode: found.ino(), size: found.len(), changed: (found.ctime(), found.ctime_nsec()) };
    Stat { info: describe(path, found, link_target), stamp: (Some(found.dev()) == disk).then_some(stamp) }
}

fn stat_link(path: &str, disk: Option<u64>) -> Result<Stat> {
    let handle = resolve(path.as_ref(), OFlags::NOFOLLOW)?;
    let found = handle.metadata()?;
    let target = found.is_symlink().then(|| fs::read_link(path)).transpose()?;
    Ok(stat(path.as_ref(), &found, target.as_deref().map(Path::as_os_str), disk))
}

fn put_each(
    files: &[FileInfo],
    source: &OwnedFd,
    mut offset: u64,
    temporary_name: &str,
    disk: Option<u64>,
) -> Vec<Result<Stat>> {
    let mut outcomes = Vec::new();
    for file in files {
        let describe = |()| stat_link(&file.path, disk).map_err(FileError::midway);
        outcomes.push(put(file, source, offset, temporary_name).and_then(describe));
        if outcomes.last().is_some_and(Result::is_err) {
            break;
        }
        offset += file.size;
    }
    outcomes
}

fn put(file: &FileInfo, source: &OwnedFd, offset: u64, temporary_name: &str) -> Result<()> {
    let path = Path::new(&file.path);
    if file.kind == FileKind::Directory {
        let made = make_directories(path)?;
        set_time(&made, file.modified)?;
        return file.mode.map_or(Ok(()), |mode| Ok(rustix::fs::chmod(by_descriptor(&made), mode.into())?));
    }
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Errno::ISDIR.into()) };
    let dir = make_directories(parent)?;
    if let Some(target) = &file.link_target {
        return place(&dir, name, temporary_name, |name| rustix::fs::symlinkat(target, &dir, name));
    }

    let mode = match (file.mode, rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)) {
        (Some(mode), _) => mode,
        (None, Ok(old)) if FileType::from_raw_mode(old.st_mode) == FileType::RegularFile => {
            rustix::fs::accessat(&dir, name, Access::WRITE_OK, AtFlags::EACCESS)?;
            old.st_mode & 0o777
        }
        (None, _) => 0o644,
    };
    // The file has no name until it is whole, so a failure leaves nothing to clean up.
    let new = rustix::fs::openat(&dir, ".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, 0o600.into())?;
    let mut position = offset;
    let end = offset + file.size;
    while position < end {
        let count = (end - position) as usize;
        if rustix::fs::sendfile(&new, source, Some(&mut position), count)? == 0 {
            return Err(Errno::IO.into());
        }
    }
    set_time(&new, file.modified)?;
    rustix::fs::fchmod(&new, mode.into())?;
    place(&dir, name, temporary_name, |name| {
        rustix::fs::linkat(CWD, by_descriptor(&new), &dir, name, AtFlags::SYMLINK_FOLLOW)
    })
}

fn set_time(file: &impl AsRawFd, modified: Option<Timestamp>) -> Result<()> {
    let Some(Timestamp(micros)) = modified else { return Ok(()) };
    let time = Timespec { tv_sec: micros.div_euclid(1_000_000), tv_nsec: micros.rem_euclid(1_000_000) * 1000 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, by_descriptor(file), &times, AtFlags::empty())?)
}

/// Has `create` make `name`, or, if that is taken, a temporary name that then replaces it.
fn place(dir: &File, name: &OsStr, temporary: &str, create: impl Fn(&OsStr) -> rustix::io::Result<()>) -> Result<()> {
    match create(name) {
        Err(Errno::EXIST) => {}
        made => return Ok(made?),
    }
    create(temporary.as_ref())?;
    rustix::fs::renameat(dir, temporary, dir, name).map_err(|error| {
        let _ = rustix::fs::unlinkat(dir, temporary, AtFlags::empty());
        error.into()
    })
}
