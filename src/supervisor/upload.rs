//! Receives files into a spool on the host, checking limits as they come. The workspace is not touched until the whole
//! upload has arrived and passed the gate.

use std::{
    io::{BufWriter, Write},
    pin::pin,
    sync::Arc,
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{Supervisor, Target, gate::Submission, guard, session::Session};
use crate::{model::*, policy::credentials::Scanner};

/// The paths and link targets of one upload.
const MAX_NAME_BYTES: usize = 32 << 20;

/// A piece of an upload.
pub struct Part {
    /// Starts a file.
    pub file: Option<FileInfo>,
    pub data: Bytes,
    /// The digest that the whole file must have.
    pub sha256: Option<Digest>,
}

struct Upload {
    session: Arc<Session>,
    limits: Limits,
    /// The files' data, one after another. A repeated request has none: it is only compared with the first.
    spool: Option<BufWriter<NamedTempFile>>,
    files: Vec<FileInfo>,
    hasher: Hasher,
    scanner: Scanner,
    credentials: Vec<Credential>,
    name_bytes: usize,
    data_bytes: u64,
    /// Taken from the session's budget so far, so that uploads in progress cannot fill the host.
    reserved: u64,
}

impl Supervisor {
    /// An error in `parts` abandons the upload.
    pub async fn stage_files(
        self: &Arc<Self>,
        target: Target,
        parts: impl Stream<Item = Result<Vec<Part>>>,
    ) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let is_repeat = self.call_for_request(&session, target.request_id.as_ref()).await?.is_some();
        let mut submission = Submission::new(target, Request::StageFiles);
        match self.receive(&session, &submission, is_repeat, parts).await? {
            Ok(mut upload) => {
                submission.files = std::mem::take(&mut upload.files);
                submission.credentials = std::mem::take(&mut upload.credentials);
                submission.input = upload.spool.take().map(|spool| spool.into_parts().0.into_temp_path());
            }
            Err(refusal) => submission.refusal = Some(refusal),
        }
        self.submit(&session, submission).await?.settled().await
    }

    /// The outer error is the stream's. The inner one is a refusal, which gets a record.
    async fn receive(
        &self,
        session: &Arc<Session>,
        submission: &Submission,
        is_repeat: bool,
        parts: impl Stream<Item = Result<Vec<Part>>>,
    ) -> Result<Result<Upload>> {
        let mut parts = pin!(parts);
        let mut upload = self.begin(session, submission, is_repeat);
        while let Ok(mut receiving) = upload {
            let next = self.stopping.run_until_cancelled(parts.try_next()).await.ok_or_else(super::stopping)??;
            let Some(batch) = next else {
                return Ok(spawn_blocking(move || receiving.finish().map(|()| receiving)).await?);
            };
            let append = move || batch.into_iter().try_for_each(|part| receiving.append(part)).map(|()| receiving);
            let appended = spawn_blocking(append).await?;
            upload = self.dir.check_free_space(self.config().storage.min_free).and(appended);
        }
        Ok(upload)
    }

    fn begin(&self, session: &Arc<Session>, submission: &Submission, is_repeat: bool) -> Result<Upload> {
        let mut spool = None;
        if !is_repeat {
            self.screen(session, submission.target.generation, &submission.request, None)?;
            let file = NamedTempFile::new_in(self.dir.spool()).map_err(Error::provider)?;
            spool = Some(BufWriter::with_capacity(64 << 10, file));
        }
        let limits = self.profile(&session.record())?.limits;
        let (files, hasher, scanner, credentials) = Default::default();
        Ok(Upload {
            session: session.clone(),
            limits,
            spool,
            files,
            hasher,
            scanner,
            credentials,
            name_bytes: 0,
            data_bytes: 0,
            reserved: 0,
        })
    }
}

impl Upload {
    fn append(&mut self, part: Part) -> Result<()> {
        if let Some(file) = part.file {
            self.close_file()?;
            self.name_bytes += file.path.len() + file.link_target.as_ref().map_or(0, String::len);
            let most = self.limits.files_per_transfer;
            if self.files.len() >= most as usize || self.name_bytes > MAX_NAME_BYTES {
                let message = format_args!("an upload holds at most {most} files, and 32 MiB of names");
                return Err(Error::limit(Reason::TransferLimit, "files_per_transfer", message));
            }
            self.files.push(file);
        }
        let file = self.files.last_mut().ok_or_else(|| Error::invalid("the first part of an upload needs a path"))?;
        if file.kind != FileKind::File && (!part.data.is_empty() || part.sha256.is_some()) {
            return Err(Error::invalid(format_args!("{} is not a regular file, so it has no data", file.path)));
        }
        let length = part.data.len() as u64;
        (file.size, file.sha256) = (file.size + length, part.sha256.or(file.sha256));
        self.limits.check_file_size(file)?;
        self.data_bytes += length;
        Budget::default().spend(self.data_bytes, "transfer_in", self.limits.transfer_in)?;

        self.hasher.update(&part.data);
        self.scanner.update(&part.data);
        if let Some(spool) = &mut self.spool {
            self.session.spend_in(length, &self.limits)?;
            self.reserved += length;
            spool.write_all(&part.data).map_err(Error::provider)?;
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let digest = std::mem::take(&mut self.hasher).finish();
        let Some(file) = self.files.last_mut().filter(|file| file.kind == FileKind::File) else { return Ok(()) };
        if let Some(found) = std::mem::take(&mut self.scanner).finish() {
            file.marks.push(FileMark::Credential);
            self.credentials
                .extend((self.credentials.len() < guard::MAX_REPORTED).then(|| guard::at(found, &file.path)));
        }
        match file.sha256.replace(digest) {
            Some(claimed) if claimed != digest => {
                Err(Error::invalid(format_args!("{} arrived with the digest {digest}, not {claimed}", file.path)))
            }
            _ => Ok(()),
        }
    }

    fn finish(&mut self) -> Result<()> {
        if self.files.is_empty() {
            return Err(Error::invalid("an upload needs at least one file"));
        }
        self.close_file()?;
        self.spool.as_mut().map_or(Ok(()), Write::flush).map_err(Error::provider)
    }
}

impl Drop for Upload {
    /// Staging itself spends the budget, so an upload that is abandoned or rejected costs nothing.
    fn drop(&mut self) {
        self.session.edit(|record| record.transferred_in.refund(self.reserved));
    }
}
