//! The Streamable HTTP transport. It is stateless: each request's headers name its caller and conversation.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Router,
    body::{Body, Bytes, HttpBody, to_bytes},
    extract::Request,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::any,
};
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};
use tonic::transport::Channel;

use super::{Generations, MAX_MESSAGE_BYTES, Server};
use crate::{
    client::{Client, Failure},
    config::Site,
    proto::OpenSessionRequest,
    resources::Resources,
};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// The most JSON values in a request. A two-byte value takes hundreds of bytes once it is parsed.
const MAX_VALUES: usize = 100_000;

type Refusal = (StatusCode, String);

/// `dial` gives a channel to the API.
pub fn router(
    dial: impl Fn() -> Channel + Clone + Send + Sync + 'static,
    site: Site,
    resources: Arc<Resources>,
) -> Router {
    let generations = Generations::default();
    let answer = move |request| async move {
        serve(dial(), &site, generations, &resources, request).await.unwrap_or_else(|(status, why)| {
            let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
            (status, challenge, why + "\n").into_response()
        })
    };
    Router::new().route("/mcp", any(answer))
}

async fn serve(
    channel: Channel,
    site: &Site,
    generations: Generations,
    resources: &Arc<Resources>,
    request: Request,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    if !site.is_addressed_by(&head.uri, &head.headers) {
        return Err((StatusCode::FORBIDDEN, "the server does not answer to this host name; set server.mcp_url".into()));
    } else if head.headers.get(header::ORIGIN).is_some_and(|origin| !site.is_own_origin(origin)) {
        return Err((StatusCode::FORBIDDEN, "the request came from another site's page".into()));
    }
    let server = admit(channel, &head.headers, generations).await.map_err(|error| {
        let Failure { reason, message, recoverable, .. } = Failure::of(&error);
        match reason.as_str() {
            "UNAUTHENTICATED" => (StatusCode::UNAUTHORIZED, message),
            _ => (if recoverable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST }, message),
        }
    })?;
    let server = Server { resources: Some(resources.clone()), ..server };
    let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_MESSAGE_BYTES as u64) as usize;
    let busy = |error: crate::model::Error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}; try again"));
    let mut room = resources.messages.room_to_arrive(&server.tenant, size).await.map_err(busy)?;
    let body = read(body).await?;
    // A body of unknown length took room for the largest. The rest goes back, since its call may wait a long time.
    room.iter_mut().for_each(|room| room.lower_to(body.len()));

    let config = StreamableHttpServerConfig::default().with_legacy_session_mode(false);
    // Host and Origin were checked above, before the token.
    let config =
        config.disable_allowed_hosts().disable_allowed_origins().with_max_request_body_bytes(MAX_MESSAGE_BYTES);
    let service =
        StreamableHttpService::new(move || Ok(server.clone()), Arc::new(NeverSessionManager::default()), config);
    Ok(service.handle(Request::from_parts(head, Body::from(body))).await.into_response())
}

async fn read(body: Body) -> Result<Bytes, Refusal> {
    let body = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_MESSAGE_BYTES)).await;
    let body = body.map_err(|_| (StatusCode::REQUEST_TIMEOUT, "the request was never finished".into()))?;
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, "a request is at most 16 MiB and 100,000 values".into());
    body.ok().filter(|body| count_values(body) <= MAX_VALUES).ok_or_else(too_large)
}

/// Estimates the number of values in a JSON text, without parsing it.
fn count_values(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut in_string = false;
    let mut count = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

async fn admit(channel: Channel, headers: &HeaderMap, generations: Generations) -> anyhow::Result<Server> {
    let text = |name: &str| {
        let value = headers.get(name).map_or(&[][..], |value| value.as_bytes());
        String::from_utf8(value.into()).with_context(|| format!("the header {name} is not UTF-8"))
    };
    let authorization = text("authorization")?;
    let token = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let opening = OpenSessionRequest {
        conversation: text("sandboxd-conversation")?,
        user: text("sandboxd-user")?,
        agent: text("sandboxd-agent")?,
        profile: text("sandboxd-profile")?,
        scope: text("sandboxd-scope")?,
        ..Default::default()
    };
    let wait = Some(text("sandboxd-wait")?).filter(|wait| !wait.is_empty());
    let wait =
        wait.as_deref().map(humantime::parse_duration).transpose().context("the header Sandboxd-Wait is like 45s")?;
    Server::new(Client::new(channel, token.map(|(_, token)| token))?, opening, wait, generations).await
}
