//! The `[server]` table: the listeners besides the Unix socket. They are opened once, at start-up.

use std::{net::SocketAddr, path::PathBuf};

use http::{HeaderMap, HeaderValue, Uri, header::HOST};
use serde::Deserialize;
use url::{Host, Url};

use super::problem::{Checked, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub listen: Option<SocketAddr>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub console: Option<SocketAddr>,
    /// The console's public URL, if it differs from the `console` address.
    pub console_url: Option<Url>,
    pub mcp: Option<SocketAddr>,
    /// The MCP server's public URL, without its path, if it differs from the `mcp` address.
    pub mcp_url: Option<Url>,
    pub links: Option<SocketAddr>,
    /// The public URL of download links. Each preview has a host name below its own.
    pub links_url: Option<Url>,
    pub e2b: Option<SocketAddr>,
}

/// The names by which a browser may know one of the daemon's HTTP servers.
#[derive(Clone)]
pub struct Site {
    /// The accepted origins. The first is the one used in links.
    urls: Vec<Url>,
}

impl Server {
    pub fn check(&self) -> Checked {
        let require = |holds, setting: &str, problem: &str| require(holds, &["server", setting], problem);
        let has_tls = self.tls_cert.is_some();
        require(!has_tls || self.tls_key.is_some(), "tls_cert", "needs tls_key")?;
        require(has_tls || self.tls_key.is_none(), "tls_key", "needs tls_cert")?;
        let doors = [
            ("listen", self.listen),
            ("console", self.console),
            ("mcp", self.mcp),
            ("links", self.links),
            ("e2b", self.e2b),
        ];
        require(
            !has_tls || doors.iter().any(|(_, at)| at.is_some()),
            "tls_cert",
            "needs listen, console, mcp, links or e2b",
        )?;
        require(self.mcp.is_some() || self.mcp_url.is_none(), "mcp_url", "needs mcp")?;
        for (name, address) in doors {
            let is_exposed = address.is_some_and(|address| !address.ip().is_loopback());
            require(has_tls || !is_exposed, name, "needs tls_cert and tls_key, unless it is on loopback")?;
        }
        let sites = [
            ("console", self.console, &self.console_url),
            ("mcp", self.mcp, &self.mcp_url),
            ("links", self.links, &self.links_url),
        ];
        for (name, address, url) in sites {
            let is_nameless = address.is_some_and(|address| address.ip().is_unspecified()) && url.is_none();
            require(!is_nameless, name, &format!("needs {name}_url, to know its own name"))?;
            let is_origin = |url: &Url| is_web(url) && url.as_str() == url.origin().ascii_serialization() + "/";
            require(
                url.iter().all(is_origin),
                &format!("{name}_url"),
                "must be like https://HOST or http://HOST:PORT",
            )?;
        }
        self.check_links()
    }

    fn check_links(&self) -> Checked {
        let require = |holds, setting: &str, problem: &str| require(holds, &["server", setting], problem);
        let is_local = self.links.is_none_or(|address| address.ip().is_loopback());
        require(is_local || self.links_url.is_some(), "links", "needs links_url, to know its own name")?;
        let has_name = self.links_url.iter().all(|url| url.domain().is_some());
        require(
            has_name,
            "links_url",
            "needs a host's name and not an address, since each preview gets a name below it",
        )?;
        let (Some(links), Some(console)) = (self.links_domain(), self.console_url.as_ref().and_then(Url::domain))
        else {
            return Ok(());
        };
        // To a browser, the names below `localhost` are unrelated sites.
        let is_shared = console == links || (links != "localhost" && console.ends_with(&format!(".{links}")));
        require(!is_shared, "console_url", &format!("must not be under {links}, where links serve workspaces' pages"))
    }

    fn links_domain(&self) -> Option<&str> {
        self.links_url.as_ref().map_or(self.links.map(|_| "localhost"), Url::domain)
    }

    /// Where people reach links. `bound` is their listener's actual address.
    pub fn links_site(&self, bound: Option<SocketAddr>) -> Option<Url> {
        self.links_url.clone().or_else(|| format!("{}://localhost:{}", self.scheme(), bound?.port()).parse().ok())
    }

    /// The console gives up the name `localhost` if links have it.
    pub fn console_site(&self, bound: SocketAddr) -> Site {
        let mut site = self.site(bound, &self.console_url);
        site.urls.retain(|url| url.domain().is_none() || url.domain() != self.links_domain());
        site
    }

    fn scheme(&self) -> &str {
        if self.tls_cert.is_some() { "https" } else { "http" }
    }

    /// The origins of a listener. `bound` is its actual address, with the port that the system assigned.
    pub fn site(&self, bound: SocketAddr, url: &Option<Url>) -> Site {
        let scheme = self.scheme();
        let hosts = [bound.to_string()].into_iter();
        let hosts = hosts.chain(bound.ip().is_loopback().then(|| format!("localhost:{}", bound.port())));
        Site { urls: url.iter().cloned().chain(hosts.flat_map(|host| format!("{scheme}://{host}").parse())).collect() }
    }
}

impl Site {
    pub fn url(&self) -> Option<Url> {
        self.urls.first().cloned()
    }

    /// Whether the request's host is one of this site's. This guards against DNS rebinding.
    pub fn is_addressed_by(&self, uri: &Uri, headers: &HeaderMap) -> bool {
        let host =
            uri.authority().map(|it| it.as_str()).or_else(|| headers.get(HOST)?.to_str().ok()).unwrap_or_default();
        self.urls.iter().any(|own| format!("{}://{host}", own.scheme()).parse::<Url>().as_ref() == Ok(own))
    }

    pub fn is_own_origin(&self, origin: &HeaderValue) -> bool {
        self.urls.iter().any(|own| *origin == own.origin().ascii_serialization())
    }
}

pub(super) fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Whether the URL's host is loopback, so that traffic to it stays on this machine.
pub fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    }
}
