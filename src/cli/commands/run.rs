//! `sandboxd run`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::Value;
use tokio::{
    fs,
    io::{self, AsyncRead, AsyncReadExt},
};

use crate::{
    cli::{
        follow::{Sink, Source, exit_code, follow},
        interruption::interruption,
        options::{Conversation, Global, How},
        prompt,
        render::{print, report},
        standalone,
    },
    client::{Client, Failure, Fetch, Stage, StageOptions, Workspace, json, new_request_id},
    config::Config,
    model::{Digest, escape},
    proto::*,
};

const MAX_STDIN: u64 = 3 << 20;

#[derive(Args)]
#[command(mut_arg("conversation", |it| it.required(false).required_unless_present("standalone")))]
pub struct Run {
    #[command(flatten)]
    whose: Conversation,
    /// Copy a file or folder in first
    #[arg(long, value_name = "SRC[:DEST]", value_parser = |text: &str| text.parse::<Stage>().map_err(|it| format!("{it:#}")))]
    stage: Vec<Stage>,
    #[command(flatten)]
    stage_options: StageOptions,
    /// Copy a file or folder out afterwards
    #[arg(long, value_name = "PATH[:DEST]")]
    fetch: Vec<Fetch>,
    #[command(flatten)]
    how: How,
    /// List the workspace files that it creates, changes or removes
    #[arg(long)]
    changes: bool,
    /// A local file to give as stdin, up to 3 MiB; - is our own stdin
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Makes repeating this safe: the command runs once
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Use a private daemon for this one command, ask at this terminal, then tear everything down
    #[arg(long)]
    pub standalone: bool,
    /// With --standalone: approve without asking
    #[arg(long, short, requires = "standalone")]
    yes: bool,
    /// With --standalone: rehearse the command first, and show what it did
    #[arg(long, requires = "standalone")]
    rehearse: bool,
    /// With --standalone: the configuration file
    #[arg(long, value_name = "FILE", requires = "standalone")]
    config: Option<PathBuf>,
    /// One word is a shell line; more are an argv
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Run {
    pub async fn execute(self, global: &Global) -> Result<ExitCode> {
        ensure!(
            self.stage_options.is_default() || !self.stage.is_empty(),
            "--exclude, --gitignore and --follow-links need --stage"
        );
        let interrupted = interruption()?;
        if !self.standalone {
            return self.run_on(&global.connect().await?, global.json, interrupted).await;
        }
        standalone::privately(Config::load(self.config.as_deref())?, async |client| {
            tokio::select! {
                outcome = self.run_on(client, global.json, interrupted) => outcome,
                Err(error) = self.decide(client) => Err(error),
            }
        })
        .await
    }

    /// Plays the approver for a private daemon.
    async fn decide(&self, client: &Client) -> Result<()> {
        let mut pending = prompt::watch(client, None).await?;
        while let Some(mut call) = prompt::next_pending(client, &mut pending).await? {
            if self.rehearse && call.command.is_some() {
                call = client.rehearse(&call.id).await?;
            }
            if self.yes {
                prompt::show(client, &call).await?;
                prompt::approve(client, &call).await?;
            } else {
                prompt::ask(client, &call, Default::default(), prompt::Setting::Standalone).await?;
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
            client.calls().cancel_tool_call(CancelToolCallRequest { id, ..Default::default() }).await?;
        }
        Ok((128 + libc::SIGINT as u8).into())
    }

    async fn stage_run_fetch(&self, client: &Client, as_json: bool, id: &mut Option<String>) -> Result<ExitCode> {
        let workspace = client.open(self.whose.opening()).await?;
        let request = self.request(&workspace).await?;
        if !self.stage.is_empty() {
            // This id is derived from the command's, so that repeating the whole line stages only once too.
            let request_id = format!("stage-{}", Digest::of(request.request_id.as_bytes()));
            workspace.stage(self.stage.clone(), self.stage_options.clone(), request_id).await?;
        }
        let mut sink = Sink { collect: as_json, ..Sink::default() };
        let mut was_pending = false;
        let on_state = |call: &ToolCall| {
            *id = Some(call.id.clone());
            let is_pending = call.state() == CallState::Pending;
            if !std::mem::replace(&mut was_pending, is_pending) && is_pending && !self.standalone {
                print::waiting(call);
            }
        };
        let call = follow(client, Source::Request(request.into()), &mut sink, on_state).await?;

        let mut failure = call.error.clone().map(Failure::from);
        let Some(result) = &call.result else { bail!(failure.context("the call has no result")?) };
        let mut code = failure.as_ref().map_or_else(|| exit_code(&call, result), Failure::exit_code);
        for fetch in self.fetch.iter().filter(|_| call.error.is_none()) {
            match workspace.fetch(fetch).await {
                Ok(_) if as_json => {}
                Ok(_) => print::note(format_args!("fetched {}", escape(&fetch.path))),
                Err(error) => {
                    // If the command failed too, its exit code takes precedence.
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

    async fn request(&self, workspace: &Workspace) -> Result<RunCommandRequest> {
        Ok(RunCommandRequest {
            session: workspace.session.clone(),
            request_id: self.request_id.clone().unwrap_or_else(new_request_id),
            command: Some(Command { list_changes: self.changes, ..self.how.command(&self.command)? }),
            stdin: match &self.stdin {
                Some(path) => Some(read_stdin(path).await?),
                None => None,
            },
            ..Default::default()
        })
    }
}

/// The result's own fields, with the call's id and outcome and the output as text.
fn summary(call: &ToolCall, result: &CommandResult, sink: &Sink, failure: Option<&Failure>) -> Value {
    let mut summary = json::of(result);
    let [stdout, stderr] = sink.collected();
    summary["id"] = call.id.as_str().into();
    summary["outcome"] = json::word("Outcome", call.outcome).into();
    summary["stdout"] = stdout.into();
    summary["stderr"] = stderr.into();
    if let Some(failure) = failure {
        summary["error"] = failure.json();
    }
    summary
}

async fn read_stdin(path: &Path) -> Result<bytes::Bytes> {
    let source: Box<dyn AsyncRead + Unpin> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(fs::File::open(path).await.with_context(|| format!("read {}", path.display()))?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_STDIN + 1).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() as u64 <= MAX_STDIN, "stdin is over 3 MiB; stage it and redirect from the file");
    Ok(bytes.into())
}
