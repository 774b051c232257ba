//! Opens and writes files, terminals and sockets on the daemon's behalf, with a command's rights.

use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
};

use rustix::{
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    changes, confine, enter_cgroup, listing,
    locate::Locator,
    manifest, move_remove, pack,
    paths::{Result, open_regular, stat, stat_link},
    put,
    search::search,
    watch, workbook,
};
use crate::sandbox::{
    channel::{Channel, from_file, take, to_file},
    protocol::{FileRequest, Rights, Setup, Stat},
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
            FileRequest::CountFilesInMemory => daemon.send(&count_files_in_memory(), &[]),
            FileRequest::List(request) => daemon.send(&listing::list(request), &[]),
            FileRequest::Put { files, offset, temporary_name } => {
                let [source] = take(&mut fds)?;
                daemon.send(&Result::Ok(put::each(&files, &source, offset, &temporary_name, disk)), &[])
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

fn count_files_in_memory() -> Result<u64> {
    let count = |place| {
        let found = rustix::fs::statfs(place)?;
        Ok(if found.f_type == libc::TMPFS_MAGIC { found.f_files - found.f_ffree } else { 0 })
    };
    ["/run", "/dev/shm"].into_iter().map(count).sum()
}
