//! The record of a session.

use std::time::Duration;

use super::*;

#[derive(Clone, Debug)]
pub struct SessionRecord {
    pub id: Id,
    pub key: SessionKey,
    pub user: Name,
    pub agent: Name,
    pub profile: Name,
    /// The digest of the image that it started with.
    pub image: String,
    /// Whether its sandbox last started with a writable root.
    pub writable_root: bool,
    /// What its sandbox last started with. The working directory stays the same until the workspace is reset.
    pub layout: Layout,
    pub scope: Name,
    pub state: SessionState,
    pub generation: u32,
    pub last_reset: Option<Reset>,
    /// Where this generation's files are. Absent until its first start.
    pub storage: Option<WorkspaceStorage>,
    pub created_at: Timestamp,
    pub last_used_at: Timestamp,
    /// When a command last started or returned.
    pub last_command_at: Timestamp,
    /// The [position](super::WorkspaceHead::position) of the workspace when the last approved command started.
    pub approved_position: u64,
    /// When a retired session's files will be erased.
    pub erase_at: Option<Timestamp>,
    pub transferred_in: Budget,
    pub transferred_out: Budget,
    pub labels: Labels,
    pub lease: Option<Lease>,
    /// Whether it refuses work until it is resumed.
    pub is_paused: bool,
    /// Whether its runtime has asked for [`Layout::in_home`].
    pub works_in_home: bool,
    /// In a cluster, the node that it lives on. Empty while it has none.
    pub node: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum SessionState {
    Live,
    Suspended,
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum WorkspaceStorage {
    Disk,
    /// A tmpfs, whose files are lost when the sandbox stops.
    Memory,
}

/// The loss of a workspace's files.
#[derive(Clone, Debug)]
pub struct Reset {
    pub cause: ResetCause,
    pub at: Timestamp,
    pub lost_files: Vec<String>,
    pub lost_file_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ResetCause {
    Requested,
    Expired,
    Retired,
    Damaged,
    Restarted,
    NodeLost,
    Restored,
}

/// An hourly transfer budget. The hour starts with the first transfer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub used: u64,
    pub renews_at: Timestamp,
}

/// A profile as it is shown to callers and bound by reviews.
#[derive(Clone, Debug, PartialEq)]
pub struct ProfileSummary {
    pub name: Name,
    pub image: String,
    pub image_digest: String,
    pub limits: Limits,
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    pub allow_private: Vec<String>,
    pub writable_root: bool,
    pub secrets: Vec<SecretSummary>,
    /// Where the host's shared folders appear.
    pub mounts: Vec<String>,
    /// The image's `WorkingDir` and the name of its `User`, if the session takes them.
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

/// What a sandbox's commands use now, and the CPU time that they have had since it started.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub memory: u64,
    pub processes: u64,
    pub cpu_time: Duration,
    /// How many cores they kept busy in the last second.
    pub cores: f64,
}

/// A layer of isolation and the level at which it is in force.
#[derive(Clone, Debug)]
pub struct Layer {
    pub name: &'static str,
    pub level: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResetRequest;

impl SessionRecord {
    /// A session that has not started yet.
    pub fn new(
        Provenance { session_id, key, user, agent }: Provenance,
        profile: Name,
        scope: Name,
        image: String,
    ) -> Self {
        Self {
            id: session_id,
            key,
            user,
            agent,
            profile,
            image,
            scope,
            writable_root: false,
            layout: Layout::default(),
            state: SessionState::Suspended,
            generation: 1,
            last_reset: None,
            storage: None,
            created_at: Timestamp::now(),
            last_used_at: Timestamp::now(),
            last_command_at: Timestamp::default(),
            approved_position: 0,
            erase_at: None,
            transferred_in: Budget::default(),
            transferred_out: Budget::default(),
            labels: Labels::default(),
            lease: None,
            is_paused: false,
            works_in_home: false,
            node: String::new(),
        }
    }

    /// When its lease ends, unless it has none or is paused.
    pub fn lease_ends_at(&self) -> Option<Timestamp> {
        self.lease.filter(|_| !self.is_paused).map(|lease| lease.ends_at)
    }

    /// An audit log change about this session.
    pub fn change(&self, principal: &str, action: &str) -> Change {
        Change::new(Some(&self.key.org), principal, action, &self.key.conversation).with("session", &self.id)
    }

    pub fn start_generation(&mut self, reset: Reset) {
        self.generation += 1;
        self.last_reset = Some(reset);
        self.storage = None;
        self.approved_position = 0;
        self.erase_at = None;
        if self.state == SessionState::Live {
            self.state = SessionState::Suspended;
        }
    }

    /// Fails if the caller expects another generation of the workspace, as it does after a reset.
    pub fn check_generation(&self, expected: u32) -> Result<(), Error> {
        let current = self.generation;
        match &self.last_reset {
            _ if expected == current => Ok(()),
            Some(reset) if expected < current => Err(reset.error(current)),
            _ => Err(Error::invalid(format_args!("the workspace is at generation {current}, not {expected}"))),
        }
    }
}

impl Reset {
    pub fn new<'a>(cause: ResetCause, lost: impl ExactSizeIterator<Item = &'a str>) -> Self {
        let lost_file_count = lost.len();
        Self { cause, at: Timestamp::now(), lost_files: within(4096, lost.take(100)), lost_file_count }
    }

    fn error(&self, generation: u32) -> Error {
        let Self { cause, at, lost_file_count: count, .. } = self;
        let files = within(1024, self.lost_files.iter().map(String::as_str));
        let message = match cause {
            ResetCause::Restored => format!("the workspace was restored from a snapshot at {at}"),
            _ => format!("the workspace was reset at {at} ({cause}), and {count} staged files were lost"),
        };
        Reason::WorkspaceReset
            .because(message)
            .with("generation", generation)
            .with("cause", cause)
            .with("lost_files", serde_json::Value::from(files))
            .with("lost_file_count", count)
    }
}

impl Budget {
    /// Takes `bytes` out of the limit called `name`. If they would fit in the next hour, the error says when that is.
    pub fn spend(&mut self, bytes: u64, name: &str, per_hour: Size) -> Result<(), Error> {
        let now = Timestamp::now();
        if self.renews_at <= now {
            *self = Self { used: 0, renews_at: now + Duration::from_hours(1) };
        }
        if self.used.saturating_add(bytes) > per_hour.0 {
            let message = format_args!("this would take the session over {per_hour} in an hour");
            let retry_after = (bytes <= per_hour.0).then(|| self.renews_at.remaining());
            return Err(Error { retry_after, ..Error::limit(Reason::TransferLimit, name, message) });
        }
        self.used += bytes;
        Ok(())
    }

    pub fn used(&self) -> u64 {
        if self.renews_at <= Timestamp::now() { 0 } else { self.used }
    }

    pub fn refund(&mut self, bytes: u64) {
        self.used = self.used.saturating_sub(bytes);
    }
}

fn within<'a>(bytes: usize, paths: impl Iterator<Item = &'a str>) -> Vec<String> {
    paths
        .scan(bytes, |left, path| {
            *left = left.checked_sub(path.len())?;
            Some(path.to_owned())
        })
        .collect()
}
