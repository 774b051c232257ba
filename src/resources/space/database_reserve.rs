//! Room that is set aside in a file, so that starting, deleting and resetting work even if something else has filled
//! the disk.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate};

use super::free_space;

const SIZE: u64 = 16 << 20;

pub struct DatabaseReserve {
    path: PathBuf,
    file: Option<File>,
}

impl DatabaseReserve {
    /// Enough for a few transactions.
    pub const FOR_RECORDS: u64 = 1 << 20;
    /// Enough for a start with its trial sandbox and its recovery, or for a purge.
    pub const FOR_HOUSEKEEPING: u64 = 4 << 20;

    /// On a full disk that has no reserve yet, there is none until the next start.
    pub fn open(path: &Path) -> Self {
        Self { path: path.to_owned(), file: File::options().write(true).create(true).truncate(false).open(path).ok() }
    }

    /// Gives up to `bytes` back to the file system, if it has less than that free.
    pub fn make_room(&self, bytes: u64) {
        let Some(file) = self.file.as_ref().filter(|_| free_space(&self.path) < bytes) else { return };
        let shrink = || {
            let left = file.metadata()?.len().saturating_sub(bytes);
            // A journalling file system reuses freed blocks only after its next commit.
            file.set_len(left).and_then(|()| file.sync_all())?;
            io::Result::Ok(left)
        };
        if let Ok(left) = shrink() {
            tracing::warn!(left, "the state disk is full, so the database is using its reserve");
        }
    }

    /// Makes the reserve whole again, once there is room for that and as much again.
    pub fn refill(&self) {
        let Some(file) = &self.file else { return };
        if file.metadata().is_ok_and(|found| found.len() < SIZE) && free_space(&self.path) >= 2 * SIZE {
            let _ = fallocate(file, FallocateFlags::empty(), 0, SIZE);
        }
    }
}
