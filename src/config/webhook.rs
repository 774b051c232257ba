//! The settings of a webhook, which is notified when a call becomes pending or finishes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use base64::prelude::*;
use serde::Deserialize;
use url::Url;

use super::{
    problem::{Checked, require},
    secret::secret,
    server::is_web,
};
use crate::{
    model::{CallState, Name, ToolCall},
    policy::{Hidden, Org, key},
};

const SECRET_PREFIX: &str = "whsec_";
/// The length of a signing key, as the Standard Webhooks specification requires.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 24..=64;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Webhook {
    url: Option<Url>,
    /// A file that holds the URL, for a URL that is itself a credential, as Slack's is.
    url_file: Option<PathBuf>,
    secret_file: Option<PathBuf>,
    pub format: WebhookFormat,
    /// The states to report. If unset, both `pending` and `finished`.
    events: Option<Vec<CallState>>,
    /// Whether to leave out calls that never waited for approval.
    only_reviewed: bool,
    /// The organization whose calls are reported. If unset, all organizations.
    org: Option<Name>,
    #[serde(skip)]
    pub address: Hidden,
    #[serde(skip)]
    secret: Hidden,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WebhookFormat {
    #[default]
    Standard,
    Slack,
}

impl Webhook {
    /// Whether this webhook is notified of a call that has just become pending or finished.
    pub fn wants(&self, call: &ToolCall) -> bool {
        self.events.as_ref().is_none_or(|events| events.contains(&call.state))
            && self.org.as_ref().is_none_or(|org| *org == call.key.org)
            && (call.review.is_some() || !self.only_reviewed)
    }

    pub fn signing_key(&self) -> Option<Vec<u8>> {
        let key = BASE64_STANDARD.decode(self.secret.0.strip_prefix(SECRET_PREFIX)?).ok();
        key.filter(|key| SECRET_BYTES.contains(&key.len()))
    }

    pub(super) fn check(&self, name: &str, orgs: &BTreeMap<Name, Org>) -> Checked {
        let require = |holds, setting, problem| require(holds, &["webhooks", name, setting], problem);
        require(self.url.is_some() != self.url_file.is_some(), "url", "is needed, or url_file in its place")?;
        require(self.url.iter().all(is_web), "url", "must start with https:// or http://")?;
        let is_signed = self.secret_file.is_some() || self.format == WebhookFormat::Slack;
        require(is_signed, "secret_file", "is needed, to sign with")?;
        let are_known = self.events.iter().flatten().all(|it| matches!(it, CallState::Pending | CallState::Finished));
        require(are_known, "events", "can list only \"pending\" and \"finished\"")?;
        let is_listed = orgs.is_empty() || self.org.iter().all(|org| orgs.contains_key(org));
        require(is_listed, "org", "names no organization")
    }

    pub(super) fn read_files(&mut self, name: &str, folder: &Path) -> Checked {
        let read = |file, setting| secret(&folder.join(file)).map_err(|why| (key(&["webhooks", name, setting]), why));
        self.address = match &self.url_file {
            Some(file) => read(file, "url_file")?,
            None => Hidden(self.url.as_ref().map(Url::to_string).unwrap_or_default()),
        };
        let is_url = self.address.0.parse().as_ref().is_ok_and(is_web);
        require(is_url, &["webhooks", name, "url_file"], "must hold a URL that starts with https:// or http://")?;
        let Some(file) = &self.secret_file else { return Ok(()) };
        self.secret = read(file, "secret_file")?;
        let problem = "must hold whsec_ and 24 to 64 bytes in base64, as from: echo whsec_$(openssl rand -base64 32)";
        require(self.signing_key().is_some(), &["webhooks", name, "secret_file"], problem)
    }
}
