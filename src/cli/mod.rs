//! The command line. Every command but `serve` is a client of the API.

mod calls;
mod client;
mod config;
mod download;
mod failure;
mod files;
mod json;
mod locations;
mod print;
mod report;
mod review;
mod run;
mod serve;
mod sessions;
mod upload;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::sandbox;

/// Isolated Linux workspaces for AI agents, with approval decided on the server.
#[derive(Parser)]
#[command(name = "sandboxd", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// The daemon: unix:PATH [default: this user's daemon, else the system's]
    #[arg(long, global = true, env = "SANDBOXD_ADDR")]
    addr: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Serve),
    /// Run a command in a conversation's workspace
    Run(run::Run),
    /// Copy and list workspace files
    #[command(subcommand)]
    Files(files::Files),
    /// List, inspect and decide tool calls
    #[command(subcommand)]
    Calls(calls::Calls),
    /// Decide pending calls one by one, as they arrive
    Review(review::Review),
    /// List, reset, delete and reconcile sessions
    #[command(subcommand)]
    Sessions(sessions::Sessions),
    /// Write and check the configuration file
    #[command(subcommand)]
    Config(config::ConfigCommand),
}

/// The `sandboxd` program.
pub fn main() -> ExitCode {
    // Before anything else, since the launcher must have one thread and own no descriptor.
    if std::env::args_os().nth(1).is_some_and(|argument| argument == sandbox::LAUNCHER_ARGUMENT) {
        return sandbox::launcher_main()
            .map_or_else(|error| failure::report(&error, false, false), |()| ExitCode::SUCCESS);
    }
    let Cli { global, command } = Cli::parse();
    let (json, is_run) = (global.json, matches!(command, Command::Run(_)));
    execute(global, command).unwrap_or_else(|error| failure::report(&error, json, is_run))
}

fn execute(global: Global, command: Command) -> Result<ExitCode> {
    let is_daemon = matches!(&command, Command::Serve(_) | Command::Run(run::Run { standalone: true, .. }));
    let mut runtime = match is_daemon {
        true => {
            serve::prepare_process()?;
            tokio::runtime::Builder::new_multi_thread()
        }
        false => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(run) => return run.execute(&global).await,
            Command::Serve(serve) => serve.execute(&global).await,
            Command::Files(files) => files.execute(&global).await,
            Command::Calls(calls) => calls.execute(&global).await,
            Command::Review(review) => review.execute(&global).await,
            Command::Sessions(sessions) => sessions.execute(&global).await,
            Command::Config(config) => config.execute(&global).await,
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // A question at the terminal may still be waiting for its answer.
    runtime.shutdown_background();
    outcome
}
