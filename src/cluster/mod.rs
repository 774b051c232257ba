//! Forwards a request to the node that must answer it. The API and the console pass whole requests through
//! [`Peers::relay`], so no handler needs to know where a session is.

mod trust;

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, Version, header::AUTHORIZATION},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use parking_lot::Mutex;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;
pub use trust::Keys;

use crate::{
    model::{About, Error, Node, Result, Vouched},
    supervisor::{Caller, Supervisor},
};

/// The header in which a forwarding node names the caller that it authenticated. Only the cluster port trusts it.
pub const CALLER: &str = "sandboxd-caller";
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Peers {
    supervisor: Arc<Supervisor>,
    keys: Keys,
    /// Channels to other nodes, keyed by certificate. A node makes a new certificate at each start.
    channels: Mutex<HashMap<String, Channel>>,
}

/// A request extension that marks a request as forwarded by another node, and names its caller.
#[derive(Clone)]
pub struct Forwarded(pub Vouched);

impl Peers {
    pub fn new(supervisor: Arc<Supervisor>, keys: Keys) -> Arc<Self> {
        Arc::new(Self { supervisor, keys, channels: Mutex::default() })
    }

    /// Forwards the request to the node that owns its subject, or handles it here. No request is forwarded twice.
    pub async fn relay(&self, about: Option<About>, caller: &Caller, request: Request, here: Next) -> Result<Response> {
        let owner = match about.filter(|_| request.extensions().get::<Forwarded>().is_none()) {
            Some(About::Call(id)) => self.supervisor.gate.calls().node_of(&id).await?,
            Some(About::Conversation { key, agent, profile }) => {
                self.supervisor.sessions.node_of(&key, &agent, profile).await?
            }
            None => None,
        };
        let Some(node) = owner else { return Ok(here.run(request).await) };
        self.send(&node, caller, request).await
    }

    /// Has another node answer a request, as `caller`'s.
    pub async fn send(&self, node: &Node, caller: &Caller, mut request: Request) -> Result<Response> {
        request.headers_mut().remove(AUTHORIZATION);
        request.headers_mut().insert(CALLER, HeaderValue::try_from(vouch_for(caller)).map_err(Error::provider)?);
        let version = std::mem::replace(request.version_mut(), Version::HTTP_2);
        let answer = self.channel(node)?.oneshot(request.map(tonic::body::Body::new)).await;
        let mut response = answer.map_err(|error| unreachable(node, error))?.map(Body::new);
        *response.version_mut() = version;
        Ok(response)
    }

    pub fn channel(&self, node: &Node) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(&node.certificate) {
            return Ok(channel.clone());
        }
        let nodes = self.supervisor.cluster.nodes();
        channels.retain(|certificate, _| nodes.iter().any(|node| node.certificate == *certificate));
        let endpoint = Endpoint::from_shared(format!("https://{}", node.address))
            .and_then(|endpoint| endpoint.tls_config(self.keys.for_calling(node).timeout(PEER_TIMEOUT)))
            .map_err(|error| unreachable(node, error))?;
        let endpoint = endpoint
            .connect_timeout(PEER_TIMEOUT)
            .http2_keep_alive_interval(PEER_TIMEOUT)
            .keep_alive_timeout(2 * PEER_TIMEOUT);
        Ok(channels.entry(node.certificate.clone()).or_insert(endpoint.connect_lazy()).clone())
    }

    /// The TLS configuration for the next incoming connection, which trusts the nodes that are listed now.
    pub fn tls(&self) -> Arc<rustls::ServerConfig> {
        self.keys.for_answering(&self.supervisor.cluster.nodes())
    }
}

/// The router of the cluster port, which serves requests that other nodes forward.
pub fn router(api: Router, pages: Router) -> Router {
    Router::new().fallback(async move |mut request: Request| {
        let vouched = request.headers().get(CALLER).and_then(|value| BASE64_STANDARD.decode(value).ok());
        let Some(vouched) = vouched.and_then(|json| serde_json::from_slice(&json).ok()) else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        request.extensions_mut().insert(Forwarded(vouched));
        let door = if request.uri().path().starts_with("/sandboxd.v1.") { api } else { pages };
        door.oneshot(request).await.into_response()
    })
}

pub fn vouch_for(caller: &Caller) -> String {
    BASE64_STANDARD.encode(serde_json::to_vec(&caller.vouched()).unwrap_or_default())
}

fn unreachable(node: &Node, error: tonic::transport::Error) -> Error {
    let cause = anyhow::Error::from(error);
    Error::provider(format_args!("the conversation's node, on {}, did not answer: {}", node.host, cause.root_cause()))
}
