//! Reaches a sandbox's files through a process that is confined like a command, so that the daemon never resolves a
//! path that a workload controls. Every call here blocks.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use anyhow::Context;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Group, Sandbox,
    channel::{Channel, from_file, take, to_file},
    protocol::{FileError, FileRequest, Listing, Order, Placement, Rights, Stat, WatchRequest, Watched},
    tree::{Manifest, Packing, Region},
};
use crate::model::{
    Changes, Digest, Document, Error, FileInfo, ListRequest, MoveRequest, Reason, RemoveRequest, Result, Search,
};

/// The time limit of one request. It allows for copying the largest file to a slow disk.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(10);
/// How long an idle file server gets to exit before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The most paths in one request, so that the longest paths with the longest link targets fit in a message.
const BATCH: usize = 256;
/// The largest file that is batched with others. A larger one gets a request of its own.
const MAX_BATCHED_FILE: u64 = 1 << 20;

/// A handle to a file server in the sandbox. Dropping it ends the server.
pub struct Files {
    channel: Channel,
    group: Group,
}

pub struct OpenFile {
    pub file: File,
    pub stat: Stat,
}

impl Sandbox {
    pub fn files(&self) -> Result<Files> {
        self.serve_files(Rights::Command)
    }

    /// Starts a file server that can read the session's files and folders whatever their modes.
    pub fn files_for_review(&self) -> Result<Files> {
        self.serve_files(Rights::Review)
    }

    fn serve_files(&self, rights: Rights) -> Result<Files> {
        let (channel, theirs) = Channel::pair(REQUEST_TIMEOUT).map_err(Error::provider)?;
        let (group, cgroup_fds) = self.empty_group()?;
        self.order(&Order::ServeFiles(rights), &[theirs.as_fd()], &cgroup_fds)?;
        Ok(Files { channel, group })
    }
}

impl Files {
    /// Opens a regular file for reading.
    pub fn open(&self, path: &(impl AsRef<OsStr> + ?Sized)) -> Result<OpenFile> {
        self.ask_for_file(&path.as_ref().to_string_lossy(), &FileRequest::Open(path.into()))
    }

    /// Searches beneath `path`, and opens the results.
    pub fn search(&self, path: &str, search: &Search) -> Result<OpenFile> {
        self.ask_for_file(path, &FileRequest::Search(path.into(), search.clone()))
    }

    fn ask_for_file(&self, path: &str, request: &FileRequest) -> Result<OpenFile> {
        let (stat, mut fds) = self.ask(path, request, &[])?;
        let [file] = take(&mut fds).map_err(Error::provider)?.map(File::from);
        if !file.metadata().is_ok_and(|found| found.is_file()) {
            return Err(file_error(path, FileError::NotRegular));
        }
        Ok(OpenFile { file, stat })
    }

    /// Describes each path that exists, without following a link at its end.
    pub fn stat(&self, paths: &[String]) -> Result<Vec<Option<Stat>>> {
        let mut all = Vec::with_capacity(paths.len());
        for batch in paths.chunks(BATCH) {
            let (mut found, _): (Vec<_>, _) = self.ask("", &FileRequest::Stat(batch.into()), &[])?;
            found.resize_with(batch.len(), || None);
            all.append(&mut found);
        }
        Ok(all)
    }

    /// Resolves each path to one with no link and no `..` in it. Nothing is written.
    pub fn locate(&self, placements: &[Placement]) -> Result<Vec<Result<String>>> {
        let mut all = Vec::with_capacity(placements.len());
        for batch in placements.chunks(BATCH) {
            let (places, _): (Vec<Result<String, FileError>>, _) =
                self.ask("", &FileRequest::Locate(batch.into()), &[])?;
            if places.len() != batch.len() {
                return Err(Error::provider("the sandbox skipped a path"));
            }
            let explained = batch.iter().zip(places).map(|(it, place)| place.map_err(|why| file_error(&it.path, why)));
            all.extend(explained);
        }
        Ok(all)
    }

