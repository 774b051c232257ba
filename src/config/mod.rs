//! The configuration file, parsed into checked types.

mod check;
mod cluster;
mod connection;
mod files;
mod mounts;
mod problem;
mod secret;
mod server;
mod source;
mod tables;
mod webhook;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
pub use connection::Connection;
use serde::Deserialize;
pub use server::{Server, Site, is_local};
pub use tables::*;
use url::Url;
pub use webhook::{Webhook, WebhookFormat};

use crate::{
    model::{Claim, Counted, FunctionName, Name, Size},
    policy::{CommandRules, Key, Mode, Org, Policy, Responses, key},
};

/// The configuration template: every setting at its default, with a comment on each.
pub const TEMPLATE: &str = include_str!("template.toml");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The URL of a PostgreSQL database. Setting it makes the daemon a node of a cluster.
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

impl Config {
    /// Reads and checks the file at `path`. With no path, returns the defaults.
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
            max_grant: self.approvals.max_grant,
            orgs: &self.orgs,
        }
    }

    /// Resolves a path from the configuration file, relative to that file's folder.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.as_deref().and_then(Path::parent).unwrap_or(".".as_ref()).join(path)
    }

    /// A claim for one more command, session or pending call, with the limits that apply to this user.
    pub fn claim(&self, kind: Counted, org: &Name, user: &Name) -> Claim {
        let host = &self.concurrency;
        let own = self.orgs.get(org).map(|org| org.concurrency.clone()).unwrap_or_default();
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

    /// The most that an organization may hold on the state disk, if it has a limit.
    pub fn storage_limit(&self, org: &str) -> Option<Size> {
        let own = org.parse::<Name>().ok().and_then(|org| self.orgs.get(&org)?.storage.size_per_org);
        own.or(self.storage.size_per_org)
    }

    /// Every function that a setting names, with that setting's key.
    pub fn named_functions(&self) -> Vec<(Key, &FunctionName)> {
        let mut tables = vec![(key(&["functions"]), self.functions.keys().collect::<Vec<_>>())];
        for (name, org) in &self.orgs {
            tables.push((key(&["orgs", name, "overrides"]), org.overrides.functions.keys().collect()));
            tables.push((key(&["orgs", name, "restrict", "functions"]), org.restrict.functions.keys().collect()));
            tables.push((key(&["orgs", name, "self_approval"]), org.self_approval.iter().collect()));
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

    /// Each key that the file sets, with its value. `database` is left out, since its URL may hold a password.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = source::flatten(&self.text);
        settings.remove("database");
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_states_the_defaults() {
        let given = Config::parse(TEMPLATE).unwrap();
        let default = Config::parse("").unwrap();
        let name = Name::default();
        assert_eq!(
            given.profiles[&name].summary(&name, "", &Default::default()),
            default.profiles[&name].summary(&name, "", &Default::default())
        );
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
