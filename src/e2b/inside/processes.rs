//! The service `process.Process`. A process is a command's unfinished call, pending or not.

use axum::body::Body;
use base64::prelude::*;
use futures::stream::iter;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{Sandbox, command::Process, events::pid_of};
use crate::{
    e2b::{
        body::{Intake, reader, stream_response},
        control::environment_of,
        problem::{Answer, Kind, not_offered},
    },
    proto::*,
};

const MAX_LISTED_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    process: Process,
    pty: Option<Terminal>,
    #[serde(default)]
    stdin: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Terminal {
    size: Size,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Size {
    rows: u32,
    cols: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selector {
    pid: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OfProcess {
    process: Selector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Input,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum InputEvent {
    Start(OfProcess),
    Data { input: Input },
    Keepalive(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    signal: Signal,
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = 15,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Terminal,
}

impl Sandbox {
    /// The request's timeout covers the wait for approval too. What the command leaves running gets the profile's longest.
    pub(super) async fn start(self, Start { process, pty, stdin }: Start) -> Answer {
        let as_root = !self.is_own_user(self.user.as_deref());
        if as_root && self.user.as_deref() != Some("root") {
            return Err(not_offered(format_args!("commands as anyone but {:?} and \"root\"", self.own_user())));
        }
        let command = Command {
            timeout: self.session.profile.as_ref().and_then(|profile| profile.limits?.max_command_timeout),
            open_stdin: stdin,
            terminal: pty.map(Into::into),
            as_root,
            ..process.into_command(environment_of(&self.session))
        };
        let session = Some(self.session.reference(self.time_left()));
        let request = RunCommandRequest { session, command: Some(command), ..Default::default() };
        let events = self.client.sandbox().run_command(request).await?.into_inner();
        Ok(stream_response(self.process_events(events)))
    }

    pub(super) async fn reconnect(self, asked: OfProcess) -> Answer {
        let request =
            WatchToolCallRequest { id: self.find(asked.process).await?.id, from_now: true, ..Default::default() };
        let events = self.client.calls().watch_tool_call(request).await?.into_inner();
        Ok(stream_response(self.process_events(events)))
    }

    pub(super) async fn list_processes(&self) -> Answer<Value> {
        let describe = |call: ToolCall| json!({ "pid": pid_of(&call), "config": call.command.map(Process::of) });
        Ok(json!({ "processes": self.commands(|_| true).await?.into_iter().rev().map(describe).collect::<Value>() }))
    }

    pub(super) async fn send_input(&self, SendInput { process, input }: SendInput) -> Answer<Value> {
        self.write(&self.find(process).await?, input).await.map(|()| json!({}))
    }

    pub(super) async fn stream_input(self, mut intake: Intake, body: Body) -> Answer {
        let mut events = reader(body);
        let Some(InputEvent::Start(OfProcess { process })) = intake.next(&mut events).await? else {
            return Err(Kind::Invalid.because("a stream of input starts by naming its process"));
        };
        let call = self.find(process).await?;
        while let Some(event) = intake.next(&mut events).await? {
            match event {
                InputEvent::Data { input } => self.write(&call, input).await?,
                InputEvent::Keepalive(_) => {}
                InputEvent::Start(_) => return Err(Kind::Invalid.because("a stream of input is for one process")),
            }
        }
        Ok(stream_response(iter([Ok(json!({}))])))
    }

    pub(super) async fn close_stdin(&self, asked: OfProcess) -> Answer<Value> {
        let request = WriteStdinRequest { id: self.find(asked.process).await?.id, eof: true, ..Default::default() };
        Ok(self.client.sandbox().write_stdin(request).await.map(|_| json!({}))?)
    }

    /// Either signal ends a command that has not started.
    pub(super) async fn send_signal(&self, SendSignal { process, signal }: SendSignal) -> Answer<Value> {
        let call = self.find(process).await?;
        if call.state() == CallState::Running {
            self.client.sandbox().signal_command(SignalCommandRequest { id: call.id, signal: signal as u32 }).await?;
        } else {
            self.client.calls().cancel_tool_call(CancelToolCallRequest { id: call.id, ..Default::default() }).await?;
        }
        Ok(json!({}))
    }

    pub(super) async fn resize(&self, Update { process, pty }: Update) -> Answer<Value> {
        let request = ResizeTerminalRequest { id: self.find(process).await?.id, size: Some(pty.into()) };
        Ok(self.client.sandbox().resize_terminal(request).await.map(|_| json!({}))?)
    }

    async fn write(&self, call: &ToolCall, input: Input) -> Answer<()> {
        let (Input::Stdin(data) | Input::Pty(data)) = input;
        let data = BASE64_STANDARD.decode(data).map_err(|_| Kind::Invalid.because("the input is not base64"))?.into();
        let request = WriteStdinRequest { id: call.id.clone(), data, ..Default::default() };
        Ok(self.client.sandbox().write_stdin(request).await.map(drop)?)
    }

    async fn find(&self, Selector { pid }: Selector) -> Answer<ToolCall> {
        let found = self.commands(|call| pid_of(call) == pid).await?.pop();
        found.ok_or_else(|| Kind::NotFound.because(format_args!("no process has the pid {pid}")))
    }

    /// The unfinished commands that are `wanted`, newest first.
    async fn commands(&self, wanted: impl Fn(&ToolCall) -> bool) -> Answer<Vec<ToolCall>> {
        let conversation = self.session.conversation.clone();
        let mut request = ListToolCallsRequest { conversation, unfinished: true, ..Default::default() };
        let mut calls = Vec::new();
        loop {
            let page = self.client.calls().list_tool_calls(request.clone()).await?.into_inner();
            calls.extend(page.calls.into_iter().filter(|call| call.command.is_some() && wanted(call)));
            if calls.iter().map(prost::Message::encoded_len).sum::<usize>() > MAX_LISTED_BYTES {
                return Err(Kind::Busy.because("the unfinished commands are too large to list"));
            } else if page.next_page_token.is_empty() {
                return Ok(calls);
            }
            request.page_token = page.next_page_token;
        }
    }
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}
