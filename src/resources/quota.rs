//! Counts something per member, organization and host, and queues those over the limit, taking members in turn.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Tenant;
use crate::model::{Claim, Result, check_levels, exceeded};

#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<Ledger>>);

/// A request for some of a quota. It is granted while every level is under its limit, so the last one may overshoot.
#[derive(Clone)]
pub struct Demand {
    /// Starts the name of the limit in a refusal, as in `commands_per_user`.
    pub resource: &'static str,
    pub tenant: Tenant,
    /// The limits for the member, its organization and the host, in that order.
    pub limits: [usize; 3],
    pub amount: usize,
}

/// Some of a quota. Dropping the permit gives it back.
pub struct Permit {
    quota: Quota,
    tenant: Tenant,
    amount: usize,
}

#[derive(Default)]
struct Ledger {
    members: HashMap<Tenant, usize>,
    orgs: HashMap<Arc<str>, usize>,
    host: usize,
    /// A line for each member who waits. One who is served goes to the back.
    lines: VecDeque<(Tenant, VecDeque<Waiter>)>,
}

type Waiter = (Demand, oneshot::Sender<Permit>);

impl From<&Claim> for Demand {
    fn from(Claim { kind, org, user, limits }: &Claim) -> Self {
        Self { resource: kind.into(), tenant: Tenant::new(org, user), limits: *limits, amount: 1 }
    }
}

impl Quota {
    pub fn take(&self, demand: impl Into<Demand>) -> Result<Permit> {
        let demand = demand.into();
        let mut ledger = self.0.lock();
        ledger.has_room(&demand)?;
        Ok(self.grant(&mut ledger, demand))
    }

    /// Takes a permit even over the limit, for something that is in use already.
    pub fn take_regardless(&self, demand: impl Into<Demand>) -> Permit {
        self.grant(&mut self.0.lock(), demand.into())
    }

    /// Waits in turn, for as long as it takes.
    pub async fn wait_for(&self, demand: Demand) -> Result<Permit> {
        match self.take(demand.clone()) {
            Ok(permit) => Ok(permit),
            Err(full) => self.queue(demand, usize::MAX)?.await.map_err(|_| full),
        }
    }

    /// Joins the member's line, unless it has `max_waiting` in it. Dropping the receiver leaves the line.
    pub fn queue(&self, demand: impl Into<Demand>, max_waiting: usize) -> Result<oneshot::Receiver<Permit>> {
        let demand = demand.into();
        let (sender, receiver) = oneshot::channel();
        let mut ledger = self.0.lock();
        ledger.forget_those_who_left();
        let at = ledger.lines.iter().position(|(own, _)| *own == demand.tenant).unwrap_or_else(|| {
            ledger.lines.push_back((demand.tenant.clone(), VecDeque::new()));
            ledger.lines.len() - 1
        });
        let line = &mut ledger.lines[at].1;
        if line.len() >= max_waiting {
            return Err(exceeded("queued_per_user", max_waiting));
        }
        line.push_back((demand, sender));
        // Room may have come since the caller found none.
        self.serve(ledger);
        Ok(receiver)
    }

    /// Fails as `take` would, and takes nothing.
    pub fn check(&self, demand: &Demand) -> Result<()> {
        self.0.lock().has_room(demand)
    }

    pub fn taken(&self) -> usize {
        self.0.lock().host
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().lines.iter().flat_map(|(_, line)| line).filter(|(_, sender)| !sender.is_closed()).count()
    }

    fn grant(&self, ledger: &mut Ledger, Demand { tenant, amount, .. }: Demand) -> Permit {
        ledger.add(&tenant, amount);
        Permit { quota: self.clone(), tenant, amount }
    }

    fn serve(&self, mut ledger: parking_lot::MutexGuard<Ledger>) {
        ledger.forget_those_who_left();
        let mut served = Vec::new();
        while let Some((demand, sender)) = ledger.next_in_turn() {
            served.push((sender, self.grant(&mut ledger, demand)));
        }
        // A permit that nobody takes comes back through its drop, which needs the lock.
        drop(ledger);
        for (sender, permit) in served {
            let _ = sender.send(permit);
        }
    }
}

impl Ledger {
    fn has_room(&self, Demand { resource, tenant, limits, .. }: &Demand) -> Result<()> {
        check_levels(resource, self.counts(tenant), *limits)
    }

    fn counts(&self, tenant: &Tenant) -> [usize; 3] {
        [self.members.get(tenant), self.orgs.get(&tenant.org), Some(&self.host)].map(|count| *count.unwrap_or(&0))
    }

    fn add(&mut self, tenant: &Tenant, amount: usize) {
        *self.members.entry(tenant.clone()).or_default() += amount;
        *self.orgs.entry(tenant.org.clone()).or_default() += amount;
        self.host += amount;
    }

    fn next_in_turn(&mut self) -> Option<Waiter> {
        let fits =
            |(demand, _): &Waiter| self.counts(&demand.tenant).iter().zip(&demand.limits).all(|(n, max)| n < max);
        let at = self.lines.iter().position(|(_, line)| line.front().is_some_and(fits))?;
        let (tenant, mut line) = self.lines.remove(at)?;
        let waiter = line.pop_front();
        self.lines.push_back((tenant, line));
        waiter
    }

    fn forget_those_who_left(&mut self) {
        self.lines.retain_mut(|(_, line)| {
            line.retain(|(_, sender)| !sender.is_closed());
            !line.is_empty()
        });
    }
}

impl Permit {
    /// Raises the permit to `amount` whatever the limits, if it is smaller.
    pub fn raise_to(&mut self, amount: usize) {
        if amount > self.amount {
            self.quota.0.lock().add(&self.tenant, amount - self.amount);
            self.amount = amount;
        }
    }

    /// Gives back all but `amount`.
    pub fn lower_to(&mut self, amount: usize) {
        let surplus = self.amount.saturating_sub(amount);
        self.amount -= surplus;
        let mut ledger = self.quota.0.lock();
        count_down(&mut ledger.members, &self.tenant, surplus);
        count_down(&mut ledger.orgs, &self.tenant.org, surplus);
        ledger.host -= surplus;
        self.quota.serve(ledger);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.lower_to(0);
    }
}

fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K, amount: usize) {
    match counts.get_mut(key) {
        Some(count) if *count > amount => *count -= amount,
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

    #[test]
    fn amounts_add_up_and_a_raised_permit_gives_all_of_its_amount_back() {
        let quota = Quota::default();
        let demand = |amount| Demand { resource: "bytes", tenant: Tenant::new("acme", "a"), limits: [10; 3], amount };
        let mut first = quota.take(demand(4)).unwrap();
        let second = quota.take(demand(4)).unwrap();
        first.raise_to(6);
        assert_eq!(limit_hit(quota.take(demand(1))), "bytes_per_user");
        drop(first);
        assert_eq!(quota.taken(), 4);
        drop(second);
        assert!(quota.0.lock().members.is_empty());
    }
}
