//! Applies a layer's tar to a folder. The kernel resolves every path as if that folder were the root, so no name and no
//! link in the tar leads out of it.

use std::{
    cell::Cell,
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File, FileTimes},
    io::{self, ErrorKind, Read},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{PermissionsExt, lchown, symlink},
        },
    },
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags},
    io::Errno,
};
use tar::{Archive, Entry, EntryType};

use crate::model::{Digest, Error, Reason};

/// The size limit of one entry's headers, which the tar reader holds in memory, and of the archive's final padding.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;

/// An amount of unpacked content, as a limit or as a running total.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub bytes: u64,
    pub files: u64,
}

pub struct Tree {
    root: File,
    allowed: Bounds,
    used: Bounds,
    /// Digests of the paths that the current layer has added. The layer's own whiteouts do not remove these.
    fresh: HashSet<Digest>,
}

/// A reader that fails once it has read more than its allowance.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl Tree {
    pub fn new(root: &Path, allowed: Bounds) -> io::Result<Self> {
        Ok(Self { root: File::open(root)?, allowed, used: Bounds { bytes: 0, files: 0 }, fresh: HashSet::new() })
    }

    pub fn used(&self) -> Bounds {
        self.used
    }

    /// Reads `layer` to its end.
    pub fn apply(&mut self, layer: impl Read) -> Result<()> {
        self.fresh.clear();
        let allowance = Cell::new(MAX_HEADERS);
        let mut archive = Archive::new(Metered(layer, &allowance));
        for entry in archive.entries()? {
            let mut entry = entry.context("it is not a whole tar archive")?;
            self.count(entry.size())?;
            allowance.set(entry.size() + MAX_HEADERS);
            let path = entry.path()?.into_owned();
            self.unpack(&path, &mut entry).with_context(|| format!("unpack {path:?}"))?;
            io::copy(&mut entry, &mut io::sink())?;
            allowance.set(MAX_HEADERS);
        }
        Ok(io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)?)
    }

    fn count(&mut self, size: u64) -> Result<()> {
        self.used = Bounds { bytes: self.used.bytes.saturating_add(size), files: self.used.files + 1 };
        let over =
            |limit, what| Error::limit(Reason::TransferLimit, limit, format_args!("the image has too many {what}"));
        ensure!(self.used.files <= self.allowed.files, over("image_files", "files"));
        ensure!(self.used.bytes <= self.allowed.bytes, over("image_size", "bytes for its limit or the free space"));
        Ok(())
    }

    fn unpack(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let path = normalize(path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let kind = entry.header().entry_type();
        let dir = self.make_directories(parent)?;
        self.fresh.extend(parent.ancestors().map(key));
        match name.as_encoded_bytes().strip_prefix(b".wh.") {
            Some(b".wh..opq") => return self.hide_older_in(parent),
            Some(b"" | b"." | b"..") => bail!("it is a whiteout of nothing"),
            Some(hidden) => return self.hide_older(&parent.join(OsStr::from_bytes(hidden))),
            None => self.fresh.insert(key(&path)),
        };

        let target = within(&dir, name);
        let is_merged = kind.is_dir() && target.symlink_metadata().is_ok_and(|found| found.is_dir());
        if !is_merged {
            remove(&target)?;
        }
        let link = || entry.link_name()?.context("the link has no target");
        match kind {
            EntryType::Directory if is_merged => {}
            EntryType::Directory => fs::create_dir(&target)?,
            EntryType::Symlink => symlink(link()?, &target)?,
            EntryType::Link => {
                let original = normalize(&link()?)?;
                let from = self.open(original.parent().unwrap_or(&original))?;
                // This links a symbolic link itself, and not what it points to.
                return Ok(fs::hard_link(within(&from, original.file_name().unwrap_or_default()), &target)?);
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = File::create_new(&target)?;
                ensure!(io::copy(entry, &mut file)? == entry.size(), "the archive ends inside it");
                // Keep the modification time, which Python and make compare with what they have cached.
                let modified =
                    UNIX_EPOCH + Duration::from_secs(entry.header().mtime().unwrap_or(0).min(u32::MAX.into()));
                file.set_times(FileTimes::new().set_modified(modified))?;
            }
            // Skip devices, FIFOs, and headers that describe no file.
            _ => return Ok(()),
        }
        set_owner_and_mode(&target, entry.header())
    }

    /// Removes what lower layers put at `path`.
    fn hide_older(&self, path: &Path) -> Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let dir = self.open(parent)?;
        match self.fresh.contains(&key(path)) {
            false => Ok(remove(&within(&dir, name))?),
            true if within(&dir, name).symlink_metadata().is_ok_and(|found| found.is_dir()) => self.hide_older_in(path),
            true => Ok(()),
        }
    }

    fn hide_older_in(&self, path: &Path) -> Result<()> {
        let names: Vec<_> = fs::read_dir(within(&self.open(path)?, ".".as_ref()))?
            .map(|it| Ok(it?.file_name()))
            .collect::<Result<_>>()?;
        names.iter().try_for_each(|name| self.hide_older(&path.join(name)))
    }

    pub(super) fn make_directories(&mut self, path: &Path) -> Result<File> {
        match (self.open(path), path.parent(), path.file_name()) {
            (Err(Errno::NOENT), Some(parent), Some(name)) => {
                self.count(0)?;
                rustix::fs::mkdirat(self.make_directories(parent)?, name, 0o755.into())?;
                Ok(self.open(path)?)
            }
            (opened, ..) => Ok(opened?),
        }
    }

    fn open(&self, dir: &Path) -> Result<File, Errno> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT;
        loop {
            match rustix::fs::openat2(&self.root, dir, flags, Mode::empty(), resolve | ResolveFlags::NO_MAGICLINKS) {
                // A rename or a mount anywhere on the host raced with a `..` in a link.
                Err(Errno::AGAIN) => {}
                opened => return opened.map(File::from),
            }
        }
    }
}

/// Keeps the owner if the daemon is root, since a writable root needs it. Always drops setuid and setgid bits.
fn set_owner_and_mode(path: &Path, header: &tar::Header) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        let [uid, gid] = [header.uid(), header.gid()].map(|id| id.unwrap_or(0).min(65_534) as u32);
        lchown(path, Some(uid), Some(gid))?;
    }
    let least = match header.entry_type() {
        EntryType::Symlink => return Ok(()),
        EntryType::Directory => 0o700,
        _ => 0o400,
    };
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(header.mode()? & 0o1777 | least))?)
}

fn normalize(path: &Path) -> Result<PathBuf> {
    ensure!(path.as_os_str().len() <= MAX_PATH && path.components().count() <= 128, "the path is too long or too deep");
    ensure!(!path.components().any(|part| part == Component::ParentDir), "the path holds `..`");
    Ok(Path::new("/").join(path).components().collect())
}

fn key(path: &Path) -> Digest {
    Digest::of(path.as_os_str().as_encoded_bytes())
}

/// The path of `name` in the open directory `dir`. No caller follows a link at the end of this path.
fn within(dir: &File, name: &OsStr) -> PathBuf {
    Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name)
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        _ => fs::remove_file(path),
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("it has over 1 MiB of headers or padding in one place"))?);
        Ok(length)
    }
}
