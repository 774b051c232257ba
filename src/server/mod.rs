//! The daemon: a supervisor, and the API, console, links, MCP and E2B servers in front of it.

mod capped;
mod listen;
mod ports;
mod process;
mod unread_body;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use axum::Router;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use self::{capped::capped, listen::*, ports::Ports};
pub use self::{
    ports::Place,
    process::{prepare_process, start_logging},
};
use crate::{
    api,
    cluster::{self, Peers},
    config::Config,
    console, e2b, links, mcp,
    supervisor::{NodeIdentity, Storage, Supervisor},
};

/// The time that clients get to read their last messages, once every call has ended.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const BAD_TLS: &str = "server.tls_cert and tls_key must be a certificate chain and its key, in PEM";

pub struct Daemon {
    pub supervisor: Arc<Supervisor>,
    socket: PathBuf,
    closing: CancellationToken,
    servers: JoinSet<Result<()>>,
}

impl Daemon {
    pub async fn start(config: Config, place: &Place) -> Result<Self> {
        let storage = Storage::open(&config, &place.state_dir).await?;
        let ports = Ports::bind(&config, place).await?;
        let identity = ports
            .peers
            .as_ref()
            .map(|(_, address, keys)| NodeIdentity { address: address.clone(), certificate: keys.certificate.clone() });
        let supervisor = Supervisor::start(config, storage, ports.urls.clone(), identity).await?;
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

    /// Resolves if one of the servers stops unexpectedly.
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
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, async { while self.servers.join_next().await.is_some() {} }).await;
    }

    /// Starts the servers. The Unix socket comes last, so that once it exists the others are listening too.
    async fn listen(&mut self, ports: Ports, socket: &Path) -> Result<()> {
        let supervisor = self.supervisor.clone();
        let closing = self.closing.clone();
        let (for_nodes, peers) =
            ports.peers.map(|(listener, _, keys)| (listener, Peers::new(supervisor.clone(), keys))).unzip();
        let routes = api::routes(supervisor.clone(), peers.clone()).await?;
        let closed = || closing.clone().cancelled_owned();
        let pages = console::router(supervisor.clone(), peers.clone());
        let links = links::Door { supervisor: supervisor.clone(), peers: peers.clone() };
        if let Some((listener, peers)) = for_nodes.zip(peers) {
            self.serve_http(
                listener,
                move || Some(peers.tls()),
                cluster::router(
                    routes.clone().into_axum_router(),
                    links.clone().for_nodes().fallback_service(pages.clone()),
                ),
            );
        }
        let tls = ports.identity.as_ref().map(|[chain, key]| tls_for(chain, key)).transpose().context(BAD_TLS)?;
        if let Some(listener) = ports.metrics {
            self.serve_http(listener, || None, api::metrics_router(supervisor.clone()));
        }
        // These two front doors are clients of the API.
        let (dial, inward) = in_memory();
        if ports.mcp.is_some() || ports.e2b.is_some() {
            let serving = grpc_server().add_routes(routes.clone()).serve_with_incoming_shutdown(inward, closed());
            self.servers.spawn(async { Ok(serving.await?) });
        }
        if let Some((listener, site)) = ports.mcp {
            let tls = tls.clone();
            self.serve_http(
                listener,
                move || tls.clone(),
                mcp::router(dial.clone(), site, supervisor.resources().clone()),
            );
        }
        if let Some(listener) = ports.e2b {
            let door =
                e2b::Door { dial: Box::new(dial), resources: supervisor.resources().clone(), has_tls: tls.is_some() };
            let tls = tls.clone();
            self.serve_http(listener, move || tls.clone(), door.router());
        }
        if let Some(listener) = ports.links {
            let tls = tls.clone();
            self.serve_http(listener, move || tls.clone(), links.for_browsers());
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
        let router = router.layer(axum::middleware::from_fn(unread_body::announce_close));
        let serving = self.closing.clone().run_until_cancelled_owned(serve_http(listener, tls, router));
        self.servers.spawn(async {
            serving.await;
            Ok(())
        });
    }
}

fn grpc_server() -> Server {
    Server::builder().max_concurrent_streams(STREAMS_PER_CONNECTION)
}
