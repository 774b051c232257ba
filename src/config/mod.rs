//! The configuration file, parsed into checked types.

mod check;
mod source;

use std::{collections::BTreeMap, fs, net::IpAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{
    model::{Function, Limits, Name, ProfileSummary, Size},
    policy::{Allowlist, HostName, Mode, Rule},
};

/// Every setting at its default, with a comment on each.
pub const TEMPLATE: &str = include_str!("template.toml");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub profiles: BTreeMap<Name, Profile>,
    pub network: Network,
    pub concurrency: Concurrency,
    pub approvals: Approvals,
    pub lifecycle: Lifecycle,
    pub storage: Storage,
    pub functions: BTreeMap<Function, Mode>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub image: String,
    pub root: RootMode,
    pub limits: Limits,
    pub network: Arc<Allowlist>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RootMode {
    ReadOnly,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// Fixed answers, tried before DNS.
    pub hosts: Arc<BTreeMap<HostName, IpAddr>>,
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
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// New sessions and uploads are refused when the state directory's file system has less than this free.
    pub min_free: Size,
}

impl Config {
    /// Without a file, the defaults.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Self::parse("") };
        let text = fs::read_to_string(path).with_context(|| format!("read {}", path.display()))?;
        Self::parse(&text).with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text)?;
        config.profiles.entry(Name::default()).or_default();
        config.check().map_err(|(key, problem)| source::complain(text, &key, &problem))?;
        Ok(config)
    }
}

impl Profile {
    pub fn summary(&self, name: &Name) -> ProfileSummary {
        let texts = |rules: &[Rule]| rules.iter().map(|rule| rule.text.clone()).collect();
        ProfileSummary {
            name: name.clone(),
            image: self.image.clone(),
            limits: self.limits.clone(),
            allow: texts(&self.network.allow),
            deny: texts(&self.network.deny),
            allow_private: self.network.allow_private.iter().map(ToString::to_string).collect(),
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self { image: "host".into(), root: RootMode::ReadOnly, limits: Limits::default(), network: Arc::default() }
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
        Self { expire_after, pending_per_user: 64, pending_per_org: 1000, pending_per_host: 4000 }
    }
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            suspend_after: Duration::from_mins(15),
            expire_after: Duration::from_hours(7 * 24),
            retire_grace: Duration::from_hours(1),
            keep_tool_calls: Duration::from_hours(90 * 24),
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self { min_free: Size(1 << 30) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_states_the_defaults() {
        let (given, default) = (Config::parse(TEMPLATE).unwrap(), Config::parse("").unwrap());
        let name = Name::default();
        assert_eq!(given.profiles[&name].summary(&name), default.profiles[&name].summary(&name));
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
            ("\u{feff}[concurrency]\r\n\r\nsessions_per_host = 0\r\n", "line 3"),
        ] {
            let error = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(error.contains(want), "{text}: {error}");
        }
    }
}
