//! Making a sandbox from a profile or a snapshot, and refusing the options that would not hold.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Account, SCOPE,
    labels::{self, environment_of, prefixed},
    lifecycle::{Resources, lease_of},
};
use crate::{
    client::{Failure, new_request_id},
    e2b::{
        ids::{SandboxId, secret},
        problem::{Answer, Kind, not_offered},
    },
    model::Name,
    proto::*,
};

/// The keys of metadata that name the session's user and its agent.
const USER: &str = "sandboxd_user";
const AGENT: &str = "sandboxd_agent";
/// The SDKs' default template. Unless a profile has this name, it stands for the agent's own.
pub const BASE: &str = "base";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(default)]
    auto_pause: bool,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    /// The SDKs send these two unasked, so they cannot be refused. A pause keeps no memory, and a token is always needed.
    #[serde(rename = "autoPauseMemory")]
    _keeps_memory: Option<bool>,
    #[serde(rename = "secure")]
    _is_secure: Option<bool>,
    mcp: Option<IgnoredAny>,
    iam: Option<IgnoredAny>,
    volume_mounts: Option<Vec<IgnoredAny>>,
    paused_retention_seconds: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    #[serde(flatten)]
    rules: BTreeMap<String, IgnoredAny>,
}

impl Account {
    pub(super) async fn create(&self, asked: NewSandbox, idempotency_key: Option<&str>) -> Answer<Value> {
        asked.check_offered()?;
        let seed = idempotency_key.map_or_else(new_request_id, |it| secret(&self.key, &format!("sandbox {it}")));
        let id = SandboxId::of_sandbox(&self.identity.org, &seed);
        if idempotency_key.is_some()
            && let Ok(session) = self.find(&id).await
        {
            asked.check_fits(&session)?;
            return self.hand_out(&id, &session).await;
        }
        let make = async {
            let session = self.open(&id, &asked).await?;
            asked.check_fits(&session)?;
            self.hand_out(&id, &session).await
        };
        self.whole_or_nothing(&id, make).await
    }

    /// A template is a profile's name, or else a snapshot's name or id.
    async fn open(&self, id: &SandboxId, asked: &NewSandbox) -> Answer<Session> {
        let only_agent = Some(&self.identity.agents).filter(|agents| agents.len() == 1).map(|agents| &*agents[0]);
        let opening = |profile: &str| OpenSessionRequest {
            conversation: id.to_string(),
            user: asked.named(USER).unwrap_or_default().into(),
            agent: asked.named(AGENT).or(only_agent).unwrap_or_default().into(),
            profile: profile.into(),
            scope: SCOPE.into(),
            labels: asked.labels(BTreeMap::new()),
            lease: Some(asked.lease()),
            works_in_home: true,
            ..Default::default()
        };
        let is_for_snapshot = SandboxId::parse_snapshot(&asked.template).is_some();
        if !is_for_snapshot {
            match self.client.open_session(opening(&asked.template)).await {
                Err(error) if Failure::of(&error).details.get("profile") == Some(&asked.template) => {}
                opened => return Ok(opened?),
            }
        }
        if asked.template == BASE {
            return Ok(self.client.open_session(opening("")).await?);
        }
        match self.find_snapshot(&asked.template).await? {
            Some(snapshot) => self.open_from(id, &snapshot, asked).await,
            None if asked.template.starts_with("code-interpreter") => {
                Err(not_offered("the code interpreter; use the template \"base\", and run commands"))
            }
            None => Err(Kind::NotFound.because(format_args!(
                "the template {:?} is no snapshot, and no profile that this agent may use",
                asked.template
            ))),
        }
    }

    async fn open_from(&self, id: &SandboxId, snapshot: &Session, asked: &NewSandbox) -> Answer<Session> {
        if asked.named(AGENT).is_some_and(|agent| agent != snapshot.agent) {
            return Err(Kind::Invalid.because(format_args!("the snapshot is of the agent {:?}", snapshot.agent)));
        }
        self.copy(&self.wake_snapshot(snapshot).await?, id, asked.named(USER).unwrap_or(&Name::default())).await?;
        let labels = update_session_request::Labels { labels: asked.labels(environment_of(snapshot)) };
        self.update(id, UpdateSessionRequest { labels: Some(labels), lease: Some(asked.lease()), ..Default::default() })
            .await
    }
}

impl NewSandbox {
    fn check_offered(&self) -> Answer<()> {
        if self.env_vars.iter().flat_map(BTreeMap::keys).any(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(Kind::Invalid.because("a variable's name is not empty, and has no \"=\""));
        }
        let rule = self.network.iter().flat_map(|network| network.rules.keys()).next();
        let refused = [
            (self.mcp.is_some(), "the MCP gateway; an operator can give agents other servers' tools"),
            (self.iam.is_some(), "workload identities; an operator can give a profile secrets"),
            (self.volume_mounts.iter().flatten().count() > 0, "volumes; a profile can mount the host's folders"),
            (
                self.paused_retention_seconds.is_some(),
                "a sandbox's own retention; lifecycle.expire_after holds for all",
            ),
        ];
        match (refused.into_iter().find(|(applies, _)| *applies), rule) {
            (Some((_, what)), _) => Err(not_offered(what)),
            (_, Some(rule)) => Err(not_offered(format_args!("network.{rule}; a sandbox's network is its profile's"))),
            _ => Ok(()),
        }
    }

    /// Only a session says what its profile allows.
    fn check_fits(&self, session: &Session) -> Answer<()> {
        let profile = session.profile.clone().unwrap_or_default();
        if self.allows_internet == Some(false) && !(profile.allow.is_empty() && profile.ask.is_empty()) {
            return Err(not_offered("closing a profile's network; use a template whose profile allows no host"));
        }
        Resources::of(session).check_asked(self.cpu_count, self.memory_mb)
    }

    fn named(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.get(key).map(String::as_str)
    }

    fn lease(&self) -> Lease {
        let resumes_on_use = self.auto_resume.as_ref().is_some_and(|it| it.enabled);
        lease_of(self.timeout, Lease { pauses: self.auto_pause, resumes_on_use, ..Default::default() })
    }

    fn labels(&self, inherited_env: BTreeMap<String, String>) -> HashMap<String, String> {
        let is_private = self.network.as_ref().is_some_and(|network| network.allow_public_traffic == Some(false));
        prefixed(labels::METADATA, self.metadata.clone().unwrap_or_default())
            .chain(prefixed(labels::ENV, inherited_env))
            .chain(prefixed(labels::ENV, self.env_vars.clone().unwrap_or_default()))
            .chain([(labels::TEMPLATE.into(), self.template.clone())])
            .chain(is_private.then(|| (labels::PRIVATE_PORTS.into(), true.to_string())))
            .collect()
    }
}
