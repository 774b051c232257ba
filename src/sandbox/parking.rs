//! Keeps the child for a sandbox's next command ready, so that only `execve` is left to do.
//!
//! A child is parked only while no command has a process or is about to start, and the next command is that child. So no
//! workload sees it, can signal it, or loses a place under its process limit to it.

use std::sync::{Arc, LazyLock};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{instance::Sandbox, process::PreparedSpawn};

/// A warm sandbox holds about 25 more descriptors, so together they take a tenth of the daemon's at most.
const DESCRIPTORS_PER_PLACE: u64 = 256;

/// One for each sandbox that may be warm. The others fork a child for each command.
static PLACES: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new((getrlimit(Resource::Nofile).current.unwrap_or_default() / DESCRIPTORS_PER_PLACE) as usize)
});

#[derive(Default)]
pub struct Parking {
    place: Option<SemaphorePermit<'static>>,
    child: Option<PreparedSpawn>,
    /// Each child that waits for its command holds a clone.
    waiting: Arc<()>,
}

impl Sandbox {
    /// The parked child if it will do, or else a new one.
    pub fn prepare_spawn(&self, as_root: bool) -> anyhow::Result<PreparedSpawn> {
        let (parked, waiting) = {
            let mut parking = self.parking.lock();
            (parking.child.take(), parking.waiting.clone())
        };
        let usable = parked.filter(|child| !as_root && child.is_alive());
        let mut child = usable.map_or_else(|| self.fork_child(as_root, waiting), Ok)?;
        child.start_counting();
        Ok(child)
    }

    /// Parks a child, unless the sandbox has one, is in use or gets no place. If that fails, the next command reports why.
    pub fn park_child(&self) {
        let mut parking = self.parking.lock();
        parking.place = parking.place.take().or_else(|| PLACES.try_acquire().ok());
        if parking.place.is_none() {
            return;
        }
        self.groups.keep_files_open();
        // A child is in its cgroup and in `spawned` before it stops waiting, so in this order none is missed.
        if Arc::strong_count(&parking.waiting) == 1 && self.stillness().is_some() {
            parking.child = self.fork_child(false, parking.waiting.clone()).ok();
        }
    }

    /// Gives up the parked child, and all else that is kept only for speed.
    pub fn cool_down(&self) {
        let mut parking = self.parking.lock();
        (parking.child, parking.place) = (None, None);
        self.groups.close_files();
    }

    pub(super) fn has_parked_child(&self) -> bool {
        self.parking.lock().child.is_some()
    }
}
