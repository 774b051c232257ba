//! The kinds of credential, and the files, that an operator has told the guard to let through.

use std::{path::Path, sync::Arc};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::Deserialize;

use super::credentials::kinds;
use crate::model::WORKSPACE;

#[derive(Clone, Debug, Default)]
pub struct Exemptions {
    pub kinds: ExemptKinds,
    pub paths: ExemptPaths,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ExemptKinds(Vec<&'static str>);

/// Patterns as in a `.gitignore` file at the top of the workspace.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ExemptPaths(Option<Arc<Gitignore>>);

impl ExemptKinds {
    pub fn has(&self, kind: &str) -> bool {
        self.0.contains(&kind)
    }
}

impl ExemptPaths {
    /// A path with `..` in it may lead anywhere, so it is never exempt.
    pub fn has(&self, path: &str) -> bool {
        let path = Path::new(path);
        let relative = path.strip_prefix(WORKSPACE).or_else(|_| path.strip_prefix("/")).unwrap_or(path);
        let is_matched = |patterns: &Gitignore| patterns.matched_path_or_any_parents(relative, false).is_ignore();
        !path.iter().any(|name| name == "..") && self.0.as_deref().is_some_and(is_matched)
    }
}

impl TryFrom<Vec<String>> for ExemptKinds {
    type Error = String;

    fn try_from(names: Vec<String>) -> Result<Self, String> {
        let known = kinds::names();
        let find = |name: &String| {
            let found = known.iter().copied().find(|kind| kind.eq_ignore_ascii_case(name));
            found.ok_or_else(|| format!("{name:?} is not a kind of credential; the kinds are {known:?}"))
        };
        names.iter().map(find).collect::<Result<_, _>>().map(Self)
    }
}

impl TryFrom<Vec<String>> for ExemptPaths {
    type Error = ignore::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self, ignore::Error> {
        let mut builder = GitignoreBuilder::new(".");
        for pattern in &patterns {
            let from_top = pattern.strip_prefix(WORKSPACE).filter(|rest| rest.starts_with('/'));
            builder.add_line(None, from_top.unwrap_or(pattern))?;
        }
        Ok(Self(Some(builder.build()?.into())))
    }
}
