//! The functions `list_artifacts` and `read_artifact`, which need no workspace.

use std::{fs::File, sync::Arc};

use futures::{Stream, StreamExt};

use super::{
    Piece, Supervisor, Target,
    gate::{Job, Submission},
    session::Session,
    sessions::not_found,
    state_dir::remove,
};
use crate::model::*;

impl Supervisor {
    pub async fn list_artifacts(self: &Arc<Self>, target: Target, page: Page) -> Result<Arc<ToolCall>> {
        let session = self.publisher(&target).await?;
        self.submit(&session, Submission::new(target, Request::ListArtifacts(page))).await?.settled().await
    }

    /// A pending call comes with no content.
    pub async fn read_artifact(
        self: &Arc<Self>,
        target: Target,
        id: Id,
    ) -> Result<(Arc<ToolCall>, Option<impl Stream<Item = Result<Piece>> + use<>>)> {
        let session = self.publisher(&target).await?;
        let call = self.submit(&session, Submission::new(target, Request::ReadArtifact(id.clone()))).await?;
        let record = call.settled().await?;
        let Some(&Artifact { size, sha256, .. }) = record.artifacts.first() else { return Ok((record, None)) };
        // For a repeat, since which the policy may have changed.
        self.screen_job(&Job { session, call })?;
        let pieces = match (File::open(self.dir.artifact(&id)), &self.bucket) {
            (Ok(file), _) => self.stream(None, file, 0..size).left_stream(),
            (_, Some(bucket)) => with_digest(bucket.get(&id).await?).right_stream(),
            _ => return Err(missing(&id)),
        };
        let checked = pieces.map(move |piece| match piece {
            Ok(Piece::End(digest)) if digest != sha256 => Err(Error::provider("the artifact is damaged")),
            piece => piece,
        });
        Ok((record, Some(checked)))
    }

    /// The page is part of the record, so that a repeat gives the same one.
    pub(super) async fn find_artifacts(&self, Job { session, call }: &Job, page: &Page) -> Result<()> {
        let mut artifacts = self.store.list_artifacts(&session.id, page).await?;
        let more = artifacts.len() > page.size;
        artifacts.truncate(page.size);
        self.finish(call, |call| {
            call.next_page = artifacts.last().filter(|_| more).map(|last| last.id.as_bytes().into());
            call.artifacts = artifacts;
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }

    pub(super) async fn find_artifact(&self, Job { session, call }: &Job, id: &Id) -> Result<()> {
        let artifact = self.store.artifact(&session.id, id).await?.ok_or_else(|| missing(id))?;
        self.finish(call, |call| {
            let (path, size, sha256) = (artifact.path.clone(), artifact.size, Some(artifact.sha256));
            call.set_files(vec![FileInfo {
                path,
                kind: FileKind::File,
                size,
                mode: Some(0o644),
                sha256,
                ..FileInfo::default()
            }]);
            call.artifacts = vec![artifact];
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }

    /// Their files and objects, not their records.
    pub(super) async fn remove_artifacts(&self, artifacts: &[Artifact]) -> Result<()> {
        artifacts.iter().try_for_each(|artifact| remove(&self.dir.artifact(&artifact.id)))?;
        for (bucket, artifact) in self.bucket.iter().cycle().zip(artifacts) {
            bucket.remove(&artifact.id).await?;
        }
        Ok(())
    }

    /// The conversation's session or, once that is gone, a stand-in with its identity and no workspace.
    async fn publisher(&self, Target { caller, key, .. }: &Target) -> Result<Arc<Session>> {
        let gone = match self.session(key).await {
            Err(error) if !error.recoverable() => error,
            _ => return self.session_for(caller, key).await,
        };
        let owner = self.store.publisher(key).await?.ok_or(gone)?;
        if !caller.reaches(&key.org, &owner.agent) {
            return Err(not_found(key));
        }
        let (profile, _) = self.profile_for(&key.org, &owner.agent, None)?;
        let record = SessionRecord::new(owner, profile, Name::default(), String::new());
        Ok(self.archives.lock().entry(record.id.clone()).or_insert(Session::new(record)).clone())
    }
}

fn missing(id: &Id) -> Error {
    Reason::NotFound.because(format_args!("the conversation has no artifact {id}"))
}

fn with_digest(content: impl Stream<Item = Result<bytes::Bytes>>) -> impl Stream<Item = Result<Piece>> {
    async_stream::try_stream! {
        let mut hasher = Hasher::default();
        for await data in content {
            let data = data?;
            hasher.update(&data);
            for start in (0..data.len()).step_by(1 << 20) {
                yield Piece::Data(data.slice(start..data.len().min(start + (1 << 20))));
            }
        }
        yield Piece::End(hasher.finish());
    }
}
