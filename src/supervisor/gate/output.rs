//! A command's output on disk. Each stream is one file of at most its limit: a head that is written once, then a ring
//! that holds the latest bytes. Writers never wait for readers.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::OutputPipe;
use crate::{
    model::{CommandResult, Error, OutputExtent, Result, Stream},
    resources::{Account, Pace, Reservation, Work, in_blocks},
    supervisor::sessions::Session,
};

/// A tiny write costs the daemon as much time as this many bytes do.
const SMALLEST_COST: usize = 32 << 10;
/// A session keeps the output of its latest commands, up to this many times one stream's limit, or the floor.
const KEPT_STREAMS: u64 = 16;
const KEPT_FLOOR: u64 = 64 << 20;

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
    /// How far they had got when the command finished. What comes later is its background job's.
    at_finish: OnceLock<[OutputExtent; 2]>,
}

/// The writing end of one stream's log.
pub struct OutputLog {
    account: Account,
    pace: Arc<Pace>,
    path: Arc<Path>,
    file: Option<File>,
    progress: Arc<Progress>,
    stream: Stream,
    extent: OutputExtent,
}

impl Progress {
    /// `result` is that of a call which has finished already.
    pub fn new(result: Option<&CommandResult>) -> Arc<Self> {
        let written = watch::Sender::new(result.map(CommandResult::all_output).unwrap_or_default());
        let at_finish = result.map_or_else(OnceLock::new, |result| result.output.into());
        Arc::new(Self { written, claimed: Default::default(), at_finish })
    }

    /// Marks the end of the command's own output, and returns its size.
    pub fn finish(&self) -> [OutputExtent; 2] {
        *self.at_finish.get_or_init(|| self.extents())
    }

    /// Makes logs that have been written elsewhere the command's whole output.
    pub fn take_over(&self, extents: [OutputExtent; 2]) {
        self.written.send_replace(extents);
        self.finish();
    }

    /// Cuts `extents` down to the command's own output.
    pub fn without_background(&self, extents: [OutputExtent; 2]) -> [OutputExtent; 2] {
        let Some(own) = self.at_finish.get() else { return extents };
        [0, 1].map(|at| OutputExtent { written: extents[at].written.min(own[at].written), ..extents[at] })
    }

    pub fn extents(&self) -> [OutputExtent; 2] {
        *self.written.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<[OutputExtent; 2]> {
        self.written.subscribe()
    }
}

impl OutputLog {
    pub(super) fn new(session: &Session, path: PathBuf, progress: Arc<Progress>, stream: Stream, limit: u64) -> Self {
        let extent = OutputExtent { written: 0, limit };
        // Nobody is woken for this. It makes the limit part of the result, which a log's recovery needs.
        progress.written.send_if_modified(|output| {
            output[stream as usize] = extent;
            false
        });
        let (account, pace) = (session.account.clone(), session.output_pace.clone());
        Self { account, pace, path: path.into(), file: None, progress, stream, extent }
    }

    /// Copies a pipe to the log until `exited`, and then what is in the pipe at that moment. After a failure it still
    /// empties the pipe, so that the command does not hang, and `on_failure` hears of that at once.
    pub async fn keep(
        &mut self,
        pipe: &OutputPipe,
        exited: &CancellationToken,
        on_failure: impl Fn(&Error),
    ) -> Result<()> {
        let mut kept = Ok(());
        while let Some(Ok(())) = exited.run_until_cancelled(pipe.readable()).await {
            let Some(data) = pipe.take_some().await? else { return kept };
            let length = data.len();
            match kept {
                // A terminal that was closed and opened again always seems readable.
                _ if length == 0 => {}
                Ok(()) => kept = self.append(data).await.inspect_err(&on_failure),
                Err(_) => tokio::task::yield_now().await,
            }
            exited.run_until_cancelled(self.pace.take(length.max(SMALLEST_COST))).await;
        }
        let rest = pipe.take_rest().await?;
        if kept.is_ok() && !rest.is_empty() { self.append(rest).await.inspect_err(on_failure) } else { kept }
    }

    pub fn extent(&self) -> OutputExtent {
        self.extent
    }

