//! Where things lie in the state directory.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

use crate::{
    model::{Id, Stream, WorkspaceId},
    resources::{DISK_IMAGE, DatabaseReserve, remove},
    sandbox::sync_with_name,
};

/// The folders that are closed to other users, so that the state directory itself need not be.
const PRIVATE: [&str; 7] = ["artifacts", "database", "images", "inputs", "sessions", "spares", "spool"];
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The state directory, which one daemon at a time holds locked.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn claim(path: &Path) -> anyhow::Result<Self> {
        let make = |dir: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(dir).with_context(|| format!("make {}", dir.display()))
        };
        make(path)?;
        let path = path.canonicalize()?;
        let found = path.metadata()?;
        ensure!(
            found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o002 == 0,
            "the state directory {} must belong to this user, and not be writable by everyone",
            path.display()
        );
        let lock = File::create(path.join("lock")).with_context(|| format!("write in {}", path.display()))?;
        lock.try_lock().with_context(|| format!("another sandboxd is using {}", path.display()))?;

        let dir = Self { path, _lock: lock };
        remove(&dir.spool())?;
        remove(&dir.spares())?;
        dir.open_reserve().make_room(DatabaseReserve::FOR_HOUSEKEEPING);
        PRIVATE.into_iter().try_for_each(|name| make(&dir.path.join(name)))?;
        Ok(dir)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("database/sandboxd.sqlite")
    }

    pub fn open_reserve(&self) -> DatabaseReserve {
        DatabaseReserve::open(&self.path.join("database/reserve"))
    }

    /// Holds the id under which this directory is a node of a cluster.
    pub fn node(&self) -> PathBuf {
        self.path.join("node")
    }

    /// Whether the host has restarted since `note_boot`, if that was ever called.
    pub fn was_used_in_another_boot(&self) -> bool {
        fs::read(self.path.join("boot")).is_ok_and(|noted| fs::read(BOOT_ID).is_ok_and(|now| now != noted))
    }

    pub fn note_boot(&self) -> io::Result<()> {
        let path = self.path.join("boot");
        // It is written in place, which a full disk allows.
        File::options().create(true).truncate(false).write(true).open(&path)?.write_all(&fs::read(BOOT_ID)?)?;
        sync_with_name(&path)
    }

    /// The folder for temporary files. It is emptied at each start.
    pub fn spool(&self) -> PathBuf {
        self.path.join("spool")
    }

    /// The disks of spare sandboxes. Emptied at each start.
    pub fn spares(&self) -> PathBuf {
        self.path.join("spares")
    }

    /// Holds the stdin or the upload of each unfinished call, under the call's id.
    pub fn inputs(&self) -> PathBuf {
        self.path.join("inputs")
    }

    pub fn input(&self, call: &Id) -> PathBuf {
        self.inputs().join(&**call)
    }

    /// The file with the unmasked request of a pending call whose record is masked.
    pub fn exact_request(&self, call: &Id) -> PathBuf {
        self.input(call).with_extension("request")
    }

    pub fn artifacts(&self) -> PathBuf {
        self.path.join("artifacts")
    }

    pub fn artifact(&self, id: &Id) -> PathBuf {
        self.artifacts().join(&**id)
    }

    /// The copies that a publish has made, until all are released.
    pub fn frozen(&self, session: &Id, call: &Id) -> PathBuf {
        self.session(session).join(format!("{call}.frozen"))
    }

    pub fn sessions(&self) -> PathBuf {
        self.path.join("sessions")
    }

    pub fn session(&self, session: &Id) -> PathBuf {
        self.sessions().join(&**session)
    }

    /// The folder with copies of small files as they were approved, for diffs in later reviews.
    pub fn versions(&self, session: &Id) -> PathBuf {
        self.session(session).join("versions")
    }

    pub fn disk(&self, session: &Id) -> PathBuf {
        self.session(session).join(DISK_IMAGE)
    }

    /// Holds a folder for each snapshot, under its id.
    pub fn snapshots(&self, session: &Id) -> PathBuf {
        self.session(session).join("snapshots")
    }

    /// Holds the copies that a restore or a fork has made, until the session has taken them over.
    pub fn arrivals(&self, session: &Id) -> PathBuf {
        self.session(session).join("arrivals")
    }

    /// The copy that a generation of a workspace starts from.
    pub fn arrival(&self, workspace: &WorkspaceId) -> PathBuf {
        self.arrivals(&workspace.session).join(workspace.generation.to_string())
    }

    pub fn outputs(&self, session: &Id) -> PathBuf {
        self.session(session).join("output")
    }

    pub fn output(&self, session: &Id, call: &Id, stream: Stream) -> PathBuf {
        self.outputs(session).join(format!("{call}.{stream}"))
    }
}

/// Removes what the daemon put in `dir` and no longer has a record of.
pub fn remove_all_but(dir: &Path, known: HashSet<String>) -> anyhow::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let name = path.file_stem().and_then(|stem| stem.to_str());
        if name.is_some_and(|name| !known.contains(name) && name.parse::<Id>().is_ok()) {
            remove(&path)?;
        }
    }
    Ok(())
}
