//! Resolves an allowed host, checks the answer, and dials that same address.

use std::{
    io,
    net::{IpAddr, ToSocketAddrs},
    time::Duration,
};

use tokio::{net::TcpStream, task::spawn_blocking, time::timeout};

use super::{Policy, Refused, connection::Failure};
use crate::policy::Host;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ATTEMPTS: usize = 8;

pub async fn dial(policy: &Policy, host: &Host, port: u16) -> Result<TcpStream, Failure> {
    let fixed = match host {
        Host::Address(address) => Ok(*address),
        Host::Name(name) => policy.hosts.get(name).copied().ok_or_else(|| name.clone()),
    };
    let look_up = move || -> io::Result<_> {
        let addresses = match fixed {
            Ok(address) => vec![address],
            Err(name) => (name.as_str(), port).to_socket_addrs()?.map(|found| found.ip()).collect(),
        };
        Ok((addresses, own_addresses()?))
    };
    let (addresses, own) = spawn_blocking(look_up).await.map_err(io::Error::other)??;

    let (mut refusal, mut failure) = (None, None);
    for address in addresses.into_iter().take(MAX_ATTEMPTS) {
        if let Err(reason) = policy.allowlist.check_address(address, port, &own) {
            refusal = Some(Refused::new(host, port, reason).into());
            continue;
        }
        match timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port)))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = Some(error.into()),
        }
    }
    Err(failure.or(refusal).unwrap_or_else(|| io::Error::other("the name has no address").into()))
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    });
    Ok(addresses.collect())
}
