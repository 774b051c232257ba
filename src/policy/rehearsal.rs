//! When commands are rehearsed, and which of their changes count for nothing.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::Deserialize;

use super::{CommandRules, Policy};
use crate::model::Name;

/// The last part of the `rule` of a call whose rehearsal was harmless.
pub const ALLOW_HARMLESS: &str = "allow_harmless";

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_DISCARD: [&str; 9] = [
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".git/index",
    "node_modules/.cache",
    "~/.cache",
    "/tmp/pytest-of-*",
    "/tmp/node-compile-cache",
];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rehearse {
    OnRequest,
    Always,
    Never,
}

/// Patterns for paths in a sandbox. One that starts with neither `/` nor `~/` matches at any depth.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Discard(Arc<Gitignore>);

/// What holds for one agent.
pub struct RehearsalRules {
    pub when: Rehearse,
    /// Whether a command may be rehearsed before anyone asks.
    pub may_come_first: bool,
    pub timeout: Duration,
    pub discard: Discard,
}

impl Policy<'_> {
    /// An agent's setting replaces its organization's, and that the host's. But `"never"` holds wherever it stands.
    pub fn rehearsal(&self, org: &Name, agent: &Name) -> RehearsalRules {
        static DEFAULT: LazyLock<Discard> =
            LazyLock::new(|| DEFAULT_DISCARD.map(String::from).to_vec().try_into().expect("the patterns are valid"));
        let org = self.orgs.get(org);
        let agent = org.and_then(|org| org.agents.get(agent));
        let tables: Vec<&CommandRules> =
            agent.map(|it| &it.commands).into_iter().chain(org.map(|it| &it.commands)).chain([self.commands]).collect();
        let settings = || tables.iter().filter_map(|table| table.rehearse);
        let when =
            settings().find(|when| *when == Rehearse::Never).or(settings().next()).unwrap_or(Rehearse::OnRequest);
        let allows_harmless = tables.iter().any(|table| table.allow_harmless);
        RehearsalRules {
            when,
            may_come_first: when == Rehearse::Always || (allows_harmless && when != Rehearse::Never),
            timeout: tables.iter().find_map(|table| table.rehearsal_timeout).unwrap_or(DEFAULT_TIMEOUT),
            discard: tables.iter().find_map(|table| table.discard.clone()).unwrap_or_else(|| DEFAULT.clone()),
        }
    }
}

impl Discard {
    pub fn covers(&self, path: &Path, is_folder: bool, home: &str) -> bool {
        let in_home = path.strip_prefix(home).map(|rest| Path::new("~").join(rest));
        let spellings = [in_home.as_deref().ok(), path.strip_prefix("/").ok()];
        spellings.into_iter().flatten().any(|path| self.0.matched_path_or_any_parents(path, is_folder).is_ignore())
    }
}

impl TryFrom<Vec<String>> for Discard {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            let line = match pattern.as_bytes() {
                [] | [b'!', ..] => return Err(format!("{pattern:?} must name what is thrown away")),
                [b'/', ..] | [b'~', b'/', ..] => pattern,
                _ => format!("**/{pattern}"),
            };
            builder.add_line(None, &line).map_err(|error| error.to_string())?;
        }
        builder.build().map(|patterns| Self(patterns.into())).map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_discards_caches_at_any_depth_and_nothing_else() {
        let discard = Discard::try_from(DEFAULT_DISCARD.map(String::from).to_vec()).unwrap();
        let covers = |path: &str| discard.covers(path.as_ref(), false, "/home/sandbox");
        for path in ["/workspace/a/__pycache__/b.pyc", "/workspace/x/.git/index", "/home/sandbox/.cache/pip/a"] {
            assert!(covers(path), "{path}");
        }
        for path in
            ["/", "/workspace/.git/config", "/workspace/.cache", "/workspace/~/.cache", "/tmp/a", "/home/sandbox"]
        {
            assert!(!covers(path), "{path}");
        }
    }
}
