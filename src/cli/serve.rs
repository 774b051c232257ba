//! `sandboxd serve`.

use std::{
    fs::{self, Permissions},
    io::IsTerminal,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use super::{Global, locations};
use crate::{api, config::Config, sandbox, supervisor::Supervisor};

/// For clients to read their last messages, once every call has ended.
const FAREWELL: Duration = Duration::from_secs(2);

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
}

/// A supervisor with its front doors open.
pub struct Daemon {
    supervisor: Arc<Supervisor>,
    socket: PathBuf,
    closing: CancellationToken,
    servers: JoinSet<Result<(), tonic::transport::Error>>,
}

/// What a daemon needs of its process, before that has threads.
pub fn prepare_process() -> Result<()> {
    sandbox::ensure_delegated();
    rustix::process::umask(0o022.into());
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

pub fn start_logging(json: bool, default_level: &str) {
    let filter = EnvFilter::try_from_env("SANDBOXD_LOG").unwrap_or_else(|_| default_level.into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    // A log that cannot be written is no reason to stop.
    let logger = logger.log_internal_errors(false);
    match json {
        true => logger.json().flatten_event(true).with_span_list(false).init(),
        false => logger.with_ansi(std::io::stderr().is_terminal()).init(),
    }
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
        let interrupted = interruption()?;
        let state_dir = self.state_dir.map_or_else(locations::state_dir, Ok)?;
        let socket = self.socket.map_or_else(locations::socket, Ok)?;
        let mut daemon =
            Daemon::start(Config::load(self.config.or_else(locations::config).as_deref())?, &state_dir, &socket)
                .await?;
        tracing::info!(socket = %socket.display(), state_dir = %state_dir.display(), "ready");

        let outcome = tokio::select! {
            () = interrupted => Ok(()),
            Some(ended) = daemon.servers.join_next() => ended?.context("the server failed"),
        };
        daemon.stop().await;
        tracing::info!("stopped");
        outcome
    }
}

impl Daemon {
    pub async fn start(config: Config, state_dir: &Path, socket: &Path) -> Result<Self> {
        let supervisor = Supervisor::start(config, state_dir).await?;
        let mut daemon =
            Self { supervisor, socket: PathBuf::new(), closing: CancellationToken::new(), servers: JoinSet::new() };
        match daemon.listen(socket).await {
            Ok(()) => Ok(daemon),
            Err(error) => {
                daemon.stop().await;
                Err(error)
            }
        }
    }

    pub async fn stop(mut self) {
        let _ = fs::remove_file(&self.socket);
        self.closing.cancel();
        self.supervisor.stop().await;
        let _ = tokio::time::timeout(FAREWELL, async { while self.servers.join_next().await.is_some() {} }).await;
    }

    async fn listen(&mut self, socket: &Path) -> Result<()> {
        let routes = api::routes(self.supervisor.clone()).await?;
        let listener = bind(socket).await.with_context(|| format!("listen on {}", socket.display()))?;
        self.socket = socket.to_owned();
        let (connections, closing) = (UnixListenerStream::new(listener), self.closing.clone().cancelled_owned());
        let mut server = tonic::transport::Server::builder().max_concurrent_streams(1024);
        self.servers.spawn(server.add_routes(routes).serve_with_incoming_shutdown(connections, closing));
        Ok(())
    }
}

/// Replaces the socket of a daemon that has died, and nothing else.
async fn bind(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        ensure!(UnixStream::connect(path).await.is_err(), "another daemon is listening there");
        fs::remove_file(path)?;
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}
