//! The tables of the file that are plain settings, with their defaults.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use url::Url;

use crate::{
    model::{HOST_IMAGE, Layout, Limits, Name, ProfileSummary, Size},
    policy::{Allowlist, Hidden, HostName, Mode, Rule, Secret},
};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub image: String,
    pub root: RootMode,
    pub working_dir: Whose,
    pub user: Whose,
    pub limits: Limits,
    pub network: Arc<Allowlist>,
    pub mounts: super::mounts::Mounts,
    /// The secrets, keyed by the environment variable that holds each one's placeholder.
    pub secrets: Arc<BTreeMap<String, Secret>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RootMode {
    ReadOnly,
    Writable,
}

/// Whether a setting is the sandbox's usual one, or is taken from the image.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Whose {
    Sandbox,
    Image,
}

/// How the daemon connects to the hosts that sandboxes are allowed to reach.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// Static addresses for host names, tried before DNS.
    pub hosts: BTreeMap<HostName, IpAddr>,
    pub proxy: Option<Proxy>,
    /// A file of CA certificates to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    #[serde(skip)]
    pub authorities: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// `HOST:PORT`.
    pub address: String,
    /// A file that holds `USER:PASSWORD`.
    pub credentials_file: Option<PathBuf>,
    #[serde(skip)]
    pub credentials: Hidden,
    /// The destinations that are dialled directly, without the proxy.
    #[serde(default)]
    pub bypass: Vec<Rule>,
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
    /// The mode of a write while a process of an approved command is still running.
    pub edits_while_running: Mode,
    /// The longest that a grant may last. Zero turns grants off.
    #[serde(with = "humantime_serde")]
    pub max_grant: Duration,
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
    #[serde(with = "humantime_serde")]
    pub keep_artifacts: Duration,
    /// How long audit entries are kept. It also applies to tombstones, and to expired or revoked tokens.
    #[serde(with = "humantime_serde")]
    pub keep_audit: Duration,
    /// How many sandboxes are built in advance, so that a new session need not wait for one.
    pub spare_sandboxes: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// The free space on the state directory's file system that no tenant may take.
    pub min_free: Size,
    /// The most that one organization may hold there.
    pub size_per_org: Option<Size>,
    /// The most that one image may unpack to.
    pub image_size: Size,
    pub image_files: u64,
    /// An `s3://BUCKET/PREFIX` URL at which to store artifacts, instead of the state directory.
    pub artifacts: Option<Url>,
}

impl Profile {
    pub fn summary(&self, name: &Name, image_digest: &str, layout: &Layout) -> ProfileSummary {
        let texts = |rules: &[Rule]| rules.iter().map(|rule| rule.text.clone()).collect();
        ProfileSummary {
            name: name.clone(),
            image: self.image.clone(),
            image_digest: image_digest.into(),
            limits: self.limits.clone(),
            allow: texts(&self.network.allow),
            ask: texts(&self.network.ask),
            deny: texts(&self.network.deny),
            allow_private: self.network.allow_private.iter().map(ToString::to_string).collect(),
            writable_root: self.root == RootMode::Writable,
            secrets: self.secrets.iter().map(|(name, secret)| secret.summary(name)).collect(),
            mounts: self.mounts.keys().map(|place| place.to_string_lossy().into_owned()).collect(),
            working_dir: layout.working_dir.clone(),
            user: layout.user.as_ref().map(|user| user.name.clone()),
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            image: HOST_IMAGE.into(),
            root: RootMode::ReadOnly,
            working_dir: Whose::Sandbox,
            user: Whose::Sandbox,
            limits: Limits::default(),
            mounts: BTreeMap::new(),
            network: Arc::default(),
            secrets: Arc::default(),
        }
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
        Self {
            expire_after,
            pending_per_user: 64,
            pending_per_org: 1000,
            pending_per_host: 4000,
            edits_while_running: Mode::Confirm,
            max_grant: Duration::from_hours(8),
        }
    }
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            suspend_after: Duration::from_mins(15),
            expire_after: Duration::from_hours(7 * 24),
            retire_grace: Duration::from_hours(1),
            keep_tool_calls: Duration::from_hours(90 * 24),
            keep_artifacts: Duration::from_hours(30 * 24),
            keep_audit: Duration::from_hours(400 * 24),
            spare_sandboxes: 1,
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            min_free: Size(1 << 30),
            size_per_org: None,
            image_size: Size(32 << 30),
            image_files: 2_000_000,
            artifacts: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// The address on which this node listens for other nodes, with mutual TLS.
    pub listen: SocketAddr,
    /// How long a node may go without renewing its lease before it counts as lost.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// How long a node that stopped cleanly has to come back before its workspaces are given up.
    #[serde(with = "humantime_serde")]
    pub restart_grace: Duration,
}

impl Default for Cluster {
    fn default() -> Self {
        let listen = (Ipv4Addr::UNSPECIFIED, 7444).into();
        Self { listen, lease: Duration::from_secs(30), restart_grace: Duration::from_mins(5) }
    }
}
