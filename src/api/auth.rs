//! Tells who is calling, and whether their role has the RPC. No request reaches a handler any other way.

use std::{pin::pin, sync::Arc};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tonic::{Status, transport::server::UdsConnectInfo};

use crate::{
    model::{
        Error, Reason, Result,
        Role::{self, *},
    },
    supervisor::{Caller, Supervisor},
};

const ANY: &[Role] = &[Runtime, Approver, Operator, Admin];
/// The roles that may call each RPC. One that is not here is refused to everyone.
const ROLES: &[(&str, &[Role])] = &[
    ("Sandbox/OpenSession", &[Runtime]),
    ("Sandbox/GetSession", &[Runtime, Operator]),
    ("Sandbox/ListSessions", &[Runtime, Operator]),
    ("Sandbox/StageFiles", &[Runtime]),
    ("Sandbox/ReadFile", &[Runtime]),
    ("Sandbox/ListFiles", &[Runtime]),
    ("Sandbox/MoveFile", &[Runtime]),
    ("Sandbox/RemoveFile", &[Runtime]),
    ("Sandbox/RunCommand", &[Runtime]),
    ("Sandbox/WriteStdin", &[Runtime]),
    ("Sandbox/SignalCommand", &[Runtime]),
    ("Sandbox/ResizeTerminal", &[Runtime]),
    ("Sandbox/ForwardPort", &[Runtime]),
    ("Sandbox/PublishFiles", &[Runtime]),
    ("Sandbox/ListArtifacts", &[Runtime, Operator]),
    ("Sandbox/ReadArtifact", &[Runtime, Operator]),
    ("Sandbox/ResetWorkspace", &[Runtime, Operator]),
    ("Sandbox/DeleteConversation", &[Runtime, Operator]),
    ("Sandbox/Reconcile", &[Runtime, Operator]),
    ("ToolCalls/GetToolCall", &[Runtime, Approver, Operator]),
    ("ToolCalls/ListToolCalls", &[Runtime, Approver, Operator]),
    ("ToolCalls/WatchToolCall", &[Runtime, Approver, Operator]),
    ("ToolCalls/WatchPending", &[Approver, Operator]),
    ("ToolCalls/ReadReviewFile", &[Approver]),
    ("ToolCalls/ApproveToolCall", &[Approver]),
    ("ToolCalls/RejectToolCall", &[Approver]),
    ("ToolCalls/CancelToolCall", &[Runtime, Operator]),
    ("Admin/ImportImage", &[Admin]),
    ("Admin/GetImage", &[Operator, Admin]),
    ("Admin/ListImages", &[Operator, Admin]),
    ("Admin/ApproveImage", &[Admin]),
    ("Admin/RetireImage", &[Admin]),
    ("Admin/CreateToken", &[Operator, Admin]),
    ("Admin/ListTokens", &[Operator, Admin]),
    ("Admin/RevokeToken", &[Operator, Admin]),
    ("Admin/ListAgents", &[Operator, Admin]),
    ("Admin/ReviewAgent", &[Operator]),
    ("Admin/ExplainPolicy", &[Runtime, Operator, Admin]),
    ("Admin/ListAuditEntries", &[Operator, Admin]),
    ("Admin/VerifyAudit", &[Operator, Admin]),
    ("Admin/ReloadConfig", &[Admin]),
    ("Admin/Drain", &[Admin]),
];

pub async fn guard(State(supervisor): State<Arc<Supervisor>>, request: Request, next: Next) -> Response {
    // Probes have no token, and learn only whether the daemon serves.
    if request.uri().path().starts_with("/grpc.health.v1.Health/") {
        return next.run(request).await;
    }
    serve(&supervisor, request, next).await.unwrap_or_else(|error| Status::from(error).into_http())
}

/// The caller that [`guard`] let in, and its message.
pub fn enter<T>(request: tonic::Request<T>) -> Result<(Caller, T)> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Reason::Unauthenticated.because("the caller is unknown"))?, message))
}

async fn serve(supervisor: &Arc<Supervisor>, request: Request, next: Next) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let caller = identify(supervisor, &head).await?;
    authorize(&caller, head.uri.path())?;
    head.extensions.insert(caller.clone());
    let answer = next.run(Request::from_parts(head, body));
    let Some(token) = caller.token else { return Ok(answer.await) };

    // In a task of its own, so that a client which stops reading holds no connection to the database.
    let mut ended = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(supervisor.token_ends(token)));
    let response = tokio::select! {
        biased;
        response = answer => response,
        why = &mut ended => return Err(why?),
    };
    Ok(response.map(|body| until(async { ended.await.unwrap_or_else(Error::from) }, body)))
}

async fn identify(supervisor: &Supervisor, head: &http::request::Parts) -> Result<Caller> {
    if let Some(value) = head.headers.get(http::header::AUTHORIZATION) {
        let credentials = value.to_str().ok().and_then(|value| value.split_once(' '));
        return match credentials {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                supervisor.authenticate(secret.trim()).await
            }
            _ => Err(Reason::Unauthenticated.because("the authorization header must be `Bearer TOKEN`")),
        };
    }
    let peer = head.extensions.get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
    match peer.map(|peer| peer.uid()) {
        Some(uid) if uid == 0 || uid == rustix::process::geteuid().as_raw() => Ok(Caller::local(uid)),
        _ => Err(Reason::Unauthenticated.because("this caller needs a token")),
    }
}

fn authorize(caller: &Caller, path: &str) -> Result<()> {
    let listed = ROLES.iter().find(|(rpc, _)| path.strip_prefix("/sandboxd.v1.") == Some(rpc)).map(|(_, roles)| *roles);
    match (listed.or(path.starts_with("/grpc.reflection.").then_some(ANY)), caller.role()) {
        (None, _) => Err(Reason::UnknownRpc.because(format_args!("there is no RPC {path}"))),
        (Some(roles), Some(role)) if !roles.contains(&role) => {
            let roles: Vec<_> = roles.iter().map(Role::to_string).collect();
            Err(Reason::PermissionDenied
                .because(format_args!("{path} needs the role {}, not {role}", roles.join(" or "))))
        }
        _ => Ok(()),
    }
}

/// The body, cut short with an error once `ended` resolves.
fn until(ended: impl Future<Output = Error> + Send + 'static, mut body: Body) -> Body {
    if hyper::body::Body::is_end_stream(&body) {
        return body;
    }
    Body::new(StreamBody::new(async_stream::stream! {
        let mut ended = pin!(ended);
        let why = loop {
            tokio::select! {
                biased;
                why = &mut ended => break why,
                frame = body.frame() => match frame {
                    Some(frame) => yield frame,
                    None => return,
                },
            }
        };
        let mut trailers = http::HeaderMap::new();
        let _ = Status::from(why).add_header(&mut trailers);
        yield Ok(Frame::trailers(trailers));
    }))
}
