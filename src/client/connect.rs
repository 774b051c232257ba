//! How a client reaches a daemon: the address and TLS.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use url::Url;

use super::{Client, Failure};
use crate::config::is_local;

impl Client {
    /// `ca` names the certificates to trust for https://, in place of the system's.
    pub async fn connect(addr: &str, ca: Option<&Path>, token: Option<&str>) -> Result<Self> {
        let connected = endpoint(addr, ca)?.connect_timeout(Duration::from_secs(10)).connect().await;
        let channel = connected.map_err(|error| Failure::no_daemon(addr, anyhow::Error::from(error).root_cause()))?;
        Self::new(channel, token)
    }
}

fn endpoint(addr: &str, ca: Option<&Path>) -> Result<Endpoint> {
    let plain = || Endpoint::from_shared(addr.to_owned());
    match Url::parse(addr) {
        _ if addr.starts_with("unix:") => Ok(plain()?),
        Ok(url) if url.scheme() == "http" => {
            ensure!(is_local(&url), "{addr} would carry the token in the clear; use https://");
            Ok(plain()?)
        }
        Ok(url) if url.scheme() == "https" => {
            let read = |ca| fs::read(ca).with_context(|| format!("read {ca:?}"));
            let tls = match ca.map(read).transpose()? {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            Ok(plain()?.tls_config(tls)?)
        }
        _ => bail!("the address {addr:?} must start with unix:, https:// or http://"),
    }
}
