//! A supervisor with its front doors open.

use std::{
    fs::{self, Permissions},
    io::IsTerminal,
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{Stream, StreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    task::JoinSet,
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming};
use tracing_subscriber::EnvFilter;

use super::{Global, client::Client, link};
use crate::{api, config::Config, sandbox, supervisor::Supervisor};

/// For clients to read their last messages, once every call has ended.
const FAREWELL: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Daemon {
    pub supervisor: Arc<Supervisor>,
    socket: PathBuf,
    closing: CancellationToken,
    servers: JoinSet<Result<()>>,
}

/// What a daemon needs of its process, before that has threads.
pub fn prepare_process() -> Result<()> {
    sandbox::ensure_delegated();
    rustix::process::umask(0o022.into());
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

pub fn start_logging(json: bool, default_level: &str) {
    let filter = EnvFilter::try_from_env("SANDBOXD_LOG").unwrap_or_else(|_| default_level.into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    // A log that cannot be written is no reason to stop.
    let logger = logger.log_internal_errors(false);
    match json {
        true => logger.json().flatten_event(true).with_span_list(false).init(),
        false => logger.with_ansi(std::io::stderr().is_terminal()).init(),
    }
}

/// Gives `work` a daemon of its own, on a temporary state and no port, and then removes it all.
pub async fn privately<T>(mut config: Config, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    start_logging(false, "warn,sqlx=error");
    config.server = Default::default();
    let dir = tempfile::Builder::new().prefix("sandboxd-").permissions(Permissions::from_mode(0o700)).tempdir();
    let dir = dir.context("make a temporary directory")?;
    let socket = dir.path().join("socket");
    let daemon = Daemon::start(config, dir.path(), &socket).await?;
    let global = Global { addr: Some(format!("unix:{}", socket.display())), ca: None, json: false };
    let outcome = async { work(&Client(link::open(&global, None).await?)).await }.await;
    daemon.stop().await;
    outcome
}

impl Daemon {
    pub async fn start(config: Config, state_dir: &Path, socket: &Path) -> Result<Self> {
        let supervisor = Supervisor::start(config, state_dir).await?;
        let mut daemon =
            Self { supervisor, socket: PathBuf::new(), closing: CancellationToken::new(), servers: JoinSet::new() };
        match daemon.listen(socket).await {
            Ok(()) => Ok(daemon),
            Err(error) => {
                daemon.stop().await;
                Err(error)
            }
        }
    }

    /// Resolves if a front door closes by itself.
    pub async fn failed(&mut self) -> anyhow::Error {
        match self.servers.join_next().await {
            Some(Ok(Err(error))) => error.context("a server failed"),
            other => anyhow!("a server ended: {other:?}"),
        }
    }

    pub async fn stop(mut self) {
        let _ = fs::remove_file(&self.socket);
        self.closing.cancel();
        self.supervisor.stop().await;
        let _ = tokio::time::timeout(FAREWELL, async { while self.servers.join_next().await.is_some() {} }).await;
    }

    /// The socket comes last, so that whoever finds it finds the rest.
    async fn listen(&mut self, socket: &Path) -> Result<()> {
        let (config, routes) = (self.supervisor.config(), api::routes(self.supervisor.clone()).await?);
        let closing = self.closing.clone();
        let closed = || closing.clone().cancelled_owned();
        if let Some(address) = config.server.metrics {
            let router = api::metrics_router(self.supervisor.clone());
            let serving = axum::serve(bind_tcp(address, "metrics").await?, router).with_graceful_shutdown(closed());
            self.servers.spawn(async { Ok(serving.await?) });
        }
        if let Some(address) = config.server.listen {
            let mut server = with_tls(grpc_server(), &config)?.http2_keepalive_interval(Some(Duration::from_mins(1)));
            let connections = TcpIncoming::from(bind_tcp(address, "grpc").await?).with_nodelay(Some(true));
            let serving =
                server.add_routes(routes.clone()).serve_with_incoming_shutdown(patient(connections), closed());
            self.servers.spawn(async { Ok(serving.await?) });
        }
        let listener = bind(socket).await.with_context(|| format!("listen on {}", socket.display()))?;
        self.socket = socket.to_owned();
        let connections = patient(UnixListenerStream::new(listener));
        let serving = grpc_server().add_routes(routes).serve_with_incoming_shutdown(connections, closed());
        self.servers.spawn(async { Ok(serving.await?) });
        Ok(())
    }
}

fn grpc_server() -> Server {
    Server::builder().max_concurrent_streams(1024)
}

fn with_tls(server: Server, config: &Config) -> Result<Server> {
    let (Some(cert), Some(key)) = (&config.server.tls_cert, &config.server.tls_key) else { return Ok(server) };
    let read = |path: &Path| fs::read(config.resolve(path)).with_context(|| format!("read {}", path.display()));
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(read(cert)?, read(key)?)).timeout(HANDSHAKE_TIMEOUT);
    server.tls_config(tls).context("server.tls_cert and tls_key must be a certificate chain and its key, in PEM")
}

/// Waits out a failure to accept, which most likely means that descriptors have run out.
fn patient<T>(connections: impl Stream<Item = std::io::Result<T>>) -> impl Stream<Item = std::io::Result<T>> {
    connections.filter_map(async |accepted| {
        if accepted.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        accepted.ok().map(Ok)
    })
}

async fn bind_tcp(address: SocketAddr, service: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("listen on {address}"))?;
    tracing::info!(service, address = %listener.local_addr()?, "listening");
    Ok(listener)
}

/// Replaces the socket of a daemon that has died, and nothing else.
async fn bind(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        ensure!(UnixStream::connect(path).await.is_err(), "another daemon is listening there");
        fs::remove_file(path)?;
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let listener = UnixListener::bind(path)?;
    // Any user may knock, and needs a token.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
