//! Relays a sandbox's traffic. Its network namespace has only loopback, so this is its only way out.

mod admission;
mod authority;
mod connection;
mod denials;
mod dial;
mod dns;
mod failure;
mod gateway;
mod handshake;
mod http;
mod names;
mod outbound;
mod owners;
mod proxy;
mod resolver;
mod sniff;
mod syn;

use std::{io, sync::Arc};

pub use authority::{Authority, cryptography};
pub use denials::DenialLog;
use gateway::Gateway;
pub use gateway::Policy;
use handshake::Handshakes;
pub use outbound::Outbound;
use owners::Owners;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    resources::Account,
    sandbox::{GroupId, NetworkSockets, SocketOwners},
};

/// Serves one sandbox until it is stopped or dropped.
pub struct Egress {
    gateway: Arc<Gateway>,
    task: AbortOnDropHandle<()>,
}

impl Egress {
    /// Starts the DNS server and the TCP relay. `policy` is called again for each decision, and for open connections when
    /// `changes` changes.
    pub fn serve(
        sockets: NetworkSockets,
        owners: SocketOwners,
        authority: Arc<Authority>,
        account: Account,
        policy: impl Fn() -> Policy + Send + Sync + 'static,
        changes: watch::Receiver<()>,
    ) -> io::Result<Self> {
        sockets.dns.set_nonblocking(true)?;
        sockets.dns_listener.set_nonblocking(true)?;
        sockets.listener.set_nonblocking(true)?;
        let dns = sockets.dns.try_into()?;
        let dns_listener = sockets.dns_listener.try_into()?;
        let listener = sockets.listener.try_into()?;
        let handshakes = sockets.hold.map(Handshakes::new).transpose()?.map(Arc::new);
        let gateway = Arc::new(Gateway {
            policy: Box::new(policy),
            changes,
            authority,
            account,
            names: Mutex::default(),
            denials: Default::default(),
            owners: Owners::new(owners),
        });
        let shared = gateway.clone();
        let serving = async move {
            tokio::join!(dns::serve(&shared, dns, dns_listener), admission::serve(&shared, listener, handshakes));
        };
        Ok(Self { gateway, task: AbortOnDropHandle::new(tokio::spawn(serving.in_current_span())) })
    }

    /// Collects what is refused to one command, until the log is dropped.
    pub fn log_denials(&self, group: GroupId) -> DenialLog {
        self.gateway.denials.subscribe(group)
    }

    pub fn stop(&self) {
        self.task.abort();
    }
}
