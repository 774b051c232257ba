//! Reports each decision to the log, and each denial to the command that it belongs to.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::owners::Owner;
use crate::{
    model::{Denial, DenialReason},
    sandbox::GroupId,
};

/// Distinct destinations kept for one command.
const MAX_DENIALS: usize = 64;
/// The log's rate limit for each session, so that one session cannot flood it.
const LINES_PER_MINUTE: u32 = 120;

#[derive(Default)]
pub struct Denials {
    subscribers: Mutex<Vec<Weak<Subscriber>>>,
    /// When the current minute began, and how many lines were attempted in it.
    logged: Mutex<Option<(Instant, u32)>>,
    /// Read-locked while a connection is being polled. See `in_whole_steps`.
    stepping: Arc<RwLock<()>>,
}

/// What has been refused to one command, and to all that it started.
pub struct DenialLog {
    subscriber: Arc<Subscriber>,
    stepping: Arc<RwLock<()>>,
}

struct Subscriber {
    group: GroupId,
    denials: Mutex<Tally>,
    changed: Notify,
}

/// Each destination, with its attempts of each [`Attempt`] kind.
#[derive(Default)]
struct Tally(Vec<(Denial, [u32; 3])>);

/// One lookup of a name sends a query of each kind. So they are counted apart, and the highest count stands for all.
#[derive(Clone, Copy)]
pub enum Attempt {
    ConnectionOrIpv4Lookup,
    Ipv6Lookup,
    OtherQuery,
}

impl Denials {
    pub fn subscribe(&self, group: GroupId) -> DenialLog {
        let subscriber = Arc::new(Subscriber { group, denials: Mutex::default(), changed: Notify::new() });
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&subscriber));
        DenialLog { subscriber, stepping: self.stepping.clone() }
    }

    /// Runs `work`, keeping `DenialLog::so_far` out during each poll. hyper answers a malformed request before it reports
    /// the error, and a command that ended in between would miss the denial.
    pub(super) async fn in_whole_steps(&self, work: impl Future<Output = ()>) {
        let mut work = pin!(work);
        poll_fn(|context| {
            let _stepping = self.stepping.read();
            work.as_mut().poll(context)
        })
        .await;
    }

    /// With no owner, every command that is running gets it.
    pub(super) fn record(&self, denial: &Denial, owner: Owner, attempt: Attempt) {
        if self.may_log() {
            tracing::info!(host = &*denial.host, port = denial.port, reason = %denial.reason, "network denied");
        }
        let subscribers = self.subscribers.lock();
        let running = subscribers.iter().filter_map(Weak::upgrade);
        for subscriber in running.filter(|it| owner.is_none_or(|owner| owner == it.group)) {
            if subscriber.denials.lock().add(denial, attempt) {
                subscriber.changed.notify_one();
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

impl Tally {
    /// Returns whether there was room for it.
    fn add(&mut self, denial: &Denial, attempt: Attempt) -> bool {
        let Self(log) = self;
        // The owner may be found for one of a lookup's queries and not for the next. It is still one destination.
        let is_same = |known: &Denial| {
            (&known.host, known.port, known.reason, &known.ask)
                == (&denial.host, denial.port, denial.reason, &denial.ask)
        };
        if !log.iter().any(|(known, _)| is_same(known)) {
            // A limit is reported however many other denials came before.
            let is_limit = |denial: &Denial| denial.reason == DenialReason::TooManyConnections;
            if is_limit(denial) && !log.iter().any(|(known, _)| is_limit(known)) {
                log.truncate(MAX_DENIALS - 1);
            }
            let has_room = log.len() < MAX_DENIALS;
            log.extend(has_room.then(|| (denial.clone(), [0; 3])));
        }
        let Some((known, counts)) = log.iter_mut().find(|(known, _)| is_same(known)) else { return false };
        known.is_uncertain &= denial.is_uncertain;
        counts[attempt as usize] = counts[attempt as usize].saturating_add(1);
        true
    }

    fn denials(&self) -> Vec<Denial> {
        let counted = |(denial, counts): &(Denial, [u32; 3])| Denial {
            count: counts.iter().copied().fold(0, u32::max),
            ..denial.clone()
        };
        self.0.iter().map(counted).collect()
    }
}

impl DenialLog {
    pub fn so_far(&self) -> Vec<Denial> {
        let _between_steps = self.stepping.write();
        self.subscriber.denials.lock().denials()
    }

    /// Resolves once there has been a denial since it last did.
    pub async fn changed(&self) {
        self.subscriber.changed.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_is_one_denial_whichever_of_its_queries_has_a_known_owner() {
        let reason = DenialReason::NotAllowed;
        let denial =
            |count, is_uncertain| Denial { host: "a.test".into(), port: 0, reason, count, ask: None, is_uncertain };
        for (first, second) in [(false, true), (true, false), (true, true)] {
            let mut tally = Tally::default();
            tally.add(&denial(0, first), Attempt::ConnectionOrIpv4Lookup);
            tally.add(&denial(0, second), Attempt::Ipv6Lookup);
            assert_eq!(tally.denials(), [denial(1, first && second)]);
        }
    }
}
