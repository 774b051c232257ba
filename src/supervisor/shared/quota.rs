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

/// One unit of a quota. Dropping the permit gives it back.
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

    /// Takes a permit even over the limit, for something that had one before a restart.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Counted;

    fn claim(org: &str, user: &str, limits: [usize; 3]) -> Claim {
        Claim { kind: Counted::Commands, org: org.parse().unwrap(), user: user.parse().unwrap(), limits }
    }

    fn limit_hit<T>(outcome: Result<T>) -> String {
        outcome.err().expect("a refusal").details["limit"].clone()
    }

    #[test]
    fn a_refusal_names_the_narrowest_limit_that_is_full() {
        let quota = Quota::default();
        let take = |org, user| quota.take(&claim(org, user, [1, 2, 3]));
        let _first = take("acme", "a").unwrap();
        assert_eq!(limit_hit(take("acme", "a")), "commands_per_user");
        let _second = take("acme", "b").unwrap();
        assert_eq!(limit_hit(take("acme", "c")), "commands_per_org");
        // The same user's name in another organization is another user.
        let third = take("globex", "a").unwrap();
        assert_eq!(limit_hit(take("globex", "b")), "commands_per_host");
        drop(third);
        assert!(take("globex", "b").is_ok());
    }

    #[test]
    fn users_are_served_in_turn_however_many_each_has_waiting() {
        let quota = Quota::default();
        let of = |user| claim("acme", user, [9, 9, 1]);
        let mut held = quota.take(&of("greedy")).unwrap();
        let mut waiting: Vec<_> =
            ["greedy", "greedy", "greedy", "modest"].map(|user| (user, quota.queue(&of(user), 9).unwrap())).into();
        let mut order = Vec::new();
        for _ in 0..waiting.len() {
            drop(held);
            let (user, permit) =
                waiting.iter_mut().find_map(|(user, turn)| Some((*user, turn.try_recv().ok()?))).unwrap();
            order.push(user);
            held = permit;
        }
        assert_eq!(order, ["greedy", "modest", "greedy", "greedy"]);
    }

    #[test]
    fn a_user_at_their_own_limit_holds_up_nobody_else() {
        let quota = Quota::default();
        let of = |user| claim("acme", user, [1, 9, 9]);
        let _held = quota.take(&of("a")).unwrap();
        let mut blocked = quota.queue(&of("a"), 9).unwrap();
        assert!(quota.queue(&of("b"), 9).unwrap().try_recv().is_ok());
        assert!(blocked.try_recv().is_err());
    }

    #[test]
    fn a_line_is_bounded_and_whoever_leaves_it_frees_a_place_and_leaks_no_permit() {
        let quota = Quota::default();
        let claim = claim("acme", "a", [1, 1, 1]);
        let held = quota.take(&claim).unwrap();
        let waiter = quota.queue(&claim, 1).unwrap();
        assert_eq!(limit_hit(quota.queue(&claim, 1)), "queued_per_user");
        drop(waiter);
        let served_and_gone = quota.queue(&claim, 1).unwrap();
        drop(held);
        assert_eq!((quota.taken(), quota.waiting()), (1, 0));
        drop(served_and_gone);
        assert_eq!(quota.taken(), 0);
    }

    #[test]
    fn a_permit_from_before_a_restart_counts_even_over_the_limit() {
        let quota = Quota::default();
        let claim = claim("acme", "a", [1, 1, 1]);
        let [first, _second] = [(); 2].map(|()| quota.take_regardless(&claim));
        drop(first);
        assert_eq!(limit_hit(quota.take(&claim)), "commands_per_user");
    }
}
