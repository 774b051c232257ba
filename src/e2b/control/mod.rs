//! E2B's control plane. A sandbox is a conversation in the scope `e2b`, and its timeout is its session's lease.

mod create;
mod labels;
mod lifecycle;
mod listing;
mod snapshots;

use std::net::IpAddr;

use axum::{
    extract::Request,
    http::{Method, StatusCode},
    response::IntoResponse,
};
pub use labels::environment_of;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{
    Door,
    body::{Intake, json_response, query},
    header,
    ids::SandboxId,
    inside::check_alive,
    problem::{Answer, Kind, not_offered},
    session_of,
};
use crate::{client::Client, proto::*};

const SCOPE: &str = "e2b";

/// The holder of an API key, which is a runtime's token.
struct Account {
    client: Client,
    key: String,
    identity: Identity,
    /// The names of sandboxes' ports are below this.
    domain: String,
}

pub async fn answer(door: &Door, host: &str, request: Request) -> Answer {
    if request.uri().path() == "/files" {
        return Err(super::inside::no_signed_urls());
    }
    let bearer = || header(request.headers(), "authorization")?.strip_prefix("Bearer ");
    let no_key = || Kind::Unauthenticated.because("set E2B_API_KEY to a runtime's token");
    let key = header(request.headers(), "x-api-key").or_else(bearer).ok_or_else(no_key)?.trim().to_owned();
    let client = door.client(&key)?;
    let identity = client.admin().get_identity(GetIdentityRequest {}).await?.into_inner();
    if identity.role() != Role::Runtime {
        return Err(Kind::Unauthenticated.because("the key must be a token with the role runtime"));
    }
    let account = Account { client, key, identity, domain: domain_of(host) };
    door.within_share(&account.identity.org, async |intake| account.route(intake, request).await).await
}

impl Account {
    async fn route(&self, mut intake: Intake, request: Request) -> Answer {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let segments: Vec<_> = path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1).collect();
        let id = || SandboxId::parse(segments.get(1).unwrap_or(&""));
        let created = |value: Value| (StatusCode::CREATED, json_response(&value)).into_response();
        let done = |()| StatusCode::NO_CONTENT.into_response();
        match (&head.method, &segments[..]) {
            (&Method::POST, ["sandboxes"]) => {
                self.create(intake.json(body).await?, header(&head.headers, "idempotency-key")).await.map(created)
            }
            (&Method::GET, ["sandboxes"]) => self.list(query(&head.uri)?).await,
            (&Method::GET, ["sandboxes", _]) => Ok(json_response(&self.describe(&self.find(&id()?).await?))),
            (&Method::DELETE, ["sandboxes", _]) => self.kill(&id()?).await.map(done),
            (&Method::POST, ["sandboxes", _, action]) => match *action {
                "connect" => self.connect(&id()?, intake.json(body).await?).await,
                "timeout" => self.set_timeout(&id()?, intake.json(body).await?).await.map(done),
                "pause" => self.pause(&id()?, intake.json(body).await?).await.map(done),
                "fork" => self.fork(&id()?, intake.json(body).await?).await.map(created),
                "snapshots" => self.snapshot(&id()?, intake.json(body).await?).await.map(created),
                _ => Err(not_offered(path)),
            },
            (&Method::GET, ["snapshots"]) => self.list_snapshots(query(&head.uri)?).await,
            (&Method::DELETE, ["templates", name]) => {
                self.delete_snapshot(&percent_decode_str(name).decode_utf8_lossy()).await.map(done)
            }
            (_, ["templates", ..] | ["v3", "templates", ..]) => {
                Err(not_offered("building templates; build an image, and give a profile the template's name"))
            }
            (_, ["sandboxes", _, "network"]) => {
                Err(not_offered("changing a sandbox's network, which is its profile's"))
            }
            (_, ["sandboxes", _, "metrics"]) => Err(not_offered("a sandbox's metrics here; the console shows its use")),
            (_, ["secrets", ..]) => Err(not_offered("secrets here; an operator gives them to a profile")),
            (_, ["volumes", ..]) => Err(not_offered("volumes; a profile can mount the host's folders")),
            _ => Err(not_offered(format_args!("{} {path}", head.method))),
        }
    }

    /// A session that still has its files.
    async fn find(&self, id: &SandboxId) -> Answer<Session> {
        let session = session_of(&self.client, id).await?;
        check_alive(&session).map(|()| session)
    }

    async fn update(&self, id: &str, update: UpdateSessionRequest) -> Answer<Session> {
        let request = UpdateSessionRequest { conversation: id.into(), ..update };
        Ok(self.client.sandbox().update_session(request).await?.into_inner())
    }

    /// If a later step of making a sandbox or a snapshot fails, its session is deleted.
    async fn whole_or_nothing<T>(&self, id: &SandboxId, make: impl Future<Output = Answer<T>>) -> Answer<T> {
        let made = make.await;
        if made.is_err() && self.find(id).await.is_ok() {
            self.delete(id).await?;
        }
        made
    }

    async fn delete(&self, id: &str) -> Answer<()> {
        let request = DeleteConversationRequest { conversation: id.into(), ..Default::default() };
        Ok(self.client.sandbox().delete_conversation(request).await.map(drop)?)
    }
}

/// `E2B_DOMAIN` puts this server at `api.DOMAIN`. No name lies below a loopback address, but many lie below `localhost`.
fn domain_of(host: &str) -> String {
    let is_loopback = |name: &str| name.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback());
    match host.rsplit_once(':') {
        Some((name, port)) if is_loopback(name) => format!("localhost:{port}"),
        _ => host.strip_prefix("api.").unwrap_or(host).into(),
    }
}
