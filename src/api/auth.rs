//! Tells who is calling, and refuses an RPC that their role lacks before any of its messages is read.

use std::{pin::pin, sync::Arc};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http_body_util::{BodyExt, StreamBody};
use tonic::{Status, transport::server::UdsConnectInfo};

use super::status;
use crate::{
    cluster::Forwarded,
    model::{Error, Reason, Result},
    supervisor::{
        Authorized, Caller, Supervisor,
        rights::{Right, rule_for},
    },
};

pub async fn guard(State(supervisor): State<Arc<Supervisor>>, request: Request, next: Next) -> Response {
    if is_health(request.uri()) {
        return next.run(request).await;
    }
    serve(&supervisor, request, next).await.unwrap_or_else(|error| Status::from(error).into_http())
}

/// Health probes need no token, and learn only whether the daemon is serving.
fn is_health(uri: &http::Uri) -> bool {
    uri.path().starts_with("/grpc.health.v1.Health/")
}

/// Splits a request into its message and the caller that [`guard`] authenticated, with proof of the right `R`.
pub fn enter<R: Right, T>(request: tonic::Request<T>) -> Result<(Authorized<R>, T)> {
    let caller =
        request.extensions().get::<Caller>().ok_or_else(|| Reason::Unauthenticated.because("the caller is unknown"))?;
    Ok((caller.authorize()?, request.into_inner()))
}

async fn serve(supervisor: &Arc<Supervisor>, request: Request, next: Next) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let caller = identify(supervisor, &head).await?;
    authorize(&caller, head.uri.path())?;
    head.extensions.insert(caller.clone());
    let answer = next.run(Request::from_parts(head, body));
    let Some(token) = caller.token().cloned() else { return Ok(answer.await) };

    // The token is watched in a task of its own, so that a client which stops reading holds no connection to the database.
    let mut ended = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(supervisor.tokens.until_invalid(token)));
    let response = tokio::select! {
        biased;
        response = answer => response,
        why = &mut ended => return Err(why?),
    };
    Ok(response.map(|body| until(async { ended.await.unwrap_or_else(Error::from) }, body)))
}

async fn identify(supervisor: &Supervisor, head: &http::request::Parts) -> Result<Caller> {
    if let Some(Forwarded(vouched)) = head.extensions.get() {
        return supervisor.tokens.caller_behind(vouched.clone()).await;
    }
    if let Some(value) = head.headers.get(http::header::AUTHORIZATION) {
        let credentials = value.to_str().ok().and_then(|value| value.split_once(' '));
        return match credentials {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                supervisor.tokens.authenticate(secret.trim()).await
            }
            _ => Err(Reason::Unauthenticated.because("the authorization header must be `Bearer TOKEN`")),
        };
    }
    let peer = head.extensions.get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
    match peer.map(|peer| peer.uid()) {
        Some(uid) if uid == 0 || uid == rustix::process::geteuid().as_raw() => Ok(Caller::HostUser { uid }),
        _ => Err(Reason::Unauthenticated.because("this caller needs a token")),
    }
}

fn authorize(caller: &Caller, path: &str) -> Result<()> {
    match path.strip_prefix("/sandboxd.v1.") {
        None if path.starts_with("/grpc.reflection.") => Ok(()),
        rpc => caller.check(rule_for(rpc.unwrap_or(path))?),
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
        yield Ok(status::as_trailers(why));
    }))
}
