//! A supervisor with its front doors open.

use std::{
    fs::{self, Permissions},
    io::IsTerminal,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use axum::Router;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tracing_subscriber::EnvFilter;

use super::{Global, capped::capped, client::Client, link, listen::*};
use crate::{
    api,
    cluster::{self, Keys, Peers},
    config::{self, Config, Site},
    console, mcp, sandbox,
    supervisor::{NodeIdentity, Storage, Supervisor},
};

/// For clients to read their last messages, once every call has ended.
const FAREWELL: Duration = Duration::from_secs(2);
const BAD_TLS: &str = "server.tls_cert and tls_key must be a certificate chain and its key, in PEM";

pub struct Daemon {
    pub supervisor: Arc<Supervisor>,
    socket: PathBuf,
    closing: CancellationToken,
    servers: JoinSet<Result<()>>,
}

/// What the command line says about where a daemon lives.
#[derive(Default)]
pub struct Place {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub console: Option<SocketAddr>,
    /// Where other nodes reach it.
    pub advertise: Option<String>,
}

/// The ports, taken first, since the supervisor must know which the system gave.
struct Ports {
    grpc: Option<TcpListener>,
    metrics: Option<TcpListener>,
    console: Option<(TcpListener, Site)>,
    mcp: Option<(TcpListener, Site)>,
    /// For other nodes, with the address that they are to use.
    peers: Option<(TcpListener, String, Keys)>,
    /// The certificate chain and its key, in PEM.
    identity: Option<[Vec<u8>; 2]>,
}

/// What a daemon needs of its process, before that has threads.
pub fn prepare_process() -> Result<()> {
    sandbox::ensure_delegated();
    // It is "exe" in a daemon that has executed itself again.
    rustix::thread::set_name(c"sandboxd")?;
    rustix::process::umask(0o022.into());
    crate::sys::keep_one_heap_per_core();
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

pub fn start_logging(json: bool, default_level: &str) {
    // rmcp logs what other servers say, which may hold their credential.
    let filter = EnvFilter::new(format!("rmcp=off,{}", std::env::var("SANDBOXD_LOG").unwrap_or(default_level.into())));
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
    (config.server, config.database, config.storage.artifacts, config.webhooks) = Default::default();
    config.lifecycle.spare_sandboxes = 0;
    let dir = tempfile::Builder::new().prefix("sandboxd-").permissions(Permissions::from_mode(0o700)).tempdir();
    let dir = dir.context("make a temporary directory")?;
    let socket = dir.path().join("socket");
    let place = Place { state_dir: dir.path().into(), socket: socket.clone(), ..Place::default() };
    let daemon = Daemon::start(config, &place).await?;
    let global = Global { addr: Some(format!("unix:{}", socket.display())), ca: None, json: false };
    let outcome = async { work(&link::open(&global, None).await?).await }.await;
    daemon.stop().await;
    outcome
}

impl Daemon {
    pub async fn start(config: Config, place: &Place) -> Result<Self> {
        let storage = Storage::open(&config, &place.state_dir).await?;
        let ports = Ports::bind(&config, place).await?;
        let identity = ports
            .peers
            .as_ref()
            .map(|(_, address, keys)| NodeIdentity { address: address.clone(), certificate: keys.certificate.clone() });
        let console_url = ports.console.as_ref().map_or(config.server.console_url.clone(), |(_, site)| site.url());
        let supervisor = Supervisor::start(config, storage, console_url, identity).await?;
        let mut daemon =
            Self { supervisor, socket: PathBuf::new(), closing: CancellationToken::new(), servers: JoinSet::new() };
        match daemon.listen(ports, &place.socket).await {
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
    async fn listen(&mut self, ports: Ports, socket: &Path) -> Result<()> {
        let (supervisor, closing) = (self.supervisor.clone(), self.closing.clone());
        let (for_nodes, peers) =
            ports.peers.map(|(listener, _, keys)| (listener, Peers::new(supervisor.clone(), keys))).unzip();
        let (routes, closed) =
            (api::routes(supervisor.clone(), peers.clone()).await?, || closing.clone().cancelled_owned());
        let pages = console::router(supervisor.clone(), peers.clone());
        if let Some((listener, peers)) = for_nodes.zip(peers) {
            self.serve_http(
                listener,
                move || Some(peers.tls()),
                cluster::router(routes.clone().into_axum_router(), pages.clone()),
            );
        }
        let tls = ports.identity.as_ref().map(|[chain, key]| tls_for(chain, key)).transpose().context(BAD_TLS)?;
        if let Some(listener) = ports.metrics {
            self.serve_http(listener, || None, api::metrics_router(supervisor.clone()));
        }
        if let Some((listener, site)) = ports.mcp {
            let ((dial, connections), tls) = (in_memory(), tls.clone());
            let serving = grpc_server().add_routes(routes.clone()).serve_with_incoming_shutdown(connections, closed());
            self.servers.spawn(async { Ok(serving.await?) });
            self.serve_http(listener, move || tls.clone(), mcp::router(dial, site));
        }
        if let Some((listener, site)) = ports.console {
            self.serve_http(listener, move || tls.clone(), console::guarded(pages, site));
        }
        if let Some(listener) = ports.grpc {
            let mut server = grpc_server().http2_keepalive_interval(Some(Duration::from_mins(1)));
            if let Some([chain, key]) = ports.identity {
                let tls = ServerTlsConfig::new().identity(Identity::from_pem(chain, key)).timeout(HANDSHAKE_TIMEOUT);
                server = server.tls_config(tls).context(BAD_TLS)?;
            }
            let connections = capped(connections(listener));
            let serving = server.add_routes(routes.clone()).serve_with_incoming_shutdown(connections, closed());
            self.servers.spawn(async { Ok(serving.await?) });
        }
        let listener = bind_unix(socket).await.with_context(|| format!("listen on {}", socket.display()))?;
        self.socket = socket.to_owned();
        let connections = capped(patient(UnixListenerStream::new(listener)));
        let serving = grpc_server().add_routes(routes).serve_with_incoming_shutdown(connections, closed());
        self.servers.spawn(async { Ok(serving.await?) });
        Ok(())
    }

    fn serve_http(
        &mut self,
        listener: TcpListener,
        tls: impl Fn() -> Option<Arc<rustls::ServerConfig>> + Send + 'static,
        router: Router,
    ) {
        let serving = self.closing.clone().run_until_cancelled_owned(serve_http(listener, tls, router));
        self.servers.spawn(async {
            serving.await;
            Ok(())
        });
    }
}

impl Ports {
    async fn bind(config: &Config, place: &Place) -> Result<Self> {
        let server = config::Server { console: place.console.or(config.server.console), ..config.server.clone() };
        server.check().map_err(|(key, problem)| anyhow!("{} {problem}", key.join(".")))?;
        let read = |path: &Path| fs::read(config.resolve(path)).with_context(|| format!("read {}", path.display()));
        let identity = match (&server.tls_cert, &server.tls_key) {
            (Some(chain), Some(key)) => Some([read(chain)?, read(key)?]),
            _ => None,
        };
        let console = bind_tcp(server.console, "console").await?;
        let peers = match bind_tcp(config.database.as_ref().map(|_| config.cluster.listen), "cluster").await? {
            Some((listener, bound)) => Some((listener, advertised(place, bound)?, Keys::generate()?)),
            None if place.advertise.is_some() => bail!("--advertise needs a database in the configuration"),
            None => None,
        };
        Ok(Self {
            grpc: bind_tcp(server.listen, "grpc").await?.map(|(listener, _)| listener),
            metrics: bind_tcp(server.metrics, "metrics").await?.map(|(listener, _)| listener),
            console: console.map(|(listener, bound)| (listener, server.site(bound, &server.console_url))),
            mcp: bind_tcp(server.mcp, "mcp")
                .await?
                .map(|(listener, bound)| (listener, server.site(bound, &server.mcp_url))),
            identity,
            peers,
        })
    }
}

fn advertised(place: &Place, bound: SocketAddr) -> Result<String> {
    let address = match &place.advertise {
        Some(address) => address.clone(),
        None if bound.ip().is_unspecified() => format!("{}:{}", nix::unistd::gethostname()?.display(), bound.port()),
        None => bound.to_string(),
    };
    let is_whole = address.parse::<http::uri::Authority>().is_ok_and(|it| it.port().is_some());
    if is_whole { Ok(address) } else { bail!("--advertise must be HOST:PORT, not {address:?}") }
}

fn grpc_server() -> Server {
    Server::builder().max_concurrent_streams(STREAMS_PER_CONNECTION)
}
