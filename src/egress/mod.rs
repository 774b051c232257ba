//! Carries a sandbox's traffic. Its namespace has only loopback, so what is not carried here goes nowhere.

mod authority;
mod connection;
mod denials;
mod dial;
mod dns;
mod http;
mod outbound;
mod proxy;
mod sniff;

use std::{collections::BTreeMap, io, sync::Arc};

pub use authority::{Authority, cryptography};
pub use denials::DenialLog;
pub use outbound::Outbound;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    config::Network,
    model::DenialReason,
    policy::{Allowlist, Host, Secret},
    sandbox::NetworkSockets,
};

/// Serves one sandbox until it is stopped or dropped.
pub struct Egress {
    gateway: Arc<Gateway>,
    task: AbortOnDropHandle<()>,
}

/// What a sandbox may reach.
pub struct Policy {
    pub allowlist: Arc<Allowlist>,
    pub secrets: Arc<BTreeMap<String, Secret>>,
    pub network: Arc<Network>,
    pub max_connections: usize,
}

/// The state that a sandbox's DNS server and connections share.
struct Gateway {
    policy: Box<dyn Fn() -> Policy + Send + Sync>,
    authority: Arc<Authority>,
    names: Mutex<dns::Names>,
    denials: denials::Denials,
}

/// A destination that the policy refuses.
struct Refused {
    host: String,
    port: u16,
    reason: DenialReason,
}

impl Egress {
    /// Asks `policy` anew for each decision.
    pub fn serve(
        sockets: NetworkSockets,
        authority: Arc<Authority>,
        policy: impl Fn() -> Policy + Send + Sync + 'static,
    ) -> io::Result<Self> {
        sockets.dns.set_nonblocking(true)?;
        sockets.listener.set_nonblocking(true)?;
        let (dns, listener) = (sockets.dns.try_into()?, sockets.listener.try_into()?);
        let gateway = Arc::new(Gateway {
            policy: Box::new(policy),
            authority,
            names: Mutex::default(),
            denials: Default::default(),
        });
        let shared = gateway.clone();
        let serving = async move {
            tokio::join!(dns::serve(&shared, dns), connection::accept(&shared, listener));
        };
        Ok(Self { gateway, task: AbortOnDropHandle::new(tokio::spawn(serving.in_current_span())) })
    }

    /// Collects what is refused from now until the log is dropped.
    pub fn log_denials(&self) -> DenialLog {
        self.gateway.denials.subscribe()
    }

    pub fn stop(&self) {
        self.task.abort();
    }
}

impl Gateway {
    /// Checks a name that a client gives inside a connection, in its TLS hello or HTTP request.
    fn check_claim(&self, claimed: &str, port: u16, reason: DenialReason) -> Result<(), Refused> {
        match claimed.parse::<Host>() {
            Ok(host) if (self.policy)().allowlist.check(&host, port).is_ok() => Ok(()),
            _ => Err(Refused { host: claimed.into(), port, reason }),
        }
    }
}

impl Refused {
    fn new(host: &Host, port: u16, reason: DenialReason) -> Self {
        Self { host: host.to_string(), port, reason }
    }
}
