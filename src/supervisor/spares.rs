//! Sandboxes that are built ahead of need, each for one new workspace. Nothing has run in one, and none is used twice.

use std::{collections::VecDeque, path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::{sync::Notify, task::spawn_blocking};

use super::{Supervisor, lifecycle::spec_for};
use crate::{
    model::*,
    sandbox::{NetworkSockets, Sandbox, Spec},
};

/// So that building the next does not compete with the first command of the session that took the last.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Spares {
    /// Oldest first.
    ready: Mutex<VecDeque<Spare>>,
    /// What the latest new workspaces were like, and so what to build.
    wanted: Mutex<VecDeque<Spec>>,
    stirred: Notify,
}

struct Spare {
    spec: Spec,
    built: (Sandbox, NetworkSockets),
    disk: TempPath,
}

impl Supervisor {
    /// One like `spec`, with its disk moved to `disk`. Either way another is built.
    pub(super) fn take_spare(&self, spec: &Spec, disk: &Path) -> Option<(Sandbox, NetworkSockets)> {
        self.want_spare(spec);
        let Spare { built, disk: own, .. } = {
            let mut ready = self.spares.ready.lock();
            let at = ready.iter().position(|spare| spare.spec == *spec && spare.built.0.is_alive())?;
            ready.remove(at)?
        };
        (self.host.storage() == WorkspaceStorage::Memory || own.persist(disk).is_ok()).then_some(built)
    }

    /// At the start, and after a reload. Until a workspace is made, the guess is the default profile.
    pub(super) async fn restock_spares(&self) {
        self.drop_spares().await;
        if let Ok((_, profile)) = self.profile_for(&Name::default(), &Name::default(), None)
            && let Ok(image) = self.approved_image(&profile.image).and_then(|digest| self.image(&digest))
        {
            (0..self.config().lifecycle.spare_sandboxes)
                .for_each(|_| self.want_spare(&spec_for(&profile, image.root.clone())));
        }
        self.build_spares().await;
    }

    pub(super) async fn drop_spares(&self) {
        self.spares.wanted.lock().clear();
        let all = std::mem::take(&mut *self.spares.ready.lock());
        let _ = spawn_blocking(move || drop(all)).await;
    }

    pub(super) async fn keep_spares(self: Arc<Self>) {
        while self.stopping.run_until_cancelled(self.spares.stirred.notified()).await.is_some() {
            tokio::time::sleep(PAUSE).await;
            self.build_spares().await;
        }
    }

    fn want_spare(&self, spec: &Spec) {
        let mut wanted = self.spares.wanted.lock();
        wanted.push_front(spec.clone());
        wanted.truncate(self.config().lifecycle.spare_sandboxes);
        self.spares.stirred.notify_one();
    }

    /// A failure is left for the session that then has no spare to meet and report.
    async fn build_spares(&self) {
        while self.check_running().is_ok() {
            // An image that is removed takes the spares with it.
            let _image_kept = self.image_lock.read().await;
            let Some(spec) = self.spares.wanted.lock().pop_back() else { return };
            let (host, path) = (self.host.clone(), self.dir.spares().join(&*Id::generate()));
            let build = move || {
                let disk = TempPath::try_from_path(path).ok()?;
                let built = host.launch(&spec, &disk, true).ok()?;
                // Leaves a cgroup ready for the first command.
                drop(built.0.prepare_spawn());
                Some(Spare { built, spec, disk })
            };
            let spare = spawn_blocking(build).await.ok().flatten();
            let surplus: Vec<_> = {
                let mut ready = self.spares.ready.lock();
                ready.extend(spare);
                let count = ready.len().saturating_sub(self.config().lifecycle.spare_sandboxes);
                ready.drain(..count).collect()
            };
            let _ = spawn_blocking(move || drop(surplus)).await;
        }
    }
}
