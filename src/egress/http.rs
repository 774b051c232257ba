//! Carries plain HTTP one request at a time, so that the Host of each is checked, not only the first.

use std::{io, pin::pin, sync::Arc};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header, uri::Authority};
use http_body_util::{Either, Full};
use hyper::{body::Incoming, client::conn::http1::SendRequest, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncReadExt, net::TcpStream, sync::Mutex};

use super::{
    Gateway, Refused,
    connection::{Failure, RELAY_BUFFER},
};
use crate::model::DenialReason;

type Body = Either<Incoming, Full<Bytes>>;

/// One connection's way to its server.
struct Relay {
    gateway: Arc<Gateway>,
    port: u16,
    server: Mutex<SendRequest<Incoming>>,
    /// Both sides of an upgrade that the server has agreed to, as for a WebSocket.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

/// `held` is what has been read from the client so far, and `malformed` the denial for what is not HTTP after all.
pub async fn carry(
    gateway: &Arc<Gateway>,
    held: Vec<u8>,
    client: &TcpStream,
    server: TcpStream,
    malformed: Refused,
) -> Result<(), Failure> {
    let mut to_server = hyper::client::conn::http1::Builder::new();
    let handshake = to_server.preserve_header_case(true).max_buf_size(RELAY_BUFFER).handshake(TokioIo::new(server));
    let (sender, to_server) = handshake.await.map_err(io::Error::other)?;
    let relay = Relay { gateway: gateway.clone(), port: malformed.port, server: sender.into(), upgrade: None.into() };

    // An upgraded connection must own its socket.
    let client = std::net::TcpStream::from(std::os::fd::AsFd::as_fd(client).try_clone_to_owned()?);
    let (reader, writer) = TcpStream::from_std(client)?.into_split();
    let client = TokioIo::new(tokio::io::join(io::Cursor::new(held).chain(reader), writer));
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
        Err(error) if error.is_parse() => return Err(malformed.into()),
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
        if let Err(refused) = self.check(&request) {
            let text = format!("sandboxd: {:?} is not on this sandbox's network allowlist\n", refused.host);
            self.gateway.denials.record(refused);
            let mut response = Response::new(Either::Right(text.into()));
            *response.status_mut() = StatusCode::FORBIDDEN;
            return Ok(response);
        }
        // After a switch to HTTP/2 the later requests would go unchecked.
        let mut offers = request.headers().get_all(header::UPGRADE).iter();
        if offers.any(|offer| offer.as_bytes().to_ascii_lowercase().windows(2).any(|name| name == b"h2")) {
            request.headers_mut().remove(header::UPGRADE);
        }

        let (is_connect, client) = (request.method() == Method::CONNECT, hyper::upgrade::on(&mut request));
        let mut server = self.server.lock().await;
        server.ready().await?;
        let mut response = server.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS || (is_connect && response.status().is_success()) {
            *self.upgrade.lock().await = Some((client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    /// Every Host header, and the host of an absolute target, since servers differ on which they believe.
    fn check(&self, request: &Request<Incoming>) -> Result<(), Refused> {
        let headers = request.headers().get_all(header::HOST).iter().map(|host| host.as_bytes());
        let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        headers.chain(target).try_for_each(|claim| {
            let parsed = Authority::try_from(claim).ok().filter(|_| !claim.contains(&b'@'));
            let host = parsed.map_or_else(|| claim.escape_ascii().to_string(), |authority| authority.host().into());
            self.gateway.check_claim(&host, self.port, DenialReason::HostMismatch)
        })
    }
}
