//! `sandboxd shell`.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    io::AsyncReadExt,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    cli::{
        follow::{Sink, Source, exit_code, follow},
        interruption::interruption,
        options::{Conversation, Global, How},
        render::{print, report},
    },
    client::{Client, Failure, new_request_id},
    model::escape,
    proto::*,
};

/// The keys that detach from the shell: `~.` after a newline, as in ssh.
const DETACH: &[u8] = b"\r~.";

/// Matches a terminal's replies to queries about its focus, position, kind, modes, size or colours.
const ANSWER: &str = r"(?-u)\x1b(\[([IO]|\?[0-9]*u|[?>]?[0-9;]*([Rcnt]|\$y))|[\]P_][^\x07\x1b]*(\x07|\x1b\\))";

#[derive(Args)]
#[command(mut_arg("conversation", |it| it.required(false).required_unless_present("attach")))]
#[command(mut_arg("timeout", |it| it.help("Bounds the shell and all that it starts [default: the profile's longest]")))]
#[command(
    after_help = "Enter, then ~ and . detaches, and leaves the shell running. Without a terminal, stdin is piped."
)]
pub struct Shell {
    #[command(flatten)]
    whose: Conversation,
    #[command(flatten)]
    how: How,
    /// Return to a shell that is still running
    #[arg(long, value_name = "CALL", conflicts_with_all = ["Conversation", "How", "command"])]
    attach: Option<String>,
    /// What to run in place of the user's shell. One word is a shell line; more are an argv
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// Keeps our terminal in raw mode, which passes every key on, until this is dropped.
struct RawMode(Termios);

impl Shell {
    pub async fn execute(self, global: &Global) -> Result<ExitCode> {
        ensure!(!global.json, "a shell's output is not JSON; use `run --json`");
        let client = global.connect().await?;
        let interrupted = interruption()?;
        let source = match &self.attach {
            Some(id) => Source::Call(id.clone()),
            None => Source::Request(self.request(&client).await?.into()),
        };
        let latest = watch::Sender::new(ToolCall::default());
        let mut sink = Sink::default();
        let on_state = |call: &ToolCall| {
            if call.state() == CallState::Pending {
                print::waiting(call);
            }
            latest.send_replace(call.clone());
        };
        let call = tokio::select! {
            call = follow(&client, source, &mut sink, on_state) => call?,
            detached = operate(&client, latest.subscribe(), self.attach.is_some()) => {
                detached?;
                print::note(format_args!("detached; return with `sandboxd shell --attach {}`", latest.borrow().id));
                return Ok(ExitCode::SUCCESS);
            }
            () = interrupted => {
                let id = latest.borrow().id.clone();
                if !id.is_empty() {
                    client.calls().cancel_tool_call(CancelToolCallRequest { id, ..Default::default() }).await?;
                }
                return Ok((128 + libc::SIGINT as u8).into());
            }
        };
        call.result.iter().flat_map(report::remarks).for_each(|remark| print::note(escape(&remark)));
        match call.error.clone() {
            Some(error) => Err(Failure::from(error).into()),
            None => Ok(exit_code(&call, call.result.as_ref().context("that call is not a command")?).into()),
        }
    }

    async fn request(&self, client: &Client) -> Result<RunCommandRequest> {
        let session = client.open_session(self.whose.opening()).await?;
        let own_shell = [r#"exec "${BASH:-sh}""#.to_owned()];
        let mut command = self.how.command(if self.command.is_empty() { &own_shell } else { &self.command })?;
        command.timeout = command.timeout.or(session.profile.as_ref().and_then(|it| it.limits?.max_command_timeout));
        command.open_stdin = true;
        command.terminal = io::stdin().is_terminal().then(terminal_size);
        if let (Some(_), Ok(kind)) = (command.terminal, std::env::var("TERM")) {
            command.env.entry("TERM".into()).or_insert(kind);
        }
        let session = client.workspace(session).session;
        let command = Some(command);
        Ok(RunCommandRequest { session, request_id: new_request_id(), command, ..Default::default() })
    }
}

/// Passes on keys and the window's size once the call runs. Returns only if the person detaches, or on an error.
async fn operate(client: &Client, mut latest: watch::Receiver<ToolCall>, is_replayed: bool) -> Result<()> {
    let ToolCall { id, command, .. } = latest.wait_for(|call| call.state() == CallState::Running).await?.clone();
    let on_terminal = command.is_some_and(|it| it.terminal.is_some()) && io::stdin().is_terminal();
    let _raw = on_terminal.then(RawMode::enter).transpose()?;
    let outcome = tokio::select! {
        typed = send_keys(client, &id, on_terminal, is_replayed) => typed,
        resized = send_sizes(client, &id), if on_terminal => resized,
    };
    match outcome {
        // The call's own stream says how it ended.
        Err(error) if matches!(&*Failure::of(&error).reason, "COMMAND_ENDED" | "UNAVAILABLE") => {
            std::future::pending().await
        }
        other => other,
    }
}

async fn send_keys(client: &Client, id: &str, on_terminal: bool, is_replayed: bool) -> Result<()> {
    // Replayed output repeats old terminal queries. The replies to them are dropped until the first real key.
    let mut stale = (on_terminal && is_replayed).then(|| regex::bytes::Regex::new(ANSWER)).transpose()?;
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; 256 << 10];
    let mut recent = b"\r".to_vec();
    loop {
        let length = stdin.read(&mut buffer).await?;
        let mut data = buffer[..length].to_vec();
        if let Some(answer) = stale.take() {
            data = answer.replace_all(&data, b"").into();
            stale = data.is_empty().then_some(answer);
        }
        if on_terminal {
            // A `~` at the start of a line waits for the key after it.
            let was_held = recent.ends_with(&DETACH[..2]);
            recent.extend(&data);
            if recent.windows(DETACH.len()).any(|keys| keys == DETACH) {
                return Ok(());
            }
            recent.drain(..recent.len().saturating_sub(2));
            data.splice(..0, was_held.then_some(b'~'));
            data.truncate(data.len() - usize::from(recent == DETACH[..2]));
        }
        let request = WriteStdinRequest { id: id.into(), offset: None, data: data.into(), eof: length == 0 };
        match client.sandbox().write_stdin(request).await.map_err(|status| Failure::from(&status)) {
            Err(refusal) if on_terminal && refusal.reason == "CREDENTIAL_DETECTED" => {
                print::note(format_args!("not typed: {refusal}\r"))
            }
            Err(failure) => return Err(failure.into()),
            Ok(_) if length == 0 => return std::future::pending().await,
            Ok(_) => {}
        }
    }
}

async fn send_sizes(client: &Client, id: &str) -> Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        client.sandbox().resize_terminal(ResizeTerminalRequest { id: id.into(), size: Some(terminal_size()) }).await?;
        changes.recv().await;
    }
}

fn terminal_size() -> TerminalSize {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(TerminalSize { rows: 24, columns: 80 }, |it| TerminalSize {
        rows: it.ws_row.into(),
        columns: it.ws_col.into(),
    })
}

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
