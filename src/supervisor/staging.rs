//! The function `stage_files`: puts a received upload into the workspace.

use std::{collections::BTreeMap, fs::File};

use tokio::task::spawn_blocking;

use super::{
    Supervisor,
    gate::{Admitted, Job},
    session::Live,
};
use crate::{model::*, sandbox::Stat};

/// Every review covers them all.
pub const STAGED_PER_SESSION: usize = 250_000;

impl Supervisor {
    pub(super) async fn stage(&self, Job { session, call }: &Job, admitted: Admitted) -> Result<()> {
        let (live, mut staged) = (admitted.live()?, admitted.staged);
        let files = call.current().files.clone();
        self.load_staged(session, &mut staged).await?;
        let added = files.iter().filter(|file| !staged.files.contains_key(&file.path)).count();
        if staged.files.len() + added > STAGED_PER_SESSION {
            let message = format_args!("a workspace holds at most {STAGED_PER_SESSION} staged files; stage an archive");
            return Err(Error::limit(Reason::TransferLimit, "staged_files", message));
        }
        let spool = File::open(self.dir.input(&call.id)).map_err(Error::provider)?;
        session.spend_in(files.iter().map(|file| file.size).sum(), &self.profile(&session.record())?.limits)?;

        let is_quiet = live.sandbox.is_quiet();
        let (placed, outcome) = spawn_blocking(move || {
            let mut placed = Vec::new();
            let outcome = put_all(&live, &files, &spool, &mut placed);
            (placed, outcome)
        })
        .await?;

        // What is in the workspace now is bound by later reviews, even if the rest of the upload failed.
        let staged_at = Timestamp::now();
        let tracked = placed.iter().filter(|stat| stat.info.kind != FileKind::Directory);
        let describe = |info: &FileInfo| StagedFile {
            digest: info.own_digest(),
            has_credential: info.has(FileMark::Credential),
            staged_at,
        };
        let changes: BTreeMap<_, _> =
            tracked.clone().map(|Stat { info, .. }| (info.path.clone(), describe(info))).collect();
        for Stat { info, stamp } in tracked.filter(|_| is_quiet) {
            info.sha256.inspect(|digest| staged.remember(&info.path, *stamp, *digest));
        }
        let saved = self.store.save_staged_files(&session.id, &[], &changes).await;
        staged.files.extend(changes);
        session.files_changed.send_replace(());

        outcome
            .and(saved)
            .map_err(|error| Error { started: !placed.is_empty(), ..error }.with("staged_count", placed.len()))?;
        self.finish(call, |call| {
            call.set_files(placed.into_iter().map(|stat| stat.info).collect());
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }
}

/// Stops at the first file that fails. `placed` has those before it.
fn put_all(live: &Live, files: &[FileInfo], spool: &File, placed: &mut Vec<Stat>) -> Result<()> {
    let server = live.sandbox.files()?;
    let is_closed =
        |file: &FileInfo| file.kind == FileKind::Directory && file.mode.is_some_and(|mode| mode & 0o700 != 0o700);
    // A directory's own mode may forbid filling it, so that comes last.
    let opened = |file: &FileInfo| FileInfo {
        mode: file.mode.map(|mode| if is_closed(file) { mode | 0o700 } else { mode }),
        ..file.clone()
    };
    let outcome = server.put(&files.iter().map(opened).collect::<Vec<_>>(), spool, placed);
    for (file, Stat { info, .. }) in files.iter().zip(placed) {
        *info = FileInfo { mode: file.mode.or(info.mode), modified: info.modified, ..file.clone() };
        info.marks.retain(|mark| *mark == FileMark::Credential);
    }
    let closed: Vec<_> = files.iter().rev().filter(|file| is_closed(file)).cloned().collect();
    outcome.and_then(|()| server.put(&closed, spool, &mut Vec::new()))
}
