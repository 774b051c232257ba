//! Serves a sandbox's ports, each under a call of `forward_port` that its first visitor makes.

use std::io;

use axum::{
    extract::Request,
    http::{HeaderValue, Method},
};
use futures::{StreamExt, TryStreamExt, stream::iter};
use tokio_util::io::StreamReader;

use super::{
    Door, header,
    ids::SandboxId,
    problem::{Answer, Kind, not_offered, with_session_token},
};
use crate::{
    client::Client,
    proto::*,
    proxy::{Names, exchange, pipe},
    resources::{Tenant, metered},
};

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// These are for this door, and not for the sandbox's server.
const OWN_HEADERS: [&str; 4] = [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port", "x-access-token"];
const CODE_INTERPRETER_PORT: u16 = 49999;

pub async fn answer(door: &Door, host: &str, id: SandboxId, port: u16, mut request: Request) -> Answer {
    if port == CODE_INTERPRETER_PORT {
        return Err(not_offered("the code interpreter; run commands"));
    } else if request.method() == Method::CONNECT {
        return Err(not_offered("tunnels"));
    }
    let client =
        door.client(&header(request.headers(), TRAFFIC_TOKEN).map_or_else(|| id.public_token(), String::from))?;
    let identity = client.admin().get_identity(GetIdentityRequest {}).await.map_err(with_session_token)?.into_inner();
    if identity.role() != Role::Visitor || identity.conversation != *id || !id.belongs_to(&identity.org) {
        return Err(Kind::Refused.because("that is not this sandbox's traffic token"));
    }
    let tenant = Tenant::of_link(&identity.org, &id);
    let counted = door.resources.messages.open_for_link(&tenant).await?;
    OWN_HEADERS.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
    let origin = format!("{}://{host}", if door.has_tls { "https" } else { "http" });
    let mut response = pass(&client, &id, request, &Names { public: &origin, port }).await?;
    // The address is as good as a secret.
    response.headers_mut().insert("referrer-policy", HeaderValue::from_static("same-origin"));
    Ok(metered(&door.resources, tenant, counted, response, |error| Err(axum::Error::new(error))))
}

async fn pass(client: &Client, id: &SandboxId, request: Request, names: &Names<'_>) -> Answer {
    let session = Some(SessionRef { conversation: id.to_string(), ..Default::default() });
    let first = ForwardPortRequest { session, port: names.port.into(), ..Default::default() };
    let (to_server, written) = pipe();
    let inbound = written.filter_map(async |data| Some(ForwardPortRequest { data: data.ok()?, ..Default::default() }));
    let answers = client.sandbox().forward_port(iter([first]).chain(inbound)).await?.into_inner();
    let from_server = StreamReader::new(answers.map_ok(|answer| answer.data).map_err(io::Error::other));
    Ok(exchange(tokio::io::join(from_server, to_server), request, names).await?)
}
