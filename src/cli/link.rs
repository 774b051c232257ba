//! How a client reaches a daemon: the address, TLS and the token.

use std::{env, fs, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use url::Url;

use super::{Global, locations};
use crate::{
    client::{Client, Failure},
    config::is_local,
};

/// Tokens come from the environment alone, since other users can read a command line.
pub fn token(variable: &str) -> Option<String> {
    env::var(variable).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub async fn open(global: &Global, token: Option<String>) -> Result<Client> {
    let addr = global.addr.clone().unwrap_or_else(locations::default_addr);
    let connected = endpoint(&addr, global)?.connect_timeout(Duration::from_secs(10)).connect().await;
    let channel = connected.map_err(|error| Failure::no_daemon(&addr, anyhow::Error::from(error).root_cause()))?;
    Client::new(channel, token.as_deref())
}

fn endpoint(addr: &str, global: &Global) -> Result<Endpoint> {
    let plain = || Endpoint::from_shared(addr.to_owned());
    match Url::parse(addr) {
        _ if addr.starts_with("unix:") => Ok(plain()?),
        Ok(url) if url.scheme() == "http" => {
            ensure!(is_local(&url), "{addr} would carry the token in the clear; use https://");
            Ok(plain()?)
        }
        Ok(url) if url.scheme() == "https" => {
            let read = |ca| fs::read(ca).with_context(|| format!("read {ca:?}"));
            let tls = match global.ca.as_ref().map(read).transpose()? {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            Ok(plain()?.tls_config(tls)?)
        }
        _ => bail!("the address {addr:?} must start with unix:, https:// or http://"),
    }
}
