//! A private daemon, for `run --standalone` and `doctor`.

use std::{fs::Permissions, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result};

use super::options::Global;
use crate::{
    client::Client,
    config::Config,
    server::{Daemon, Place, start_logging},
};

/// Gives `work` a daemon of its own, on a temporary state and no port, and then removes it all.
pub async fn privately<T>(mut config: Config, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    start_logging(false, "warn,sqlx=error");
    (config.server, config.database, config.storage.artifacts, config.webhooks) = Default::default();
    config.lifecycle.spare_sandboxes = 0;
    // No call comes after the one command, so a grant would be of no use.
    config.approvals.max_grant = Default::default();
    let dir = tempfile::Builder::new().prefix("sandboxd-").permissions(Permissions::from_mode(0o700)).tempdir();
    let dir = dir.context("make a temporary directory")?;
    let socket = dir.path().join("socket");
    let place = Place { state_dir: dir.path().into(), socket: socket.clone(), ..Place::default() };
    let daemon = Daemon::start(config, &place).await?;
    let global = Global { addr: Some(format!("unix:{}", socket.display())), ca: None, json: false };
    let outcome = async { work(&global.connect_as(None).await?).await }.await;
    daemon.stop().await;
    outcome
}
