//! Making a new link: to a server at a URL, or to one that is started as a command in the session's sandbox.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{io::AsyncReadExt, net::unix::pipe::Receiver, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use super::Connections;
use crate::{
    config::Connection,
    mcp_client::{Greeting, Server, failure},
    model::*,
    policy::masking::mask,
    sandbox::{Input, Process},
    supervisor::sessions::{LiveSandbox, ServerLink, Session, workspace::LockedWorkspace},
};

/// How much of a server's stderr is kept, and how much of that an error quotes.
const STDERR_KEPT: usize = 4096;
const STDERR_QUOTED: usize = 400;

/// The end of what a server has written to stderr, which may say why it failed.
struct StderrTail {
    bytes: Arc<Mutex<Vec<u8>>>,
    reading: JoinHandle<Option<()>>,
}

impl Connections {
    /// `sandbox` is for a connection that is a command.
    pub(super) async fn connect(
        &self,
        name: &str,
        settings: &Connection,
        session: &Arc<Session>,
        sandbox: Option<&LiveSandbox>,
    ) -> Result<ServerLink> {
        if let Some(url) = &settings.url {
            let client = self.shared.outbound.client(&self.shared.config().network)?;
            return Ok(ServerLink::new(Server::at_url(name, settings, url, client).await?, None));
        }
        let live = sandbox.ok_or_else(|| Error::provider("the connection has no sandbox"))?;
        // The server starts with no approval, so an agent must have no way to edit its code.
        if live.layout.exposes_image() {
            let why = "does not start in a profile that takes its image's user or working_dir, where files of the image can be edited";
            return Err(Reason::FunctionDisabled.because(format_args!("the connection {name} {why}")));
        }
        // A server that dies at the newest greeting is started again, and from then on gets the older one at once.
        let key = (session.key.org.clone(), name.to_owned());
        if !self.legacy.lock().contains(&key)
            && let Ok(link) = self.start(name, settings, session, live, Greeting::Newest).await?
        {
            return Ok(link);
        }
        let link = self.start(name, settings, session, live, Greeting::Initialize).await?;
        match &link {
            Ok(_) => self.legacy.lock().insert(key),
            Err(_) => self.legacy.lock().remove(&key),
        };
        link
    }

    /// The outer error is that the server did not start, and the inner that it did not answer the greeting.
    async fn start(
        &self,
        name: &str,
        settings: &Connection,
        session: &Arc<Session>,
        live: &LiveSandbox,
        greeting: Greeting,
    ) -> Result<Result<ServerLink>> {
        let command = settings.command().ok_or_else(|| Error::provider("the connection has no command"))?;
        let record = session.record();
        self.shared.store.audit(record.change(DAEMON, "connection.started").with("connection", name)).await?;
        let exec = live.exec_for(&self.shared.profile(&record)?, &command);

        // Until the server has started, a review could not tell that a process is on its way.
        let workspace = LockedWorkspace::acquire(&self.shared, session).await;
        let ended = live.stopped.child_token();
        let out_of_room = ended.clone();
        let allowance = live.allow_writes(0, move |_| out_of_room.cancel())?;
        let Process { group, stdin, stdout, stderr, mut status } =
            live.sandbox.spawn(live.sandbox.prepare_spawn(exec.as_root)?, &exec, Input::Pipe)?;
        group.close_files();
        let processes = ended.clone().drop_guard();
        let stderr = StderrTail::follow(stderr, ended.clone());
        self.shared.tasks.spawn(async move {
            ended.cancelled().await;
            group.end(Duration::ZERO).await;
            drop(allowance);
        });
        status.started(&exec).await.map_err(|error| failure(name, settings, error))?;
        drop(workspace);

        let stdin = stdin.ok_or_else(|| Error::provider("the server has no stdin"))?;
        Ok(match Server::on_pipes(name, settings, greeting, stdout, stdin).await {
            Ok(server) => Ok(ServerLink::new(server, Some(processes))),
            Err(error) => {
                let tail = stderr.quote().await;
                Err(Error { message: format!("{error}; its stderr ends: {tail:?}"), ..error })
            }
        })
    }
}

impl StderrTail {
    fn follow(mut stderr: Receiver, ended: CancellationToken) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let tail = bytes.clone();
        let read = async move {
            let mut buffer = [0; STDERR_KEPT];
            while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
                let tail = &mut *tail.lock();
                tail.extend(&buffer[..length]);
                tail.drain(..tail.len().saturating_sub(STDERR_KEPT));
            }
        };
        Self { bytes, reading: tokio::spawn(ended.run_until_cancelled_owned(read)) }
    }

    /// Waits a moment for the rest, and masks any credential.
    async fn quote(self) -> String {
        let _ = tokio::time::timeout(Duration::from_millis(200), self.reading).await;
        let text = mask(String::from_utf8_lossy(&self.bytes.lock()).trim()).into_owned();
        text[text.ceil_char_boundary(text.len().saturating_sub(STDERR_QUOTED))..].to_owned()
    }
}
