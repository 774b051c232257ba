//! Relays HTTP one request at a time, so that the Host of each is checked, not only the first.

use std::{io, pin::pin};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, uri::Authority};
use http_body_util::{Either, Full};
use hyper::{body::Incoming, client::conn::http1::SendRequest, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Mutex,
};

use super::{
    failure::{Failure, Refused},
    gateway::Passage,
};
use crate::{model::DenialReason, policy::Host};

/// The most bytes buffered for each direction of a connection.
pub const RELAY_BUFFER: usize = 64 << 10;

type Body = Either<Incoming, Full<Bytes>>;

/// How each relayed request is rewritten.
pub enum Rewrite {
    /// Replace placeholders with this host's secrets. The server has proved over TLS that it is this host.
    Secrets(Host),
    /// Address the request to a proxy, which is to forward it to this `HOST:PORT` and no other.
    ForProxy { target: String, authorization: Option<String> },
}

/// The state of one relayed HTTP connection.
struct Relay {
    passage: Passage,
    rewrite: Option<Rewrite>,
    server: Mutex<SendRequest<Incoming>>,
    /// Both sides of an upgrade that the server has agreed to, as for a WebSocket.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

/// Relays HTTP between `client` and `server`.
pub async fn carry(
    passage: &Passage,
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    server: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    rewrite: Option<Rewrite>,
) -> Result<(), Failure> {
    let mut to_server = hyper::client::conn::http1::Builder::new();
    let handshake = to_server.preserve_header_case(true).max_buf_size(RELAY_BUFFER).handshake(TokioIo::new(server));
    let (sender, to_server) = handshake.await.map_err(io::Error::other)?;
    let relay = Relay { passage: passage.clone(), rewrite, server: sender.into(), upgrade: None.into() };

    let client = TokioIo::new(client);
    let mut from_client = hyper::server::conn::http1::Builder::new();
    from_client.preserve_header_case(true).auto_date_header(false).half_close(true).max_buf_size(RELAY_BUFFER);
    let mut from_client =
        pin!(from_client.serve_connection(client, service_fn(|it| relay.forward(it))).with_upgrades());

    let mut to_server = pin!(futures::future::maybe_done(to_server.with_upgrades()));
    let served = tokio::select! {
        served = &mut from_client => served,
        () = &mut to_server => {
            // The server has hung up or switched protocols. The answer in flight still goes out.
            if relay.server.try_lock().is_ok() && relay.upgrade.lock().await.is_none() {
                from_client.as_mut().graceful_shutdown();
            }
            from_client.await
        }
    };
    match served {
        Err(error) if error.is_parse() => return Err(passage.refused(DenialReason::Malformed).into()),
        other => other.map_err(io::Error::other)?,
    }
    if let Some((client, server)) = relay.upgrade.lock().await.take() {
        let (client, server, ()) = tokio::join!(client, server, to_server);
        let [client, server] = [client, server].map(|side| side.map(TokioIo::new).map_err(io::Error::other));
        tokio::io::copy_bidirectional(&mut client?, &mut server?).await?;
    }
    Ok(())
}

impl Relay {
    async fn forward(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        if let Err(refused) = self.check(&request).and_then(|()| self.rewrite(&mut request)) {
            let text = format!("sandboxd: {:?} is not on this sandbox's network allowlist\n", refused.host);
            self.passage.deny(refused).await;
            let mut response = Response::new(Either::Right(text.into()));
            *response.status_mut() = StatusCode::FORBIDDEN;
            return Ok(response);
        }
        // After a switch to HTTP/2 the later requests would go unchecked.
        let mut offers = request.headers().get_all(header::UPGRADE).iter();
        if offers.any(|offer| offer.as_bytes().to_ascii_lowercase().windows(2).any(|name| name == b"h2")) {
            request.headers_mut().remove(header::UPGRADE);
        }

        let is_connect = request.method() == Method::CONNECT;
        let client = hyper::upgrade::on(&mut request);
        let mut server = self.server.lock().await;
        server.ready().await?;
        let mut response = server.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS || (is_connect && response.status().is_success()) {
            *self.upgrade.lock().await = Some((client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    /// Checks every Host header and the host of an absolute target, since servers differ on which they use.
    fn check(&self, request: &Request<Incoming>) -> Result<(), Refused> {
        let headers = request.headers().get_all(header::HOST).iter().map(|host| host.as_bytes());
        let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        headers.chain(target).try_for_each(|claim| {
            let parsed = Authority::try_from(claim).ok().filter(|_| !claim.contains(&b'@'));
            let host = parsed.map_or_else(|| claim.escape_ascii().to_string(), |authority| authority.host().into());
            // Where many sites share a server, the Host decides which of them gets the secret.
            if matches!(&self.rewrite, Some(Rewrite::Secrets(own)) if host.parse().as_ref() != Ok(own)) {
                return Err(Refused { host, port: self.passage.port, reason: DenialReason::HostMismatch });
            }
            self.passage.check_claim(&host, DenialReason::HostMismatch)
        })
    }

    fn rewrite(&self, request: &mut Request<Incoming>) -> Result<(), Refused> {
        match &self.rewrite {
            // Add no secret to TRACE, which echoes the request, or to a request with no Host, which goes to the
            // server's default site.
            Some(Rewrite::Secrets(host))
                if request.method() != Method::TRACE && request.headers().contains_key(header::HOST) =>
            {
                let secrets = (self.passage.gateway.policy)().secrets;
                for (name, secret) in secrets.iter().filter(|(_, secret)| secret.is_for(host, self.passage.port)) {
                    let Some(value) = request.headers_mut().get_mut(&secret.header) else { continue };
                    if let Some(swapped) = value.to_str().ok().and_then(|text| secret.swap(name, text)?.try_into().ok())
                    {
                        *value = swapped;
                    }
                }
            }
            Some(Rewrite::ForProxy { target, authorization }) => {
                let path = request.uri().path_and_query().map(|it| it.as_str()).filter(|path| path.starts_with('/'));
                let uri = path
                    .filter(|_| request.method() != Method::CONNECT)
                    .and_then(|path| format!("http://{target}{path}").parse().ok());
                *request.uri_mut() = uri.ok_or(Refused {
                    host: target.clone(),
                    port: self.passage.port,
                    reason: DenialReason::Malformed,
                })?;
                match authorization.as_deref().and_then(|value| HeaderValue::try_from(value).ok()) {
                    Some(value) => request.headers_mut().insert(header::PROXY_AUTHORIZATION, value),
                    None => request.headers_mut().remove(header::PROXY_AUTHORIZATION),
                };
            }
            _ => {}
        }
        Ok(())
    }
}
