//! Keeps a workspace that is written to at full speed from delaying the syncs of every other session.

use std::{
    collections::HashMap,
    sync::Weak,
    time::{Duration, Instant},
};

use super::Space;
use crate::{
    resources::{Tenant, blocking},
    sandbox::{Disk, bytes_written_by_host},
};

const POLL: Duration = Duration::from_millis(100);
/// A disk that writes this much between two looks, while the host writes as much in one poll, is a heavy writer.
const HEAVY: u64 = 4 << 20;
/// It stays one for this long, so that writing in bursts does not get round it.
const STAYS_HEAVY: Duration = Duration::from_secs(30);
/// Disks are looked at whenever the host has written much since the last poll, and otherwise this often.
const QUIET_LOOK: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Seen {
    bytes_written: u64,
    heavy_until: Option<Instant>,
}

impl Space {
    /// Narrows the queue of each heavy writer's disk, while there are other sessions to delay. It never returns.
    pub async fn watch_heavy_writers(&self) {
        let mut seen = HashMap::new();
        let mut host_total = bytes_written_by_host();
        let mut looked_at = Instant::now();
        loop {
            tokio::time::sleep(POLL).await;
            let before = std::mem::replace(&mut host_total, bytes_written_by_host());
            let is_host_busy = host_total >= before + HEAVY;
            if is_host_busy || looked_at.elapsed() > QUIET_LOOK {
                let disks = self.books.lock().attached_disks();
                seen = blocking(move || look(disks, &seen, is_host_busy)).await.unwrap_or_default();
                looked_at = Instant::now();
            }
        }
    }
}

fn look(disks: Vec<(Tenant, Weak<Disk>)>, seen: &HashMap<Tenant, Seen>, is_host_busy: bool) -> HashMap<Tenant, Seen> {
    let has_neighbours = disks.len() > 1;
    let look_at = |(tenant, disk): (Tenant, Weak<Disk>)| {
        let disk = disk.upgrade()?;
        let last = seen.get(&tenant).copied().unwrap_or_default();
        let bytes_written = disk.queue.bytes_written();
        // A narrow queue may keep a writer under the host's threshold, so it stays narrow while its disk writes on.
        let is_heavy = bytes_written >= last.bytes_written + HEAVY && (is_host_busy || last.heavy_until.is_some());
        let heavy_until = match is_heavy {
            true => Some(Instant::now() + STAYS_HEAVY),
            false => last.heavy_until.filter(|until| *until > Instant::now()),
        };
        if let Err(error) = disk.queue.set_narrow(has_neighbours && heavy_until.is_some()) {
            tracing::warn!(%error, "the queue of a workspace's disk could not be changed");
        }
        Some((tenant, Seen { bytes_written, heavy_until }))
    };
    disks.into_iter().filter_map(look_at).collect()
}
