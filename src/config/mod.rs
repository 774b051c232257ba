//! The configuration file, parsed into checked types.

mod check;
mod cluster;
mod connection;
mod files;
mod server;
mod source;
mod webhook;

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
pub use cluster::Cluster;
pub use connection::Connection;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
pub use server::{Server, Site, is_local};
use url::Url;
pub use webhook::{Webhook, WebhookFormat};

use crate::{
    model::{Claim, Counted, FunctionName, HOST_IMAGE, Limits, Name, ProfileSummary, Size},
    policy::{Allowlist, CommandRules, Hidden, HostName, Key, Mode, Org, Policy, Responses, Rule, Secret, key},
};

/// Every setting at its default, with a comment on each.
pub const TEMPLATE: &str = include_str!("template.toml");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// PostgreSQL, which makes the daemon a node of a cluster.
    pub database: Option<Url>,
    pub cluster: Cluster,
    pub profiles: BTreeMap<Name, Profile>,
    pub network: Arc<Network>,
    pub concurrency: Concurrency,
    pub approvals: Approvals,
    pub lifecycle: Lifecycle,
    pub storage: Storage,
    pub functions: BTreeMap<FunctionName, Mode>,
    pub commands: CommandRules,
    pub credentials: Responses,
    pub orgs: BTreeMap<Name, Org>,
    pub server: Server,
    pub connections: BTreeMap<Name, Connection>,
    pub webhooks: BTreeMap<Name, Webhook>,
    /// The file that this was read from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    #[serde(skip)]
    text: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub image: String,
    pub root: RootMode,
    pub limits: Limits,
    pub network: Arc<Allowlist>,
    /// By the name of the variable that holds the placeholder.
    pub secrets: Arc<BTreeMap<String, Secret>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RootMode {
    ReadOnly,
    Writable,
}

/// How the daemon itself reaches what sandboxes are allowed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// Fixed answers, tried before DNS.
    pub hosts: BTreeMap<HostName, IpAddr>,
    pub proxy: Option<Proxy>,
    /// Authorities to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    #[serde(skip)]
    pub authorities: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// `HOST:PORT`.
    pub address: String,
    /// Holds `USER:PASSWORD`.
    pub credentials_file: Option<PathBuf>,
    #[serde(skip)]
    pub credentials: Hidden,
    /// What is dialled directly.
    #[serde(default)]
    pub bypass: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Concurrency {
    pub commands_per_user: usize,
    pub commands_per_org: usize,
    pub commands_per_host: usize,
    pub sessions_per_user: usize,
    pub sessions_per_org: usize,
    pub sessions_per_host: usize,
    pub queued_per_user: usize,
    #[serde(with = "humantime_serde")]
    pub queue_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    #[serde(with = "humantime_serde")]
    pub expire_after: Duration,
    pub pending_per_user: usize,
    pub pending_per_org: usize,
    pub pending_per_host: usize,
    /// The mode of a write while a process of an approved command lives.
    pub edits_while_running: Mode,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lifecycle {
    #[serde(with = "humantime_serde")]
    pub suspend_after: Duration,
    #[serde(with = "humantime_serde")]
    pub expire_after: Duration,
    #[serde(with = "humantime_serde")]
    pub retire_grace: Duration,
    #[serde(with = "humantime_serde")]
    pub keep_tool_calls: Duration,
    #[serde(with = "humantime_serde")]
    pub keep_artifacts: Duration,
    /// Also of tombstones, and of tokens that have ended.
    #[serde(with = "humantime_serde")]
    pub keep_audit: Duration,
    /// Built ahead, so that a new session need not wait for one.
    pub spare_sandboxes: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// New sessions and uploads are refused when the state directory's file system has less than this free.
    pub min_free: Size,
    /// The most that one image may unpack to.
    pub image_size: Size,
    pub image_files: u64,
    /// `s3://BUCKET/PREFIX`, in place of the state directory.
    pub artifacts: Option<Url>,
}

impl Config {
    /// Without a file, the defaults.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Self::parse("") };
        let text = fs::read_to_string(path).with_context(|| format!("read {}", path.display()))?;
        let config = Self::parse(&text).with_context(|| path.display().to_string())?;
        let mut config = Self { path: Some(std::path::absolute(path)?), ..config };
        let read = config.read_files().map_err(|(key, problem)| source::complain(&text, &key, &problem));
        read.with_context(|| path.display().to_string()).map(|()| config)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text)?;
        config.profiles.entry(Name::default()).or_default();
        config.check().map_err(|(key, problem)| source::complain(text, &key, &problem))?;
        Ok(Self { text: text.into(), ..config })
    }

    pub fn policy(&self) -> Policy<'_> {
        Policy {
            functions: &self.functions,
            commands: &self.commands,
            credentials: &self.credentials,
            edits_while_running: self.approvals.edits_while_running,
            orgs: &self.orgs,
        }
    }

    /// A path in the file is relative to the file.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.as_deref().and_then(Path::parent).unwrap_or(".".as_ref()).join(path)
    }

    /// For one more of something, with the limits that apply to it.
    pub fn claim(&self, kind: Counted, org: &Name, user: &Name) -> Claim {
        let (host, own) =
            (&self.concurrency, self.orgs.get(org).map(|org| org.concurrency.clone()).unwrap_or_default());
        let limits = match kind {
            Counted::Commands => [
                own.commands_per_user.unwrap_or(host.commands_per_user),
                own.commands_per_org.unwrap_or(host.commands_per_org),
                host.commands_per_host,
            ],
            Counted::Sessions => [
                own.sessions_per_user.unwrap_or(host.sessions_per_user),
                own.sessions_per_org.unwrap_or(host.sessions_per_org),
                host.sessions_per_host,
            ],
            Counted::Pending => {
                [self.approvals.pending_per_user, self.approvals.pending_per_org, self.approvals.pending_per_host]
            }
        };
        Claim { kind, org: org.clone(), user: user.clone(), limits }
    }

    /// Every function that a setting names, with that setting's key.
    pub fn named_functions(&self) -> Vec<(Key, &FunctionName)> {
        let mut tables = vec![(key(&["functions"]), self.functions.keys().collect::<Vec<_>>())];
        for (name, org) in &self.orgs {
            tables.push((key(&["orgs", name, "overrides"]), org.overrides.functions.keys().collect()));
            tables.push((key(&["orgs", name, "restrict", "functions"]), org.restrict.functions.keys().collect()));
            for (agent, assignment) in &org.agents {
                let functions = assignment.functions.iter().flat_map(BTreeMap::keys).collect();
                tables.push((key(&["orgs", name, "agents", agent, "functions"]), functions));
            }
        }
        let entries = tables.into_iter().flat_map(|(table, functions)| {
            functions.into_iter().map(move |function| ([table.clone(), vec![function.to_string()]].concat(), function))
        });
        entries.collect()
    }

    pub fn connection(&self, name: &str) -> Option<&Connection> {
        self.connections.get(&name.parse::<Name>().ok()?)
    }

    pub fn line_of(&self, key: &[String]) -> Option<usize> {
        source::line_of(&self.text, key)
    }

    /// Each key that the file sets, with its value. The database's may hold a password, and is left out.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = source::flatten(&self.text);
        settings.remove("database");
        settings
    }
}

