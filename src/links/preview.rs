//! Passes a browser's requests, WebSockets included, to a server in a sandbox. Each has a connection of its own.
//!
//! HTTP is spoken on the node that the browser has reached. If the session is on another, only bytes go there.

use std::io;

use axum::{
    body::{Body, Bytes},
    extract::{Path, Request, State},
    http::{Method, StatusCode, Uri, Version},
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, TryStreamExt};
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Answer, Door, headers, unknown};
use crate::{model::*, supervisor::Presented};

/// The size of each buffer, which also bounds the head of a response.
const BUFFER: usize = 64 << 10;

pub async fn answer(door: &Door, secret: &str, own_origin: &str, request: Request) -> Answer {
    door.within_share(secret, async |presented| {
        let LinkTarget::Port(port) = presented.link.target else { return Err(unknown()) };
        if request.method() == Method::CONNECT
            || headers::is_from_elsewhere(request.method(), request.headers(), own_origin)
        {
            return Err(Reason::PermissionDenied.because("only a preview's own pages can send it this request").into());
        }
        let (to_server, inbound) = pipe();
        let inbound = Body::from_stream(inbound);
        let opened = match door.owner(&presented.link).await? {
            None => connect(presented, inbound).await?,
            Some((peers, node)) => {
                let asking = Request::post(format!("/connection/{secret}")).body(inbound).map_err(Error::provider)?;
                peers.send(&node, &presented.maker, asking).await?
            }
        };
        if opened.status() != StatusCode::OK {
            return Ok(opened);
        }
        let from_server = StreamReader::new(opened.into_body().into_data_stream().map_err(io::Error::other));
        let names = headers::Names { public: own_origin, port };
        Ok(exchange(tokio::io::join(from_server, to_server), request, &names).await?)
    })
    .await
}

pub async fn connect_for_node(State(door): State<Door>, Path(secret): Path<String>, inbound: Body) -> Answer {
    connect(door.supervisor.links.present(&secret).await?, inbound).await
}

/// The answer's body is what the server sends.
async fn connect(presented: Presented, inbound: Body) -> Answer {
    let outbound = presented.connect(inbound.into_data_stream().map_err(Error::provider)).await?;
    Ok(Body::from_stream(outbound).into_response())
}

/// A writer, and the stream of what is written to it. Once nobody reads that, writes are discarded and do not fail, so
/// that the reason for a connection's end is the one that its other direction gives.
fn pipe() -> (DuplexStream, impl Stream<Item = io::Result<Bytes>>) {
    let (writer, reader) = tokio::io::duplex(BUFFER);
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut written = ReaderStream::with_capacity(reader, BUFFER);
        while let Some(data) = written.next().await {
            let _ = sender.send(data).await;
        }
    });
    (writer, ReceiverStream::new(receiver))
}

async fn exchange(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    mut request: Request,
    names: &headers::Names<'_>,
) -> Result<Response> {
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let from_browser = headers::asks_for_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    names.translate_request(request.headers_mut(), from_browser.is_some());

    let handshake = http1::Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(server));
    let (mut sender, connection) = handshake.await.map_err(unanswered)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(unanswered)?;

    let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgraded {
        let unasked = || Reason::PortClosed.because("the server switched to a protocol that was not asked for");
        tokio::spawn(splice(from_browser.ok_or_else(unasked)?, hyper::upgrade::on(&mut response)));
    }
    names.translate_response(response.headers_mut(), is_upgraded);
    *response.version_mut() = version;
    Ok(response.map(Body::new))
}

async fn splice(browser: OnUpgrade, server: OnUpgrade) -> anyhow::Result<()> {
    let (browser, server) = tokio::try_join!(browser, server)?;
    let (mut from_browser, mut to_browser) = tokio::io::split(TokioIo::new(browser));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    // Either side's end is the end of both, so that nobody keeps a connection that no limit counts.
    tokio::select! {
        copied = tokio::io::copy(&mut from_browser, &mut to_server) => copied,
        copied = tokio::io::copy(&mut from_server, &mut to_browser) => copied,
    }?;
    Ok(())
}

/// It keeps the cause if that is the daemon's own, such as a spent transfer budget.
fn unanswered(error: hyper::Error) -> Error {
    let error = anyhow::Error::from(error);
    let own = error.chain().find_map(|cause| cause.downcast_ref::<Error>());
    own.cloned().unwrap_or_else(|| {
        Reason::PortClosed.because(format_args!("the server gave no HTTP answer: {}", error.root_cause()))
    })
}
