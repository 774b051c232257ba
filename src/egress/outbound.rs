//! The client for the daemon's own requests, to addresses that an operator has configured.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, redirect};

use crate::config::Network;

/// A cached HTTP client. It is built on first use and after a reload, since loading the system's CAs is slow.
#[derive(Default)]
pub struct Outbound(Mutex<Option<(Arc<Network>, Client)>>);

impl Outbound {
    /// The HTTP client for these settings. It follows no redirect and retries no request.
    pub fn client(&self, network: &Arc<Network>) -> Result<Client> {
        let mut latest = self.0.lock();
        if let Some((_, client)) = latest.as_ref().filter(|(known, _)| Arc::ptr_eq(known, network)) {
            return Ok(client.clone());
        }
        let client = Client::builder()
            .tls_certs_merge(network.authorities.iter().flat_map(|der| Certificate::from_der(der)))
            .redirect(redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(Duration::from_secs(10))
            .user_agent(concat!("sandboxd/", env!("CARGO_PKG_VERSION")))
            .build()
            .context("make an HTTP client")?;
        Ok(latest.insert((network.clone(), client)).1.clone())
    }
}
