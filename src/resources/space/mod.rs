//! The state disk. All that a tenant makes the daemon write there is granted first, so that none of it takes the floor,
//! `storage.min_free`, or more than its organization's limit.

mod copies;
mod database_reserve;
mod disks;
mod files;
mod heavy_writers;
mod ledger;

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use copies::RecentCallers;
pub use copies::SteadyWrites;
pub use database_reserve::DatabaseReserve;
use disks::TrackedDisk;
pub use disks::{Allowance, AttachedDisk};
pub use files::{DISK_IMAGE, Reservation, in_blocks, remove, size_of_files};
use ledger::{Holding, Ledger, Room};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use super::{Account, Tenant};
use crate::{
    config::Config,
    model::{Error, MIN_FREE, Reason, Result, SIZE_PER_ORG, Size},
};

/// What an organization that has no room may still write in an hour, so that it can clean up: the records of its
/// calls, and the start of their output.
const OVERDRAFT: Size = Size(4 << 20);
/// A session may ask this often to erase its disk with no overdraft left. Erasing it resets the count.
const LAST_RESORTS: u8 = 16;

pub struct Space {
    state_dir: PathBuf,
    config: watch::Receiver<Arc<Config>>,
    books: Mutex<Books>,
    /// Tells [`Space::watch_disks`] that a disk needs a closer watch.
    disk_capped: Notify,
    pub database_reserve: DatabaseReserve,
}

#[derive(Default)]
struct Books {
    ledger: Ledger,
    /// The disks of running sandboxes.
    disks: HashMap<Tenant, TrackedDisk>,
    /// The sessions whose disks may be written to now.
    writing: HashSet<Tenant>,
    recent_callers: RecentCallers,
}

/// The books, locked, with a reading of what they are held against.
struct Survey<'a> {
    space: &'a Space,
    books: MutexGuard<'a, Books>,
    config: Arc<Config>,
    above_floor: i64,
}

impl Space {
    pub(super) fn new(state_dir: &Path, reserve: DatabaseReserve, config: watch::Receiver<Arc<Config>>) -> Self {
        Self {
            state_dir: state_dir.to_owned(),
            config,
            books: Mutex::default(),
            disk_capped: Notify::new(),
            database_reserve: reserve,
        }
    }

    /// The bytes above the floor that nobody has been granted.
    pub fn room(&self) -> u64 {
        let survey = self.survey();
        survey.books.ledger.unpromised(survey.above_floor).max(0) as u64
    }

    /// Replaces the estimates of each organization's part of the database.
    pub fn set_records(&self, sizes: Vec<(String, u64)>) {
        self.books.lock().ledger.set_records(sizes);
    }

    fn survey(&self) -> Survey<'_> {
        let config = self.config.borrow().clone();
        let mut survey = Survey { space: self, books: self.books.lock(), config, above_floor: 0 };
        survey.read_free_space();
        survey
    }

    fn change(&self, tenant: &Tenant, change: impl FnOnce(&mut Holding)) {
        self.books.lock().ledger.change(tenant, change);
    }
}

impl Survey<'_> {
    fn read_free_space(&mut self) {
        let free = i64::try_from(free_space(&self.space.state_dir)).unwrap_or(i64::MAX);
        self.above_floor = free.saturating_sub_unsigned(self.config.storage.min_free.0).max(-1);
    }

    fn room(&self, tenant: &Tenant) -> Room {
        self.books.ledger.room(tenant, self.above_floor, self.config.storage_limit(&tenant.org).map(|size| size.0))
    }

    /// Fails unless the session may hold this many more bytes.
    fn check(&mut self, tenant: &Tenant, bytes: u64) -> Result<()> {
        if self.refusal(tenant, bytes).is_some() {
            // Data that a disk has written out since it was last measured is being counted twice.
            self.measure_unwritten_disks();
        }
        self.refusal(tenant, bytes).map_or(Ok(()), Err)
    }

    fn refusal(&self, tenant: &Tenant, bytes: u64) -> Option<Error> {
        let Room { on_host, in_org } = self.room(tenant);
        if in_org.saturating_sub_unsigned(bytes) < 0 {
            let limit = self.config.storage_limit(&tenant.org)?;
            let message = format_args!("the organization's files and records have reached its limit of {limit}");
            Some(Error::limit(Reason::DiskLimit, SIZE_PER_ORG, message))
        } else if on_host.saturating_sub_unsigned(bytes) < 0 {
            let floor = self.config.storage.min_free;
            let message = format_args!("the host has no room for this session above storage.min_free of {floor}");
            Some(Error::provider(message).with("limit", MIN_FREE))
        } else {
            None
        }
    }
}

impl Account {
    /// Fails unless the session has room for this many more bytes. It takes none.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        self.resources.space.survey().check(&self.tenant, bytes)
    }

    /// Fails unless the session has room for a record of about this size, or its organization has that much overdraft.
    pub fn check_room_for_record(&self, bytes: u64) -> Result<()> {
        let mut survey = self.resources.space.survey();
        let refusal = survey.check(&self.tenant, bytes).err();
        let overdrawn = survey.books.ledger.org(&self.tenant.org).overdraft.used();
        refusal.filter(|_| overdrawn + bytes > OVERDRAFT.0).map_or(Ok(()), Err)
    }

    /// Lets a request to erase the session's disk in without room for its record, unless too many have been.
    pub fn take_last_resort(&self) -> bool {
        let has_any = self.resources.space.books.lock().ledger.holding(&self.tenant).last_resorts < LAST_RESORTS;
        self.resources.space.change(&self.tenant, |holding| holding.last_resorts += u8::from(has_any));
        has_any
    }

    /// Counts a record that is being stored. A record is never refused once its call has been taken in.
    pub fn add_record(&self, bytes: u64) {
        let mut survey = self.resources.space.survey();
        survey.books.recent_callers.note(&self.tenant);
        let has_room = survey.refusal(&self.tenant, bytes).is_none();
        let is_on_this_disk = survey.config.database.is_none();
        let ledger = &mut survey.books.ledger;
        if is_on_this_disk {
            ledger.change(&self.tenant, |holding| holding.records += bytes);
            ledger.org(&self.tenant.org).records += bytes;
        }
        if is_on_this_disk && !has_room {
            let _ = ledger.org(&self.tenant.org).overdraft.spend(bytes, "overdraft", Size(u64::MAX));
        }
    }

    /// Sets what the session holds to what was found on the disk. The figure for a disk in use stays as it is.
    pub fn set_found(&self, files: u64, disk: u64) {
        let mut books = self.resources.space.books.lock();
        let is_in_use = books.disks.contains_key(&self.tenant);
        books.ledger.change(&self.tenant, |holding| {
            holding.files = files;
            if !is_in_use {
                holding.disk_on_host = disk;
            }
        });
    }

    /// For a session that is gone. Its records still count against its organization, and so do its artifacts.
    pub fn close(&self) {
        self.resources.space.change(&self.tenant, |holding| holding.records = 0);
    }
}

/// A file system that cannot be asked counts as full.
fn free_space(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}
