//! The front door for programs that use E2B's SDKs. It is a client of the API, so it has no right that a token lacks,
//! and it keeps no state.
//!
//! `control/` manages sandboxes with a runtime's token, and `inside/` works in one with that session's token.

mod body;
mod control;
mod ids;
mod inside;
mod ports;
mod problem;
mod waiting;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::HeaderMap,
    response::Response,
};
use tonic::transport::Channel;

use self::{
    ids::SandboxId,
    problem::{Answer, Kind, Problem},
};
use crate::{
    client::Client,
    proto::{GetSessionRequest, Session},
    proxy::authority_of,
    resources::{Resources, Tenant, metered},
};

/// The port at which E2B's SDKs expect a sandbox's commands and files.
const INSIDE_PORT: u16 = 49983;

pub struct Door {
    /// Gives a channel to the API. Each request has its own, so that one which stalls holds up no other.
    pub dial: Box<dyn Fn() -> Channel + Send + Sync>,
    pub resources: Arc<Resources>,
    pub has_tls: bool,
}

impl Door {
    pub fn router(self) -> Router {
        Router::new().fallback(answer).with_state(Arc::new(self))
    }

    fn client(&self, token: &str) -> Answer<Client> {
        Client::new((self.dial)(), Some(token)).map_err(|error| Kind::Unauthenticated.because(error))
    }

    /// Answers a request within its organization's share of the daemon's connections and memory.
    async fn within_share(&self, org: &str, answer: impl AsyncFnOnce(body::Intake) -> Answer) -> Answer {
        let tenant = Tenant::new(org, "e2b:");
        let counted = self.resources.messages.open(&tenant)?;
        let response = answer(body::Intake::new(self.resources.clone(), tenant.clone())).await?;
        Ok(metered(&self.resources, tenant, counted, response, |error| Err(axum::Error::new(error))))
    }
}

async fn answer(State(door): State<Arc<Door>>, request: Request) -> Response {
    let host = authority_of(&request).map(|host| host.as_str().to_ascii_lowercase()).unwrap_or_default();
    match addressee(&host, request.headers()) {
        Ok(None) => control::answer(&door, &host, request).await.unwrap_or_else(Problem::of_control),
        Ok(Some((id, INSIDE_PORT))) => inside::answer(&door, id, request).await,
        Ok(Some((id, port))) => {
            ports::answer(&door, &host, id, port, request).await.unwrap_or_else(Problem::of_sandbox)
        }
        Err(problem) => problem.of_sandbox(),
    }
}

/// The sandbox and the port that a request is for: by a host name `PORT-ID.DOMAIN`, or else by two headers.
fn addressee(host: &str, headers: &HeaderMap) -> Answer<Option<(SandboxId, u16)>> {
    let in_name = || {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        Some((SandboxId::parse(id).ok()?, port.parse().ok()?))
    };
    let (None, Some(id)) = (in_name(), header(headers, "e2b-sandbox-id")) else { return Ok(in_name()) };
    let port = header(headers, "e2b-sandbox-port").map_or(Ok(INSIDE_PORT), str::parse);
    Ok(Some((SandboxId::parse(id)?, port.map_err(|_| Kind::Invalid.because("E2b-Sandbox-Port is no port"))?)))
}

/// The session of a sandbox or a snapshot, in whatever state.
async fn session_of(client: &Client, id: &str) -> tonic::Result<Session> {
    let request = GetSessionRequest { conversation: id.into(), ..Default::default() };
    Ok(client.sandbox().get_session(request).await?.into_inner())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
