//! Reports each decision to the log, and each denial to the commands that are running.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Refused;
use crate::{
    model::{Denial, shorten},
    policy::credentials::mask,
};

/// Distinct destinations kept for one command.
const MAX_DENIALS: usize = 64;
/// So that one session cannot flood the log.
const LINES_PER_MINUTE: u32 = 120;

#[derive(Default)]
pub struct Denials {
    subscribers: Mutex<Vec<Weak<Mutex<Vec<Denial>>>>>,
    /// When this minute began, and the lines asked for in it.
    logged: Mutex<Option<(Instant, u32)>>,
}

pub struct DenialLog(Arc<Mutex<Vec<Denial>>>);

impl Denials {
    pub fn subscribe(&self) -> DenialLog {
        let log = Arc::default();
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&log));
        DenialLog(log)
    }

    pub(super) fn record(&self, Refused { host, port, reason }: Refused) {
        let host = shorten(&mask(&host), 255).to_lowercase();
        if self.may_log() {
            tracing::info!(host = &*host, port, %reason, "network denied");
        }
        for log in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            let mut log = log.lock();
            match log.iter().position(|known| known.host == host && (known.port, known.reason) == (port, reason)) {
                Some(at) => log[at].count = log[at].count.saturating_add(1),
                None if log.len() < MAX_DENIALS => log.push(Denial { host: host.clone(), port, reason, count: 1 }),
                None => {}
            }
        }
    }

    pub fn may_log(&self) -> bool {
        let mut logged = self.logged.lock();
        logged.take_if(|(since, _)| since.elapsed() > Duration::from_mins(1));
        let (_, lines) = logged.get_or_insert_with(|| (Instant::now(), 0));
        *lines = lines.saturating_add(1);
        if *lines == LINES_PER_MINUTE + 1 {
            tracing::warn!("this session's network decisions go unlogged for the rest of the minute");
        }
        *lines <= LINES_PER_MINUTE
    }
}

impl DenialLog {
    pub fn take(self) -> Vec<Denial> {
        std::mem::take(&mut self.0.lock())
    }
}
