//! Reports each decision to the log, and each denial to the commands that are running.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};

use super::failure::Refused;
use crate::{
    model::{Denial, DenialReason, shorten},
    policy::masking::mask,
};

/// Distinct destinations kept for one command.
const MAX_DENIALS: usize = 64;
/// The log's rate limit for each session, so that one session cannot flood it.
const LINES_PER_MINUTE: u32 = 120;

#[derive(Default)]
pub struct Denials {
    subscribers: Mutex<Vec<Weak<Mutex<Vec<Denial>>>>>,
    /// When the current minute began, and how many lines were attempted in it.
    logged: Mutex<Option<(Instant, u32)>>,
    /// Read-locked while a connection is being polled. See `in_whole_steps`.
    stepping: Arc<RwLock<()>>,
}

pub struct DenialLog {
    denials: Arc<Mutex<Vec<Denial>>>,
    stepping: Arc<RwLock<()>>,
}

impl Denials {
    pub fn subscribe(&self) -> DenialLog {
        let log = Arc::default();
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&log));
        DenialLog { denials: log, stepping: self.stepping.clone() }
    }

    /// Runs `work`, keeping `DenialLog::take` out during each poll. hyper answers a malformed request before it reports
    /// the error, and a command that ended in between would miss the denial.
    pub(super) async fn in_whole_steps(&self, work: impl Future<Output = ()>) {
        let mut work = pin!(work);
        poll_fn(|context| {
            let _stepping = self.stepping.read();
            work.as_mut().poll(context)
        })
        .await;
    }

    pub(super) fn record(&self, Refused { host, port, reason }: Refused) {
        let host = shorten(&mask(&host), 255).to_lowercase();
        if self.may_log() {
            tracing::info!(host = &*host, port, %reason, "network denied");
        }
        for log in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            let mut log = log.lock();
            let first = || Denial { host: host.clone(), port, reason, count: 1 };
            let is_news = reason == DenialReason::TooManyConnections && log.iter().all(|known| known.reason != reason);
            match log.iter().position(|known| known.host == host && (known.port, known.reason) == (port, reason)) {
                Some(at) => log[at].count = log[at].count.saturating_add(1),
                None if log.len() < MAX_DENIALS => log.push(first()),
                // A limit is reported however many other denials came before.
                None if is_news => log[MAX_DENIALS - 1] = first(),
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
        let _between_steps = self.stepping.write();
        std::mem::take(&mut self.denials.lock())
    }
}
