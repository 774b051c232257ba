//! What one sandbox may reach, and the state that its DNS server and its connections share.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use super::{
    authority::Authority,
    denials::{Attempt, Denials},
    failure::Refused,
    names::Names,
    owners::Owners,
};
use crate::{
    config::Network,
    model::{Denial, DenialReason, shorten},
    policy::{Allowlist, Host, Secret, masking::mask},
    resources::Account,
    sandbox::Socket,
};

/// How soon a connection ends once its grant has expired, or a reload has closed its host.
const RECHECK: Duration = Duration::from_secs(1);

/// What a sandbox may reach.
pub struct Policy {
    pub allowlist: Arc<Allowlist>,
    pub secrets: Arc<BTreeMap<String, Secret>>,
    pub network: Arc<Network>,
    pub max_connections: usize,
}

pub struct Gateway {
    pub policy: Box<dyn Fn() -> Policy + Send + Sync>,
    /// Changes when hosts are opened to the session, or closed.
    pub changes: watch::Receiver<()>,
    pub authority: Arc<Authority>,
    pub account: Account,
    pub names: Mutex<Names>,
    pub denials: Denials,
    pub owners: Owners,
}

/// One connection of the sandbox, with the destination that it was admitted to.
#[derive(Clone)]
pub struct Passage {
    pub gateway: Arc<Gateway>,
    pub host: Host,
    pub port: u16,
    pub client: Socket,
}

impl Gateway {
    /// This must come before the client gets its answer, while it still has its socket open.
    pub async fn deny(&self, Refused { host, port, reason }: Refused, client: Socket, attempt: Attempt) {
        let owner = self.owners.of(&self.account, client).await;
        let could_be_opened = host.parse().ok().filter(|_| reason == DenialReason::NotAllowed);
        let ask = could_be_opened.and_then(|host| (self.policy)().allowlist.request_for(&host, port));
        let masked = mask(&host);
        let ask = ask.filter(|_| masked == host);
        let host = shorten(&masked, 255).to_lowercase();
        let denial = Denial { host, port, reason, count: 0, ask, is_uncertain: owner.is_none() };
        self.denials.record(&denial, owner, attempt);
    }
}

impl Passage {
    pub async fn deny(&self, refused: Refused) {
        self.gateway.deny(refused, self.client, Attempt::ConnectionOrIpv4Lookup).await;
    }

    pub fn refused(&self, reason: DenialReason) -> Refused {
        Refused::new(&self.host, self.port, reason)
    }

    /// Checks a name that the client gives in its TLS hello or HTTP request. A host that is open only on request counts
    /// only on a connection to itself, since those are the ones that end when it is closed.
    pub fn check_claim(&self, claimed: &str, reason: DenialReason) -> Result<(), Refused> {
        let Self { gateway, host: own, port, .. } = self;
        let list = (gateway.policy)().allowlist;
        match claimed.parse::<Host>() {
            Ok(host) if list.check(&host, *port).is_ok() && (host == *own || list.always_allows(&host, *port)) => {
                Ok(())
            }
            _ => Err(Refused { host: claimed.into(), port: *port, reason }),
        }
    }

    /// Resolves once a host that was opened on request is closed again. It never does for one that `admitted_by` allows.
    pub async fn until_closed(&self, admitted_by: &Allowlist) {
        if admitted_by.always_allows(&self.host, self.port) {
            return std::future::pending().await;
        }
        let mut changes = self.gateway.changes.clone();
        while (self.gateway.policy)().allowlist.check(&self.host, self.port).is_ok() {
            if let Ok(Err(_)) = timeout(RECHECK, changes.changed()).await {
                return;
            }
        }
    }
}
