//! Room for workspaces. Their disks are sparse, and together far larger than the host's.
//!
//! So each disk that may be written to is lent a part of the room, and the kernel holds it to that *ceiling*: a write
//! beyond it fails at once with ENOSPC, and none is accepted that the host could not take later. Ceilings are raised as
//! disks fill, and lowered when others need the room. A disk whose whole size fits in its part has no ceiling.

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use super::{Books, Space, Survey, remove, size_of_files};
use crate::{
    model::{Error, Reason, Result},
    resources::{Account, Tenant},
    sandbox::{Disk, DiskUsage},
};

/// How often disks are measured while one has a ceiling, and while none has.
const CLOSE_WATCH: Duration = Duration::from_millis(10);
const LOOSE_WATCH: Duration = Duration::from_millis(500);
/// How often disks that nothing writes to are measured, while their last writes reach the host.
const IDLE_WATCH: Duration = Duration::from_secs(2);
/// A disk with less than this left under its ceiling has reached it.
const NEARLY_NONE: u64 = 1 << 20;
/// A disk counts as growing for this long after it has gained [`NEARLY_NONE`].
const STILL_GROWING: Duration = Duration::from_secs(3);

pub(super) struct TrackedDisk {
    disk: Arc<Disk>,
    usage: DiskUsage,
    /// What the image took on the host when it was attached, besides its files' blocks.
    overhead: u64,
    /// The bytes of inode tables in use then, and the most since. A table's blocks are never given back to the host.
    first_inodes: u64,
    most_inodes: u64,
    /// When it last gained [`NEARLY_NONE`], and the least that it has used since.
    grew_at: Option<Instant>,
    least_used: u64,
    /// The most that its files' blocks may take.
    ceiling: u64,
    /// The last attempt to move the ceiling failed, as it does when descriptors have run out.
    is_stuck: bool,
    writers: Vec<Arc<Writer>>,
}

/// Something that may write to a disk: a command with all that it starts, or a write through the API.
struct Writer {
    /// The ceiling that it has been promised.
    promised: u64,
    used_at_start: u64,
    has_reached_ceiling: AtomicBool,
    stop: Box<dyn Fn(Error) + Send + Sync>,
}

/// A running sandbox's disk, which is counted closely until this is dropped.
pub struct AttachedDisk {
    account: Account,
    disk: Weak<Disk>,
}

/// Lets something write to a disk, until it is dropped.
pub struct Allowance {
    account: Account,
    writer: Arc<Writer>,
}

impl Account {
    /// Nothing has been written to the disk since it was mounted.
    pub fn attach(&self, disk: Arc<Disk>) -> Result<AttachedDisk> {
        let usage = disk.usage()?;
        let attached = AttachedDisk { account: self.clone(), disk: Arc::downgrade(&disk) };
        let tracked = TrackedDisk {
            disk,
            usage,
            overhead: usage.on_host.saturating_sub(usage.blocks),
            first_inodes: usage.inodes,
            most_inodes: usage.inodes,
            grew_at: None,
            least_used: usage.on_host.max(usage.blocks),
            ceiling: usage.capacity,
            is_stuck: false,
            writers: Vec::new(),
        };
        let mut books = self.resources.space.books.lock();
        books.disks.insert(self.tenant.clone(), tracked);
        books.note(&self.tenant);
        Ok(attached)
    }

    /// Moves an image that was kept as a file to where the session's disk lies, which must not be attached. This blocks.
    pub fn replace_disk(&self, from: &Path, image: &Path) -> std::io::Result<()> {
        let size = size_of_files(from, |_| true);
        std::fs::rename(from, image)?;
        self.resources.space.change(&self.tenant, |holding| {
            holding.files = holding.files.saturating_sub(size);
            (holding.disk, holding.disk_on_host) = (size, size);
        });
        Ok(())
    }

    /// Removes the image of a disk that is not attached, if it is there. This blocks.
    pub fn remove_disk(&self, image: &Path) -> anyhow::Result<()> {
        remove(image)?;
        self.resources.space.change(&self.tenant, |holding| {
            holding.disk = 0;
            holding.disk_on_host = 0;
            holding.last_resorts = 0;
        });
        Ok(())
    }
}

