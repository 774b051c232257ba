//! Sandboxes that are built ahead of need, each for one new workspace. Nothing has run in one, and none is used twice.

use std::{collections::VecDeque, path::Path, sync::Arc};

use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::sync::Notify;

use crate::{
    model::*,
    resources::blocking,
    sandbox::{Host, NetworkSockets, Sandbox, Spec},
    supervisor::shared::Shared,
};

pub struct Spares {
    shared: Arc<Shared>,
    host: Arc<Host>,
    /// The spares that are ready, oldest first.
    ready: Mutex<VecDeque<Spare>>,
    /// The specs of the latest new workspaces, which the next spares are built to match.
    to_build: Mutex<VecDeque<Spec>>,
    more_to_build: Notify,
}

struct Spare {
    spec: Spec,
    sandbox: Sandbox,
    sockets: NetworkSockets,
    disk: TempPath,
}

impl Spares {
    pub fn new(shared: Arc<Shared>, host: Arc<Host>) -> Arc<Self> {
        let (ready, to_build, more_to_build) = Default::default();
        Arc::new(Self { shared, host, ready, to_build, more_to_build })
    }

    /// Takes a spare that matches `spec`, and moves its disk to `disk`. Another is wanted whether there was one or not.
    pub(super) fn take(&self, spec: &Spec, disk: &Path) -> Option<(Sandbox, NetworkSockets)> {
        self.want(spec);
        let spare = {
            let mut ready = self.ready.lock();
            let at = ready.iter().position(|spare| spare.spec == *spec && spare.sandbox.is_alive())?;
            ready.remove(at)?
        };
        let has_its_disk = self.host.storage() == WorkspaceStorage::Memory || spare.disk.persist(disk).is_ok();
        has_its_disk.then_some((spare.sandbox, spare.sockets))
    }

    pub(super) fn want(&self, spec: &Spec) {
        let mut to_build = self.to_build.lock();
        to_build.push_front(spec.clone());
        to_build.truncate(self.shared.config().lifecycle.spare_sandboxes);
        self.more_to_build.notify_one();
    }

    /// Resolves once a spare is wanted.
    pub(super) async fn wanted(&self) {
        self.more_to_build.notified().await;
    }

    /// Builds one spare, or returns false if none is wanted. A failure is ignored here: the next session builds its own
    /// sandbox, and reports the error.
    pub(super) async fn build_next(&self) -> bool {
        let Some(spec) = self.to_build.lock().pop_back() else { return false };
        let host = self.host.clone();
        let path = self.shared.dir.spares().join(&*Id::generate());
        let build = move || {
            let disk = TempPath::try_from_path(path).ok()?;
            let (sandbox, sockets) = host.launch(&spec, &disk, true).ok()?;
            sandbox.park_child();
            Some(Spare { spec, sandbox, sockets, disk })
        };
        let spare = blocking(build).await.ok().flatten();
        let surplus: Vec<_> = {
            let mut ready = self.ready.lock();
            ready.extend(spare);
            let count = ready.len().saturating_sub(self.shared.config().lifecycle.spare_sandboxes);
            ready.drain(..count).collect()
        };
        let _ = blocking(move || drop(surplus)).await;
        true
    }

    /// Stops every spare, and wants no more.
    pub async fn discard(&self) {
        self.to_build.lock().clear();
        let all = std::mem::take(&mut *self.ready.lock());
        let _ = blocking(move || drop(all)).await;
    }
}
