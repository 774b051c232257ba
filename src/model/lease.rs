//! What a runtime keeps with a session: its labels, and the lease that ends it.

use std::{collections::BTreeMap, ops::Deref, sync::Arc, time::Duration};

use super::{Error, Result, Timestamp};

const MAX_LABELS: usize = 256;
const MAX_LABEL_BYTES: usize = 32 << 10;
const LONGEST_LEASE: Duration = Duration::from_hours(3660 * 24);

/// A runtime's own notes. They are shared, since a session's record is copied often.
#[derive(Clone, Debug, Default)]
pub struct Labels(pub Arc<BTreeMap<String, String>>);

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub duration: Duration,
    pub ends_at: Timestamp,
    /// Whether its end pauses the session, or deletes the conversation.
    pub pauses: bool,
    pub resumes_on_use: bool,
}

impl Labels {
    pub fn new(labels: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let labels = Self(Arc::new(labels.into_iter().collect()));
        if labels.len() > MAX_LABELS || labels.size() > MAX_LABEL_BYTES {
            return Err(Error::invalid("a session has at most 256 labels, in 32 KiB"));
        }
        Ok(labels)
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.keys().chain(self.values()).map(String::as_str)
    }

    pub fn size(&self) -> usize {
        self.texts().map(str::len).sum()
    }
}

impl Deref for Labels {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Lease {
    /// A lease that starts now.
    pub fn new(duration: Duration, pauses: bool, resumes_on_use: bool) -> Result<Self> {
        if duration > LONGEST_LEASE {
            return Err(Error::invalid("a lease lasts 10 years at most"));
        }
        Ok(Self { duration, ends_at: Timestamp::now() + duration, pauses, resumes_on_use })
    }

    pub fn renewed(self) -> Self {
        Self { ends_at: Timestamp::now() + self.duration, ..self }
    }
}
