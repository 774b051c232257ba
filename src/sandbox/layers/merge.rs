//! Moves upper layers into the folders beneath them, all or nothing. No file's data is copied.
//!
//! The steps are written to the disk first. From the moment that a file `progress` lies beside them, the merge counts as
//! done, and whoever finds that file goes on from the step that it names. So each step must be safe to repeat.
//!
//! Everything here runs in a thread whose root is the disk.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt, lchown},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    Layer, Layers,
    upper::{self, Entry, Kind},
};
use crate::sandbox::{
    attributes,
    tree::{FileTime, any_path},
};

const STEPS: &str = "steps";
const PROGRESS: &str = "progress";
/// Where renamed folders wait for their turn, and where all that is replaced or removed goes.
const ASIDE: &str = "aside";
/// A path this long is made shorter before anything beneath it is removed.
const LONG_PATH: usize = 2048;

#[derive(Serialize, Deserialize)]
enum Step {
    /// It does nothing if there is nothing to move.
    Move {
        #[serde(with = "any_path")]
        from: PathBuf,
        #[serde(with = "any_path")]
        to: PathBuf,
    },
    MakeFolder(#[serde(with = "any_path")] PathBuf),
    CopyAttributes {
        #[serde(with = "any_path")]
        from: PathBuf,
        #[serde(with = "any_path")]
        to: PathBuf,
        modified: FileTime,
    },
}

pub struct Plan {
    steps: Vec<Step>,
    aside: PathBuf,
    places_aside: usize,
    new_folders: u64,
}

impl Plan {
    pub fn of(layers: &Layers) -> io::Result<Self> {
        let aside = layers.home.join(ASIDE);
        let mut plan = Self { steps: vec![Step::MakeFolder(aside.clone())], aside, places_aside: 0, new_folders: 0 };
        layers.folders.iter().try_for_each(|layer| plan.add(layer))?;
        Ok(plan)
    }

    fn add(&mut self, layer: &Layer) -> io::Result<()> {
        let mut renamed = Vec::new();
        let mut placing = Vec::new();
        let top = fs::symlink_metadata(&layer.upper)?;
        let modified = (top.mtime(), top.mtime_nsec());
        let mut finishing = vec![Step::CopyAttributes { from: layer.upper.clone(), to: layer.lower.clone(), modified }];

        for Entry { path, kind, modified, .. } in upper::entries(layer)? {
            let (from, to) = (layer.upper.join(&path), layer.lower.join(&path));
            if from.as_os_str().len() >= libc::PATH_MAX as usize {
                return Err(Errno::NAMETOOLONG.into());
            } else if kind != Kind::MergedFolder {
                placing.push(Step::Move { from: to.clone(), to: self.place_aside() });
            }
            match kind {
                Kind::Whiteout => continue,
                Kind::File => {
                    placing.push(Step::Move { from, to });
                    continue;
                }
                Kind::RenamedFolder(origin) => {
                    let waiting = self.place_aside();
                    renamed.push((layer.lower.join(origin), waiting.clone()));
                    placing.push(Step::Move { from: waiting, to: to.clone() });
                }
                Kind::NewFolder | Kind::MergedFolder => self.new_folders += 1,
            }
            placing.push(Step::MakeFolder(to.clone()));
            finishing.push(Step::CopyAttributes { from, to, modified });
        }
        // A folder is taken aside before any that holds it, while it still has its old path.
        renamed.sort_by_key(|(origin, _)| Reverse(origin.as_os_str().len()));
        self.steps
            .extend(renamed.into_iter().map(|(from, to)| Step::Move { from, to }).chain(placing).chain(finishing));
        Ok(())
    }

    fn place_aside(&mut self) -> PathBuf {
        self.places_aside += 1;
        self.aside.join(self.places_aside.to_string())
    }

    /// A new folder takes an inode and a block, and any folder may need a further block for a new name.
    pub fn check_room(&self) -> io::Result<()> {
        let disk = rustix::fs::statvfs("/")?;
        let blocks = 16 + 3 * self.new_folders + self.steps.len() as u64 / 8;
        if disk.f_bavail < blocks || disk.f_favail < 4 + self.new_folders { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    /// If this fails, nothing has changed.
    pub fn commit(&self, home: &Path) -> io::Result<()> {
        fs::write(home.join(STEPS), postcard::to_stdvec(&self.steps).map_err(io::Error::other)?)?;
        self.check_room()?;
        let draft = home.join("first-progress");
        fs::write(&draft, 0u64.to_le_bytes())?;
        fs::rename(draft, home.join(PROGRESS))
    }
}

/// Takes the steps that are left of a merge, if one has been committed.
pub fn finish(home: &Path) -> io::Result<()> {
    let progress = match File::options().read(true).write(true).open(home.join(PROGRESS)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(()),
        other => other?,
    };
    let steps: Vec<Step> = postcard::from_bytes(&fs::read(home.join(STEPS))?).map_err(io::Error::other)?;
    let mut done = [0; 8];
    progress.read_exact_at(&mut done, 0)?;
    for (step, number) in steps.iter().zip(1u64..).skip(u64::from_le_bytes(done) as usize) {
        step.take()?;
        progress.write_all_at(&number.to_le_bytes(), 0)?;
    }
    fs::remove_file(home.join(PROGRESS))
}

impl Step {
    fn take(&self) -> io::Result<()> {
        match self {
            Self::Move { from, to } => match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
                Err(Errno::NOENT) if fs::symlink_metadata(from).is_err() => Ok(()),
                other => Ok(other?),
            },
            Self::MakeFolder(path) if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) => Ok(()),
            Self::MakeFolder(path) => fs::create_dir(path),
            Self::CopyAttributes { from, to, modified } => copy_attributes(from, to, *modified),
        }
    }
}

/// Gives one folder the owner, mode and extended attributes of another.
pub fn copy_attributes(from: &Path, to: &Path, modified: FileTime) -> io::Result<()> {
    let found = fs::symlink_metadata(from)?;
    lchown(to, Some(found.uid()), Some(found.gid()))?;
    attributes::write(to, &attributes::read(from)?)?;
    fs::set_permissions(to, found.permissions())?;
    attributes::set_modified(to, modified)
}

pub fn remove_unless_begun(home: &Path) -> io::Result<()> {
    if home.exists() && !home.join(PROGRESS).exists() { remove_tree(home) } else { Ok(()) }
}

/// Unlike `fs::remove_dir_all`, this takes a tree of any depth.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    let mut folders = vec![(top.to_owned(), false)];
    while let Some((folder, is_emptied)) = folders.pop() {
        if is_emptied {
            fs::remove_dir(folder)?;
            continue;
        }
        folders.push((folder.clone(), true));
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if !entry.file_type()?.is_dir() {
                fs::remove_file(entry.path())?;
            } else if entry.path().as_os_str().len() < LONG_PATH {
                folders.push((entry.path(), false));
            } else {
                let nearer = top.join(format!("deep-{}", entry.metadata()?.ino()));
                fs::rename(entry.path(), &nearer)?;
                folders.push((nearer, false));
            }
        }
    }
    Ok(())
}
