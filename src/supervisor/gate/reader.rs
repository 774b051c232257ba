//! Reading a workspace without the means to change it, and streaming a file to a caller.

use std::{
    fs::File,
    io::ErrorKind,
    ops::Range,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::Arc,
};

use async_stream::try_stream;
use bytes::Bytes;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    model::*,
    resources::{Account, ChunkRoom},
    sandbox::{Files, Listing, OpenFile, WatchRequest, Watched},
    supervisor::{
        sessions::{LiveSandbox, workspace::Inspector},
        shared::Shared,
    },
};

pub enum Piece {
    Data(Bytes),
    /// Comes last: the digest of all the data.
    End(Digest),
}

/// A file's bytes on their way to a caller.
pub type Content = BoxStream<'static, Result<Piece>>;

/// Keeps its sandbox from being suspended, and can only read from it.
#[derive(Clone)]
pub struct WorkspaceReader(Arc<LiveSandbox>);

/// A file server with a command's rights. Its methods block.
pub struct ReadOnlyFiles<'a>(&'a Files);

/// A file that is being streamed.
struct OpenSource {
    file: File,
    _sandbox: Option<WorkspaceReader>,
}

/// It is emptied to close the file.
type Source = Mutex<Option<Arc<OpenSource>>>;

impl WorkspaceReader {
    pub(super) fn new(sandbox: Arc<LiveSandbox>) -> Self {
        Self(sandbox)
    }

    /// Runs `work` off the runtime's threads.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ReadOnlyFiles) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.with_files(|files| work(&ReadOnlyFiles(files))).await
    }

    /// Runs `work` with room for one chunk of a response, whose size it is given.
    pub async fn read_chunk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ReadOnlyFiles, usize) -> Result<T> + Send + 'static,
    ) -> Result<(ChunkRoom, T)> {
        let (room, size) = self.0.account.read_chunk(u64::MAX, |size| size).await?;
        let reader = self.clone();
        // A task of its own finishes the work, and so gives its thread's turn back, even if nobody polls the response.
        let read =
            AbortOnDropHandle::new(tokio::spawn(async move { reader.read(move |files| work(files, size)).await }));
        Ok((room, read.await??))
    }

    /// Whether no process is alive that could be changing the files.
    pub fn is_still(&self) -> bool {
        self.0.sandbox.stillness().is_some()
    }

    /// Describes what is at a path, with a regular file's digest. This blocks.
    pub fn describe(&self, path: String) -> Result<FileInfo> {
        Ok(Inspector::new(&self.0)?.describe(&[path])?.swap_remove(0))
    }

    /// Streams part of one of the workspace's files, until the sandbox stops.
    pub fn stream(self, file: File, range: Range<u64>) -> Content {
        stream(self.0.account.clone(), self.0.stopped.clone(), OpenSource { file, _sandbox: Some(self) }, range)
    }
}

impl ReadOnlyFiles<'_> {
    pub fn open(&self, path: &str) -> Result<OpenFile> {
        self.0.open(path)
    }

    pub fn search(&self, path: &str, search: &Search) -> Result<OpenFile> {
        self.0.search(path, search)
    }

    pub fn list(&self, request: ListRequest) -> Result<Listing> {
        self.0.list(request)
    }

    pub fn inotify(&self) -> Result<OwnedFd> {
        self.0.inotify()
    }

    pub fn watch(&self, inotify: BorrowedFd, asked: &WatchRequest) -> Result<Vec<Watched>> {
        self.0.watch(inotify, asked)
    }
}

/// Streams part of a file in the state directory, until the daemon stops.
pub fn stream_file(shared: &Shared, account: Account, file: File, range: Range<u64>) -> Content {
    stream(account, shared.tasks.stop_token(), OpenSource { file, _sandbox: None }, range)
}

/// Reads each chunk only once it is asked for, so a stream that nobody reads holds no data.
fn stream(account: Account, stopped: CancellationToken, source: OpenSource, mut range: Range<u64>) -> Content {
    let source = Arc::new(Mutex::new(Some(Arc::new(source))));
    // An open file keeps its disk mounted, so a task closes it at the stop, however slow the receiver is.
    let closing = source.clone();
    let closer = AbortOnDropHandle::new(tokio::spawn(async move {
        stopped.cancelled().await;
        *closing.lock() = None;
    }));
    Box::pin(try_stream! {
        let _closer = closer;
        let mut hasher = Hasher::default();
        while !range.is_empty() {
            let (source, start) = (source.clone(), range.start);
            let read = move |size| read_chunk(&source, start, size, hasher);
            let (room, outcome) = account.read_chunk(range.end - start, read).await?;
            let data;
            (data, hasher) = outcome?;
            range.start += data.len() as u64;
            yield Piece::Data(room.fill(data));
        }
        *source.lock() = None;
        yield Piece::End(hasher.finish());
    })
}

fn read_chunk(source: &Source, start: u64, size: usize, mut hasher: Hasher) -> Result<(Vec<u8>, Hasher)> {
    let open = source.lock().clone();
    let open = open.ok_or_else(|| Reason::Interrupted.because("the sandbox stopped while the file was being read"))?;
    let mut data = vec![0; size];
    open.file.read_exact_at(&mut data, start).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => Reason::FileChanged.because("the file shrank while it was being read"),
        _ => Error::provider(error),
    })?;
    hasher.update(&data);
    Ok((data, hasher))
}