impl AttachedDisk {
    /// Lets the disk grow by `promised` bytes for certain, and by its part of the room beyond that. `stop` is called if
    /// the disk then grows until no room is left.
    pub fn allow(&self, promised: u64, stop: impl Fn(Error) + Send + Sync + 'static) -> Result<Allowance> {
        let tenant = &self.account.tenant;
        let mut survey = self.account.resources.space.survey();
        survey.books.measure(tenant);
        let gone = || Reason::Interrupted.because("the sandbox has stopped");
        let tracked = self.find(&mut survey.books).ok_or_else(gone)?;
        let promised = promised.min(tracked.usage.capacity.saturating_sub(tracked.usage.blocks));
        let writer = Arc::new(Writer {
            promised: if promised > 0 { tracked.usage.blocks + promised } else { 0 },
            used_at_start: tracked.used(),
            has_reached_ceiling: AtomicBool::new(false),
            stop: Box::new(stop),
        });
        if promised > 0 {
            survey.check(tenant, promised)?;
        }
        let tracked = self.find(&mut survey.books).ok_or_else(gone)?;
        tracked.writers.push(writer.clone());
        tracked.is_stuck = false;
        survey.books.note(tenant);
        survey.fit_ceilings();
        let (is_capped, is_stuck) =
            self.find(&mut survey.books).map_or((false, true), |it| (it.is_capped(), it.is_stuck));
        if is_capped {
            survey.space.disk_capped.notify_one();
        }
        drop(survey);

        // The ceiling that the last writer left says nothing about this one.
        writer.has_reached_ceiling.store(false, Ordering::Relaxed);
        let allowance = Allowance { account: self.account.clone(), writer };
        if is_stuck {
            Err(Error::provider("the workspace's disk could not be given its ceiling"))
        } else {
            Ok(allowance)
        }
    }

    /// Call this once the sandbox has stopped, and its disk has been written out. It unmounts the disk, so it blocks.
    pub fn detach(&self) {
        let tenant = &self.account.tenant;
        let mut books = self.account.resources.space.books.lock();
        if self.find(&mut books).is_none() {
            return;
        }
        books.measure(tenant);
        books.writing.remove(tenant);
        let Some(tracked) = books.disks.remove(tenant) else { return };
        // Blocks that were allocated and never written still count, since the next command may write to them.
        books.ledger.change(tenant, |holding| holding.disk = tracked.usage.blocks);
        drop(books);
    }

    fn find<'a>(&self, books: &'a mut Books) -> Option<&'a mut TrackedDisk> {
        books.disks.get_mut(&self.account.tenant).filter(|tracked| Arc::as_ptr(&tracked.disk) == self.disk.as_ptr())
    }
}

impl Drop for AttachedDisk {
    fn drop(&mut self) {
        self.detach();
    }
}

impl Allowance {
    /// Whether the disk has been at its ceiling, so that writes may have failed.
    pub fn has_reached_ceiling(&self) -> bool {
        self.account.resources.space.books.lock().measure(&self.account.tenant);
        self.writer.has_reached_ceiling.load(Ordering::Relaxed)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut books = self.account.resources.space.books.lock();
        if let Some(tracked) = books.disks.get_mut(&self.account.tenant) {
            tracked.writers.retain(|writer| !Arc::ptr_eq(writer, &self.writer));
            books.measure(&self.account.tenant);
        }
    }
}

impl TrackedDisk {
    /// The most that its image can take on the host, once it has been written out.
    fn used(&self) -> u64 {
        self.overhead + self.usage.blocks + (self.most_inodes - self.first_inodes)
    }

    fn note_growth(&mut self) {
        if self.used() > self.least_used + NEARLY_NONE {
            self.grew_at = Some(Instant::now());
            self.least_used = self.used();
        }
        self.least_used = self.least_used.min(self.used());
    }

    fn is_growing(&self) -> bool {
        self.grew_at.is_some_and(|at| at.elapsed() < STILL_GROWING)
    }

    /// The lowest ceiling that it may be given.
    fn least_ceiling(&self) -> u64 {
        self.writers.iter().map(|writer| writer.promised).fold(self.usage.blocks, u64::max)
    }

    fn is_capped(&self) -> bool {
        self.ceiling < self.usage.capacity
    }

    fn is_at_ceiling(&self) -> bool {
        self.is_capped() && self.ceiling < self.usage.blocks + NEARLY_NONE
    }
}

impl Books {
    /// The references are weak, since whoever holds a disk keeps it mounted.
    pub(super) fn attached_disks(&self) -> Vec<(Tenant, Weak<Disk>)> {
        self.disks.iter().map(|(tenant, tracked)| (tenant.clone(), Arc::downgrade(&tracked.disk))).collect()
    }

    /// A disk that cannot be measured keeps its last figures, and its ceiling.
    fn measure(&mut self, tenant: &Tenant) {
        let Some(tracked) = self.disks.get_mut(tenant) else { return };
        tracked.usage = tracked.disk.usage().unwrap_or(tracked.usage);
        tracked.most_inodes = tracked.most_inodes.max(tracked.usage.inodes);
        tracked.note_growth();
        if tracked.is_at_ceiling() {
            tracked.writers.iter().for_each(|writer| writer.has_reached_ceiling.store(true, Ordering::Relaxed));
        }
        self.note(tenant);
    }

    /// Brings the ledger, and the list of disks that may be written to, in line with one disk.
    fn note(&mut self, tenant: &Tenant) {
        let Some(tracked) = self.disks.get(tenant) else { return };
        self.ledger.change(tenant, |holding| {
            holding.disk = tracked.used() + (tracked.least_ceiling() - tracked.usage.blocks);
            holding.disk_on_host = tracked.usage.on_host;
        });
        if tracked.writers.is_empty() {
            self.writing.remove(tenant);
        } else if !self.writing.contains(tenant) {
            self.writing.insert(tenant.clone());
        }
    }
}

