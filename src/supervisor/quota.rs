//! Counts something per user, organization and host, and queues those over the limit, taking users in turn.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::model::{Claim, Name, Result, exceeded};

#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<Ledger>>);

/// One of what is counted. Dropping it gives it back.
pub struct Permit {
    quota: Quota,
    owner: Owner,
}

type Owner = (Name, Name);

#[derive(Default)]
struct Ledger {
    users: HashMap<Owner, usize>,
    orgs: HashMap<Name, usize>,
    host: usize,
    /// A line for each user who waits. One who is served goes to the back.
    lines: VecDeque<(Owner, VecDeque<Waiter>)>,
}

type Waiter = (Claim, oneshot::Sender<Permit>);

impl Quota {
    pub fn take(&self, claim: &Claim) -> Result<Permit> {
        let mut ledger = self.0.lock();
        ledger.has_room(claim)?;
        Ok(self.grant(&mut ledger, claim))
    }

    /// For what was granted before a restart.
    pub fn take_regardless(&self, claim: &Claim) -> Permit {
        self.grant(&mut self.0.lock(), claim)
    }

    /// Joins the user's line, unless it has `max_waiting` in it. Dropping the receiver leaves the line.
    pub fn queue(&self, claim: &Claim, max_waiting: usize) -> Result<oneshot::Receiver<Permit>> {
        let (sender, receiver) = oneshot::channel();
        let mut ledger = self.0.lock();
        ledger.forget_those_who_left();
        let owner = claim.owner();
        let at = ledger.lines.iter().position(|(own, _)| *own == owner).unwrap_or_else(|| {
            ledger.lines.push_back((owner, VecDeque::new()));
            ledger.lines.len() - 1
        });
        let line = &mut ledger.lines[at].1;
        if line.len() >= max_waiting {
            return Err(exceeded("queued_per_user", max_waiting));
        }
        line.push_back((claim.clone(), sender));
        // Room may have come since the caller found none.
        self.serve(ledger);
        Ok(receiver)
    }

    pub fn taken(&self) -> usize {
        self.0.lock().host
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().lines.iter().flat_map(|(_, line)| line).filter(|(_, sender)| !sender.is_closed()).count()
    }

    fn grant(&self, ledger: &mut Ledger, claim: &Claim) -> Permit {
        *ledger.users.entry(claim.owner()).or_default() += 1;
        *ledger.orgs.entry(claim.org.clone()).or_default() += 1;
        ledger.host += 1;
        Permit { quota: self.clone(), owner: claim.owner() }
    }

    fn serve(&self, mut ledger: parking_lot::MutexGuard<Ledger>) {
        ledger.forget_those_who_left();
        let mut served = Vec::new();
        while let Some((claim, sender)) = ledger.next_in_turn() {
            served.push((sender, self.grant(&mut ledger, &claim)));
        }
        // A permit that nobody takes comes back through its drop, which needs the lock.
        drop(ledger);
        for (sender, permit) in served {
            let _ = sender.send(permit);
        }
    }
}

impl Ledger {
    fn has_room(&self, claim: &Claim) -> Result<()> {
        let counts = [self.users.get(&claim.owner()), self.orgs.get(&claim.org), Some(&self.host)];
        claim.check(counts.map(|count| count.copied().unwrap_or(0)))
    }

    fn next_in_turn(&mut self) -> Option<Waiter> {
        let fits = |line: &VecDeque<Waiter>| line.front().is_some_and(|(claim, _)| self.has_room(claim).is_ok());
        let at = self.lines.iter().position(|(_, line)| fits(line))?;
        let (owner, mut line) = self.lines.remove(at)?;
        let waiter = line.pop_front();
        self.lines.push_back((owner, line));
        waiter
    }

    fn forget_those_who_left(&mut self) {
        self.lines.retain_mut(|(_, line)| {
            line.retain(|(_, sender)| !sender.is_closed());
            !line.is_empty()
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut ledger = self.quota.0.lock();
        count_down(&mut ledger.users, &self.owner);
        count_down(&mut ledger.orgs, &self.owner.0);
        ledger.host -= 1;
        self.quota.serve(ledger);
    }
}

fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}
