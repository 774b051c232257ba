//! Sockets, and serving plain HTTP on them within limits.

use std::{
    fs::{self, Permissions},
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::Router;
use futures::{Stream, StreamExt};
use hyper::server::conn::{http1, http2};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::DuplexStream,
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint, server::TcpIncoming};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub const STREAMS_PER_CONNECTION: u32 = 1024;
const MAX_CONNECTIONS: usize = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// A listener, or nothing if the service is off.
pub async fn bind_tcp(address: Option<SocketAddr>, service: &str) -> Result<Option<(TcpListener, SocketAddr)>> {
    let Some(address) = address else { return Ok(None) };
    let listener = TcpListener::bind(address).await.with_context(|| format!("listen on {address}"))?;
    let address = listener.local_addr()?;
    tracing::info!(service, %address, "listening");
    Ok(Some((listener, address)))
}

/// Binds the Unix socket. It replaces a dead daemon's socket, but no other file.
pub async fn bind_unix(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        ensure!(UnixStream::connect(path).await.is_err(), "another daemon is listening there");
        fs::remove_file(path)?;
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let listener = UnixListener::bind(path)?;
    // Any user may connect. All but root and the daemon's user then need a token.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Pauses and goes on after a failure to accept, which most likely means that descriptors have run out.
pub fn patient<T>(connections: impl Stream<Item = std::io::Result<T>>) -> impl Stream<Item = std::io::Result<T>> {
    connections.filter_map(async |accepted| {
        if accepted.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        accepted.ok().map(Ok)
    })
}

pub fn connections(listener: TcpListener) -> impl Stream<Item = std::io::Result<TcpStream>> {
    patient(TcpIncoming::from(listener).with_nodelay(Some(true)))
}

/// An in-memory transport: a function that opens channels, and the stream of their server ends. These have no peer uid,
/// so a caller always needs a token.
pub fn in_memory() -> (impl Fn() -> Channel + Clone + Send + Sync, impl Stream<Item = std::io::Result<DuplexStream>>) {
    let (sender, receiver) = mpsc::channel(64);
    let connect = tower::service_fn(move |_| {
        let sender = sender.clone();
        let (ours, theirs) = tokio::io::duplex(256 << 10);
        async move { sender.send(theirs).await.map(|()| TokioIo::new(ours)) }
    });
    // With a small window, a response that nobody reads stays with the API, which counts it.
    let endpoint = Endpoint::from_static("http://sandboxd").initial_stream_window_size(128 << 10);
    let dial = move || endpoint.connect_with_connector_lazy(connect.clone());
    (dial, ReceiverStream::new(receiver).map(Ok))
}

/// Builds a TLS server configuration from a certificate chain and its key, in PEM.
pub fn tls_for(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    let tls =
        ServerConfig::builder_with_provider(crate::egress::cryptography()).with_safe_default_protocol_versions()?;
    let mut tls = tls.with_no_client_auth().with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(tls))
}

/// Serves `router` on a listener. `tls` is called again for each connection.
pub async fn serve_http(listener: TcpListener, tls: impl Fn() -> Option<Arc<ServerConfig>>, router: Router) {
    let mut connections = pin!(connections(listener));
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let (Ok(place), Some(Ok(stream))) = (room.clone().acquire_owned().await, connections.next().await) {
        let conversation = serve_connection(stream, tls(), router.clone());
        tokio::spawn(async move { drop((conversation.await, place)) });
    }
}

async fn serve_connection(stream: TcpStream, tls: Option<Arc<ServerConfig>>, router: Router) -> Result<()> {
    let service = TowerToHyperService::new(router);
    let mut one = http1::Builder::new();
    one.timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE).max_buf_size(MAX_HEAD_BYTES);
    let Some(tls) = tls else { return Ok(one.serve_connection(TokioIo::new(stream), service).with_upgrades().await?) };
    let stream = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await??;
    if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
        return Ok(one.serve_connection(TokioIo::new(stream), service).with_upgrades().await?);
    }
    let mut two = http2::Builder::new(TokioExecutor::new());
    two.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).max_concurrent_streams(STREAMS_PER_CONNECTION);
    Ok(two.max_header_list_size(MAX_HEAD_BYTES as u32).serve_connection(TokioIo::new(stream), service).await?)
}
