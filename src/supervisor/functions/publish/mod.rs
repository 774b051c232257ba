//! The function `publish_files`: releases exactly the copies that were frozen for its review.

mod freeze;

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::Field,
    resources::{Work, remove},
    supervisor::{
        access::rights,
        gate::{Admission, Admitted, Binds, Function, Gate, Needs, Screened, Target},
    },
};

pub async fn publish_files(
    gate: &Arc<Gate>,
    target: Target<rights::PublishFiles>,
    paths: Vec<WorkspacePath>,
) -> Result<Arc<ToolCall>> {
    freeze::check_extent(paths.iter().map(|path| &**path))?;
    gate.call(target, PublishRequest(paths)).await?.settled().await
}

impl Function for PublishRequest {
    type Right = rights::PublishFiles;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::FrozenCopies
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        self.0.iter_mut().map(Field::Path).collect()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.0.iter().map(|path| &**path).collect::<Vec<_>>().join(", ")
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn freeze(call: Screened<Self>) -> Result<()> {
        freeze::copy_all(call).await
    }

    /// A call that is being continued releases only the copies that are left.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let record = call.handle().current();
        let limits = call.profile()?.limits;
        let mut published = record.published.clone();
        for publication in &mut published {
            let Some(at) = publication.copy.filter(|_| publication.artifact.is_none()) else { continue };
            match release(&call, &record, at, &limits).await {
                Ok(artifact) => {
                    publication.artifact = Some(artifact);
                    publication.error = None;
                }
                Err(error) => {
                    // A copy that is lost cannot be released later either.
                    publication.copy.take_if(|_| error.reason == Reason::FileNotFound);
                    publication.error = Some(error);
                }
            }
        }
        let end = |record: &mut ToolCall| {
            record.published = published;
            match record.published.iter().all(|it| it.artifact.is_some()) {
                true => record.finish(Outcome::Succeeded),
                false => record.fail(Error::partial_publish(&record.published)),
            }
        };
        call.finish(end).await;
        Ok(())
    }
}

/// Makes an artifact of the frozen copy that is the call's file number `at`.
async fn release(call: &Admission, record: &ToolCall, at: usize, limits: &Limits) -> Result<Artifact> {
    let shared = call.shared();
    let file = &record.files[at];
    let artifact = Artifact {
        id: Id::generate(),
        media_type: mime_guess::from_path(&file.path).first_or_octet_stream().to_string(),
        sha256: file.sha256.ok_or_else(|| Error::provider("the frozen copy has no digest"))?,
        path: file.path.clone(),
        size: file.size,
        call_id: record.id.clone(),
        created_at: Timestamp::now(),
    };
    let Artifact { size, sha256, .. } = artifact;
    let account = &call.session().account;
    let room = account.reserve(size)?;
    call.session().spend_out(size, limits)?;

    let copies = shared.dir.frozen(&record.session_id, &record.id);
    let offset = record.files[..at].iter().map(|file| file.size).sum();
    let path = shared.dir.artifact(&artifact.id);
    let store = async {
        let (to, writes) = (path.clone(), call.steady_writes());
        let extract =
            move || freeze::extract(&copies, offset, size, sha256, &to, writes).inspect_err(|_| drop(remove(&to)));
        account.run(Work::Long, extract).await??;
        match &shared.bucket {
            Some(bucket) => bucket.put(&artifact.id, &path).await.and(remove(&path).map_err(Error::from))?,
            None => room.keep(),
        }
        Result::<()>::Ok(())
    };
    store.await.inspect_err(|_| call.session().edit(|record| record.transferred_out.refund(size)))?;
    Ok(artifact)
}