    pub fn list(&self, request: ListRequest) -> Result<Listing> {
        Ok(self.ask(&request.path.clone(), &FileRequest::List(request), &[])?.0)
    }

    /// Puts each file in place atomically, and stops at the first that fails. `placed` gets those before it. Their data
    /// is in `source`, one after another. Like `rename` and `remove`, this takes paths from `locate`.
    pub fn put(&self, files: &[FileInfo], source: &File, temporary_name: &str, placed: &mut Vec<Stat>) -> Result<()> {
        let mut offset = 0;
        for batch in files.chunk_by(|a, b| a.size.max(b.size) <= MAX_BATCHED_FILE).flat_map(|run| run.chunks(BATCH)) {
            let request = FileRequest::Put { files: batch.into(), offset, temporary_name: temporary_name.into() };
            let (outcomes, _): (Vec<Result<Stat, FileError>>, _) = self.ask("", &request, &[source.as_fd()])?;
            let mut outcomes = outcomes.into_iter();
            for file in batch {
                let outcome = outcomes.next().context("the sandbox skipped a file")?;
                placed.push(outcome.map_err(|error| file_error(&file.path, error))?);
                offset += file.size;
            }
        }
        Ok(())
    }

    pub fn rename(&self, request: &MoveRequest, temporary_name: &str) -> Result<()> {
        let both = format!("{} to {}", request.path, request.destination);
        let request = FileRequest::Move { request: request.clone(), temporary_name: temporary_name.into() };
        self.ask::<()>(&both, &request, &[]).map(drop)
    }

    pub fn remove(&self, request: &RemoveRequest) -> Result<()> {
        self.ask::<()>(&request.path, &FileRequest::Remove(request.clone()), &[]).map(drop)
    }

    /// Takes a snapshot of the workspace's metadata for `changes_since`. Only a file server parses it.
    pub fn snapshot(&self) -> Result<OwnedFd> {
        let file = rustix::fs::memfd_create("snapshot", rustix::fs::MemfdFlags::CLOEXEC).map_err(Error::provider)?;
        self.ask::<()>("the workspace", &FileRequest::Snapshot, &[file.as_fd()]).map(|_| file)
    }

    pub fn changes_since(&self, snapshot: &OwnedFd) -> Result<Changes> {
        Ok(self.ask("the workspace", &FileRequest::Compare, &[snapshot.as_fd()])?.0)
    }

    pub fn describe(&self, regions: &[Region]) -> Result<Manifest> {
        self.ask_through_files("the workspace", &FileRequest::Describe, None, &regions)
    }

    /// Digests that are equal for files of one size exactly if their bytes are.
    pub fn digests(&self, paths: &[&OsString]) -> Result<Vec<Digest>> {
        let digests: Vec<_> = self.ask_through_files("the workspace", &FileRequest::Hash, None, &paths)?;
        if digests.len() == paths.len() { Ok(digests) } else { Err(Error::provider("the sandbox skipped a file")) }
    }

    pub fn read_workbook(&self, bytes: &[u8]) -> Result<Document> {
        self.ask_through_files("the workspace", &FileRequest::ReadWorkbook, None, &bytes)
    }

    pub fn pack(&self, packing: &Packing, pack: &File) -> Result<()> {
        let packing = to_file(packing).map_err(Error::provider)?;
        self.ask::<()>("the workspace", &FileRequest::Pack, &[packing.as_fd(), pack.as_fd()]).map(drop)
    }

    /// No process may be running. After a failure, any part of the pack may be in place.
    pub fn unpack(&self, pack: &File) -> Result<()> {
        self.ask::<()>("the workspace", &FileRequest::Unpack, &[pack.as_fd()]).map(drop)
    }

    /// `first` is a descriptor that the request takes before its input.
    fn ask_through_files<T: DeserializeOwned>(
        &self,
        path: &str,
        request: &FileRequest,
        first: Option<BorrowedFd>,
        input: &impl Serialize,
    ) -> Result<T> {
        let input = to_file(input).map_err(Error::provider)?;
        let sent: Vec<_> = first.into_iter().chain([input.as_fd()]).collect();
        let mut fds = self.ask::<()>(path, request, &sent)?.1;
        take(&mut fds).and_then(|[output]| from_file(output)).map_err(Error::provider)
    }

