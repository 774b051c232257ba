//! What one sandbox may reach, and the state that its DNS server and its connections share.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::{authority::Authority, denials::Denials, failure::Refused, names::Names};
use crate::{
    config::Network,
    model::DenialReason,
    policy::{Allowlist, Host, Secret},
    resources::Account,
};

/// What a sandbox may reach.
pub struct Policy {
    pub allowlist: Arc<Allowlist>,
    pub secrets: Arc<BTreeMap<String, Secret>>,
    pub network: Arc<Network>,
    pub max_connections: usize,
}

pub struct Gateway {
    pub policy: Box<dyn Fn() -> Policy + Send + Sync>,
    pub authority: Arc<Authority>,
    pub account: Account,
    pub names: Mutex<Names>,
    pub denials: Denials,
}

impl Gateway {
    /// Checks a name that a client gives inside a connection, in its TLS hello or HTTP request.
    pub fn check_claim(&self, claimed: &str, port: u16, reason: DenialReason) -> Result<(), Refused> {
        match claimed.parse::<Host>() {
            Ok(host) if (self.policy)().allowlist.check(&host, port).is_ok() => Ok(()),
            _ => Err(Refused { host: claimed.into(), port, reason }),
        }
    }
}
