//! Keeps the large copies that the daemon makes for one session from delaying the calls of others.

use std::{
    fs::File,
    io::{self, Write},
    time::{Duration, Instant},
};

use crate::resources::{Account, Tenant};

/// How much of a copy may wait in memory. Left to the kernel, all of it would reach the disk in one burst.
const SYNC_EVERY: usize = 4 << 20;
const SYNC_EVERY_BESIDE_OTHERS: usize = 256 << 10;
/// A session counts as busy for this long after each of its calls.
const STAYS_BUSY: Duration = Duration::from_secs(1);
/// While another session is busy, a copy rests this many times as long as it works.
const REST: u32 = 7;
const LONGEST_REST: Duration = Duration::from_millis(100);

/// The last two sessions that made a call, the latest first.
#[derive(Default)]
pub(super) struct RecentCallers([Option<(Tenant, Instant)>; 2]);

/// Writes a large file out as it grows.
pub struct SteadyWrites {
    account: Account,
    must_hurry: Box<dyn Fn() -> bool + Send>,
    unsynced: usize,
    working_since: Instant,
}

impl RecentCallers {
    pub(super) fn note(&mut self, tenant: &Tenant) {
        if self.0[0].as_ref().is_some_and(|(latest, _)| latest != tenant) {
            self.0.swap(0, 1);
        }
        self.0[0] = Some((tenant.clone(), Instant::now()));
    }

    fn is_any_busy_but(&self, tenant: &Tenant) -> bool {
        self.0.iter().flatten().any(|(caller, at)| caller != tenant && at.elapsed() < STAYS_BUSY)
    }
}

impl Account {
    /// Once `must_hurry` says so, the copy no longer gives way to other sessions.
    pub fn steady_writes(&self, must_hurry: impl Fn() -> bool + Send + 'static) -> SteadyWrites {
        SteadyWrites {
            account: self.clone(),
            must_hurry: Box::new(must_hurry),
            unsynced: 0,
            working_since: Instant::now(),
        }
    }
}

impl SteadyWrites {
    /// This blocks.
    pub fn append(&mut self, mut file: &File, data: &[u8]) -> io::Result<()> {
        file.write_all(data)?;
        self.sync_if_due(file, data.len(), self.gives_way())
    }

    /// For a copy that is left to the kernel's writeback unless other sessions are busy. This blocks.
    pub fn note_written(&mut self, file: &File, bytes: usize) -> io::Result<()> {
        if self.gives_way() { self.sync_if_due(file, bytes, true) } else { Ok(()) }
    }

    fn gives_way(&self) -> bool {
        let Account { resources, tenant } = &self.account;
        !(self.must_hurry)() && resources.space.books.lock().recent_callers.is_any_busy_but(tenant)
    }

    fn sync_if_due(&mut self, file: &File, bytes: usize, gives_way: bool) -> io::Result<()> {
        self.unsynced += bytes;
        if self.unsynced < if gives_way { SYNC_EVERY_BESIDE_OTHERS } else { SYNC_EVERY } {
            return Ok(());
        }
        file.sync_data()?;
        if gives_way {
            std::thread::sleep(LONGEST_REST.min(self.working_since.elapsed() * REST));
        }
        self.unsynced = 0;
        self.working_since = Instant::now();
        Ok(())
    }
}
