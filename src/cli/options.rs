//! The options that several commands take.

use std::{env, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Args;

use super::{locations, render::print::Terminal};
use crate::{
    client::Client,
    config::Config,
    proto::{Command, ExplainPolicyRequest, OpenSessionRequest},
};

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The daemon: unix:PATH or a URL. Its token is read from SANDBOXD_TOKEN [default: this user's, else the system's]
    #[arg(long, global = true, env = "SANDBOXD_ADDR")]
    pub addr: Option<String>,
    /// The certificates to trust for https://, in PEM [default: the system's]
    #[arg(long, global = true, env = "SANDBOXD_CA", value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    pub async fn connect(&self) -> Result<Client> {
        self.connect_as(token("SANDBOXD_TOKEN")).await
    }

    pub async fn connect_as(&self, token: Option<String>) -> Result<Client> {
        let addr = self.addr.clone().unwrap_or_else(locations::default_addr);
        Ok(Client::connect(&addr, self.ca.as_deref(), token.as_deref()).await?.observed_by(&Terminal))
    }
}

/// Tokens come from the environment alone, since other users can read a command line.
pub fn token(variable: &str) -> Option<String> {
    env::var(variable).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Which conversation, and for whom.
#[derive(Args)]
pub struct Conversation {
    /// The conversation whose workspace to use; its session is opened if need be
    #[arg(short, long, value_name = "ID", required = true)]
    pub conversation: Option<String>,
    /// [default: the token's, or "default"]
    #[arg(long)]
    pub org: Option<String>,
    #[arg(long, default_value = "default")]
    pub user: String,
    #[arg(long, default_value = "default")]
    pub agent: String,
    /// The profile of a new session
    #[arg(long)]
    pub profile: Option<String>,
    /// The label under which `sessions reconcile` finds a new session
    #[arg(long)]
    pub scope: Option<String>,
}

/// An organization, where the token does not imply one.
#[derive(Args)]
pub struct Org {
    /// [default: the token's; without one, all in a listing and "default" elsewhere]
    #[arg(long)]
    org: Option<String>,
}

impl Conversation {
    pub fn opening(&self) -> OpenSessionRequest {
        OpenSessionRequest {
            org: self.org.clone().unwrap_or_default(),
            conversation: self.conversation.clone().unwrap_or_else(|| "standalone".into()),
            user: self.user.clone(),
            agent: self.agent.clone(),
            profile: self.profile.clone().unwrap_or_default(),
            scope: self.scope.clone().unwrap_or_default(),
            ..Default::default()
        }
    }
}

impl Org {
    pub fn name(&self) -> String {
        self.org.clone().unwrap_or_default()
    }
}

/// The limits of an approver who is a user.
#[derive(Args)]
pub struct OwnCalls {
    /// Limit an approver to this user's calls, and to the functions in the organization's self_approval
    #[arg(long)]
    pub user: Option<String>,
    /// Limit them further, to this conversation
    #[arg(short, long, value_name = "ID", requires = "user")]
    pub conversation: Option<String>,
}

/// Whose policy.
#[derive(Args)]
pub struct Asker {
    #[command(flatten)]
    org: Org,
    #[arg(long, default_value = "default")]
    agent: String,
    #[arg(long, default_value = "default")]
    user: String,
    /// Where the agent's assignment fixes none
    #[arg(long)]
    profile: Option<String>,
}

impl Asker {
    pub fn inquiry(&self) -> ExplainPolicyRequest {
        let agent = self.agent.clone();
        let user = self.user.clone();
        let profile = self.profile.clone().unwrap_or_default();
        ExplainPolicyRequest { org: self.org.name(), agent, user, profile, ..Default::default() }
    }
}

/// Which daemon's files.
#[derive(Args)]
pub struct DaemonFiles {
    /// The configuration file [default: sandboxd/sandboxd.toml in /etc, or in ~/.config, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where workspaces and records are kept [default: /var/lib/sandboxd, or ~/.local/state/sandboxd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl DaemonFiles {
    pub fn load(self) -> Result<(Config, PathBuf)> {
        let state_dir = self.state_dir.map_or_else(locations::state_dir, Ok)?;
        Ok((Config::load(self.config.or_else(locations::config).as_deref())?, state_dir))
    }
}

#[derive(Args)]
pub struct How {
    /// Bounds the command and all that it starts [default: the profile's]
    #[arg(long, value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// The directory to run in [default: /workspace, or the image's if the profile takes it]
    #[arg(long)]
    cwd: Option<String>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Why, for the approver
    #[arg(long)]
    reason: Option<String>,
    /// Run as the sandbox's root, in a profile whose root is writable
    #[arg(long)]
    root: bool,
    /// Ask for a host from the profile's network.ask, while the command runs; may be repeated
    #[arg(long, value_name = "HOST[:PORT]")]
    host: Vec<String>,
}

impl How {
    /// One word is a shell line, and more are an argv.
    pub fn command(&self, words: &[String]) -> Result<Command> {
        let (shell, argv) = match words {
            [line] => (line.clone(), Vec::new()),
            argv => (String::new(), argv.to_vec()),
        };
        Ok(Command {
            shell,
            argv,
            cwd: self.cwd.clone().unwrap_or_default(),
            env: self.env.iter().cloned().collect(),
            timeout: self.timeout.map(TryInto::try_into).transpose()?,
            reason: self.reason.clone().unwrap_or_default(),
            as_root: self.root,
            hosts: self.host.clone(),
            ..Default::default()
        })
    }
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("use NAME=VALUE")
}
