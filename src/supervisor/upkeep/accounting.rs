//! Keeps the accounts of shared resources in step with the host.

use std::{
    collections::{HashMap, HashSet},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::{
    model::*,
    resources::{blocking, size_of_files},
    sandbox::socket_memory_of_host,
    store::Owned,
    supervisor::{
        gate::Gate,
        sessions::Sessions,
        shared::{Shared, log_failure},
    },
};

/// Records are counted by estimate as they are made. This often, the database says what is really there.
const RECOUNT_RECORDS: Duration = Duration::from_mins(10);

/// How often the host's total of socket memory is read. Sandboxes are looked into whenever that has risen by a step.
const SOCKET_POLL: Duration = Duration::from_millis(50);
const SOCKET_STEP: u64 = 4 << 20;
/// They are also looked into this often, since one's growth could hide behind another's fall.
const SOCKET_RECOUNT: Duration = Duration::from_secs(5);

const WEIGH_EVERY: Duration = Duration::from_secs(1);

pub struct Accounting {
    pub shared: Arc<Shared>,
    pub sessions: Arc<Sessions>,
    pub gate: Arc<Gate>,
}

impl Accounting {
    /// It never returns.
    pub async fn run(self) {
        let count = async {
            log_failure(self.count_files().await);
            self.count_records().await;
        };
        let space = &self.shared.resources.space;
        tokio::join!(count, space.watch_disks(), space.watch_heavy_writers(), self.watch_sockets(), self.weigh());
    }

    /// Finds what each session has on the disk from before this start. The daemon serves meanwhile, since that may take
    /// long. The floor does not depend on it.
    async fn count_files(&self) -> Result<()> {
        let Shared { store, dir, resources, .. } = &*self.shared;
        let mut places = HashMap::<(Name, Id), Vec<PathBuf>>::new();
        for Owned { id, org, session } in store.session_owners().await? {
            places.entry((org, session)).or_default().push(dir.session(&id));
        }
        for Owned { id, org, session } in store.artifact_owners().await? {
            places.entry((org, session)).or_default().push(dir.artifact(&id));
        }
        for session in self.sessions.all_in_memory() {
            places
                .entry((session.key.org.clone(), session.id.clone()))
                .or_default()
                .extend(self.gate.inputs_of(&session));
        }
        for ((org, session), places) in places {
            let account = resources.account(&org, &session);
            let disk = dir.disk(&session);
            let count = move || {
                let files = places.iter().map(|place| size_of_files(place, |path| path != disk)).sum();
                account.set_found(files, disk.metadata().map_or(0, |found| found.blocks() * 512));
            };
            blocking(count).await?;
        }
        Ok(())
    }

    async fn count_records(&self) {
        loop {
            let sizes = self.shared.store.record_sizes().await;
            log_failure(sizes.map(|sizes| self.shared.resources.space.set_records(sizes)));
            sleep(RECOUNT_RECORDS).await;
        }
    }

    async fn weigh(&self) {
        let mut watched = HashSet::new();
        loop {
            sleep(WEIGH_EVERY).await;
            self.sessions.adjust_weights(&mut watched).await;
        }
    }

    async fn watch_sockets(&self) {
        let mut lowest = 0;
        let mut counted_at = Instant::now();
        loop {
            sleep(SOCKET_POLL).await;
            let now = socket_memory_of_host();
            lowest = lowest.min(now);
            if now < lowest + SOCKET_STEP && counted_at.elapsed() < SOCKET_RECOUNT {
                continue;
            }
            let began = Instant::now();
            let was_any_over = self.sessions.enforce_socket_limits().await;
            lowest = if was_any_over { 0 } else { now };
            counted_at = Instant::now();
            // On a busy host, this keeps the counting to a part of one core.
            sleep((began.elapsed() * 3).min(SOCKET_POLL * 10)).await;
        }
    }
}
