//! Passes one HTTP request, or a WebSocket, to a server in a sandbox.

mod headers;

use std::io;

use axum::{
    body::{Body, Bytes},
    extract::Request,
    http::{StatusCode, Uri, Version, header::HOST, uri::Authority},
    response::Response,
};
use futures::{Stream, StreamExt};
pub use headers::Names;
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;

use crate::model::{Error, Reason, Result};

/// The size of each buffer, which also bounds the head of a response.
const BUFFER: usize = 64 << 10;

/// The host and port that a request was sent to.
pub fn authority_of(request: &Request) -> Option<Authority> {
    let in_header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(in_header)
}

/// A writer, and the stream of what is written to it. Once nobody reads that, writes are discarded and do not fail, so
/// that the reason for a connection's end is the one that its other direction gives.
pub fn pipe() -> (DuplexStream, impl Stream<Item = io::Result<Bytes>>) {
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

pub async fn exchange(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    mut request: Request,
    names: &Names<'_>,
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
