//! Who holds how much of the state disk, and how much more each may have. Nothing here does any I/O.

use std::{collections::HashMap, sync::Arc};

use crate::{model::Budget, resources::Tenant};

/// Nobody may take the last of the room. A session must leave free one part in this many of what it holds, so the
/// largest one runs out first, and its neighbours go on.
const SESSION_LEAVES: u64 = 8;
/// On top of that, it must leave this part of what its organization holds, which many small sessions cannot get round.
const ORG_LEAVES: u64 = 16;

#[derive(Default)]
pub struct Ledger {
    sessions: HashMap<Tenant, Holding>,
    orgs: HashMap<Arc<str>, OrgHolding>,
    /// What has been granted and is not on the disk yet, so that the file system still counts it as free.
    unwritten: u64,
}

/// One session's part of the state disk, in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Holding {
    /// Its output, inputs, frozen copies and artifacts.
    pub files: u64,
    /// What its reservations hold, and how much of that they have yet to write.
    pub reserved: u64,
    pub reserved_unwritten: u64,
    /// What its workspace's disk will take once it has been written out, and what it takes now.
    pub disk: u64,
    pub disk_on_host: u64,
    /// What it has added to the database since the daemon started.
    pub records: u64,
    /// How many requests to erase its disk were taken in while there was no room for their records.
    pub last_resorts: u8,
}

#[derive(Default)]
pub struct OrgHolding {
    sessions: u64,
    /// Its part of the database, which outlasts its sessions.
    pub records: u64,
    /// What it has taken, this hour, while it had no room.
    pub overdraft: Budget,
}

/// How much more a session may hold, by each of the two limits. It is negative where it holds too much.
#[derive(Clone, Copy)]
pub struct Room {
    pub on_host: i64,
    pub in_org: i64,
}

impl Holding {
    fn size(&self) -> u64 {
        self.files + self.reserved + self.disk.max(self.disk_on_host)
    }

    pub fn unwritten(&self) -> u64 {
        self.reserved_unwritten + self.disk.saturating_sub(self.disk_on_host)
    }
}

impl Ledger {
    pub fn holding(&self, tenant: &Tenant) -> Holding {
        self.sessions.get(tenant).copied().unwrap_or_default()
    }

    pub fn org(&mut self, org: &Arc<str>) -> &mut OrgHolding {
        self.orgs.entry(org.clone()).or_default()
    }

    /// Changes a session's holding, and the totals with it.
    pub fn change(&mut self, tenant: &Tenant, change: impl FnOnce(&mut Holding)) {
        let before = self.holding(tenant);
        let mut after = before;
        change(&mut after);
        self.unwritten = self.unwritten - before.unwritten() + after.unwritten();
        let org = self.org(&tenant.org);
        org.sessions = org.sessions - before.size() + after.size();
        if after == Holding::default() {
            self.sessions.remove(tenant);
        } else {
            self.sessions.insert(tenant.clone(), after);
        }
    }

    /// Replaces what each organization is thought to have in the database, and forgets those that hold nothing.
    pub fn set_records(&mut self, sizes: Vec<(String, u64)>) {
        self.orgs.values_mut().for_each(|org| org.records = 0);
        for (org, size) in sizes {
            self.org(&org.into()).records = size;
        }
        // Sessions are not counted one by one, but none can have more records left than its organization has.
        for (tenant, holding) in &mut self.sessions {
            holding.records = holding.records.min(self.orgs.get(&tenant.org).map_or(0, |org| org.records));
        }
        self.orgs.retain(|_, org| org.sessions + org.records + org.overdraft.used() > 0);
    }

    /// What is left of `above_floor`, the free space beyond `storage.min_free`, once all that was granted is written.
    pub fn unpromised(&self, above_floor: i64) -> i64 {
        above_floor.saturating_sub_unsigned(self.unwritten)
    }

    pub fn room(&self, tenant: &Tenant, above_floor: i64, org_limit: Option<u64>) -> Room {
        let holding = self.holding(tenant);
        let org = self.orgs.get(&tenant.org).map_or(0, |org| org.sessions + org.records);
        let to_leave = (holding.size() + holding.records) / SESSION_LEAVES + org / ORG_LEAVES;
        let spare = self.unpromised(above_floor).saturating_sub_unsigned(to_leave);
        // Each byte that it takes also adds to what it must leave.
        let whole = SESSION_LEAVES * ORG_LEAVES;
        let on_host = spare.div_euclid((whole + SESSION_LEAVES + ORG_LEAVES) as i64) * whole as i64;
        let limit = org_limit.and_then(|limit| i64::try_from(limit).ok()).unwrap_or(i64::MAX);
        Room { on_host, in_org: limit.saturating_sub_unsigned(org) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const ABOVE_FLOOR: i64 = 1000 << 20;

    /// Reserves all that the session may have, and returns how many mebibytes that was.
    fn take_all(ledger: &mut Ledger, org: &str, session: &str) -> u64 {
        let tenant = Tenant::new(org, session);
        let bytes = ledger.room(&tenant, ABOVE_FLOOR, None).on_host.max(0) as u64;
        ledger.change(&tenant, |holding| {
            holding.reserved += bytes;
            holding.reserved_unwritten += bytes;
        });
        bytes / MIB
    }

    #[test]
    fn a_greedy_session_leaves_room_for_its_neighbours() {
        let mut ledger = Ledger::default();
        assert_eq!(take_all(&mut ledger, "acme", "greedy"), 842);
        assert_eq!(take_all(&mut ledger, "acme", "greedy"), 0);
        assert_eq!(take_all(&mut ledger, "acme", "neighbour"), 88);
    }

    #[test]
    fn any_number_of_greedy_sessions_leave_room_for_another_organization() {
        let mut ledger = Ledger::default();
        for session in 0..1000 {
            take_all(&mut ledger, "acme", &session.to_string());
        }
        assert_eq!(take_all(&mut ledger, "globex", "modest"), 49);
        assert!(ledger.unpromised(ABOVE_FLOOR) > 0);
    }

    #[test]
    fn an_organizations_limit_covers_all_its_sessions_and_its_records() {
        let mut ledger = Ledger::default();
        ledger.change(&Tenant::new("acme", "a"), |holding| holding.files = 10);
        ledger.change(&Tenant::new("acme", "b"), |holding| holding.disk = 20);
        ledger.set_records(vec![("acme".into(), 30), ("globex".into(), 1)]);
        let left = |ledger: &Ledger, org| ledger.room(&Tenant::new(org, "c"), ABOVE_FLOOR, Some(100)).in_org;
        assert_eq!([left(&ledger, "acme"), left(&ledger, "globex")], [40, 99]);

        ledger.change(&Tenant::new("acme", "b"), |holding| holding.disk = 0);
        assert_eq!((left(&ledger, "acme"), ledger.unwritten, ledger.sessions.len()), (60, 0, 1));
    }
}
