//! `sandboxd serve`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Result;
use clap::Args;
use sd_notify::{NotifyState, notify};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Global,
    daemon::{Daemon, Place, start_logging},
    locations,
};
use crate::config::Config;

#[derive(Args)]
pub struct Serve {
    /// The configuration file [default: sandboxd/sandboxd.toml in /etc, or in ~/.config, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where workspaces and records are kept [default: /var/lib/sandboxd, or ~/.local/state/sandboxd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The Unix socket to listen on [default: sandboxd/sandboxd.sock in /run, or in $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serve the web console here, in place of the file's server.console; `sandboxd console` then signs in
    #[arg(long, value_name = "ADDRESS:PORT")]
    console: Option<SocketAddr>,
}

/// Resolves on SIGINT or SIGTERM, which from this call on no longer kill the process.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

impl Serve {
    pub async fn execute(self, global: &Global) -> Result<()> {
        start_logging(global.json, "info,sqlx=error");
        let (mut interrupted, mut hangups) = (Box::pin(interruption()?), signal(SignalKind::hangup())?);
        let state_dir = self.state_dir.map_or_else(locations::state_dir, Ok)?;
        let socket = self.socket.map_or_else(locations::socket, Ok)?;
        let config = Config::load(self.config.or_else(locations::config).as_deref())?;
        let place = Place { state_dir, socket, console: self.console };
        let mut daemon = Daemon::start(config, &place).await?;
        tracing::info!(socket = %place.socket.display(), state_dir = %place.state_dir.display(), "ready");
        tell_systemd(&[NotifyState::Ready]);
        let outcome = loop {
            tokio::select! {
                () = &mut interrupted => break Ok(()),
                error = daemon.failed() => break Err(error),
                _ = hangups.recv() => reload(&daemon).await,
            }
        };
        tell_systemd(&[NotifyState::Stopping]);
        daemon.stop().await;
        tracing::info!("stopped");
        outcome
    }
}

async fn reload(daemon: &Daemon) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        tell_systemd(&[NotifyState::Reloading, now]);
    }
    if let Err(error) = daemon.supervisor.reload("signal:HUP".into()).await {
        tracing::error!(error = error.message, "the configuration was not reloaded");
    }
    tell_systemd(&[NotifyState::Ready]);
}

fn tell_systemd(states: &[NotifyState]) {
    if let Err(error) = notify(states) {
        tracing::warn!(%error, "could not notify systemd");
    }
}
