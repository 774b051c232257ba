//! A throwaway sandbox over a session's workspace, and the keeping of what has changed in it.
//!
//! On a disk it is made of overlays. A workspace in memory is copied whole, and its changes come back in a pack.
//! Every method of [`RehearsalSandbox`] blocks.

use std::{ffi::OsString, fs::File, sync::Arc};

use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::{
    LiveSandbox, Session, Sessions,
    copies::{pack_all, whole_folders},
};
use crate::{
    model::*,
    resources::Reservation,
    sandbox::{Files, Layers, Manifest, Packing},
};

pub struct RehearsalSandbox {
    pub live: Arc<LiveSandbox>,
    /// The session's own sandbox.
    base: Arc<LiveSandbox>,
    layers: Option<Arc<Layers>>,
    /// Without layers: the changes, once they are held.
    pack: Mutex<Option<(NamedTempFile, Reservation)>>,
    spool: std::path::PathBuf,
}

/// The session's files or the rehearsal's, wherever they may differ.
pub struct Side {
    pub files: Manifest,
    pub server: Files,
}

impl Sessions {
    /// It has the limits of the session's sandbox, and reaches no host. The caller keeps writes out of the workspace.
    pub(in crate::supervisor) async fn start_rehearsal(
        &self,
        session: &Session,
        base: &Arc<LiveSandbox>,
    ) -> Result<Arc<RehearsalSandbox>> {
        let layers = base.sandbox.disk().map(|disk| Arc::new(Layers::new(&disk, &base.spec)));
        let live = self.factory.launch_beside(base, layers.clone()).await?;
        *session.rehearsal.lock() = Arc::downgrade(&live);
        let spool = self.shared.dir.spool();
        let sandbox = Arc::new(RehearsalSandbox { live, base: base.clone(), layers, pack: Mutex::default(), spool });
        if sandbox.layers.is_none() {
            let copying = sandbox.clone();
            base.turn_for_files()
                .await?
                .run(move || copying.copy_workspace().inspect_err(|_| copying.remove()))
                .await??;
        }
        Ok(sandbox)
    }
}

impl RehearsalSandbox {
    fn copy_workspace(&self) -> Result<()> {
        let pack = NamedTempFile::new_in(&self.spool).map_err(Error::provider)?;
        let mut room = self.base.account.reservation();
        pack_all(&self.base, pack.path(), &mut room)?;
        self.live.sandbox.files()?.unpack(pack.as_file())
    }

    /// Whether a file has the same inode number here as in the session's sandbox.
    pub fn keeps_inodes(&self) -> bool {
        self.layers.is_some()
    }

    /// Describes the files as they were and as they are now. `None` means that nothing was written.
    pub fn sides(&self) -> Result<Option<[Side; 2]>> {
        let regions = match &self.layers {
            Some(layers) => layers.regions().map_err(Error::provider)?,
            None => whole_folders(&self.live),
        };
        let side = |live: &LiveSandbox| {
            let server = live.sandbox.files_for_review()?;
            Result::<_>::Ok(Side { files: server.describe(&regions)?, server })
        };
        if regions.is_empty() { Ok(None) } else { Ok(Some([side(&self.base)?, side(&self.live)?])) }
    }

    /// Makes sure that the changes can be kept once this sandbox has stopped. `differs` says which files have any.
    pub fn hold_changes(&self, [before, after]: &[Side; 2], differs: impl Fn(&OsString) -> bool) -> Result<()> {
        if let Some(layers) = &self.layers {
            return layers.check_room_to_merge();
        }
        // A file with several names is written anew under all of them, which also puts right which are the same file.
        let stays = |path: &OsString| match (before.files.get(path), after.files.get(path)) {
            (Some(old), Some(new)) if old.is_folder() || new.is_folder() => old.kind() == new.kind(),
            (Some(old), Some(new)) => old.links == 1 && new.links == 1 && !differs(path),
            _ => false,
        };
        let removed = before.files.keys().rev().filter(|path| !stays(path)).cloned().collect();
        let packing = Packing::new(removed, after.files.iter().filter(|(path, node)| node.is_folder() || !stays(path)));
        let mut room = self.base.account.reserve(packing.max_bytes)?;
        let pack = NamedTempFile::new_in(&self.spool).map_err(Error::provider)?;
        after.server.pack(&packing, pack.as_file())?;
        room.mark_written();
        *self.pack.lock() = Some((pack, room));
        Ok(())
    }

    /// Makes the changes in the session's workspace, in which nothing may run or write meanwhile. No part of them ever
    /// stays alone: a failure half-way stops the session's sandbox, whose next start finishes them or, in memory, is a reset.
    pub fn keep_changes(&self) -> Result<()> {
        self.base.sandbox.end_stillness();
        let kept = match (&self.layers, &*self.pack.lock()) {
            (Some(layers), _) => layers.merge(),
            (None, Some((pack, _))) => {
                let pack = File::open(pack.path()).map_err(Error::provider)?;
                self.base.sandbox.files()?.unpack(&pack).map_err(Error::after_start)
            }
            (None, None) => Err(Error::provider("the rehearsal's changes were not held")),
        };
        if kept.as_ref().is_err_and(|error| error.started) {
            self.base.sandbox.stop();
        }
        kept
    }

    /// Ends the sandbox. Changes that are held stay.
    pub fn stop(&self) {
        self.layers.iter().for_each(|layers| layers.unmount());
        self.live.stopped.cancel();
        self.live.egress.stop();
        self.live.stop();
    }

    pub fn remove(&self) {
        self.stop();
        self.layers.iter().for_each(|layers| layers.remove());
        self.pack.lock().take();
    }
}
