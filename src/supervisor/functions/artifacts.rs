//! The functions `list_artifacts` and `read_artifact`, which need no workspace.

use std::{fs::File, ops::Range, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Piece, Submitted, Target, stream_file},
    },
};

pub async fn list_artifacts(
    gate: &Arc<Gate>,
    target: Target<rights::ListArtifacts>,
    page: Page,
) -> Result<Arc<ToolCall>> {
    gate.call(target, ListArtifactsRequest(page)).await?.settled().await
}

/// A pending call comes with no content.
pub async fn read_artifact(
    gate: &Arc<Gate>,
    target: Target<rights::ReadArtifact>,
    id: Id,
) -> Result<(Arc<ToolCall>, Option<impl Stream<Item = Result<Piece>> + use<>>)> {
    let call = gate.call(target, ReadArtifactRequest(id.clone())).await?;
    let record = call.settled().await?;
    let Some(artifact) = record.artifacts.first() else { return Ok((record, None)) };
    let content = content_of(&call, artifact, 0..artifact.size).await?;
    Ok((record, Some(content)))
}

/// Part of the artifact that a call has read. If that is all of it, it is checked against its digest.
pub(in crate::supervisor) async fn content_of(
    call: &Submitted,
    &Artifact { ref id, size, sha256, .. }: &Artifact,
    range: Range<u64>,
) -> Result<impl Stream<Item = Result<Piece>> + use<>> {
    call.check_still_allowed()?;
    let is_whole = range == (0..size);
    let shared = call.shared();
    let pieces = match (File::open(shared.dir.artifact(id)), &shared.bucket) {
        (Ok(file), _) => stream_file(shared, call.session().account.clone(), file, range).left_stream(),
        (_, Some(bucket)) => with_digest(bucket.get(id, (!is_whole).then_some(range)).await?).right_stream(),
        _ => return Err(missing(id)),
    };
    Ok(pieces.map(move |piece| match piece {
        Ok(Piece::End(digest)) if is_whole && digest != sha256 => Err(Error::provider("the artifact is damaged")),
        piece => piece,
    }))
}

impl Function for ListArtifactsRequest {
    type Right = rights::ListArtifacts;

    fn needs(&self) -> Needs<'_> {
        Needs::Records
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        "the artifacts".into()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        self.0.before.iter().map(|id| ("page_token", id.to_string())).collect()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// The page is part of the record, so that a repeat gives the same one.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let Self(page) = &call.request;
        let mut artifacts = call.shared().store.list_artifacts(&call.session().id, page).await?;
        let more = artifacts.len() > page.size;
        artifacts.truncate(page.size);
        let describe = |record: &mut ToolCall| {
            record.next_page = artifacts.last().filter(|_| more).map(|last| last.id.as_bytes().into());
            record.artifacts = artifacts;
        };
        call.succeed(describe).await
    }
}

impl Function for ReadArtifactRequest {
    type Right = rights::ReadArtifact;

    fn needs(&self) -> Needs<'_> {
        Needs::Records
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.0.to_string()
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.0)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Finds the artifact. Its bytes flow once the call has finished.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let Self(id) = &call.request;
        let artifact = call.shared().store.artifact(&call.session().id, id).await?.ok_or_else(|| missing(id))?;
        let file = FileInfo {
            path: artifact.path.clone(),
            kind: FileKind::File,
            size: artifact.size,
            mode: Some(0o644),
            sha256: Some(artifact.sha256),
            ..FileInfo::default()
        };
        let describe = |record: &mut ToolCall| {
            record.set_files(vec![file]);
            record.artifacts = vec![artifact];
        };
        call.succeed(describe).await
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
