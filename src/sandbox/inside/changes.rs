//! Tells what has changed in the workspace, by walking it twice.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, Write},
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::paths::Result;
use crate::{
    model::{Changes, WORKSPACE},
    sandbox::protocol::Stamp,
};

const MAX_ENTRIES: usize = 200_000;
const MAX_NAME_BYTES: usize = 32 << 20;
const MAX_LISTED: usize = 1000;
const MAX_LISTED_BYTES: usize = 128 << 10;

/// The stamp of everything in the workspace but folders, by path.
type Tree = BTreeMap<Vec<u8>, Stamp>;

#[derive(Serialize, Deserialize)]
struct Walk {
    tree: Tree,
    /// Something could not be read: its path is too long for the kernel, or a folder's mode forbids it.
    has_gaps: bool,
}

pub fn snapshot(mut file: File, working_dir: &Path) -> Result<()> {
    let walk = walk(working_dir)?;
    let tree = &walk.tree;
    // Wait for the file clock to tick, since a write in the same tick as the last would leave the stamp unchanged.
    for _ in (0..20).take_while(|_| !tree.values().max_by_key(|it| it.changed).is_none_or(|it| it.has_settled())) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(file.write_all(&postcard::to_stdvec(&walk).map_err(|_| Errno::IO)?)?)
}

pub fn compare(mut snapshot: File, working_dir: &Path) -> Result<Changes> {
    let mut bytes = Vec::new();
    snapshot.rewind().and_then(|()| snapshot.read_to_end(&mut bytes))?;
    let Walk { tree: before, has_gaps: had_gaps } = postcard::from_bytes(&bytes).map_err(|_| Errno::IO)?;
    let Walk { tree: after, has_gaps } = walk(working_dir)?;
    let mut count = 0;
    let mut bytes = 0;
    let mut incomplete = false;
    let mut list = |tree: &Tree, is_wanted: &dyn Fn(&Vec<u8>, &Stamp) -> bool| {
        let fitting = tree.iter().filter(|(path, stamp)| is_wanted(path, stamp)).take_while(|(path, _)| {
            count += 1;
            bytes += path.len();
            incomplete = count > MAX_LISTED || bytes > MAX_LISTED_BYTES;
            !incomplete
        });
        fitting.map(|(path, _)| String::from_utf8_lossy(path).into_owned()).collect()
    };
    // New files are the likeliest to be many, so they come last.
    let changed = list(&after, &|path, stamp| before.get(path).is_some_and(|old| old != stamp));
    let removed = list(&before, &|path, _| !after.contains_key(path));
    let created = list(&after, &|path, _| !before.contains_key(path));
    Ok(Changes { created, changed, removed, incomplete: incomplete || had_gaps || has_gaps })
}

/// Covers /workspace, and the working directory if that is elsewhere.
fn walk(working_dir: &Path) -> Result<Walk> {
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::from(WORKSPACE)];
    folders.extend((!working_dir.starts_with(WORKSPACE)).then(|| working_dir.to_owned()));
    let mut count = 0;
    let mut bytes = 0;
    let has_gaps = Cell::new(false);
    // What a running job has just removed leaves no gap.
    let note_gap = |error: &io::Error| has_gaps.set(has_gaps.get() || error.kind() != ErrorKind::NotFound);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).inspect_err(note_gap).into_iter().flatten() {
            let described = entry.and_then(|entry| Ok((entry.metadata()?, entry.path())));
            let Ok((found, path)) = described.inspect_err(note_gap) else { continue };
            count += 1;
            bytes += path.as_os_str().len();
            if count > MAX_ENTRIES || bytes > MAX_NAME_BYTES {
                return Err(Errno::TOOBIG.into());
            } else if found.is_dir() {
                folders.push(path);
            } else {
                let stamp =
                    Stamp { inode: found.ino(), size: found.len(), changed: (found.ctime(), found.ctime_nsec()) };
                files.push((path.into_os_string().into_vec(), stamp));
            }
        }
    }
    Ok(Walk { tree: files.into_iter().collect(), has_gaps: has_gaps.get() })
}
