//! Bytes from a workspace, as downloads that run nothing even if a browser opens them. Only raster images are served
//! with their own media type.

use axum::{
    Extension,
    body::Body,
    extract::{Path, Query, State},
    http::header,
    response::{IntoResponse, Redirect, Response},
};
use bytes::Bytes;
use futures::{Stream as AsyncStream, TryStreamExt};
use serde::Deserialize;

use super::{
    page::Answer,
    preview::{MAX_IMAGE_BYTES, Wanted, image_type, start_of},
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    supervisor::{Chunk, Event, Piece, functions},
};

const BYTES: &str = "application/octet-stream";

#[derive(Deserialize)]
pub struct WhichStream {
    #[serde(default)]
    stderr: bool,
}

#[derive(Deserialize)]
pub struct WhichPart {
    part: String,
    digest: Option<Digest>,
}

#[derive(Deserialize)]
pub struct WhichArtifact {
    id: Id,
}

pub async fn file(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Wanted { path, digest }): Query<Wanted>,
) -> Answer {
    let (reviews, caller) = (supervisor.gate.reviews(), viewer.authorize()?);
    let call = reviews.under_review(&caller, &id, digest).await?;
    let content = reviews.read_file(&caller, &id, path.clone(), digest).await?;
    if let Some(path) = &path
        && let Some(kind) = image_type(&reviews.file(&caller, &call, path).await?)
    {
        // A browser would draw an image before its digest had been checked.
        return Ok(attachment(path, kind, start_of(content, MAX_IMAGE_BYTES).await?.into()));
    }
    Ok(streamed(path.as_deref().unwrap_or("stdin"), viewer.while_signed_in(&supervisor, content)))
}

pub async fn output(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(WhichStream { stderr }): Query<WhichStream>,
) -> Answer {
    let wanted = if stderr { Stream::Stderr } else { Stream::Stdout };
    let events = supervisor.gate.calls().watch(&viewer.authorize()?, &id, Some([0, 0])).await?;
    let content = events.try_filter_map(move |event| {
        std::future::ready(Ok(match event {
            Event::Output(Chunk { stream, data, skipped, .. }) if stream == wanted => {
                let gap = if skipped > 0 { format!("\n[{skipped} bytes are not kept]\n") } else { String::new() };
                Some([gap.as_bytes(), &data].concat().into())
            }
            _ => None,
        }))
    });
    Ok(streamed(&format!("{wanted}.txt"), viewer.while_signed_in(&supervisor, content)))
}

pub async fn rehearsal(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(WhichPart { part, digest }): Query<WhichPart>,
) -> Answer {
    let caller = viewer.authorize()?;
    let part: RehearsalPart = part.parse().map_err(|_| Error::invalid("a part is stdout, stderr or diff"))?;
    let content = supervisor.gate.rehearsals().read(&caller, &id, part).await?;
    supervisor.gate.reviews().under_review(&caller, &id, digest).await?;
    Ok(streamed(&format!("rehearsal-{part}.txt"), viewer.while_signed_in(&supervisor, content)))
}

pub async fn artifact(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Query(key): Query<SessionKey>,
    Query(WhichArtifact { id }): Query<WhichArtifact>,
) -> Answer {
    let (call, pieces) = functions::read_artifact(&supervisor.gate, viewer.as_operator(key)?, id).await?;
    let (Some(artifact), Some(pieces)) = (call.artifacts.first(), pieces) else {
        return Ok(Redirect::to(&format!("/calls/{}", call.id)).into_response());
    };
    let content = pieces.map_ok(|piece| if let Piece::Data(data) = piece { data } else { Bytes::new() });
    Ok(streamed(&artifact.path, viewer.while_signed_in(&supervisor, content)))
}

fn streamed(path: &str, content: impl AsyncStream<Item = Result<Bytes>> + Send + 'static) -> Response {
    attachment(path, BYTES, Body::from_stream(content))
}

fn attachment(path: &str, kind: &'static str, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_DISPOSITION, &attachment_named(path)),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'; sandbox"),
    ];
    (headers, body).into_response()
}
