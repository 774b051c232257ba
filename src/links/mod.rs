//! The front door for people who have a link and no token. What it serves is hostile, so it has host names of its own.

mod download;
mod isolation;
mod preview;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};

use crate::{
    cluster::Peers,
    model::*,
    proxy::authority_of,
    resources::{Tenant, metered},
    supervisor::{Presented, Supervisor},
};

#[derive(Clone)]
pub struct Door {
    pub supervisor: Arc<Supervisor>,
    /// Absent outside a cluster.
    pub peers: Option<Arc<Peers>>,
}

/// An error, as a stranger may see it.
struct Refusal(Error);

type Answer = Result<Response, Refusal>;

impl Door {
    pub fn for_browsers(self) -> Router {
        let downloads = download_route().fallback(async || unknown()).with_state(self.clone());
        downloads.layer(from_fn_with_state(self, route_by_host))
    }

    /// What other nodes ask of the one that has a link's session.
    pub fn for_nodes(self) -> Router {
        download_route().route("/connection/{secret}", post(preview::connect_for_node)).with_state(self)
    }

    /// The other node that has the link's session, if it is not this one.
    async fn owner(&self, link: &WebLink) -> Result<Option<(&Peers, Node)>> {
        let Some(peers) = &self.peers else { return Ok(None) };
        let node = self.supervisor.sessions.node_of(&link.holder.key, &link.holder.agent, None).await?;
        Ok(node.map(|node| (&**peers, node)))
    }

    /// Answers a request within its link's share of the daemon's connections and memory.
    async fn within_share(&self, secret: &str, answer: impl AsyncFnOnce(Presented) -> Answer) -> Answer {
        let presented = self.supervisor.links.present(secret).await?;
        let resources = self.supervisor.resources();
        let tenant = Tenant::of_link(&presented.link.holder.key.org, &presented.link.id);
        let counted = resources.messages.open_for_link(&tenant).await?;
        Ok(metered(resources, tenant, counted, answer(presented).await?, |error| Err(axum::Error::new(error))))
    }
}

fn download_route() -> Router<Door> {
    Router::new().route("/download/{secret}/{name}", get(download::answer))
}

async fn route_by_host(State(door): State<Door>, request: Request, downloads: Next) -> Response {
    let authority = authority_of(&request);
    let host = door.supervisor.links.site().zip(authority).and_then(|(site, it)| Some((site, site.host(it.host())?)));
    let mut response = match host {
        Some((_, LinkHost::Downloads)) => downloads.run(request).await,
        Some((site, LinkHost::Preview { secret })) => {
            preview::answer(&door, &secret, &site.preview_origin(&secret), request).await.into_response()
        }
        None => unknown().into_response(),
    };
    isolation::isolate(response.headers_mut());
    response
}

fn unknown() -> Refusal {
    Refusal(Reason::NotFound.because("this address is no link"))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Error { reason, message, retry_after, .. } = &self.0;
        let (status, text) = match reason {
            Reason::NotFound => (StatusCode::NOT_FOUND, &**message),
            Reason::InvalidArgument => (StatusCode::BAD_REQUEST, &**message),
            Reason::PermissionDenied => (StatusCode::FORBIDDEN, &**message),
            Reason::TransferLimit | Reason::ConcurrencyLimit => (StatusCode::TOO_MANY_REQUESTS, &**message),
            Reason::PortClosed => (StatusCode::BAD_GATEWAY, &**message),
            _ if self.0.recoverable() => {
                tracing::warn!(error = message, "a link could not be served");
                (StatusCode::SERVICE_UNAVAILABLE, "this link cannot be served just now; try again")
            }
            _ => (StatusCode::NOT_FOUND, "this link has ended"),
        };
        let headers = [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        let mut response = (status, headers, format!("sandboxd: {text}.\n")).into_response();
        let wait = retry_after.map(|wait| (header::RETRY_AFTER, HeaderValue::from(wait.as_secs() + 1)));
        response.headers_mut().extend(wait);
        response
    }
}
