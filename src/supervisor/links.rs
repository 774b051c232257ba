//! A session's links to other servers. No two sessions share one, so no state passes between them that way.

use std::{collections::HashMap, ops::Deref, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Supervisor,
    environment::exec_for,
    session::{Live, Session},
};
use crate::{
    config::Connection,
    mcp_client::{Server, failure, within},
    model::*,
    policy::masking::mask,
    sandbox::{Input, Process},
};

/// Of a command's stderr, to say why it failed.
const LAST_WORDS: usize = 400;

/// By the connection's name. A place is locked while its link is being made.
#[derive(Default)]
pub struct Links(Mutex<HashMap<String, Place>>);

type Place = Arc<tokio::sync::Mutex<Option<Arc<Link>>>>;

pub struct Link {
    server: Server,
    /// Ends the server's processes, if it is a command.
    _processes: Option<DropGuard>,
}

impl Links {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// The next call makes a new one. Those that use this one keep it.
    pub fn forget(&self, name: &str) {
        self.0.lock().remove(name);
    }
}

impl Deref for Link {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Supervisor {
    /// A link that works, with the tools that its server has now.
    pub(super) async fn link(&self, session: &Arc<Session>, name: &str) -> Result<(Arc<Link>, Vec<ToolDefinition>)> {
        let settings = &self.connection(name)?;
        // Outside the time limit, since a sandbox must not be left half started.
        let live = match settings.command() {
            Some(_) => Some(self.resume(session).await?),
            None => None,
        };
        let place = session.links.0.lock().entry(name.into()).or_default().clone();
        let linked = within(name, settings, async {
            let mut place = place.lock().await;
            // Listing is safe to repeat, on a new link if the server has forgotten the old one.
            if let Some(link) = place.take().filter(|link| link.settings == *settings && !link.is_closed())
                && let Ok(tools) = link.tools().await
            {
                return Ok((place.insert(link).clone(), tools));
            }
            let link = Arc::new(self.connect(name, settings, session, live.as_deref()).await?);
            let tools = link.tools().await?;
            Ok((place.insert(link).clone(), tools))
        });
        let (link, tools) = linked.await?;
        self.note_definitions(&session.key.org, settings, &tools).await?;
        Ok((link, tools))
    }

    pub(super) fn connection(&self, name: &str) -> Result<Connection> {
        let unknown = || Reason::NotFound.because(format_args!("there is no connection {name:?}"));
        self.config().connection(name).cloned().ok_or_else(unknown)
    }

    /// `live` is for a connection that is a command.
    pub(super) async fn connect(
        &self,
        name: &str,
        settings: &Connection,
        session: &Session,
        live: Option<&Live>,
    ) -> Result<Link> {
        let (command, live) = match (&settings.url, settings.command().zip(live)) {
            (Some(url), _) => {
                let client = self.outbound.client(&self.config().network)?;
                return Ok(Link { server: Server::at_url(name, settings, url, client).await?, _processes: None });
            }
            (None, both) => both.ok_or_else(|| Error::provider("the connection has no sandbox"))?,
        };
        let record = session.record();
        self.store.audit(record.change(DAEMON, "connection.started").with("connection", name)).await?;
        let exec = exec_for(live, &self.profile(&record)?, &command);
        // Until the server has started, nobody could tell that a process is on its way.
        let workspace = session.workspace.lock().await;
        let Process { group, stdin, stdout, mut stderr, mut status } =
            live.sandbox.spawn(live.sandbox.prepare_spawn()?, &exec, Input::Pipe)?;

        let (ended, words): (CancellationToken, Arc<Mutex<Vec<u8>>>) = (live.stopped.child_token(), Arc::default());
        let (processes, heard) = (ended.clone().drop_guard(), words.clone());
        let listening = ended.clone().run_until_cancelled_owned(async move {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
                let words = &mut *heard.lock();
                words.extend(&buffer[..length]);
                words.drain(..words.len().saturating_sub(buffer.len()));
            }
        });
        let listening = tokio::spawn(listening);
        self.tasks.spawn(async move {
            ended.cancelled().await;
            group.end(Duration::ZERO).await;
        });

        status.started(&exec).await.map_err(|error| failure(name, settings, error))?;
        drop(workspace);
        let stdin = stdin.ok_or_else(|| Error::provider("the server has no stdin"))?;
        match Server::on_pipes(name, settings, stdout, stdin).await {
            Ok(server) => Ok(Link { server, _processes: Some(processes) }),
            Err(error) => {
                let _ = tokio::time::timeout(Duration::from_millis(200), listening).await;
                let said = mask(String::from_utf8_lossy(&words.lock()).trim()).into_owned();
                let said = &said[said.ceil_char_boundary(said.len().saturating_sub(LAST_WORDS))..];
                Err(Error { message: format!("{error}; its stderr ends: {said:?}"), ..error })
            }
        }
    }
}
