//! Finds the call or conversation in a request's first message, so that a cluster can route it to the right node.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::{StreamExt, stream::iter};
use prost_reflect::DynamicMessage;
use tonic::Status;

use super::{decode, handler::MESSAGE_TIMEOUT, intake::PREFIX};
use crate::{
    client::json::POOL,
    cluster::{CALLER, Peers, vouch_for},
    model::{About, ConversationId, Error, Node, Reason, Result},
    proto::{ReconcileRequest, ReconcileResponse, sandbox_client::SandboxClient},
    supervisor::Caller,
};

pub async fn route(State(peers): State<Arc<Peers>>, request: Request, next: Next) -> Response {
    let Some((caller, kind)) = request.extensions().get::<Caller>().cloned().zip(routed(request.uri().path())) else {
        return next.run(request).await;
    };
    let relayed = async {
        let (head, body) = request.into_parts();
        let mut messages = body.into_data_stream();
        let silent = |_| Error::invalid("the stream was silent for five minutes, so nothing was changed");
        let first = tokio::time::timeout(MESSAGE_TIMEOUT, messages.next()).await.map_err(silent)?;
        // Decoding errors are ignored here. The handler reports them.
        let message =
            first.iter().flatten().find_map(|bytes| DynamicMessage::decode(kind.clone(), &bytes[PREFIX..]).ok());
        let about = message.and_then(|message| about(&caller, &message));
        let request = Request::from_parts(head, Body::from_stream(iter(first).chain(messages)));
        peers.relay(about, &caller, request, next).await
    };
    relayed.await.unwrap_or_else(|error| Status::from(error).into_http())
}

/// Has another node reconcile its own sessions, of which `listed` are live.
pub async fn reconcile_on(
    peers: &Peers,
    caller: &Caller,
    (node, listed): (Node, Vec<ConversationId>),
    asked: &ReconcileRequest,
) -> Result<ReconcileResponse, Status> {
    let batch = |ids: &[ConversationId]| ReconcileRequest {
        live_conversations: ids.iter().map(ToString::to_string).collect(),
        ..Default::default()
    };
    let mut messages = vec![ReconcileRequest { allow_empty: true, ..asked.clone() }];
    messages
        .extend(listed.chunks(10_000).map(batch).chain([ReconcileRequest { complete: true, ..Default::default() }]));
    let mut request = tonic::Request::new(iter(messages));
    request.metadata_mut().insert(CALLER, vouch_for(caller).parse().map_err(Error::provider)?);
    let answer = SandboxClient::new(peers.channel(&node)?).reconcile(request).await.map(tonic::Response::into_inner);
    let failed = |status: Status| {
        Reason::ProviderError.because(format_args!("the node on {} failed: {}", node.host, status.message()))
    };
    Ok(answer.map_err(failed)?)
}

/// The request type of an RPC that must be routed. `None` if any node can answer it.
fn routed(path: &str) -> Option<prost_reflect::MessageDescriptor> {
    let (service, method) = path.strip_prefix('/')?.split_once('/')?;
    let is_for_any_node =
        matches!(method, "ListToolCalls" | "WatchPending" | "ListGrants" | "RevokeGrant" | "ListLinks" | "RevokeLink");
    let is_routed = matches!(service, "sandboxd.v1.Sandbox" | "sandboxd.v1.ToolCalls") && !is_for_any_node;
    Some(POOL.get_service_by_name(service).filter(|_| is_routed)?.methods().find(|it| it.name() == method)?.input())
}

fn about(caller: &Caller, message: &DynamicMessage) -> Option<About> {
    if let Some(session) = message.get_field_by_name("session") {
        return about(caller, session.as_message()?);
    }
    let text = |name| message.get_field_by_name(name).and_then(|it| it.as_str().map(String::from)).unwrap_or_default();
    let conversation = || {
        let key = decode::key(caller, &text("org"), &text("conversation"))?;
        Result::<_>::Ok(About::Conversation {
            key,
            agent: decode::name(&text("agent"))?,
            profile: decode::optional(&text("profile"))?,
        })
    };
    conversation().or_else(|_| text("id").parse().map(About::Call)).ok()
}