impl Profile {
    pub fn summary(&self, name: &Name, image_digest: &str) -> ProfileSummary {
        let texts = |rules: &[Rule]| rules.iter().map(|rule| rule.text.clone()).collect();
        ProfileSummary {
            name: name.clone(),
            image: self.image.clone(),
            image_digest: image_digest.into(),
            limits: self.limits.clone(),
            allow: texts(&self.network.allow),
            deny: texts(&self.network.deny),
            allow_private: self.network.allow_private.iter().map(ToString::to_string).collect(),
            writable_root: self.root == RootMode::Writable,
            secrets: self.secrets.iter().map(|(name, secret)| secret.summary(name)).collect(),
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            image: HOST_IMAGE.into(),
            root: RootMode::ReadOnly,
            limits: Limits::default(),
            network: Arc::default(),
            secrets: Arc::default(),
        }
    }
}

impl Default for Concurrency {
    fn default() -> Self {
        Self {
            commands_per_user: 4,
            commands_per_org: 64,
            commands_per_host: 256,
            sessions_per_user: 32,
            sessions_per_org: 1000,
            sessions_per_host: 1000,
            queued_per_user: 256,
            queue_timeout: Duration::from_secs(30),
        }
    }
}

impl Default for Approvals {
    fn default() -> Self {
        let expire_after = Duration::from_mins(15);
        Self {
            expire_after,
            pending_per_user: 64,
            pending_per_org: 1000,
            pending_per_host: 4000,
            edits_while_running: Mode::Confirm,
        }
    }
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            suspend_after: Duration::from_mins(15),
            expire_after: Duration::from_hours(7 * 24),
            retire_grace: Duration::from_hours(1),
            keep_tool_calls: Duration::from_hours(90 * 24),
            keep_artifacts: Duration::from_hours(30 * 24),
            keep_audit: Duration::from_hours(400 * 24),
            spare_sandboxes: 1,
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self { min_free: Size(1 << 30), image_size: Size(32 << 30), image_files: 2_000_000, artifacts: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_states_the_defaults() {
        let (given, default) = (Config::parse(TEMPLATE).unwrap(), Config::parse("").unwrap());
        let name = Name::default();
        assert_eq!(given.profiles[&name].summary(&name, ""), default.profiles[&name].summary(&name, ""));
        assert_eq!(
            (given.concurrency, given.approvals, given.lifecycle, given.storage),
            (default.concurrency, default.approvals, default.lifecycle, default.storage)
        );
    }

    #[test]
    fn every_mistake_names_its_line() {
        for (text, want) in [
            ("[concurrency]\n\ncommands_per_usr = 1", "line 3"),
            ("[functions]\nrun_comand = \"enabled\"", "line 2"),
            ("[functions]\nrun_command = \"yes\"", "line 2"),
            ("[profiles.a.network]\nallow = [\"http://x.y\"]", "line 2"),
            ("[profiles.a.limits]\n\n\ncpus = 0", "line 4"),
            ("[profiles.\"a.b\".limits]\nmemory = \"1KiB\"", "line 2"),
            ("[profiles.a]\nlimits = { command_timeout = \"2h\" }", "line 2"),
            ("[orgs.a.agents.b]\nprofile = \"none\"", "line 2"),
            ("[orgs.a]\n\nrestrict.functions.run_command = [\"nobody\"]", "line 3"),
            ("[commands]\nallow = [\"ls *\"]", "line 2"),
            ("[commands]\nvariables = [\"LD_PRELOAD\"]", "line 2"),
            ("[profiles.a]\nroot = \"writable\"", "line 2"),
            ("[profiles.a.secrets.T]\nfile = \"t\"\nheader = \"X\"\nhosts = []", "line 4"),
            ("[network.proxy]\naddress = \"http://p:1\"", "line 2"),
            ("[server]\nlisten = \"0.0.0.0:7443\"", "line 2"),
            ("\u{feff}[concurrency]\r\n\r\nsessions_per_host = 0\r\n", "line 3"),
        ] {
            let error = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(error.contains(want), "{text}: {error}");
        }
    }
}
