//! Describing a sandbox, connecting to it, and its timeout, pause, fork and end.

use axum::{http::StatusCode, response::IntoResponse};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Account,
    labels::{self, group, label},
};
use crate::{
    client::new_request_id,
    e2b::{
        body::json_response,
        ids::SandboxId,
        inside::check_alive,
        problem::{Answer, Kind, not_offered},
        session_of,
        waiting::{USUAL_PATIENCE, reached},
    },
    model::Timestamp,
    proto::*,
};

/// The SDKs choose what to send by the version of E2B's agent. This one has all that `inside/` serves.
const AGENT_VERSION: &str = "0.5.7";
const USUAL_TIMEOUT_SECONDS: u32 = 300;
const MAX_FORKS: u32 = 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connecting {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewTimeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pausing {
    /// Older SDKs send `true` unasked, so it cannot be refused.
    #[serde(rename = "memory")]
    _keeps_memory: Option<bool>,
    /// A pause saves nothing that an unhealthy sandbox could spoil.
    #[serde(rename = "requireHealthyGuest")]
    _is_strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forking {
    timeout: Option<u32>,
    count: Option<u32>,
}

/// A profile's limits, in E2B's units.
pub struct Resources {
    cpus: u32,
    memory_mb: u64,
    disk_mb: u64,
}

impl Account {
    /// Makes the sandbox's tokens, unless it has them, and gives all that an SDK needs to use it.
    pub(super) async fn hand_out(&self, id: &SandboxId, session: &Session) -> Answer<Value> {
        let access_token = id.access_token(&self.key);
        let traffic_token = label(session, labels::PRIVATE_PORTS).map(|_| id.traffic_token(&self.key));
        let for_ports = traffic_token.clone().unwrap_or_else(|| id.public_token());
        for (secret, ports_only) in [(access_token.clone(), false), (for_ports, true)] {
            let request =
                CreateSessionTokenRequest { org: String::new(), conversation: id.to_string(), secret, ports_only };
            self.client.sandbox().create_session_token(request).await?;
        }
        let mut sandbox = self.describe(session);
        sandbox["envdAccessToken"] = access_token.into();
        sandbox["trafficAccessToken"] = traffic_token.into();
        Ok(sandbox)
    }

    pub(super) fn describe(&self, session: &Session) -> Value {
        let Resources { cpus, memory_mb, disk_mb } = Resources::of(session);
        let lease = session.lease.unwrap_or_default();
        json!({
            "sandboxID": session.conversation,
            "clientID": "sandboxd",
            "templateID": label(session, labels::TEMPLATE).unwrap_or_default(),
            "domain": self.domain,
            "envdVersion": AGENT_VERSION,
            "state": state_of(session),
            "metadata": group(&session.labels, labels::METADATA),
            "startedAt": session.create_time.unwrap_or_default().to_string(),
            "endAt": lease.end_time.unwrap_or_default().to_string(),
            "cpuCount": cpus,
            "memoryMB": memory_mb,
            "diskSizeMB": disk_mb,
            "allowInternetAccess": session.profile.as_ref().is_some_and(|profile| !profile.allow.is_empty()),
            "network": { "allowPublicTraffic": label(session, labels::PRIVATE_PORTS).is_none() },
            "lifecycle": { "onTimeout": if lease.pauses { "pause" } else { "kill" }, "autoResume": lease.resumes_on_use },
            "pausedRetentionSeconds": null,
            "expiresAt": null,
        })
    }

    /// Resumes a paused sandbox. A running one keeps its timeout, unless the new one ends later.
    pub(super) async fn connect(&self, id: &SandboxId, asked: Connecting) -> Answer {
        if asked.memory == Some(true) {
            return Err(not_offered("restoring a sandbox's memory"));
        }
        let session = self.find(id).await?;
        Resources::of(&session).check_asked(asked.cpu_count, asked.memory_mb)?;
        let current = session.lease.unwrap_or_default();
        let lease = lease_of(asked.timeout, current);
        let seconds_left = Timestamp::from_parts(current.end_time.unwrap_or_default().seconds, 0).remaining().as_secs();
        let is_longer = lease.duration.is_some_and(|duration| duration.seconds as u64 > seconds_left);
        let status = if session.paused { StatusCode::CREATED } else { StatusCode::OK };
        let update = UpdateSessionRequest { lease: Some(lease), paused: Some(false), ..Default::default() };
        let session = if session.paused || is_longer { self.update(id, update).await? } else { session };
        check_alive(&session)?;
        Ok((status, json_response(&self.hand_out(id, &session).await?)).into_response())
    }

    pub(super) async fn set_timeout(&self, id: &SandboxId, NewTimeout { timeout }: NewTimeout) -> Answer<()> {
        let lease = lease_of(Some(timeout), self.find_running(id).await?.lease.unwrap_or_default());
        self.update(id, UpdateSessionRequest { lease: Some(lease), ..Default::default() }).await.map(drop)
    }

    pub(super) async fn pause(&self, id: &SandboxId, _: Pausing) -> Answer<()> {
        self.find_running(id).await?;
        self.update(id, UpdateSessionRequest { paused: Some(true), ..Default::default() }).await.map(drop)
    }

    pub(super) async fn kill(&self, id: &SandboxId) -> Answer<()> {
        // This also finds one that has lost its files. Deleting an id that never had a session would leave a record.
        session_of(&self.client, id).await?;
        self.delete(id).await
    }

    /// Each fork succeeds or fails by itself.
    pub(super) async fn fork(&self, id: &SandboxId, Forking { timeout, count }: Forking) -> Answer<Value> {
        let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
        let count = count.ok_or_else(|| Kind::Invalid.because(format_args!("count is 1 to {MAX_FORKS}")))?;
        let parent = self.find_running(id).await?;
        let lease = Some(lease_of(timeout, parent.lease.unwrap_or_default()));
        let make = async |fork: &SandboxId| {
            self.copy(&parent, fork, "").await?;
            let session = self.update(fork, UpdateSessionRequest { lease, ..Default::default() }).await?;
            self.hand_out(fork, &session).await
        };
        let mut results = Vec::new();
        for _ in 0..count {
            let fork = SandboxId::of_sandbox(&self.identity.org, &new_request_id());
            results.push(match self.whole_or_nothing(&fork, make(&fork)).await {
                Ok(sandbox) => json!({ "sandbox": sandbox }),
                Err(problem) => json!({ "error": problem.in_http() }),
            });
        }
        Ok(results.into())
    }

    /// An empty `user` is the source's own.
    pub(super) async fn copy(&self, source: &Session, to: &SandboxId, user: &str) -> Answer<()> {
        let request = ForkSessionRequest {
            session: Some(source.reference(Some(USUAL_PATIENCE))),
            new_conversation: to.to_string(),
            user: user.into(),
            ..Default::default()
        };
        let call = self.client.sandbox().fork_session(request).await?.into_inner().call;
        reached(&self.client, call, CallState::Finished).await.map(drop)
    }

    pub(super) async fn find_running(&self, id: &SandboxId) -> Answer<Session> {
        let session = self.find(id).await?;
        if session.paused {
            Err(Kind::Paused.because("the sandbox is paused; connect to it first"))
        } else {
            Ok(session)
        }
    }
}

impl Resources {
    pub fn of(session: &Session) -> Self {
        let limits = session.profile.as_ref().and_then(|profile| profile.limits).unwrap_or_default();
        Self { cpus: limits.cpus.ceil() as u32, memory_mb: limits.memory_bytes >> 20, disk_mb: limits.disk_bytes >> 20 }
    }

    pub fn check_asked(&self, cpus: Option<u32>, memory_mb: Option<u64>) -> Answer<()> {
        if cpus.is_none_or(|cpus| cpus == self.cpus) && memory_mb.is_none_or(|size| size == self.memory_mb) {
            return Ok(());
        }
        Err(not_offered(format_args!("other sizes than the profile's {} CPUs and {} MiB", self.cpus, self.memory_mb)))
    }
}

/// A lease on the same `terms` that lasts for a sandbox's timeout.
pub fn lease_of(timeout: Option<u32>, terms: Lease) -> Lease {
    let seconds = timeout.unwrap_or(USUAL_TIMEOUT_SECONDS).into();
    Lease { duration: Some(prost_types::Duration { seconds, nanos: 0 }), ..terms }
}

pub fn state_of(session: &Session) -> &'static str {
    if session.paused { "paused" } else { "running" }
}
