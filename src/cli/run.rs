//! `sandboxd run`.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::Value;

use super::{
    Global,
    calls::Sink,
    client::{Client, Conversation, Workspace, new_request_id},
    daemon,
    download::Fetch,
    failure::{Failure, TIMED_OUT},
    json, print, report, review, serve,
    upload::Stage,
};
use crate::{
    config::Config,
    model::{Digest, escape},
    proto::{call_event::Event, *},
};

/// How long a daemon that has gone is waited for, once it has the call.
const RECONNECT_FOR: Duration = Duration::from_secs(30);
const MAX_STDIN: u64 = 3 << 20;

#[derive(Args)]
#[command(mut_arg("conversation", |it| it.required(false).required_unless_present("standalone")))]
pub struct Run {
    #[command(flatten)]
    whose: Conversation,
    /// Copy a file or folder in first
    #[arg(long, value_name = "SRC[:DEST]", value_parser = |text: &str| text.parse::<Stage>().map_err(|it| format!("{it:#}")))]
    stage: Vec<Stage>,
    /// Copy a file or folder out afterwards
    #[arg(long, value_name = "PATH[:DEST]")]
    fetch: Vec<Fetch>,
    /// Bounds the command and all that it starts [default: the profile's]
    #[arg(long, value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// The directory to run in [default: /workspace]
    #[arg(long)]
    cwd: Option<String>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A local file to give as stdin, up to 3 MiB; - is our own stdin
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Why, for the approver
    #[arg(long)]
    reason: Option<String>,
    /// Makes repeating this safe: the command runs once
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Use a private daemon for this one command, ask at this terminal, then tear everything down
    #[arg(long)]
    pub standalone: bool,
    /// With --standalone: approve without asking
    #[arg(long, short, requires = "standalone")]
    yes: bool,
    /// With --standalone: the configuration file
    #[arg(long, value_name = "FILE", requires = "standalone")]
    config: Option<PathBuf>,
    /// One word is a shell line; more are an argv
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Run {
    pub async fn execute(self, global: &Global) -> Result<ExitCode> {
        let interrupted = serve::interruption()?;
        if !self.standalone {
            return self.run_on(&Client::connect(global).await?, global.json, interrupted).await;
        }
        daemon::privately(Config::load(self.config.as_deref())?, async |client| {
            tokio::select! {
                outcome = self.run_on(client, global.json, interrupted) => outcome,
                Err(error) = self.decide(client) => Err(error),
            }
        })
        .await
    }

    /// Plays the approver for a private daemon.
    async fn decide(&self, client: &Client) -> Result<()> {
        let mut pending = review::watch(client, None).await?;
        while let Some(call) = review::next_pending(client, &mut pending).await? {
            if self.yes {
                review::show(client, &call).await?;
                review::approve(client, &call).await?;
            } else {
                review::ask(client, &call, false).await?;
            }
        }
        Ok(())
    }

    async fn run_on(&self, client: &Client, as_json: bool, interrupted: impl Future<Output = ()>) -> Result<ExitCode> {
        let mut id = None;
        tokio::select! {
            outcome = self.stage_run_fetch(client, as_json, &mut id) => return outcome,
            () = interrupted => {}
        }
        if let Some(id) = id {
            client.calls().cancel_tool_call(CancelToolCallRequest { id }).await?;
        }
        Ok((128 + libc::SIGINT as u8).into())
    }

    async fn stage_run_fetch(&self, client: &Client, as_json: bool, id: &mut Option<String>) -> Result<ExitCode> {
        let workspace = client.open(&self.whose).await?;
        let request = self.request(&workspace)?;
        if !self.stage.is_empty() {
            // Derived, so that repeating the whole line stages once too.
            let request_id = format!("stage-{}", Digest::of(request.request_id.as_bytes()));
            workspace.stage(self.stage.clone(), request_id).await?;
        }
        let mut sink = Sink { collect: as_json, ..Sink::default() };
        let call = self.follow(client, request, &mut sink, id).await?;

        let mut failure = call.error.clone().map(Failure::from);
        let Some(result) = &call.result else { bail!(failure.context("the call has no result")?) };
        let mut code = failure.as_ref().map_or_else(|| exit_code(&call, result), Failure::exit_code);
        for fetch in self.fetch.iter().filter(|_| call.error.is_none()) {
            match workspace.fetch(fetch).await {
                Ok(_) if as_json => {}
                Ok(_) => print::note(format_args!("fetched {}", escape(&fetch.path))),
                Err(error) => {
                    // If the command failed too, that is the news.
                    let missed = failure.insert(Failure::of(&error));
                    code = if code == 0 { missed.exit_code() } else { code };
                }
            }
        }
        if as_json {
            print::json(&summary(&call, result, &sink, failure.as_ref()))?;
        } else {
            report::remarks(result).iter().for_each(|remark| print::note(escape(remark)));
            failure.inspect(Failure::print);
        }
        Ok(code.into())
    }

    fn request(&self, workspace: &Workspace) -> Result<RunCommandRequest> {
        let (shell, argv) = match self.command.as_slice() {
            [line] => (line.clone(), Vec::new()),
            argv => (String::new(), argv.to_vec()),
        };
        let command = Command {
            shell,
            argv,
            cwd: self.cwd.clone().unwrap_or_default(),
            env: self.env.iter().cloned().collect(),
            timeout: self.timeout.map(TryInto::try_into).transpose()?,
            reason: self.reason.clone().unwrap_or_default(),
            ..Default::default()
        };
        Ok(RunCommandRequest {
            session: workspace.session.clone(),
            request_id: self.request_id.clone().unwrap_or_else(new_request_id),
            command: Some(command),
            stdin: self.stdin.as_deref().map(read_stdin).transpose()?,
            ..Default::default()
        })
    }

    /// Returns the finished call. The request id makes it safe to send the request again when the stream breaks.
    async fn follow(
        &self,
        client: &Client,
        mut request: RunCommandRequest,
        sink: &mut Sink,
        id: &mut Option<String>,
    ) -> Result<ToolCall> {
        let mut lost_at = None;
        loop {
            [request.stdout_offset, request.stderr_offset] = sink.offsets;
            let attempt = async {
                let mut events = client.sandbox().run_command(request.clone()).await?.into_inner();
                while let Some(event) = events.message().await?.and_then(|event| event.event) {
                    lost_at = None;
                    match event {
                        Event::Output(output) => sink.write(&output)?,
                        Event::Call(call) if call.state() == CallState::Finished => return Ok(*call),
                        Event::Call(call) if call.state() == CallState::Pending && !self.standalone => {
                            print::waiting(&call);
                            *id = Some(call.id);
                        }
                        Event::Call(call) => *id = Some(call.id),
                    }
                }
                bail!("the stream ended before the call did")
            };
            match attempt.await {
                Err(error) if id.is_some() && Failure::of(&error).recoverable => {
                    if lost_at.get_or_insert_with(Instant::now).elapsed() > RECONNECT_FOR {
                        return Err(error);
                    }
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                other => return other,
            }
        }
    }
}

fn exit_code(call: &ToolCall, result: &CommandResult) -> u8 {
    match (call.outcome(), result.signal) {
        (Outcome::TimedOut, _) => TIMED_OUT,
        (_, Some(signal)) => 128 + signal as u8,
        _ => result.exit_code() as u8,
    }
}

/// The result's own fields, with the call's id and outcome and the output as text.
fn summary(call: &ToolCall, result: &CommandResult, sink: &Sink, failure: Option<&Failure>) -> Value {
    let (mut summary, [stdout, stderr]) = (json::of(result), sink.collected());
    summary["id"] = call.id.as_str().into();
    summary["outcome"] = json::word("Outcome", call.outcome).into();
    summary["stdout"] = stdout.into();
    summary["stderr"] = stderr.into();
    if let Some(failure) = failure {
        summary["error"] = failure.json();
    }
    summary
}

fn read_stdin(path: &Path) -> Result<bytes::Bytes> {
    let source: Box<dyn Read> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(fs::File::open(path).with_context(|| format!("read {}", path.display()))?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_STDIN + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_STDIN, "stdin is over 3 MiB; stage it and redirect from the file");
    Ok(bytes.into())
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("use NAME=VALUE")
}
