//! Another MCP server, whose tools become functions.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use url::Url;

use super::{
    problem::{Checked, is_span, require},
    secret::secret,
    server::is_local,
    tables::Profile,
};
use crate::{
    model::{Command, Name, Program, SANDBOX, Size, Stdin, is_connection_name},
    policy::{Hidden, key},
};

/// The upper bound of `max_result`. A result and the largest request together still fit in a gRPC message.
const MAX_RESULT: u64 = 2 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Connection {
    pub url: Option<Url>,
    pub credential_file: Option<PathBuf>,
    /// The header that carries the credential verbatim. If unset, it is sent as `Authorization: Bearer`.
    pub header: Option<String>,
    #[serde(skip)]
    pub credential: Hidden,
    /// An alternative to `url`: the command of a stdio server, which runs in each conversation's sandbox.
    command: Vec<String>,
    env: BTreeMap<String, String>,
    /// The profile of the temporary sandbox in which an operator inspects the command's tools.
    pub profile: Option<Name>,
    /// The time limit for connecting and listing tools, and separately for each call.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    pub max_result: Size,
}

impl Default for Connection {
    fn default() -> Self {
        let (url, credential_file, header, credential, command, env, profile) = Default::default();
        let timeout = Duration::from_mins(1);
        let max_result = Size(1 << 20);
        Self { url, credential_file, header, credential, command, env, profile, timeout, max_result }
    }
}

impl Connection {
    /// The command that starts a stdio server, if this is one. It runs without approval, so its working directory and
    /// home are outside the workspace, where an interpreter would load the agent's files automatically.
    pub fn command(&self) -> Option<Command> {
        let cwd = "/".parse().ok()?;
        let home = ("HOME".into(), "/nonexistent".into());
        let env = [home].into_iter().chain(self.env.clone()).collect();
        let command = Command { cwd, env, stdin: Stdin::Open, ..Command::new(Program::Argv(self.command.clone())) };
        (!self.command.is_empty()).then_some(command)
    }

    pub(super) fn check(&self, name: &str, profiles: &BTreeMap<Name, Profile>) -> Checked {
        let problem = "must be named with up to 32 letters, digits, _ and -, and not \"sandbox\"";
        require(is_connection_name(name) && name != SANDBOX, &["connections", name], problem)?;
        let has_url = self.url.is_some();
        let has_credential = self.credential_file.is_some();
        let is_safe =
            |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && (is_local(url) || !has_credential));
        let rules = [
            ("url", has_url == self.command.is_empty(), "is needed, or command in its place"),
            ("url", self.url.iter().all(is_safe), "must be https://, or http:// if on loopback or with no credential"),
            ("url", self.url.iter().all(|url| url.password().is_none()), "must hold no password; use credential_file"),
            ("credential_file", has_url || !has_credential, "is for a url; give a command a secret of its profile"),
            ("header", has_credential || self.header.is_none(), "needs credential_file"),
            ("header", self.header.iter().all(|it| http::HeaderName::try_from(it).is_ok()), "must name an HTTP header"),
            ("command", self.command().iter().all(|it| it.check().is_ok()), "must be a program and its arguments"),
            ("env", !has_url || self.env.is_empty(), "is for a command"),
            ("profile", !has_url || self.profile.is_none(), "is for a command"),
            ("profile", self.profile.iter().all(|it| profiles.contains_key(it)), "names no profile"),
            ("timeout", is_span(self.timeout), "must be above zero and at most a year"),
            ("max_result", (1024..=MAX_RESULT).contains(&self.max_result.0), "must be 1KiB to 2MiB"),
        ];
        rules.into_iter().try_for_each(|(setting, ok, problem)| require(ok, &["connections", name, setting], problem))
    }

    pub(super) fn read_files(&mut self, name: &str, folder: &Path) -> Checked {
        let read = self.credential_file.as_ref().map(|file| secret(&folder.join(file))).transpose();
        self.credential =
            read.map_err(|why| (key(&["connections", name, "credential_file"]), why))?.unwrap_or_default();
        Ok(())
    }
}
