//! What leaves a workspace for its caller: files and listings.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures::Stream;
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Supervisor, Target,
    gate::{Admitted, Job, Submission},
    session::Live,
};
use crate::{model::*, sandbox::OpenFile};

const CHUNK: u64 = 256 << 10;

/// A workspace file, with the sandbox that must outlast the reading.
pub struct Opened {
    live: Arc<Live>,
    file: OpenFile,
}

pub enum Piece {
    Data(Bytes),
    /// Comes last: the digest of all the data.
    End(Digest),
}

impl Supervisor {
    /// A pending call comes with no content.
    pub async fn read_file(
        self: &Arc<Self>,
        target: Target,
        request: ReadRequest,
    ) -> Result<(Arc<ToolCall>, Option<impl Stream<Item = Result<Piece>> + use<>>)> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let call = self.submit(&session, Submission::new(target, Request::ReadFile(request.clone()))).await?;
        let record = call.settled().await?;
        let (true, Some(as_read)) = (record.is_finished(), record.files.first()) else { return Ok((record, None)) };

        let handed_over = call.opened.lock().take();
        let Opened { live, file } = match handed_over {
            Some(opened) => opened,
            // A repeat may have the same bytes again, and no others.
            None => {
                self.screen(&session, Some(record.generation), &record.request, None)?;
                let session = session.clone();
                open(self.detached(async move |this| this.resume(&session).await).await?, &request.path).await?
            }
        };
        if file.stat.info != *as_read {
            return Err(
                Reason::FileChanged.because(format_args!("{} has changed since this call read it", as_read.path))
            );
        }
        let range = request.range(as_read.size);
        session.spend_out(range.end - range.start, &self.profile(&session.record())?.limits)?;
        Ok((record, Some(self.stream(Some(live), file.file, range))))
    }

    pub async fn list_files(self: &Arc<Self>, target: Target, request: ListRequest) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let call = self.submit(&session, Submission::new(target, Request::ListFiles(request))).await?;
        let record = call.settled().await?;
        Ok(call
            .listed
            .get()
            .map_or(record.clone(), |files| Arc::new(ToolCall { files: files.clone(), ..ToolCall::clone(&record) })))
    }

    /// The function `read_file`, up to the point where the bytes can flow.
    pub(super) async fn open_for_reading(&self, job: &Job, admitted: Admitted, request: &ReadRequest) -> Result<()> {
        let opened = open(admitted.into_live()?, &request.path).await?;
        let (record, info) = (job.session.record(), opened.file.stat.info.clone());
        let (limits, range) = (self.profile(&record)?.limits, request.range(info.size));
        limits.check_file_size(&info)?;
        // On a copy: each request that takes the bytes pays for them.
        { record.transferred_out }.spend(range.end - range.start, "transfer_out", limits.transfer_out)?;

        *job.call.opened.lock() = Some(opened);
        self.finish(&job.call, |call| {
            call.set_files(vec![info]);
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }

    /// The function `list_files`. The page is part of the record, so that a repeat gives the same one.
    pub(super) async fn list(&self, job: &Job, admitted: Admitted, request: &ListRequest) -> Result<()> {
        let (live, request) = (admitted.into_live()?, request.clone());
        let listing = live.with_files(|files| files.list(request)).await?;
        self.finish(&job.call, |call| {
            call.set_files(listing.files);
            let _ = job.call.listed.set(call.files.clone());
            call.next_page = listing.next;
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }

    /// Reads in a task of its own, which lets go of the file when its sandbox stops, however slow the receiver is.
    pub(super) fn stream(
        &self,
        live: Option<Arc<Live>>,
        file: File,
        range: std::ops::Range<u64>,
    ) -> ReceiverStream<Result<Piece>> {
        let (sender, receiver) = mpsc::channel(4);
        let stopped = live.as_ref().map_or(&self.stopping, |live| &live.stopped).clone();
        tokio::spawn(async move {
            // Kept for the last piece, which therefore never waits.
            let Ok(last) = sender.clone().reserve_owned().await else { return };
            let copied = stopped.run_until_cancelled(copy(file, range, &sender)).await;
            let interrupted = || Err(Reason::Interrupted.because("the sandbox stopped while the file was being read"));
            last.send(copied.unwrap_or_else(interrupted).map(Piece::End));
            drop(live);
        });
        receiver.into()
    }
}

async fn open(live: Arc<Live>, path: &WorkspacePath) -> Result<Opened> {
    let path = path.clone();
    Ok(Opened { file: live.with_files(move |files| files.open(&path)).await?, live })
}

async fn copy(file: File, range: std::ops::Range<u64>, sender: &mpsc::Sender<Result<Piece>>) -> Result<Digest> {
    let (file, mut hasher) = (Arc::new(file), Hasher::default());
    for start in range.clone().step_by(CHUNK as usize) {
        let (file, mut data) = (file.clone(), vec![0; CHUNK.min(range.end - start) as usize]);
        let read = move || {
            file.read_exact_at(&mut data, start)?;
            hasher.update(&data);
            std::io::Result::Ok((data, hasher))
        };
        let data;
        (data, hasher) = spawn_blocking(read).await?.map_err(|error| match error.kind() {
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
