//! A rehearsal's files: an overlay for each folder of a session's disk, whose upper layer takes all changes.
//!
//! On the disk, `/rehearsals/ID/NAME/upper` is the layer over the folder `/NAME`. No sandbox can reach that path.

mod merge;
mod upper;

use std::{
    collections::HashSet,
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::mount::MountAttrFlags;
use walkdir::WalkDir;

use self::merge::Plan;
use super::{
    Spec, attributes,
    disk::Disk,
    disk_thread::confined_to,
    overlay::{self, Sources},
    protocol::{DISK_MOUNT, ROOT_CHANGES, ROOT_MOUNT},
    tree::Region,
};
use crate::model::{Error, Id, Reason, Result};

const REHEARSALS: &str = "rehearsals";

pub struct Layers {
    /// It is weak, so that a rehearsal that waits for a decision keeps no disk mounted.
    disk: Weak<Disk>,
    /// This rehearsal's folder on the disk.
    home: PathBuf,
    folders: Vec<Layer>,
    /// The layer over a writable root. Its changes can be seen, and never kept.
    root: Option<Layer>,
    /// The overlays of `folders`, while they are mounted.
    views: Mutex<Vec<OwnedFd>>,
}

/// One overlay. All but `place` are paths on the disk.
struct Layer {
    place: PathBuf,
    lower: PathBuf,
    upper: PathBuf,
    work: PathBuf,
}

impl Layers {
    pub fn new(disk: &Arc<Disk>, spec: &Spec) -> Self {
        let home = Path::new("/").join(REHEARSALS).join(&*Id::generate());
        let layer = |(name, place): (&str, PathBuf)| Layer {
            place,
            lower: Path::new("/").join(name),
            upper: home.join(name).join("upper"),
            work: home.join(name).join("work"),
        };
        Self {
            disk: Arc::downgrade(disk),
            folders: spec.folders().into_iter().map(layer).collect(),
            root: spec.writable_root.then(|| layer((ROOT_CHANGES, "/".into()))),
            views: Mutex::default(),
            home,
        }
    }

    pub(super) fn disk(&self) -> io::Result<Arc<Disk>> {
        self.disk.upgrade().ok_or_else(|| io::Error::other("the session's sandbox has stopped"))
    }

    /// Returns a detached overlay for each folder, and then one for a writable root.
    pub(super) fn mount(&self, sources: Sources) -> anyhow::Result<Vec<OwnedFd>> {
        sources.while_attached(|| {
            let mut mounts = self.folders.iter().map(|layer| layer.mount(false)).collect::<anyhow::Result<Vec<_>>>()?;
            *self.views.lock() = mounts.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
            mounts.extend(self.root.as_ref().map(|layer| layer.mount(true)).transpose()?);
            Ok(mounts)
        })
    }

    /// The paths at which the rehearsal's files may differ from the session's. Its processes must have ended.
    pub fn regions(&self) -> io::Result<Vec<Region>> {
        let disk = self.disk()?;
        let indexed = disk.inside(|| self.folders.iter().map(Layer::indexed_files).collect::<io::Result<Vec<_>>>())?;
        for (view, indexed) in self.views.lock().iter().zip(indexed).filter(|(_, indexed)| !indexed.is_empty()) {
            confined_to(view.as_fd(), disk.root_id, || copy_up_every_name(&indexed))?;
        }
        let mut regions = Vec::new();
        disk.inside(|| {
            self.folders.iter().chain(&self.root).try_for_each(|layer| upper::add_regions(layer, &mut regions))
        })?;
        Ok(regions)
    }

    /// Lets go of the overlays. They are unmounted once their sandbox has stopped too.
    pub fn unmount(&self) {
        self.views.lock().clear();
    }

    pub fn check_room_to_merge(&self) -> Result<()> {
        self.disk().and_then(|disk| disk.inside(|| Plan::of(self)?.check_room())).map_err(explain)
    }

    /// Moves the changes into the session's own folders, in which no process may be running. After an error that has
    /// `started`, the sandbox must be stopped: the next mount of the disk finishes the merge.
    pub fn merge(&self) -> Result<()> {
        let disk = self.disk().map_err(explain)?;
        let merge = || Plan::of(self)?.commit(&self.home).map(|()| merge::finish(&self.home));
        disk.inside(merge).map_err(explain)?.map_err(|error| explain(error).after_start())
    }

    /// Removes all that is left of the rehearsal. If that fails, the next mount of the disk does it.
    pub fn remove(&self) {
        self.unmount();
        if let Some(Err(error)) = self.disk.upgrade().map(|disk| disk.inside(|| merge::remove_unless_begun(&self.home)))
        {
            tracing::warn!(%error, "a rehearsal's files stay until their sandbox starts again");
        }
    }
}

/// Finishes a merge that was cut off, and removes every rehearsal. It must come before a disk that is mounted anew is used.
pub(super) fn recover(disk: &Disk) -> io::Result<()> {
    if !disk.has(REHEARSALS) {
        return Ok(());
    }
    disk.inside(|| {
        for home in fs::read_dir(REHEARSALS)? {
            merge::finish(&home?.path())?;
        }
        merge::remove_tree(REHEARSALS.as_ref())
    })
}

impl Layer {
    fn mount(&self, is_root: bool) -> anyhow::Result<OwnedFd> {
        let [mut lower, upper, work] =
            [&self.lower, &self.upper, &self.work].map(|path| format!("{DISK_MOUNT}{}", path.display()));
        [&upper, &work].into_iter().try_for_each(fs::create_dir_all).context("write to the workspace's disk")?;
        let found = fs::symlink_metadata(&lower)?;
        merge::copy_attributes(lower.as_ref(), upper.as_ref(), (found.mtime(), found.mtime_nsec()))?;
        if is_root {
            lower = format!("{lower}:{ROOT_MOUNT}");
        }
        let options = [
            ("lowerdir", &*lower),
            ("upperdir", &upper),
            ("workdir", &work),
            ("redirect_dir", "on"),
            // Without an index, writing to one name of a file leaves its others as they were.
            ("index", if is_root { "off" } else { "on" }),
            ("metacopy", "off"),
            ("nfs_export", "off"),
            // Unmounting would otherwise sync the whole disk.
            ("volatile", ""),
        ];
        overlay::create(&options, MountAttrFlags::empty())
    }

    /// The ctime of each file with several names that has been copied up.
    fn indexed_files(&self) -> io::Result<HashSet<(i64, i64)>> {
        let changed =
            |entry: io::Result<fs::DirEntry>| entry?.metadata().map(|found| (found.ctime(), found.ctime_nsec()));
        fs::read_dir(self.work.join("index"))?.map(changed).collect()
    }
}

/// The upper layer has only the names of a file that were used. This gives it the others, by setting the time that
/// they have already. It walks the whole overlay, which must be the thread's root.
fn copy_up_every_name(indexed: &HashSet<(i64, i64)>) -> io::Result<()> {
    let mut names = Vec::new();
    for entry in WalkDir::new("/") {
        let entry = entry?;
        let found = fs::symlink_metadata(entry.path())?;
        if !found.is_dir() && indexed.contains(&(found.ctime(), found.ctime_nsec())) {
            names.push((entry.path().to_owned(), (found.mtime(), found.mtime_nsec())));
        }
    }
    names.into_iter().try_for_each(|(path, modified)| attributes::set_modified(&path, modified))
}

fn explain(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => {
            Error::limit(Reason::DiskLimit, "disk", "the disk has no room to keep the changes")
        }
        _ => Error::provider(format_args!("keep the rehearsal's changes: {error}")),
    }
}