/// A disk whose ceiling is too high to be safe, or needlessly low.
struct Misfit {
    tenant: Tenant,
    is_too_high: bool,
    better_ceiling: u64,
}

impl Survey<'_> {
    pub(super) fn measure_unwritten_disks(&mut self) {
        let Books { disks, ledger, writing, .. } = &*self.books;
        let is_unsettled = |tenant: &&Tenant| writing.contains(tenant) || ledger.holding(tenant).unwritten() > 0;
        self.measure(disks.keys().filter(is_unsettled).cloned().collect());
    }

    fn measure_writing_disks(&mut self) {
        self.measure(self.books.writing.iter().cloned().collect());
    }

    /// The free space is read last, so that data which reaches the host meanwhile is counted twice, and never missed.
    fn measure(&mut self, tenants: Vec<Tenant>) {
        tenants.iter().for_each(|tenant| self.books.measure(tenant));
        self.read_free_space();
    }

    /// Moves ceilings until no disk has more than its part of the room, or much less. Returns whether any had to move.
    pub(super) fn fit_ceilings(&mut self) -> bool {
        if self.misfits().is_empty() {
            return false;
        }
        // A disk can fill up to its old ceiling just before that is lowered, so none is raised before another look.
        for _ in 0..4 {
            self.measure_writing_disks();
            let (too_high, too_low): (Vec<_>, _) = self.misfits().into_iter().partition(|misfit| misfit.is_too_high);
            if too_high.is_empty() {
                self.move_ceilings(too_low);
                break;
            }
            self.move_ceilings(too_high);
        }
        true
    }

    /// Organizations have equal parts of the room, and so do the sessions of each.
    fn misfits(&self) -> Vec<Misfit> {
        let mut disks_of_org = HashMap::<&str, i64>::new();
        self.books.writing.iter().for_each(|tenant| *disks_of_org.entry(&tenant.org).or_default() += 1);
        let misfit = |tenant: &Tenant| {
            let tracked = self.books.disks.get(tenant)?;
            let room = self.room(tenant);
            let of_org = (room.on_host / disks_of_org.len() as i64).min(room.in_org);
            let part = (of_org / disks_of_org[&*tenant.org]).max(0) as u64;
            let with = |lent: u64| tracked.least_ceiling().saturating_add(lent).min(tracked.usage.capacity);
            // A little is held back, so that a small change to the room does not move every ceiling.
            let is_too_high = tracked.ceiling > with(part);
            let is_too_low = tracked.ceiling < with(part - part / 8);
            let better_ceiling = with(part - part / 16);
            (is_too_high || is_too_low).then(|| Misfit { tenant: tenant.clone(), is_too_high, better_ceiling })
        };
        self.books.writing.iter().filter_map(misfit).collect()
    }

    fn move_ceilings(&mut self, misfits: Vec<Misfit>) {
        for Misfit { tenant, better_ceiling, .. } in misfits {
            let Some(tracked) = self.books.disks.get_mut(&tenant) else { continue };
            tracked.is_stuck = tracked.disk.set_ceiling(better_ceiling).is_err();
            if !tracked.is_stuck {
                tracked.ceiling = better_ceiling;
                self.space.disk_capped.notify_one();
            }
        }
    }

    /// Stops whatever has made its disk grow until the session has no room left. A session that has lost its room to
    /// another's growth is left alone.
    fn stop_those_out_of_room(&self) {
        for (tenant, tracked) in self.writing_disks().filter(|(_, it)| it.is_at_ceiling() && it.is_growing()) {
            let Some(refusal) = self.refusal(tenant, NEARLY_NONE) else { continue };
            let growing = tracked.writers.iter().filter(|writer| tracked.used() > writer.used_at_start + NEARLY_NONE);
            growing.for_each(|writer| (writer.stop)(refusal.clone()));
        }
    }

    fn writing_disks(&self) -> impl Iterator<Item = (&Tenant, &TrackedDisk)> {
        self.books.writing.iter().filter_map(|tenant| self.books.disks.get_key_value(tenant))
    }
}

impl Space {
    /// Keeps the ceilings in step with the disks and with the host's free space. It never returns.
    pub async fn watch_disks(&self) {
        let mut idle_disks_measured = Instant::now();
        loop {
            let is_idle_due = idle_disks_measured.elapsed() > IDLE_WATCH;
            if is_idle_due {
                idle_disks_measured = Instant::now();
            }
            match self.look_at_disks(is_idle_due) {
                true => tokio::time::sleep(CLOSE_WATCH).await,
                false => drop(tokio::time::timeout(LOOSE_WATCH, self.disk_capped.notified()).await),
            }
        }
    }

    /// Returns whether any disk that may be written to has a ceiling.
    fn look_at_disks(&self, idle_ones_too: bool) -> bool {
        let mut survey = self.survey();
        if idle_ones_too {
            survey.measure_unwritten_disks()
        } else {
            survey.measure_writing_disks()
        }
        survey.fit_ceilings();
        survey.stop_those_out_of_room();
        survey.writing_disks().any(|(_, tracked)| tracked.is_capped())
    }
}
