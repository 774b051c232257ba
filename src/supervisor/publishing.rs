//! The function `publish_files`: releases exactly the copies that were frozen for its review.

use std::{sync::Arc, time::Duration};

use tokio::task::spawn_blocking;

use super::{
    Supervisor, Target,
    call::Call,
    freezing::{check_extent, extract},
    gate::{Admitted, Job, Submission},
    session::Session,
    state_dir::remove,
};
use crate::{model::*, store::SideEffects};

impl Supervisor {
    pub async fn publish_files(self: &Arc<Self>, target: Target, paths: Vec<WorkspacePath>) -> Result<Arc<ToolCall>> {
        check_extent(paths.iter().map(|path| &**path))?;
        let session = self.session_for(&target.caller, &target.key).await?;
        self.submit(&session, Submission::new(target, Request::PublishFiles(paths))).await?.settled().await
    }

    /// Gives a partial publish a task again. The caller holds `admission`.
    pub(super) async fn continue_publish(self: &Arc<Self>, session: &Arc<Session>, first: &Call) -> Result<Arc<Call>> {
        first.over.cancelled().await;
        let mut record = ToolCall::clone(&first.current());
        (record.state, record.outcome, record.error, record.finished_at) = (CallState::Queued, None, None, None);
        let call = Call::new(record);
        self.drive(Job { session: session.clone(), call: call.clone() });
        Ok(call)
    }

    pub(super) async fn release(&self, Job { session, call }: &Job, admitted: Admitted) -> Result<()> {
        drop(admitted);
        let record = call.current();
        let (mut published, limits) = (record.published.clone(), self.profile(&session.record())?.limits);
        for publication in &mut published {
            let Some(at) = publication.copy.filter(|_| publication.artifact.is_none()) else { continue };
            match self.release_copy(session, &record, at, &limits).await {
                Ok(artifact) => (publication.artifact, publication.error) = (Some(artifact), None),
                Err(error) if error.reason == Reason::FileNotFound => {
                    (publication.copy, publication.error) = (None, Some(error))
                }
                Err(error) => publication.error = Some(error),
            }
        }
        self.finish(call, |call| {
            call.published = published;
            match call.published.iter().all(|it| it.artifact.is_some()) {
                true => call.finish(Outcome::Succeeded),
                false => call.fail(partial(&call.published)),
            }
        })
        .await;
        Ok(())
    }

    async fn release_copy(&self, session: &Session, call: &ToolCall, at: usize, limits: &Limits) -> Result<Artifact> {
        let (file, offset) = (call.files[at].clone(), call.files[..at].iter().map(|file| file.size).sum());
        let artifact = Artifact {
            id: Id::generate(),
            media_type: mime_guess::from_path(&file.path).first_or_octet_stream().to_string(),
            sha256: file.sha256.ok_or_else(|| Error::provider("the frozen copy has no digest"))?,
            path: file.path,
            size: file.size,
            call_id: call.id.clone(),
            created_at: Timestamp::now(),
        };
        self.dir.check_free_space(Size(self.config().storage.min_free.0.saturating_add(artifact.size)))?;
        session.spend_out(artifact.size, limits)?;
        let (from, to, expected) =
            (self.dir.frozen(&session.id, &call.id), self.dir.artifact(&artifact.id), artifact.sha256);
        let copied =
            spawn_blocking(move || extract(&from, offset, file.size, expected, &to).inspect_err(|_| drop(remove(&to))));
        let stored = async {
            copied.await??;
            let (Some(bucket), copy) = (&self.bucket, self.dir.artifact(&artifact.id)) else { return Ok(()) };
            bucket.put(&artifact.id, &copy).await.and(remove(&copy).map_err(Error::from))
        };
        stored.await.inspect_err(|_| session.edit(|record| record.transferred_out.refund(artifact.size)))?;
        Ok(artifact)
    }
}

/// The artifacts that a new version of a record brings, and the audit entries for them.
pub fn released(before: &ToolCall, after: &ToolCall, effects: &mut SideEffects) {
    for (old, new) in before.published.iter().zip(&after.published) {
        if let (None, Some(artifact)) = (&old.artifact, &new.artifact) {
            let change = Change::new(Some(&after.key.org), &after.principal, "artifact.published", &artifact.id);
            effects.changes.push(change.with("call", &after.id).with("sha256", artifact.sha256));
            effects.artifacts.push(artifact.clone());
        }
    }
}

/// Ends a call with `error`. A publish that had started keeps its request id, and can go on if the cause may pass.
pub fn fail(call: &mut ToolCall, error: Error) {
    if call.published.is_empty() || call.started_at.is_none() {
        return call.fail(error);
    } else if !error.recoverable() {
        return call.fail(error.after_start());
    }
    call.published.iter_mut().filter(|it| it.awaits_release()).for_each(|it| it.error = Some(error.clone()));
    call.fail(partial(&call.published));
}

fn partial(published: &[Publication]) -> Error {
    let failed: Vec<_> = published.iter().filter_map(|it| Some((&it.path, it.error.as_ref()?))).collect();
    let causes: Vec<_> =
        failed.iter().take(5).map(|(path, error)| format!("{path}: {} ({error})", error.reason)).collect();
    let (done, all) = (published.len() - failed.len(), published.len());
    let error =
        Reason::PartialPublish.because(format_args!("{done} of {all} files are published; {}", causes.join("; ")));
    let waits = published.iter().filter(|it| it.awaits_release()).map(|it| it.error.as_ref()?.retry_after);
    let retry_after = waits.map(|wait| wait.unwrap_or(Duration::from_secs(1))).min();
    Error { retry_after, ..error.after_start().with("failed_count", failed.len()) }
}
