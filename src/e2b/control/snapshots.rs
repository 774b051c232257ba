//! E2B's snapshots outlive their sandbox, so each is a fork of it that stays paused, and that nobody gets a token for.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Account,
    create::BASE,
    labels::{self, environment_of, label, prefixed},
    lifecycle::lease_of,
    listing::Paging,
};
use crate::{
    client::new_request_id,
    e2b::{
        ids::SandboxId,
        problem::{Answer, Kind, not_offered},
    },
    proto::*,
};

/// The lease of a snapshot that is about to be copied. Its end waits for the copy.
const AWAKE_SECONDS: u32 = 3;
/// E2B's name for a template's latest build.
const DEFAULT_TAG: &str = ":default";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SnapshotListing {
    #[serde(rename = "sandboxID")]
    source: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

impl Account {
    /// A snapshot replaces an earlier one of the same name.
    pub(super) async fn snapshot(&self, source: &SandboxId, asked: NewSnapshot) -> Answer<Value> {
        if asked.memory == Some(true) {
            return Err(not_offered("memory in a snapshot, which holds files alone"));
        }
        let name = asked.name.as_deref().map(untagged);
        let is_reserved = |name| name == BASE || SandboxId::parse_snapshot(name).is_some();
        if name.is_some_and(|name| name.is_empty() || name.len() > 128 || is_reserved(name)) {
            return Err(
                Kind::Invalid.because("a snapshot's name is 1 to 128 bytes, and is neither \"base\" nor like an id")
            );
        }
        let session = self.find_running(source).await?;
        let id = SandboxId::of_snapshot(&self.identity.org, &new_request_id());
        let labels = prefixed(labels::ENV, environment_of(&session))
            .chain([(labels::SOURCE.into(), source.to_string())])
            .chain(name.map(|name| (labels::NAME.into(), name.into())));
        let labels = Some(update_session_request::Labels { labels: labels.collect() });
        let make = async {
            self.copy(&session, &id, "").await?;
            self.update(&id, UpdateSessionRequest { labels, paused: Some(true), ..awake() }).await
        };
        let snapshot = self.whole_or_nothing(&id, make).await?;
        if let Some(name) = name {
            for replaced in self.snapshots_named(name).await?.iter().skip(1) {
                self.delete(&replaced.conversation).await?;
            }
        }
        Ok(describe(&snapshot))
    }

    pub(super) async fn list_snapshots(&self, asked: SnapshotListing) -> Answer {
        let matches = |session: &Session| {
            is_snapshot(session)
                && asked.source.as_deref().is_none_or(|source| label(session, labels::SOURCE) == Some(source))
                && asked.name.as_deref().is_none_or(|name| is_known_as(session, name))
        };
        let paging = Paging { limit: asked.limit, token: asked.next_token.clone(), oldest_first: false };
        Ok(self.page(paging, matches).await?.into_response(describe))
    }

    pub(super) async fn delete_snapshot(&self, name: &str) -> Answer<()> {
        let snapshot =
            self.find_snapshot(name).await?.ok_or_else(|| Kind::NotFound.because("there is no such snapshot"))?;
        self.delete(&snapshot.conversation).await
    }

    /// By its id or its name.
    pub(super) async fn find_snapshot(&self, name: &str) -> Answer<Option<Session>> {
        let Some(id) = SandboxId::parse_snapshot(untagged(name)) else {
            return Ok(self.snapshots_named(name).await?.into_iter().next());
        };
        match self.find(&id).await {
            Err(problem) if problem.kind == Kind::Gone => Ok(None),
            found => found.map(Some),
        }
    }

    /// Newest first. There are several only while one is replacing another.
    async fn snapshots_named(&self, name: &str) -> Answer<Vec<Session>> {
        Ok(self.page(Paging::default(), |it| is_snapshot(it) && is_known_as(it, name)).await?.sessions)
    }

    /// Lets it be copied. Its lease then pauses it again.
    pub(super) async fn wake_snapshot(&self, snapshot: &Session) -> Answer<Session> {
        self.update(&snapshot.conversation, awake()).await
    }
}

fn awake() -> UpdateSessionRequest {
    let lease = lease_of(Some(AWAKE_SECONDS), Lease { pauses: true, ..Default::default() });
    UpdateSessionRequest { lease: Some(lease), paused: Some(false), ..Default::default() }
}

fn describe(snapshot: &Session) -> Value {
    let name = label(snapshot, labels::NAME).map(|name| format!("{name}{DEFAULT_TAG}"));
    json!({ "snapshotID": name.as_ref().unwrap_or(&snapshot.conversation), "names": name.as_slice() })
}

fn is_snapshot(session: &Session) -> bool {
    SandboxId::parse_snapshot(&session.conversation).is_some()
}

fn is_known_as(snapshot: &Session, name: &str) -> bool {
    [label(snapshot, labels::NAME), Some(&snapshot.conversation)].contains(&Some(untagged(name)))
}

fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}
