//! Copies of a whole workspace, which snapshots, restores and forks are made of.
//!
//! A copy is a folder with the disk's image or, where the workspace is in memory, a pack of its files, and with the list
//! of its staged files. It is made in the spool, and gets to its place by a rename.

use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
};

use tempfile::TempDir;

use super::{
    CallHandle, LiveSandbox, Session, Sessions,
    workspace::{LockedWorkspace, Workspace, inheritance},
};
use crate::{
    model::*,
    resources::{Account, DISK_IMAGE, Reservation, SteadyWrites, Work, size_of_files},
    sandbox::{Packing, Region, copy_image, prepare_image, sync_with_name, uptime},
    supervisor::shared::StateDir,
};

const PACK: &str = "pack";

/// A copy in the spool. Dropping it removes it.
pub struct WorkspaceCopy {
    pub snapshot: Snapshot,
    folder: TempDir,
    room: Reservation,
}

/// The call for which a copy is made, and whose room it takes.
#[derive(Clone)]
pub struct Copier {
    pub call: Arc<CallHandle>,
    pub source: Arc<Session>,
    pub account: Account,
}

impl Copier {
    pub fn new(session: &Arc<Session>, call: &Arc<CallHandle>) -> Self {
        Self { call: call.clone(), source: session.clone(), account: session.account.clone() }
    }

    /// This blocks, and gives up once the call is stopped.
    fn copy_image(&self, source: &Path, folder: &Path) -> Result<()> {
        let mut writes: SteadyWrites = self.source.account.steady_writes(|| false);
        let on_written = |file: &File, bytes| {
            self.call.check_not_stopped().map_err(std::io::Error::other)?;
            writes.note_written(file, bytes)
        };
        copy_image(source, &folder.join(DISK_IMAGE), on_written)
            .map_err(|error| Error::provider(format_args!("copy the disk: {error}")))
    }
}

impl Sessions {
    /// Copies a workspace as it is at one instant. Its processes are frozen meanwhile.
    pub(super) async fn copy_workspace(
        &self,
        copier: Copier,
        live: &Arc<LiveSandbox>,
        workspace: &mut LockedWorkspace,
    ) -> Result<WorkspaceCopy> {
        let record = copier.source.record();
        let image = self.shared.dir.disk(&record.id);
        let storage = self.factory.host().storage();
        let folder = TempDir::new_in(self.shared.dir.spool()).map_err(Error::provider)?;
        let copy = move |workspace: &mut Workspace, live: &LiveSandbox| {
            let was_idle = live.sandbox.stillness().is_some();
            let mut room = copier.account.reserve(inheritance::size_of(workspace))?;
            inheritance::save(workspace, folder.path()).map_err(Error::provider)?;

            let _frozen = live.sandbox.freeze()?;
            match live.sandbox.disk() {
                Some(disk) => disk.copy_with(|| {
                    room.grow(size_of_files(&image, |_| true))?;
                    copier.copy_image(&image, folder.path())
                })??,
                None => pack_all(live, &folder.path().join(PACK), &mut room)?,
            }
            let snapshot = Snapshot {
                id: Id::generate(),
                name: Name::default(),
                created_at: Timestamp::now(),
                created_by: copier.call.current().principal.clone(),
                before_call: None,
                size: size_of_files(folder.path(), |_| true),
                revision: workspace.head().revision,
                image: record.image,
                layout: record.layout,
                storage,
                was_idle,
            };
            Ok(WorkspaceCopy { snapshot, folder, room })
        };
        workspace.with(live, copy).await
    }

