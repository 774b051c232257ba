//! `sandboxd serve`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use sd_notify::{NotifyState, notify};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    cli::{
        interruption::interruption,
        locations,
        options::{DaemonFiles, Global},
    },
    sandbox,
    server::{Daemon, Place, start_logging},
    supervisor::Caller,
};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    files: DaemonFiles,
    /// The Unix socket to listen on [default: sandboxd/sandboxd.sock in /run, or in $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serve the web console here, in place of the file's server.console; `sandboxd console` then signs in
    #[arg(long, value_name = "ADDRESS:PORT")]
    console: Option<SocketAddr>,
    /// Serve download and preview links here, in place of the file's server.links
    #[arg(long, value_name = "ADDRESS:PORT")]
    links: Option<SocketAddr>,
    /// Serve programs that use E2B's SDKs here, in place of the file's server.e2b
    #[arg(long, value_name = "ADDRESS:PORT")]
    e2b: Option<SocketAddr>,
    /// In a cluster, where other nodes reach this one [default: cluster.listen, or the host's name with its port]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
}

impl Serve {
    pub async fn execute(self, global: &Global) -> Result<()> {
        start_logging(global.json, "info,sqlx=error");
        let mut interrupted = Box::pin(interruption()?);
        let mut hangups = signal(SignalKind::hangup())?;
        let (config, state_dir) = self.files.load()?;
        let socket = self.socket.map_or_else(locations::socket, Ok)?;
        let place = Place {
            state_dir,
            socket,
            console: self.console,
            links: self.links,
            e2b: self.e2b,
            advertise: self.advertise,
        };
        // A start may wait long, as a node does for its database. What it leaves half done, the next one recovers.
        let mut daemon = tokio::select! {
            started = Daemon::start(config, &place) => started?,
            () = &mut interrupted => return Ok(()),
        };
        let supervisor = daemon.supervisor.clone();
        tracing::info!(socket = %place.socket.display(), state_dir = %place.state_dir.display(), "ready");
        tell_systemd(&[NotifyState::Ready]);
        let outcome = loop {
            tokio::select! {
                () = &mut interrupted => break Ok(()),
                error = daemon.failed() => break Err(error),
                _ = hangups.recv() => reload(&daemon).await,
                // As after a crash, since all that is in memory may be another node's by now.
                () = supervisor.cluster.lease_lapsed() => return Err(sandbox::execute_again()).context("start afresh"),
            }
        };
        tell_systemd(&[NotifyState::Stopping]);
        tokio::select! {
            () = daemon.stop() => tracing::info!("stopped"),
            () = supervisor.cluster.lease_lapsed() => bail!("the database could not be reached, so the stop was not clean"),
        }
        outcome
    }
}

async fn reload(daemon: &Daemon) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        tell_systemd(&[NotifyState::Reloading, now]);
    }
    let reloaded = async { daemon.supervisor.configuration.reload(Caller::Hangup.authorize()?).await };
    if let Err(error) = reloaded.await {
        tracing::error!(error = error.message, "the configuration was not reloaded");
    }
    tell_systemd(&[NotifyState::Ready]);
}

fn tell_systemd(states: &[NotifyState]) {
    if let Err(error) = notify(states) {
        tracing::warn!(%error, "could not notify systemd");
    }
}
