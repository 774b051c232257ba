//! Keeps small files as they were approved, so that a later review can show what has changed in them.
//!
//! A session's folder has each content under its digest, with credentials masked, and a link to one for each path.
//! It is context and binds nothing, so a failure here loses only a diff.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::Reviews;
use crate::{
    model::*,
    policy::masking::{Masker, OwnNames},
    resources::{Account, Work},
    supervisor::{
        access::{Authorized, rights::ReadReviewFile},
        gate::{call::Job, inputs},
        sessions::LiveSandbox,
    },
};

const MAX_BYTES: u64 = 128 << 10;
const FILES_PER_REVIEW: usize = 32;
/// The most contents and links that a session's folder keeps.
const MAX_ENTRIES: usize = 512;

impl Reviews {
    /// What `file` held when a call that showed it last started, if that is known and was something else.
    pub async fn approved_version(
        &self,
        _: &Authorized<ReadReviewFile>,
        call: &ToolCall,
        file: &FileInfo,
    ) -> Option<Vec<u8>> {
        let link = link_for(&self.shared.dir.versions(&call.session_id), file);
        let is_same = tokio::fs::read_link(&link).await.ok()? == Path::new(&file.sha256?.to_string());
        if is_same { None } else { tokio::fs::read(link).await.ok() }
    }

    /// What a file of one of the session's earlier reviews held, if that was kept.
    pub async fn shown_version(
        &self,
        _: &Authorized<ReadReviewFile>,
        call: &ToolCall,
        file: &FileInfo,
    ) -> Option<Vec<u8>> {
        tokio::fs::read(self.shared.dir.versions(&call.session_id).join(file.sha256?.to_string())).await.ok()
    }

    /// Copies the files that a review shows now, since they may have changed by the time the call has run.
    pub(in crate::supervisor::gate) async fn remember_shown(
        &self,
        Job { session, call }: &Job,
        live: Option<Arc<LiveSandbox>>,
        files: &[FileInfo],
    ) {
        let record = call.current();
        let dir = self.shared.dir.versions(&session.id);
        let mut wanted = worth_keeping(&record, files);
        wanted.retain(|(.., digest)| !dir.join(digest.to_string()).exists());
        let has_work = !wanted.is_empty();
        let copies = inputs::content_of(&self.shared.dir, &record).filter(|_| record.request.command().is_none());
        let account = session.account.clone();
        let keep = move || {
            let server =
                live.as_ref().filter(|_| copies.is_none()).map(|live| live.sandbox.files_for_review()).transpose()?;
            for (file, offset, digest) in wanted {
                let mut bytes = Vec::new();
                if let Some(copies) = &copies {
                    bytes.resize(file.size as usize, 0);
                    File::open(copies)?.read_exact_at(&mut bytes, offset)?;
                } else if let Some(server) = &server {
                    server.open(&file.path)?.file.take(MAX_BYTES).read_to_end(&mut bytes)?;
                }
                if Digest::of(&bytes) == digest {
                    let mut masker = Masker::for_review(OwnNames::default());
                    let masked = [masker.update(&bytes), masker.finish()].concat();
                    let room = account.reserve(masked.len() as u64)?;
                    let _ = fs::create_dir(&dir);
                    fs::write(dir.join(digest.to_string()), masked)?;
                    room.keep();
                }
            }
            prune(&account, &dir)
        };
        if has_work {
            let _ = session.account.run(Work::Long, keep).await;
        }
    }

    /// Makes what an approved call showed the version that later reviews are compared with.
    pub(in crate::supervisor::gate) async fn remember_approved(&self, Job { session, call }: &Job) {
        let record = call.current();
        let dir = self.shared.dir.versions(&session.id);
        if record.decision.is_none() || record.files.is_empty() {
            return;
        }
        let note = move || {
            for (file, _, digest) in worth_keeping(&record, &record.files) {
                let _ = fs::remove_file(link_for(&dir, &file));
                let _ = symlink(digest.to_string(), link_for(&dir, &file));
            }
        };
        let _ = session.account.run(Work::Short, note).await;
    }
}

/// The files to keep, each with its offset among the call's copies and its digest. The files that a command names come
/// first.
fn worth_keeping(call: &ToolCall, files: &[FileInfo]) -> Vec<(FileInfo, u64, Digest)> {
    let offsets = files.iter().scan(0, |next: &mut u64, file| Some(std::mem::replace(next, *next + file.size)));
    let is_notable = |file: &FileInfo| {
        let marks = [FileMark::Named, FileMark::New, FileMark::ChangedSinceStaging];
        call.request.command().is_none() || marks.into_iter().any(|mark| file.has(mark))
    };
    let mut all: Vec<_> = files.iter().zip(offsets).filter(|(it, _)| it.size <= MAX_BYTES && is_notable(it)).collect();
    all.sort_by_key(|(file, _)| (!file.has(FileMark::Named), &file.path));
    all.into_iter().filter_map(|(it, offset)| Some((it.clone(), offset, it.sha256?))).take(FILES_PER_REVIEW).collect()
}

fn link_for(dir: &Path, file: &FileInfo) -> PathBuf {
    dir.join(format!("{}.path", Digest::of(file.path.as_bytes())))
}

/// Removes the oldest entries beyond `MAX_ENTRIES`.
fn prune(account: &Account, dir: &Path) -> anyhow::Result<()> {
    let mut entries: Vec<_> = fs::read_dir(dir)?.flatten().collect();
    if entries.len() > MAX_ENTRIES {
        entries.sort_by_cached_key(|entry| entry.metadata().and_then(|found| found.modified()).ok());
        entries[..entries.len() - MAX_ENTRIES].iter().try_for_each(|entry| account.remove(&entry.path()))?;
    }
    Ok(())
}
