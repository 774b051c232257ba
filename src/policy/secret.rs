//! Secrets that the workspace never holds: where each may go, and how it takes its placeholder's place.

use std::{fmt, path::PathBuf};

use base64::prelude::*;
use serde::Deserialize;

use super::{Host, Rule};
use crate::model::{PLACEHOLDER_PREFIX, SecretSummary};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub file: PathBuf,
    pub hosts: Vec<Rule>,
    pub header: String,
    /// What the file held when the configuration was loaded.
    #[serde(skip)]
    pub value: Hidden,
}

/// A secret string, which `Debug` does not print.
#[derive(Clone, Default, PartialEq)]
pub struct Hidden(pub String);

/// The placeholder for a secret. The final dash keeps one name's placeholder from being a prefix of another's.
pub fn placeholder(name: &str) -> String {
    format!("{PLACEHOLDER_PREFIX}{name}-")
}

impl Secret {
    pub fn is_for(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.opens(host, port))
    }

    /// The header's value with its placeholder replaced by the secret, if it has one. This also looks inside Basic
    /// authentication's base64, where git and pip send it.
    pub fn swap(&self, name: &str, header: &str) -> Option<String> {
        let swap =
            |text: &str| text.split_once(&placeholder(name)).map(|(head, tail)| [head, &self.value.0, tail].concat());
        let inside_basic = || {
            let (scheme, encoded) =
                header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
            let plain = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
            Some(format!("{scheme} {}", BASE64_STANDARD.encode(swap(&plain)?)))
        };
        swap(header).or_else(inside_basic)
    }

    pub fn summary(&self, name: &str) -> SecretSummary {
        let hosts = self.hosts.iter().map(|rule| rule.text.clone()).collect();
        SecretSummary { name: name.into(), hosts, header: self.header.clone() }
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}
