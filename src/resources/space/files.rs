//! Room for the files that the daemon writes for a session.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::Context;
use walkdir::WalkDir;

use super::OVERDRAFT;
use crate::{model::Result, resources::Account};

/// The file name of every disk's image.
pub const DISK_IMAGE: &str = "disk";

const BLOCK: u64 = 4096;
/// A file up to this size may come from the overdraft, so that a session with no room can still look and clean up.
const MAX_OVERDRAWN_FILE: u64 = 16 << 10;

/// Room for one file. Dropping it gives the room back, as is right for a file that is abandoned.
pub struct Reservation {
    account: Account,
    size: u64,
    unwritten: u64,
}

impl Account {
    /// An empty reservation, to be grown before each write.
    pub fn reservation(&self) -> Reservation {
        Reservation { account: self.clone(), size: 0, unwritten: 0 }
    }

    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let mut reservation = self.reservation();
        reservation.grow(bytes).map(|()| reservation)
    }

    /// Like `reserve`, but a file that is still small at `new_size` may use the organization's overdraft.
    pub fn reserve_or_overdraw(&self, bytes: u64, new_size: u64) -> Result<Reservation> {
        self.reserve(bytes).or_else(|refusal| {
            if new_size > MAX_OVERDRAWN_FILE {
                return Err(refusal);
            }
            let mut books = self.resources.space.books.lock();
            books.ledger.org(&self.tenant.org).overdraft.spend(bytes, "overdraft", OVERDRAFT).map_err(|_| refusal)?;
            books.ledger.change(&self.tenant, |holding| holding.reserved += bytes);
            Ok(Reservation { account: self.clone(), size: bytes, unwritten: 0 })
        })
    }

    /// Removes a file or a tree that was kept, if it is there, and gives its room back. This blocks.
    pub fn remove(&self, path: &Path) -> anyhow::Result<()> {
        let size = size_of_files(path, |_| true);
        if remove_if_there(path)? {
            self.resources.space.change(&self.tenant, |holding| holding.files = holding.files.saturating_sub(size));
        }
        Ok(())
    }
}

impl Reservation {
    /// Adds room for the next write. All that was reserved before must have been written by now.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        self.mark_written();
        if bytes == 0 {
            return Ok(());
        }
        let tenant = &self.account.tenant;
        let mut survey = self.account.resources.space.survey();
        survey.check(tenant, bytes)?;
        survey.books.ledger.change(tenant, |holding| {
            holding.reserved += bytes;
            holding.reserved_unwritten += bytes;
        });
        self.size += bytes;
        self.unwritten = bytes;
        // The room may have been lent to workspaces, and one of them may have just used it.
        let was_lent = survey.fit_ceilings();
        survey.refusal(tenant, 0).filter(|_| was_lent).map_or(Ok(()), Err)
    }

    /// Says that the file system now counts all of the reservation as used.
    pub fn mark_written(&mut self) {
        let written = std::mem::take(&mut self.unwritten);
        if written > 0 {
            self.account.resources.space.change(&self.account.tenant, |holding| holding.reserved_unwritten -= written);
        }
    }

    /// Gives back the room for the last `bytes`, which turned out not to be needed.
    pub fn shrink(&mut self, bytes: u64) {
        self.mark_written();
        self.size -= bytes;
        self.account.resources.space.change(&self.account.tenant, |holding| holding.reserved -= bytes);
    }

    /// Leaves the room with the file, until [`Account::remove`] removes that.
    pub fn keep(self) {
        let size = in_blocks(self.size);
        self.keep_as(size);
    }

    /// Like `keep`, for files whose size was only estimated.
    pub fn keep_as(self, size: u64) {
        self.account.resources.space.change(&self.account.tenant, |holding| holding.files += size);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.resources.space.change(&self.account.tenant, |holding| {
            holding.reserved -= self.size;
            holding.reserved_unwritten -= self.unwritten;
        });
    }
}

/// The room that a file of this length takes.
pub fn in_blocks(length: u64) -> u64 {
    length.next_multiple_of(BLOCK)
}

/// The room that the regular files at and under `path` take, of those that `counts` picks.
pub fn size_of_files(path: &Path, counts: impl Fn(&Path) -> bool) -> u64 {
    let files = WalkDir::new(path)
        .follow_root_links(false)
        .into_iter()
        .flatten()
        .filter(|it| it.file_type().is_file() && counts(it.path()));
    // The image of a disk is mostly holes.
    let size = |file: walkdir::DirEntry| {
        fs::symlink_metadata(file.path()).map_or(0, |found| {
            if file.file_name() == DISK_IMAGE { found.blocks() * 512 } else { in_blocks(found.len()) }
        })
    };
    files.map(size).sum()
}

/// Removes a file or a tree, if it is there.
pub fn remove(path: &Path) -> anyhow::Result<()> {
    remove_if_there(path).map(drop)
}

/// Returns whether it was there.
fn remove_if_there(path: &Path) -> anyhow::Result<bool> {
    let removed: io::Result<()> = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        other => other.map(|()| true).with_context(|| format!("remove {}", path.display())),
    }
}
