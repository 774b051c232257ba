//! Connecting to a server in a sandbox, without the means to do anything else there.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use tokio::net::{TcpSocket, TcpStream};

use crate::{model::*, supervisor::sessions::LiveSandbox};

pub struct Loopback(Arc<LiveSandbox>);

/// Counts one connection toward its sandbox's limit, until it is dropped.
pub struct CountedConnection {
    _count: Arc<()>,
}

impl Loopback {
    pub(super) fn new(sandbox: Arc<LiveSandbox>) -> Self {
        Self(sandbox)
    }

    /// Tries IPv4 and then IPv6, since a server that binds `localhost` may have taken either.
    pub async fn connect(&self, port: u16, max_connections: usize) -> Result<(TcpStream, CountedConnection)> {
        let count = self.0.forwarded.clone();
        if Arc::strong_count(&count) - 1 > max_connections {
            return Err(exceeded("connections", max_connections));
        }
        let addresses: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        for (socket, address) in self.0.with_files(|files| files.sockets()).await?.into_iter().zip(addresses) {
            if let Ok(stream) = TcpSocket::from_std_stream(socket.into()).connect((address, port).into()).await {
                stream.set_nodelay(true).map_err(Error::provider)?;
                return Ok((stream, CountedConnection { _count: count }));
            }
        }
        Err(Reason::PortClosed.because(format_args!("nothing listens on port {port} in the sandbox")))
    }
}
