//! The real binary, and a client of it.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use sandboxd::proto::{call_event::Event, sandbox_client::SandboxClient, tool_calls_client::ToolCallsClient, *};
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use crate::measure::{Started, program, scratch, shell, succeed};

const BINARY: &str = env!("CARGO_BIN_EXE_sandboxd");
const PRELOAD: &str = "preload.so";
const COMMON: &str = "concurrency = { commands_per_user = 64, sessions_per_user = 2000, sessions_per_org = 2000, \
                      sessions_per_host = 2000 }\n";
pub const ENABLED: &str = "functions.run_command = 'enabled'\n";

pub struct Daemon {
    // Dropped in this order.
    channel: Option<Channel>,
    process: Option<Started>,
    pub dir: tempfile::TempDir,
}

impl Daemon {
    pub async fn start(config: &str) -> Result<Self> {
        Self::start_in(scratch()?, config).await
    }

    /// One whose every sync takes 2 ms longer.
    pub async fn on_slow_disk(config: &str) -> Result<Self> {
        let dir = scratch()?;
        shell(
            dir.path(),
            &format!("gcc -shared -fPIC -o {PRELOAD} {}/benches/slow_sync.c", env!("CARGO_MANIFEST_DIR")),
        )?;
        Self::start_in(dir, config).await
    }

    async fn start_in(dir: tempfile::TempDir, config: &str) -> Result<Self> {
        let mut daemon = Self { channel: None, process: None, dir };
        std::fs::write(daemon.dir.path().join("config"), format!("{COMMON}{config}"))?;
        daemon.restart().await.map(|()| daemon)
    }

    pub async fn stop(&mut self) {
        let _ = self.channel.take();
        let process = self.process.take();
        let _ = tokio::task::spawn_blocking(move || drop(process)).await;
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.stop().await;
        let mut serve = program(&[BINARY, "serve", "--config", "config", "--state-dir", "state", "--socket", "socket"]);
        serve.envs(Some(self.dir.path().join(PRELOAD)).filter(|it| it.exists()).map(|it| ("LD_PRELOAD", it)));
        let process =
            self.process.insert(Started(serve.current_dir(self.dir.path()).env("SANDBOXD_LOG", "error").spawn()?));
        while tokio::net::UnixStream::connect(self.dir.path().join("socket")).await.is_err() {
            ensure!(process.0.try_wait()?.is_none(), "the daemon did not start");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        self.channel = Some(Endpoint::from_shared(self.addr())?.connect().await?);
        Ok(())
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().map_or(0, |process| process.0.id())
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone().expect("the daemon runs")
    }

    pub fn sandbox(&self) -> SandboxClient<Channel> {
        SandboxClient::new(self.channel())
    }

    pub fn calls(&self) -> ToolCallsClient<Channel> {
        ToolCallsClient::new(self.channel())
    }

    pub fn cli(&self, dir: &Path, words: &str) -> Result<()> {
        let mut command = program(&[BINARY, "--addr", &self.addr()]);
        succeed(command.args(words.split(' ')).current_dir(dir).stdout(std::process::Stdio::null()))
    }

    pub async fn open(&self, conversation: &str) -> Result<()> {
        self.sandbox()
            .open_session(OpenSessionRequest { conversation: conversation.into(), ..Default::default() })
            .await?;
        Ok(())
    }

    pub async fn delete(&self, conversation: &str) -> Result<()> {
        let request = DeleteConversationRequest { conversation: conversation.into(), ..Default::default() };
        Ok(self.sandbox().delete_conversation(request).await.map(drop)?)
    }

    pub async fn send(&self, conversation: &str, command: Command) -> Result<Streaming<CallEvent>> {
        let request = RunCommandRequest {
            session: Some(SessionRef { conversation: conversation.into(), ..Default::default() }),
            request_id: uuid::Uuid::new_v4().to_string(),
            command: Some(command),
            ..Default::default()
        };
        Ok(self.sandbox().run_command(request).await?.into_inner())
    }

    pub async fn run(&self, conversation: &str, command: Command) -> Result<()> {
        finish(self.send(conversation, command).await?).await
    }

    pub async fn run_true(&self, conversation: &str) -> Result<()> {
        self.run(conversation, argv(&["/bin/true"])).await
    }

    pub fn addr(&self) -> String {
        format!("unix:{}/socket", self.dir.path().display())
    }
}

pub fn argv(words: &[&str]) -> Command {
    Command { argv: words.iter().map(ToString::to_string).collect(), ..Default::default() }
}

pub fn line(shell: &str) -> Command {
    Command { shell: shell.into(), ..Default::default() }
}

pub async fn next(events: &mut Streaming<CallEvent>) -> Result<Event> {
    events.message().await?.and_then(|it| it.event).context("the stream ended early")
}

/// The command must exit with 0.
pub async fn finish(mut events: Streaming<CallEvent>) -> Result<()> {
    loop {
        if let Event::Call(call) = next(&mut events).await?
            && call.state() == CallState::Finished
        {
            ensure!(call.result.as_ref().and_then(|it| it.exit_code) == Some(0), "the command failed: {call:?}");
            return Ok(());
        }
    }
}
