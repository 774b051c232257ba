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

use crate::{
    model::*,
    policy::{Findings, credentials::Scanner},
    resources::{Reservation, Work},
    supervisor::{
        gate::{Attachments, Spooled, Submission, findings_for},
        sessions::Session,
    },
};

/// The size of all the paths and link targets in one upload.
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
    room: Reservation,
    files: Vec<FileInfo>,
    hasher: Hasher,
    scanner: Scanner,
    findings: Findings,
    name_bytes: usize,
    data_bytes: u64,
    /// Bytes taken from the session's transfer budget so far, so that uploads in progress count toward it.
    reserved: u64,
}

/// An error in `parts` is returned, and leaves no record. An upload that breaks a limit is attached as a refusal.
pub async fn receive(
    submission: &Submission<StageRequest>,
    parts: impl Stream<Item = Result<Vec<Part>>>,
) -> Result<Attachments> {
    let shared = submission.shared();
    let account = &submission.session().account;
    let mut parts = pin!(parts);
    let mut upload = Upload::begin(submission, submission.is_repeat().await?);
    let received = loop {
        let mut receiving = match upload {
            Ok(receiving) => receiving,
            Err(refusal) => break Err(refusal),
        };
        let Some(batch) = shared.tasks.unless_stopping(parts.try_next()).await?? else {
            break account.run(Work::Short, move || receiving.finish()).await?;
        };
        upload = account.run(Work::Short, move || receiving.append_all(batch).map(|()| receiving)).await?;
    };
    Ok(received.unwrap_or_else(|refusal| Attachments { refusal: Some(refusal), ..Attachments::default() }))
}

impl Upload {
    fn begin(submission: &Submission<StageRequest>, is_repeat: bool) -> Result<Self> {
        let mut spool = None;
        if !is_repeat {
            submission.screen()?;
            let file = NamedTempFile::new_in(submission.shared().dir.spool()).map_err(Error::provider)?;
            spool = Some(BufWriter::with_capacity(64 << 10, file));
        }
        let session = submission.session().clone();
        let limits = submission.shared().profile(&session.record())?.limits;
        let (files, hasher, scanner) = Default::default();
        Ok(Self {
            room: session.account.reservation(),
            findings: findings_for(submission.shared(), &session.key.org),
            session,
            limits,
            spool,
            files,
            hasher,
            scanner,
            name_bytes: 0,
            data_bytes: 0,
            reserved: 0,
        })
    }

    fn append_all(&mut self, parts: Vec<Part>) -> Result<()> {
        if self.spool.is_some() {
            self.room.grow(parts.iter().map(|part| part.data.len() as u64).sum())?;
        }
        parts.into_iter().try_for_each(|part| self.append(part))?;
        self.room.mark_written();
        Ok(())
    }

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
        file.size += length;
        file.sha256 = part.sha256.or(file.sha256);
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
        let found = std::mem::take(&mut self.scanner).finish();
        if !found.is_empty() {
            file.marks.push(FileMark::Credential);
            self.findings.add_file(found, &file.path);
        }
        match file.sha256.replace(digest) {
            Some(claimed) if claimed != digest => {
                Err(Error::invalid(format_args!("{} arrived with the digest {digest}, not {claimed}", file.path)))
            }
            _ => Ok(()),
        }
    }

    fn finish(mut self) -> Result<Attachments> {
        if self.files.is_empty() {
            return Err(Error::invalid("an upload needs at least one file"));
        } else if self.files.len() > 1 && self.files.iter().any(|file| file.replaces.is_some()) {
            return Err(Error::invalid("replaces_sha256 is for an upload of one file"));
        }
        self.close_file()?;
        self.spool.as_mut().map_or(Ok(()), Write::flush).map_err(Error::provider)?;
        let room = std::mem::replace(&mut self.room, self.session.account.reservation());
        Ok(Attachments {
            files: std::mem::take(&mut self.files),
            input: self.spool.take().map(|spool| Spooled { path: spool.into_parts().0.into_temp_path(), room }),
            findings: Some(std::mem::take(&mut self.findings)),
            refusal: None,
        })
    }
}

impl Drop for Upload {
    /// Staging itself spends the budget, so an upload that is abandoned or rejected costs nothing.
    fn drop(&mut self) {
        self.session.edit(|record| record.transferred_in.refund(self.reserved));
    }
}