    /// The caller keeps the snapshot from being deleted meanwhile.
    pub(super) async fn copy_snapshot(&self, copier: Copier, snapshot: Snapshot) -> Result<WorkspaceCopy> {
        if snapshot.storage != self.factory.host().storage() || snapshot.image != copier.source.record().image {
            return Err(Error::invalid("the snapshot is of another image, or of another kind of daemon"));
        }
        let source = self.shared.dir.snapshots(&copier.source.id).join(&*snapshot.id);
        let folder = TempDir::new_in(self.shared.dir.spool()).map_err(Error::provider)?;
        let account = copier.source.account.clone();
        let copy = move || {
            let room = copier.account.reserve(snapshot.size)?;
            inheritance::link(&source, folder.path()).map_err(Error::provider)?;
            match snapshot.storage {
                WorkspaceStorage::Disk => copier.copy_image(&source.join(DISK_IMAGE), folder.path())?,
                WorkspaceStorage::Memory => {
                    fs::hard_link(source.join(PACK), folder.path().join(PACK)).map_err(Error::provider)?
                }
            }
            Ok(WorkspaceCopy { snapshot, folder, room })
        };
        account.run(Work::Long, copy).await?
    }

    /// Gets a copy ready to be the workspace that `record` describes. A workspace in memory needs its sandbox for that.
    pub(super) async fn open_copy(
        &self,
        session: &Session,
        record: &SessionRecord,
        copy: &WorkspaceCopy,
    ) -> Result<Option<Arc<LiveSandbox>>> {
        let folder = copy.folder.path();
        if copy.snapshot.storage == WorkspaceStorage::Memory {
            let pack = File::open(folder.join(PACK)).map_err(Error::provider)?;
            fs::remove_file(folder.join(PACK)).map_err(Error::provider)?;
            return self.factory.launch_from_pack(session, record, pack).await.map(Some);
        }
        // A snapshot is never synced, so one from before the host's last start may have lost blocks.
        let is_known_whole = copy.snapshot.was_idle && copy.snapshot.created_at > Timestamp::now() - uptime();
        let image = folder.join(DISK_IMAGE);
        match session.account.run(Work::Long, move || prepare_image(&image, is_known_whole)).await?? {
            true => Ok(None),
            false => Err(Error::invalid("the snapshot is damaged; delete it")),
        }
    }
}

impl WorkspaceCopy {
    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Moves the copy to where a workspace starts from, and syncs it, since a record is about to rely on it. This blocks.
    pub(super) fn arrive_at(self, place: &Path) -> Result<Snapshot> {
        let snapshot = self.keep_at(place)?;
        let sync = || {
            fs::read_dir(place)?.try_for_each(|file| sync_with_name(&file?.path()))?;
            place.parent().map_or(Ok(()), sync_with_name)
        };
        sync().map(|()| snapshot).map_err(Error::provider)
    }

    /// Moves the copy to where it stays.
    pub(super) fn keep_at(mut self, place: &Path) -> Result<Snapshot> {
        let size = size_of_files(self.folder.path(), |_| true);
        let moved = place.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&self.folder, place));
        moved.map_err(Error::provider)?;
        self.folder.disable_cleanup(true);
        self.room.keep_as(size);
        Ok(self.snapshot)
    }
}

/// A copy becomes a session's disk once the record has its generation, so a crash leaves the old workspace or the new.
/// This finishes that step, and removes the copies of other generations. The session must have no sandbox on a disk.
pub(super) fn settle_arrivals(dir: &StateDir, account: &Account, workspace: &WorkspaceId) -> anyhow::Result<()> {
    let own = dir.arrival(workspace);
    for arrival in fs::read_dir(dir.arrivals(&workspace.session)).into_iter().flatten() {
        match arrival?.path() {
            other if other != own => account.remove(&other)?,
            _ if own.join(DISK_IMAGE).exists() => {
                account.replace_disk(&own.join(DISK_IMAGE), &dir.disk(&workspace.session))?
            }
            _ => {}
        }
    }
    Ok(())
}

/// Packs all the files of a sandbox that has no disk. This blocks.
pub(super) fn pack_all(live: &LiveSandbox, path: &Path, room: &mut Reservation) -> Result<()> {
    let server = live.sandbox.files_for_review()?;
    let manifest = server.describe(&whole_folders(live))?;
    let packing = Packing::new(Vec::new(), manifest.iter());
    room.grow(packing.max_bytes)?;
    server.pack(&packing, &File::create(path).map_err(Error::provider)?)
}

pub(super) fn whole_folders(live: &LiveSandbox) -> Vec<Region> {
    live.spec.folders().into_iter().map(|(_, path)| Region { path, is_deep: true }).collect()
}
