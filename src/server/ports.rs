//! The TCP ports that the configuration and the command line ask for.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use rustix::net::sockopt::set_tcp_user_timeout;
use tokio::net::TcpListener;

use super::listen::bind_tcp;
use crate::{
    cluster::Keys,
    config::{self, Config, Site},
    supervisor::PublicUrls,
};

/// How long the holder of a link may leave its bytes unread.
const LONGEST_STALL_MS: u32 = 5 * 60 * 1000;

/// The daemon's paths and addresses, from the command line.
#[derive(Default)]
pub struct Place {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub console: Option<SocketAddr>,
    pub links: Option<SocketAddr>,
    pub e2b: Option<SocketAddr>,
    /// Where other nodes reach it.
    pub advertise: Option<String>,
}

/// The TCP listeners. They are bound first, since the supervisor must know which ports the system assigned.
pub struct Ports {
    pub grpc: Option<TcpListener>,
    pub metrics: Option<TcpListener>,
    pub console: Option<(TcpListener, Site)>,
    pub mcp: Option<(TcpListener, Site)>,
    pub links: Option<TcpListener>,
    pub e2b: Option<TcpListener>,
    pub urls: PublicUrls,
    /// The listener for other nodes, the address to advertise to them, and this node's keys.
    pub peers: Option<(TcpListener, String, Keys)>,
    /// The certificate chain and its key, in PEM.
    pub identity: Option<[Vec<u8>; 2]>,
}

impl Ports {
    pub async fn bind(config: &Config, place: &Place) -> Result<Self> {
        let server = config::Server {
            console: place.console.or(config.server.console),
            links: place.links.or(config.server.links),
            e2b: place.e2b.or(config.server.e2b),
            ..config.server.clone()
        };
        server.check().map_err(|(key, problem)| anyhow!("{} {problem}", key.join(".")))?;
        let read = |path: &Path| fs::read(config.resolve(path)).with_context(|| format!("read {}", path.display()));
        let identity = match (&server.tls_cert, &server.tls_key) {
            (Some(chain), Some(key)) => Some([read(chain)?, read(key)?]),
            _ => None,
        };
        let console = bind_tcp(server.console, "console").await?;
        let console = console.map(|(listener, bound)| (listener, server.console_site(bound)));
        let (links, links_address) = bind_tcp(server.links, "links").await?.unzip();
        // Its connections inherit this.
        links.iter().try_for_each(|listener| set_tcp_user_timeout(listener, LONGEST_STALL_MS))?;
        let urls = PublicUrls {
            console: console.as_ref().map_or(server.console_url.clone(), |(_, site)| site.url()),
            links: server.links_site(links_address),
        };
        let peers = match bind_tcp(config.database.as_ref().map(|_| config.cluster.listen), "cluster").await? {
            Some((listener, bound)) => Some((listener, advertised(place, bound)?, Keys::generate()?)),
            None if place.advertise.is_some() => bail!("--advertise needs a database in the configuration"),
            None => None,
        };
        Ok(Self {
            grpc: bind_tcp(server.listen, "grpc").await?.map(|(listener, _)| listener),
            metrics: bind_tcp(server.metrics, "metrics").await?.map(|(listener, _)| listener),
            console,
            links,
            e2b: bind_tcp(server.e2b, "e2b").await?.map(|(listener, _)| listener),
            urls,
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
