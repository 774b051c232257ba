//! Copies of a disk's image.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use anyhow::Result;
use rustix::fs::{Advice, copy_file_range, fadvise, ioctl_ficlone};

use super::{
    disk::{BLOCK, is_sound},
    tree::for_each_extent,
};

const PIECE: u64 = 1 << 20;
const SUPERBLOCK: u64 = 1024;
/// The places in it of `s_blocks_count_lo`, `s_state`, `s_feature_ro_compat` and `s_checksum`.
const BLOCKS: usize = 0x4;
const STATE: usize = 0x3A;
const FEATURES: usize = 0x64;
const CHECKSUM: usize = 0x3FC;
const HAS_CHECKSUMS: u16 = 0x400;

/// Makes a reflink or, where the file system has none, copies the blocks that are in use. `on_written` hears of each piece.
pub fn copy_image(
    source: &Path,
    target: &Path,
    mut on_written: impl FnMut(&File, usize) -> io::Result<()>,
) -> io::Result<()> {
    let source = File::open(source)?;
    let copy = File::create_new(target)?;
    if ioctl_ficlone(&copy, &source).is_ok() {
        return Ok(());
    }
    copy.set_len(source.metadata()?.len())?;
    for_each_extent(&source, PIECE, |extent| {
        let (mut from, mut to) = (extent.start, extent.start);
        while from < extent.end {
            let left = (extent.end - from) as usize;
            match copy_file_range(&source, Some(&mut from), &copy, Some(&mut to), left)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => on_written(&copy, length)?,
            }
        }
        Ok(())
    })
}

/// Syncs a file and the folder that names it, if there is such a file.
pub fn sync_with_name(path: &Path) -> io::Result<()> {
    match path.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Drops what a copy has left in the host's cache of an image that is in use. Its loop device goes around that cache.
pub(super) fn forget_cached(image: &File) {
    let _ = fadvise(image, 0, None, Advice::DontNeed);
}

/// Gets the copy of a mounted disk ready to be mounted itself, and returns whether it can be. It looks like a disk after a
/// crash, and is checked like one unless it `is_known_whole`.
pub fn prepare_image(path: &Path, is_known_whole: bool) -> Result<bool> {
    let image = File::options().read(true).write(true).open(path)?;
    if is_known_whole {
        mark_unmounted(&image)?;
    }
    is_sound(&image, path)
}

/// An image that has been cut short is left as it is.
fn mark_unmounted(image: &File) -> io::Result<()> {
    let mut superblock = [0; 1024];
    image.read_exact_at(&mut superblock, SUPERBLOCK)?;
    let blocks = u32::from_le_bytes(std::array::from_fn(|at| superblock[BLOCKS + at]));
    if image.metadata()?.len() < u64::from(blocks) * BLOCK as u64 {
        return Ok(());
    }
    superblock[STATE] |= 1;
    if u16::from_le_bytes([superblock[FEATURES], superblock[FEATURES + 1]]) & HAS_CHECKSUMS != 0 {
        // It is CRC-32C without the last inversion.
        let checksum = !crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&superblock[..CHECKSUM]);
        superblock[CHECKSUM..].copy_from_slice(&checksum.to_le_bytes());
    }
    image.write_all_at(&superblock, SUPERBLOCK)
}
