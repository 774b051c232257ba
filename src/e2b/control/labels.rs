//! What E2B knows of a sandbox or a snapshot and sandboxd does not. It is kept in the session's labels.

use std::collections::{BTreeMap, HashMap};

use crate::proto::Session;

pub const TEMPLATE: &str = "template";
/// Present if its ports need the traffic token.
pub const PRIVATE_PORTS: &str = "private_ports";
/// These two are a snapshot's.
pub const NAME: &str = "name";
pub const SOURCE: &str = "source";
/// These two are prefixes.
pub const METADATA: &str = "metadata.";
pub const ENV: &str = "env.";

pub fn label<'a>(session: &'a Session, name: &str) -> Option<&'a str> {
    session.labels.get(name).map(String::as_str)
}

/// The labels that have a prefix, without it.
pub fn group(labels: &HashMap<String, String>, prefix: &str) -> BTreeMap<String, String> {
    labels.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.into(), value.clone()))).collect()
}

/// The variables that each of a sandbox's commands gets.
pub fn environment_of(session: &Session) -> BTreeMap<String, String> {
    group(&session.labels, ENV)
}

pub fn prefixed(prefix: &str, group: BTreeMap<String, String>) -> impl Iterator<Item = (String, String)> {
    group.into_iter().map(move |(name, value)| (format!("{prefix}{name}"), value))
}