    /// Those in /run and /dev/shm. A rootless daemon could not count them from outside, since it may not look into init.
    pub fn count_in_memory(&self) -> Result<u64> {
        Ok(self.ask("/run and /dev/shm", &FileRequest::CountFilesInMemory, &[])?.0)
    }

    pub fn inotify(&self) -> Result<OwnedFd> {
        let [inotify] = take(&mut self.ask::<()>("a watch", &FileRequest::Inotify, &[])?.1).map_err(Error::provider)?;
        Ok(inotify)
    }

    pub fn watch(&self, inotify: BorrowedFd, asked: &WatchRequest) -> Result<Vec<Watched>> {
        self.ask_through_files(&asked.top, &FileRequest::Watch, Some(inotify), asked)
    }

    /// Opens a new pseudoterminal, and returns its master and slave sides, in that order.
    pub fn terminal(&self) -> Result<[OwnedFd; 2]> {
        take(&mut self.ask::<()>("a terminal", &FileRequest::Terminal, &[])?.1).map_err(Error::provider)
    }

    /// TCP sockets in the sandbox's network namespace: one for IPv4, then one for IPv6 if it is available.
    pub fn sockets(&self) -> Result<Vec<OwnedFd>> {
        Ok(self.ask::<()>("a socket", &FileRequest::Sockets, &[])?.1)
    }

    fn ask<T: DeserializeOwned>(&self, path: &str, ask: &FileRequest, fds: &[BorrowedFd]) -> Result<(T, Vec<OwnedFd>)> {
        let answer = self.channel.send(ask, fds).and_then(|()| self.channel.receive::<Result<T, FileError>>());
        let (answer, fds) = answer.context("the sandbox stopped serving files")?;
        Ok((answer.map_err(|error| file_error(path, error))?, fds))
    }
}

impl Drop for Files {
    /// Waits for the server to exit, so that it leaves no process in the sandbox and its cgroup can be reused.
    fn drop(&mut self) {
        let _ = set_socket_timeout(&self.channel, Timeout::Recv, Some(EXIT_TIMEOUT));
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
        let _ = self.channel.receive::<()>();
        for _ in 0..100 {
            if self.group.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        let _ = self.group.kill();
    }
}

pub(super) fn file_error(path: &str, error: FileError) -> Error {
    let errno = match error {
        FileError::Os(errno) => errno,
        FileError::Midway(libc::EEXIST) => return file_error(path, FileError::Exists).after_start(),
        FileError::Midway(errno) => return file_error(path, FileError::Os(errno)).after_start(),
        FileError::Unnameable => {
            return Error::invalid(format_args!("{path} leads to a path that is over 4000 bytes, or is not UTF-8"));
        }
        FileError::Invalid(why) => return Error::invalid(why),
        FileError::NotRegular => return Reason::NotARegularFile.because(format_args!("{path} is not a regular file")),
        FileError::Exists => return Reason::FileExists.because(format_args!("{path}: the destination exists")),
    };
    let message = format!("{path}: {}", io::Error::from_raw_os_error(errno));
    let reason = match errno {
        libc::ENOENT => Reason::FileNotFound,
        libc::EACCES | libc::EPERM | libc::EROFS | libc::ELOOP | libc::EXDEV | libc::EOPNOTSUPP | libc::EBUSY => {
            Reason::FileAccessDenied
        }
        libc::EISDIR | libc::ENOTEMPTY => Reason::IsADirectory,
        libc::ENOTDIR | libc::EEXIST => Reason::NotADirectory,
        libc::ENAMETOOLONG | libc::EINVAL => Reason::InvalidArgument,
        libc::ENOSPC | libc::EDQUOT => return Error::limit(Reason::DiskLimit, "disk", message),
        _ => return Error::transient(message),
    };
    reason.because(message)
}
