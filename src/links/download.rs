//! Serves an artifact, or one range of it, as an attachment.

use std::ops::Range;

use axum::{
    body::Body,
    extract::{Path, Request, State},
    http::{HeaderMap, Method, StatusCode, header},
    response::IntoResponse,
};
use http_range_header::{StartPosition, parse_range_header};

use super::{Answer, Door};
use crate::{cluster::Forwarded, model::attachment_named, supervisor::Presented};

enum Wanted {
    Whole,
    Part(Range<u64>),
    BeyondTheEnd,
}

pub async fn answer(State(door): State<Door>, Path((secret, _)): Path<(String, String)>, request: Request) -> Answer {
    let is_from_node = request.extensions().get::<Forwarded>().is_some();
    let (head, _) = request.into_parts();
    door.within_share(&secret, async |presented| match door.owner(&presented.link).await?.filter(|_| !is_from_node) {
        Some((peers, node)) => {
            Ok(peers.send(&node, &presented.maker, Request::from_parts(head, Body::empty())).await?)
        }
        None => serve(presented, &head.method, &head.headers).await,
    })
    .await
}

async fn serve(presented: Presented, method: &Method, asked: &HeaderMap) -> Answer {
    let artifact = presented.artifact().await?;
    let (size, tag) = (artifact.size, format!("\"{}\"", artifact.sha256));
    let (status, range, content_range) = match Wanted::by(asked, size, &tag) {
        Wanted::Whole => (StatusCode::OK, 0..size, None),
        Wanted::Part(range) => {
            let words = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            (StatusCode::PARTIAL_CONTENT, range, Some([(header::CONTENT_RANGE, words)]))
        }
        Wanted::BeyondTheEnd => {
            let whole = [(header::CONTENT_RANGE, format!("bytes */{size}"))];
            return Ok((StatusCode::RANGE_NOT_SATISFIABLE, whole).into_response());
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, &attachment_named(&artifact.path)),
        (header::CONTENT_LENGTH, &(range.end - range.start).to_string()),
        (header::ACCEPT_RANGES, "bytes"),
        (header::ETAG, &tag),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox"),
    ];
    let body = if method == Method::HEAD { Body::empty() } else { Body::from_stream(presented.download(range).await?) };
    Ok((status, content_range, headers, body).into_response())
}

impl Wanted {
    /// HTTP lets a server ignore a request for ranges, as this does for one that is malformed or names several.
    fn by(asked: &HeaderMap, size: u64, tag: &str) -> Self {
        let header = asked.get(header::RANGE).filter(|_| asked.get(header::IF_RANGE).is_none_or(|it| it == tag));
        let parsed = header.and_then(|it| parse_range_header(it.to_str().ok()?).ok());
        let Some(single) = parsed.filter(|it| it.ranges.len() == 1 && size > 0) else { return Self::Whole };
        match single.validate(size).as_deref() {
            Ok([range]) => Self::Part(*range.start()..range.end() + 1),
            // It asks for more of the last bytes than there are.
            _ if matches!(single.ranges[0].start, StartPosition::FromLast(1..)) => Self::Whole,
            _ => Self::BeyondTheEnd,
        }
    }
}
