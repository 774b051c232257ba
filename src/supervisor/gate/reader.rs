//! Reading a workspace without the means to change it, and streaming a file to a caller.

use std::{fs::File, ops::Range, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::{
    model::*,
    sandbox::{Files, Listing, OpenFile},
    supervisor::{
        sessions::{LiveSandbox, workspace::Inspector},
        shared::{Shared, blocking},
    },
};

const CHUNK: u64 = 256 << 10;

pub enum Piece {
    Data(Bytes),
    /// Comes last: the digest of all the data.
    End(Digest),
}

/// A file's bytes on their way to a caller.
pub type Content = ReceiverStream<Result<Piece>>;

/// Keeps its sandbox from being suspended, and can only read from it.
pub struct WorkspaceReader(Arc<LiveSandbox>);

/// A file server with a command's rights. Its methods block.
pub struct ReadOnlyFiles<'a>(&'a Files);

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
        stream(self.0.stopped.clone(), Some(self), file, range)
    }
}

impl ReadOnlyFiles<'_> {
    pub fn open(&self, path: &str) -> Result<OpenFile> {
        self.0.open(path)
    }

    pub fn list(&self, request: ListRequest) -> Result<Listing> {
        self.0.list(request)
    }
}

/// Streams part of a file in the state directory, until the daemon stops.
pub fn stream_file(shared: &Shared, file: File, range: Range<u64>) -> Content {
    stream(shared.tasks.stop_token(), None, file, range)
}

/// Reads in a task of its own, which lets go of the file once it is `stopped`, however slow the receiver is.
fn stream(stopped: CancellationToken, source: Option<WorkspaceReader>, file: File, range: Range<u64>) -> Content {
    let (sender, receiver) = mpsc::channel(4);
    tokio::spawn(async move {
        // A place is kept for the last piece, which therefore never waits.
        let Ok(last) = sender.clone().reserve_owned().await else { return };
        let copied = stopped.run_until_cancelled(copy(file, range, &sender)).await;
        let interrupted = || Err(Reason::Interrupted.because("the sandbox stopped while the file was being read"));
        last.send(copied.unwrap_or_else(interrupted).map(Piece::End));
        drop(source);
    });
    receiver.into()
}

async fn copy(file: File, range: Range<u64>, sender: &mpsc::Sender<Result<Piece>>) -> Result<Digest> {
    let file = Arc::new(file);
    let mut hasher = Hasher::default();
    for start in range.clone().step_by(CHUNK as usize) {
        let file = file.clone();
        let mut data = vec![0; CHUNK.min(range.end - start) as usize];
        let read = move || {
            file.read_exact_at(&mut data, start)?;
            hasher.update(&data);
            std::io::Result::Ok((data, hasher))
        };
        let data;
        (data, hasher) = blocking(read).await?.map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Reason::FileChanged.because("the file shrank while it was being read"),
            _ => Error::provider(error),
        })?;
        sender
            .send(Ok(Piece::Data(data.into())))
            .await
            .map_err(|_| Reason::Cancelled.because("the reader has gone"))?;
    }
    Ok(hasher.finish())
}
