//! The command line. A command that needs a running daemon is a client of its API.

mod commands;
mod follow;
mod interruption;
mod locations;
mod options;
mod paging;
mod prompt;
mod rehearsal;
mod render;
mod standalone;

use std::{process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::{
    commands::*,
    options::{DaemonFiles, Global},
    render::failure,
};
use crate::{sandbox, server};

/// Isolated Linux workspaces for AI agents, with approval decided on the server.
#[derive(Parser)]
#[command(name = "sandboxd", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Serve),
    /// Run a command in a conversation's workspace
    Run(run::Run),
    /// Open a terminal in a conversation's workspace
    Shell(shell::Shell),
    /// Reach a server in a workspace from this machine
    Forward(forward::Forward),
    /// Copy, list, move and remove workspace files
    #[command(subcommand)]
    Files(files::Files),
    /// List, inspect and decide tool calls
    #[command(subcommand)]
    Calls(calls::Calls),
    /// Decide pending calls one by one, as they arrive
    Review(review::Review),
    /// List and revoke what approvers have granted
    #[command(subcommand)]
    Grants(grants::Grants),
    /// List and revoke download and preview links
    #[command(subcommand)]
    Links(links::Links),
    /// Ask for a host that the profile does not allow
    #[command(subcommand)]
    Hosts(hosts::Hosts),
    /// Print a link that signs in to the web console, once
    Console(console::Console),
    /// List, fork, reset, delete and reconcile sessions
    #[command(subcommand)]
    Sessions(sessions::Sessions),
    /// Create, list, restore and delete copies of a workspace
    #[command(subcommand)]
    Snapshots(snapshots::Snapshots),
    /// Release workspace files as artifacts, after review
    Publish(publish::Publish),
    /// List and fetch published files
    #[command(subcommand)]
    Artifacts(artifacts::Artifacts),
    /// Build, import, approve and retire images
    #[command(subcommand)]
    Images(images::Images),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Tokens(tokens::Tokens),
    /// List agents, and review those that have drifted
    #[command(subcommand)]
    Agents(agents::Agents),
    /// Inspect and accept the tools of other MCP servers
    #[command(subcommand)]
    Connections(connections::Connections),
    /// Serve a conversation's sandbox to an MCP client, on stdin and stdout
    Mcp(mcp::Mcp),
    /// Ask what the policy would do
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Read, check and export the audit log
    #[command(subcommand)]
    Audit(audit::Audit),
    /// Write, check and reload the configuration file
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Refuse new work, and wait for running commands to finish
    Drain(drain::Drain),
    /// List the nodes of the cluster
    Nodes,
    /// Move a stopped daemon's SQLite state into its configuration's PostgreSQL and bucket
    Migrate(DaemonFiles),
    /// Build a throwaway session, to see whether this host can isolate
    Doctor,
    /// Try an agent's limits and policy through the live API
    Verify(verify::Verify),
    #[command(hide = true)]
    Generate(generate::Generate),
}

/// The `sandboxd` program.
pub fn main() -> ExitCode {
    // The launcher is dispatched before anything else, since it must have one thread and own no descriptor.
    if std::env::args_os().nth(1).is_some_and(|argument| argument == sandbox::LAUNCHER_ARGUMENT) {
        return sandbox::launcher_main()
            .map_or_else(|error| failure::report(&error, false, false), |()| ExitCode::SUCCESS);
    }
    let Cli { global, command } = Cli::parse();
    let json = global.json;
    let is_run = matches!(command, Command::Run(_) | Command::Shell(_));
    execute(global, command).unwrap_or_else(|error| failure::report(&error, json, is_run))
}

fn execute(global: Global, command: Command) -> Result<ExitCode> {
    let is_daemon =
        matches!(&command, Command::Serve(_) | Command::Doctor | Command::Run(run::Run { standalone: true, .. }));
    // Some libraries look for a default TLS provider. Installing it fails only if there is one already.
    let _ = Arc::unwrap_or_clone(crate::egress::cryptography()).install_default();
    let mut runtime = match is_daemon {
        true => {
            server::prepare_process()?;
            tokio::runtime::Builder::new_multi_thread()
        }
        false => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().max_blocking_threads(crate::resources::MAX_BLOCKING_THREADS).build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(run) => return run.execute(&global).await,
            Command::Shell(shell) => return shell.execute(&global).await,
            Command::Forward(forward) => forward.execute(&global).await,
            Command::Doctor => return doctor::execute(&global).await,
            Command::Verify(verify) => return verify.execute(&global).await,
            Command::Publish(publish) => publish.execute(&global).await,
            Command::Artifacts(artifacts) => artifacts.execute(&global).await,
            Command::Images(images) => images.execute(&global).await,
            Command::Tokens(tokens) => tokens.execute(&global).await,
            Command::Agents(agents) => agents.execute(&global).await,
            Command::Policy(policy) => policy.execute(&global).await,
            Command::Audit(audit) => audit.execute(&global).await,
            Command::Drain(drain) => drain.execute(&global).await,
            Command::Generate(generate) => generate.execute(Cli::command),
            Command::Serve(serve) => serve.execute(&global).await,
            Command::Files(files) => files.execute(&global).await,
            Command::Calls(calls) => calls.execute(&global).await,
            Command::Grants(grants) => grants.execute(&global).await,
            Command::Links(links) => links.execute(&global).await,
            Command::Hosts(hosts) => hosts.execute(&global).await,
            Command::Console(console) => console.execute(&global).await,
            Command::Connections(connections) => connections.execute(&global).await,
            Command::Mcp(mcp) => mcp.execute(&global).await,
            Command::Nodes => nodes::execute(&global).await,
            Command::Migrate(files) => migrate::execute(&global, files).await,
            Command::Review(review) => review.execute(&global).await,
            Command::Sessions(sessions) => sessions.execute(&global).await,
            Command::Snapshots(snapshots) => snapshots.execute(&global).await,
            Command::Config(config) => config.execute(&global).await,
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // Do not wait for blocking tasks: a prompt at the terminal may still be reading stdin.
    runtime.shutdown_background();
    outcome
}
