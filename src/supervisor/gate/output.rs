//! A command's output on disk. Each stream is one file of at most its limit: a head that is written once, then a ring
//! that holds the latest bytes. Writers never wait for readers.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use tokio::{net::unix::pipe::Receiver, sync::watch};
use tokio_util::sync::CancellationToken;

use crate::{
    model::{Error, OutputExtent, Result, Stream},
    supervisor::{sessions::Session, shared::blocking},
};

const CHUNK: usize = 256 << 10;
/// A session keeps the output of its latest commands, up to this many times one stream's limit, or the floor.
const KEPT_STREAMS: u64 = 16;
const KEPT_FLOOR: u64 = 64 << 20;
/// More than a terminal buffers. A terminal reports only part of what it holds, so its size cannot be asked for.
const TERMINAL_BUFFER: usize = 128 << 10;
const BLOCK: u64 = 4096;

pub struct Chunk {
    pub stream: Stream,
    pub offset: u64,
    pub data: Bytes,
    /// Bytes just before `offset` that are not kept.
    pub skipped: u64,
}

/// How far a call's two logs have got.
pub struct Progress {
    written: watch::Sender<[OutputExtent; 2]>,
    /// How far each log will have got once the write in progress is done.
    claimed: [AtomicU64; 2],
}

/// The writing end of one stream's log.
pub struct OutputLog {
    path: Arc<Path>,
    file: Option<File>,
    progress: Arc<Progress>,
    stream: Stream,
    extent: OutputExtent,
}

fn waiting(pipe: &Receiver) -> usize {
    rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize
}

impl Progress {
    pub fn new(extents: [OutputExtent; 2]) -> Arc<Self> {
        Arc::new(Self { written: watch::Sender::new(extents), claimed: Default::default() })
    }

    pub fn extents(&self) -> [OutputExtent; 2] {
        *self.written.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<[OutputExtent; 2]> {
        self.written.subscribe()
    }
}

impl OutputLog {
    pub(super) fn new(path: PathBuf, progress: Arc<Progress>, stream: Stream, limit: u64) -> Self {
        Self { path: path.into(), file: None, progress, stream, extent: OutputExtent { written: 0, limit } }
    }

    /// Copies a pipe to the log until `exited`, and then what is in the pipe at that moment.
    pub async fn keep(mut self, pipe: &mut Receiver, exited: &CancellationToken, is_terminal: bool) -> Result<()> {
        // If the log fails, the pipe is still emptied, so that the command does not hang.
        let mut kept = Ok(());
        while let Some(Ok(())) = exited.run_until_cancelled(pipe.readable()).await {
            let mut data = Vec::with_capacity(waiting(pipe).clamp(1, CHUNK));
            match pipe.try_read_buf(&mut data) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return kept,
                Ok(_) if kept.is_ok() => kept = self.append(data).await,
                Ok(_) => tokio::task::yield_now().await,
            }
        }
        // The rest is read without tokio, which may not have heard yet that there is something to read.
        let mut rest = vec![0; if is_terminal { TERMINAL_BUFFER } else { waiting(pipe) }];
        let mut length = 0;
        while let Ok(more @ 1..) = rustix::io::read(&*pipe, &mut rest[length..]) {
            length += more;
        }
        rest.truncate(length);
        if kept.is_ok() && length > 0 { self.append(rest).await } else { kept }
    }

    pub async fn append(&mut self, data: Vec<u8>) -> Result<()> {
        let path = self.path.clone();
        let file = self.file.take();
        let mut extent = self.extent;
        self.progress.claimed[self.stream as usize].store(extent.written + data.len() as u64, Ordering::SeqCst);
        let write = move || {
            let file = file.map_or_else(|| File::create(path), Ok)?;
            let mut rest = &data[..];
            while !rest.is_empty() {
                let place = place_of(extent.written, rest.len() as u64, extent.limit);
                let (now, later) = rest.split_at((place.end - place.start) as usize);
                file.write_all_at(now, place.start)?;
                extent.written += now.len() as u64;
                rest = later;
            }
            io::Result::Ok((Some(file), extent))
        };
        let written = blocking(write).await?;
        (self.file, self.extent) = written.map_err(|error| Error::provider(format_args!("store output: {error}")))?;
        self.progress.written.send_modify(|output| output[self.stream as usize] = self.extent);
        Ok(())
    }
}

