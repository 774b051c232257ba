//! Resolves an allowed host, checks the answer, and dials that same address.

use std::{
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    time::Duration,
};

use tokio::{net::TcpStream, time::timeout};

use super::{
    failure::{Failure, Refused},
    gateway::Policy,
    http::Rewrite,
    proxy,
};
use crate::{
    config::Proxy,
    policy::Host,
    resources::{Account, Work},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit of a DNS lookup when a proxy is used. It is short, since there may be no DNS at all.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ATTEMPTS: usize = 8;

/// Connects to an allowed host. If a `Rewrite` is returned, the stream leads to a proxy that takes only HTTP requests.
pub async fn dial(
    account: &Account,
    policy: &Policy,
    host: &Host,
    port: u16,
) -> Result<(TcpStream, Option<Rewrite>), Failure> {
    let own = account.run(Work::Short, own_addresses).await.map_err(io::Error::other)??;
    let guard =
        |address| policy.allowlist.check_address(address, port, &own).map_err(|why| Refused::new(host, port, why));
    let fixed = match host {
        Host::Address(address) => Some(*address),
        Host::Name(name) => policy.network.hosts.get(name).copied(),
    };
    let look_up = async {
        let addresses = match fixed {
            Some(address) => vec![address],
            None => resolve(account, (host.to_string(), port)).await?.iter().map(SocketAddr::ip).collect(),
        };
        io::Result::Ok(addresses)
    };
    let applies = |proxy: &&Proxy| !proxy.bypass.iter().any(|rule| rule.closes(host, port));
    if let Some(proxy) = policy.network.proxy.as_ref().filter(applies) {
        // The proxy chooses among a name's addresses, so every one that is known here must pass.
        let known = timeout(PROXIED_LOOKUP_TIMEOUT, look_up).await.ok().and_then(Result::ok);
        known.into_iter().flatten().try_for_each(guard)?;
        let target =
            fixed.map_or_else(|| format!("{host}:{port}"), |address| SocketAddr::from((address, port)).to_string());
        return Ok(through(account, proxy, target, port).await?);
    }
    let mut refusal = None;
    let mut failure = None;
    for address in look_up.await?.into_iter().take(MAX_ATTEMPTS) {
        match guard(address) {
            Err(refused) => refusal = Some(refused.into()),
            Ok(()) => match connect(&[(address, port).into()]).await {
                Ok(stream) => return Ok((stream, None)),
                Err(error) => failure = Some(error.into()),
            },
        }
    }
    Err(failure.or(refusal).unwrap_or_else(|| io::Error::other("the name has no address").into()))
}

async fn through(
    account: &Account,
    proxy: &Proxy,
    target: String,
    port: u16,
) -> io::Result<(TcpStream, Option<Rewrite>)> {
    let addresses = timeout(CONNECT_TIMEOUT, resolve(account, proxy.address.clone())).await??;
    let mut stream = connect(&addresses).await?;
    if port == proxy::PLAIN_HTTP {
        return Ok((stream, Some(Rewrite::ForProxy { target, authorization: proxy::authorization(proxy) })));
    }
    timeout(CONNECT_TIMEOUT, proxy::tunnel(&mut stream, proxy, &target)).await??;
    Ok((stream, None))
}

/// Asks the host's resolver, which holds a thread for as long as a name's servers keep it waiting.
async fn resolve(account: &Account, name: impl ToSocketAddrs + Send + 'static) -> io::Result<Vec<SocketAddr>> {
    let look_up = move || name.to_socket_addrs().map(Iterator::collect);
    account.run(Work::Lookup, look_up).await.map_err(io::Error::other)?
}

async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    timeout(CONNECT_TIMEOUT, TcpStream::connect(addresses)).await?
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    });
    Ok(addresses.collect())
}
