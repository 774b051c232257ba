//! The functions `move_file` and `remove_file`. What reviews bind follows the files.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Supervisor, Target,
    gate::{Admitted, Job, Submission},
    session::Staged,
    staging::STAGED_PER_SESSION,
};
use crate::model::*;

impl Supervisor {
    pub async fn move_file(self: &Arc<Self>, target: Target, request: MoveRequest) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        self.submit(&session, Submission::new(target, Request::MoveFile(request))).await?.settled().await
    }

    pub async fn remove_file(self: &Arc<Self>, target: Target, request: RemoveRequest) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        self.submit(&session, Submission::new(target, Request::RemoveFile(request))).await?.settled().await
    }

    pub(super) async fn rename(&self, job: &Job, admitted: Admitted, request: &MoveRequest) -> Result<()> {
        let (live, mut staged, asked) = (admitted.live()?, admitted.staged, request.clone());
        self.load_staged(&job.session, &mut staged).await?;
        if staged.files.len() >= STAGED_PER_SESSION {
            return Err(Error::limit(Reason::TransferLimit, "staged_files", "the workspace has too many staged files"));
        }
        let moved = live.with_files(move |files| files.rename(&asked)).await?.info;
        let (gone, staged_at) = (beneath(&staged, &request.path), Timestamp::now());
        let renamed = |old: &String| {
            (
                format!("{}{}", request.destination, &old[request.path.len()..]),
                StagedFile { staged_at, ..staged.files[old].clone() },
            )
        };
        let mut added: BTreeMap<_, _> = gone.iter().map(renamed).collect();
        // Even what was never staged, or a move could swap a script under a review that only names it.
        added.entry(moved.path.clone()).or_insert(StagedFile {
            digest: moved.own_digest(),
            has_credential: false,
            staged_at,
        });
        self.restage(job, &mut staged, gone, added, vec![moved]).await
    }

    pub(super) async fn remove(&self, job: &Job, admitted: Admitted, request: &RemoveRequest) -> Result<()> {
        let (live, mut staged, asked) = (admitted.live()?, admitted.staged, request.clone());
        self.load_staged(&job.session, &mut staged).await?;
        live.with_files(move |files| files.remove(&asked)).await?;
        let gone = beneath(&staged, &request.path);
        self.restage(job, &mut staged, gone, BTreeMap::new(), Vec::new()).await
    }

    async fn restage(
        &self,
        Job { session, call }: &Job,
        staged: &mut Staged,
        gone: Vec<String>,
        added: BTreeMap<String, StagedFile>,
        files: Vec<FileInfo>,
    ) -> Result<()> {
        let saved = self.store.save_staged_files(&session.id, &gone, &added).await;
        for path in &gone {
            staged.files.remove(path);
            staged.digests.remove(path);
        }
        staged.files.extend(added);
        session.files_changed.send_replace(());
        saved.map_err(Error::after_start)?;
        self.finish(call, |call| {
            call.set_files(files);
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }
}

/// The staged paths at and under `top`.
fn beneath(staged: &Staged, top: &str) -> Vec<String> {
    let near = staged.files.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top));
    near.filter(|path| matches!(path.as_bytes().get(top.len()), None | Some(b'/'))).cloned().collect()
}