    pub async fn append(&mut self, data: Vec<u8>) -> Result<()> {
        let room = self.reserve(data.len() as u64)?;
        let path = self.path.clone();
        let file = self.file.take();
        let mut extent = self.extent;
        self.progress.claimed[self.stream as usize].store(extent.written + data.len() as u64, Ordering::SeqCst);
        let write = move || {
            // A log that failed once may be opened again for the background job.
            let open = || File::options().write(true).create(true).truncate(false).open(path);
            let file = file.map_or_else(open, Ok)?;
            let mut rest = &data[..];
            while !rest.is_empty() {
                let place = place_of(extent.written, rest.len() as u64, extent.limit);
                let (now, later) = rest.split_at((place.end - place.start) as usize);
                file.write_all_at(now, place.start)?;
                extent.written += now.len() as u64;
                rest = later;
            }
            room.keep();
            io::Result::Ok((Some(file), extent))
        };
        let written = self.account.run(Work::Short, write).await?;
        (self.file, self.extent) = written.map_err(|error| Error::provider(format_args!("store output: {error}")))?;
        self.progress.written.send_modify(|output| output[self.stream as usize] = self.extent);
        Ok(())
    }

    /// Room for the blocks that the file gains by this many more bytes.
    fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let OutputExtent { written, limit } = self.extent;
        let [before, after] = [written, written + bytes].map(|length| in_blocks(length.min(limit)));
        self.account.reserve_or_overdraw(after - before, after)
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

/// The parts of a finished log's file in the order of the stream, each with how many bytes before it are not kept.
pub fn kept_ranges(extent: OutputExtent) -> Vec<(u64, Range<u64>)> {
    let mut ranges = Vec::new();
    let mut offset = 0;
    while offset < extent.written {
        let kept = next_kept(offset, extent, true);
        let place = place_of(kept.start, kept.end - kept.start, extent.limit);
        let skipped = kept.start - offset;
        offset = kept.start + (place.end - place.start);
        ranges.push((skipped, place));
    }
    ranges
}

/// The next chunk for a reader at `offset`, if there is one.
pub async fn read(
    account: &Account,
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
    let read = move |size| {
        let place = place_of(kept.start, size as u64, extent.limit);
        let mut data = vec![0; (place.end - place.start) as usize];
        File::open(path)?.read_exact_at(&mut data, place.start).map(|()| data)
    };
    let (room, outcome) = account.read_chunk(kept.end - kept.start, read).await?;
    let (start, data) = match outcome {
        Ok(mut data) => {
            // The ring may have turned during the read.
            let claimed = progress.claimed[stream as usize].load(Ordering::SeqCst);
            let written = claimed.max(progress.extents()[stream as usize].written);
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
    Ok(Some(Chunk { stream, offset: start, data: room.fill(data), skipped: start - offset }))
}

/// What can be trusted of a log whose writer died: all of it, unless the ring may have turned.
pub fn salvage(path: &Path, limit: u64) -> OutputExtent {
    let length = path.metadata().map_or(0, |found| found.len());
    OutputExtent { written: if length < limit { length } else { limit / 2 }, limit }
}

/// Like [`salvage`], for the log of a command that had finished with `own`, and whose background job wrote on.
pub fn salvage_with_job(path: &Path, own: OutputExtent) -> OutputExtent {
    let trusted = salvage(path, own.limit);
    if trusted.written >= own.written {
        return trusted;
    }
    // The job may have overwritten the end of the command's output. Without it, readers are told that it is not kept.
    let _ = File::options().write(true).open(path).and_then(|file| file.set_len(trusted.written));
    own
}

/// Now and then, removes a session's oldest output. If the session has run out of room, half of its output goes at once,
/// since no command could free that.
pub async fn prune(dir: PathBuf, session: &Session, added: [OutputExtent; 2], is_out_of_room: bool) {
    let keep = KEPT_FLOOR.max(KEPT_STREAMS * added[0].limit.max(added[1].limit));
    let added = added.iter().map(|stream| in_blocks(stream.written.min(stream.limit))).sum::<u64>();
    if session.new_output.fetch_add(added, Ordering::Relaxed) + added < keep / 4 && !is_out_of_room {
        return;
    }
    session.new_output.store(0, Ordering::Relaxed);
    let in_use: Vec<_> = session.calls().iter().map(|call| call.id.to_string()).collect();
    let account = session.account.clone();
    let prune = move || {
        let with_size = |log: fs::DirEntry| (log.path(), log.metadata().map_or(0, |found| in_blocks(found.len())));
        let mut logs: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().map(with_size).collect();
        // The names of logs start with call ids, which sort by time.
        logs.sort();
        let mut total: u64 = logs.iter().map(|(_, size)| size).sum();
        let keep = if is_out_of_room { keep.min(total / 2) } else { keep };
        for (log, size) in logs {
            let is_in_use = in_use.iter().any(|id| log.file_stem() == Some(id.as_ref()));
            if total > keep && !is_in_use && account.remove(&log).is_ok() {
                total -= size;
            }
        }
    };
    let _ = session.account.run(Work::Short, prune).await;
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