/// Where in the file the stream's bytes from `offset` lie, for as many of `length` as lie together.
fn place_of(offset: u64, length: u64, limit: u64) -> Range<u64> {
    let head = limit / 2;
    let start = if offset < head { offset } else { head + (offset - head) % (limit - head) };
    start..limit.min(start + length)
}

/// The next bytes of the stream that a reader at `offset` can have.
fn next_kept(offset: u64, OutputExtent { written, limit }: OutputExtent, with_ring: bool) -> Range<u64> {
    let head = limit / 2;
    match offset < head {
        true => offset..written.min(head),
        false if with_ring => offset.max(written.saturating_sub(limit - head))..written,
        false => offset..offset,
    }
}

/// The next chunk for a reader at `offset`, if there is one.
pub async fn read(
    path: PathBuf,
    progress: &Progress,
    stream: Stream,
    offset: u64,
    extent: OutputExtent,
    with_ring: bool,
) -> Result<Option<Chunk>> {
    let kept = next_kept(offset, extent, with_ring);
    if kept.is_empty() {
        return Ok(None);
    }
    let place = place_of(kept.start, (kept.end - kept.start).min(CHUNK as u64), extent.limit);
    let read = move || {
        let mut data = vec![0; (place.end - place.start) as usize];
        File::open(path)?.read_exact_at(&mut data, place.start).map(|()| data)
    };
    let (start, data) = match blocking(read).await? {
        Ok(mut data) => {
            // The ring may have turned during the read.
            let written = progress.claimed[stream as usize].load(Ordering::SeqCst).max(extent.written);
            let intact = next_kept(kept.start, OutputExtent { written, ..extent }, true).start;
            data.drain(..data.len().min((intact - kept.start) as usize));
            (intact, data)
        }
        // The log has been pruned, or erased with its session.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
            (extent.written, Vec::new())
        }
        Err(error) => return Err(Error::provider(format_args!("read output: {error}"))),
    };
    Ok(Some(Chunk { stream, offset: start, data: data.into(), skipped: start - offset }))
}

/// What can be trusted of a log whose writer died: all of it, unless the ring may have turned.
pub fn salvage(path: &Path, limit: u64) -> OutputExtent {
    let length = path.metadata().map_or(0, |found| found.len());
    OutputExtent { written: if length < limit { length } else { limit / 2 }, limit }
}

/// Now and then, removes a session's oldest output.
pub async fn prune(dir: PathBuf, session: &Session, added: [OutputExtent; 2]) {
    let keep = KEPT_FLOOR.max(KEPT_STREAMS * added[0].limit.max(added[1].limit));
    let added = added.iter().map(|stream| stream.written.min(stream.limit).next_multiple_of(BLOCK)).sum::<u64>();
    if session.new_output.fetch_add(added, Ordering::Relaxed) + added < keep / 4 {
        return;
    }
    session.new_output.store(0, Ordering::Relaxed);
    let in_use: Vec<_> = session.calls().iter().map(|call| call.id.to_string()).collect();
    let prune = move || {
        let mut logs: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        // The names of logs start with call ids, which sort by time.
        logs.sort();
        let mut total = 0;
        for log in logs.iter().rev() {
            total += log.metadata().map_or(0, |found| found.len().next_multiple_of(BLOCK));
            if total > keep && !in_use.iter().any(|id| log.file_stem() == Some(id.as_ref())) {
                let _ = fs::remove_file(log);
            }
        }
    };
    let _ = blocking(prune).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every length of stream and every starting offset, against a plain model of head and tail.
    #[test]
    fn a_reader_gets_exactly_the_head_and_the_tail() {
        for (limit, written) in [2, 7, 10].into_iter().flat_map(|limit| (0..40).map(move |written| (limit, written))) {
            let mut file = vec![u64::MAX; limit as usize];
            (0..written).for_each(|offset| file[place_of(offset, 1, limit).start as usize] = offset);
            for from in 0..=written + 1 {
                let mut got = Vec::new();
                let mut offset = from;
                while let Some(kept) =
                    Some(next_kept(offset, OutputExtent { written, limit }, true)).filter(|it| !it.is_empty())
                {
                    let place = place_of(kept.start, kept.end - kept.start, limit);
                    got.extend_from_slice(&file[place.start as usize..place.end as usize]);
                    offset = kept.start + place.end - place.start;
                }
                let is_kept = |offset: &u64| *offset < limit / 2 || offset + limit.div_ceil(2) >= written;
                assert_eq!(got, (from..written).filter(is_kept).collect::<Vec<_>>(), "{limit} {written} {from}");
            }
        }
    }
}
