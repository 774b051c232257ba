//! A session's disk: a sparse ext4 image on a loop device, whose size is a hard limit.

use std::{
    collections::HashMap,
    env,
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags, SeekFrom, seek},
    io::Errno,
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string},
};

use super::{disk_image, disk_thread::confined_to, write_queue::WriteQueue};
use crate::sys;

pub(super) const BLOCK: usize = 4096;
const INODE_SIZE: u64 = 256;
/// How long to wait for a disk's previous sandbox to flush and release it.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);

/// Makes new disks, by running mkfs once for each size and copying what it wrote.
pub struct Formatter {
    scratch: PathBuf,
    templates: Mutex<HashMap<u64, Arc<Vec<Extent>>>>,
}

struct Extent {
    offset: u64,
    data: Vec<u8>,
}

/// A disk on its loop device. The device frees itself once this and every mount of it are gone.
pub struct Attached {
    pub number: u32,
    _device: File,
    image: File,
}

/// A mounted disk. It stays mounted for as long as this lives.
pub struct Disk {
    pub queue: WriteQueue,
    /// The number of its loop device.
    pub(super) number: u32,
    /// The host's id for the root of the sandboxes that use it.
    pub(super) root_id: u32,
    root: OwnedFd,
    /// Held while the daemon itself writes to it, or copies it.
    working: Mutex<()>,
    has_lost_writes: AtomicBool,
    image: File,
    /// The setting of ext4 for how many blocks it keeps from every writer.
    reserve_setting: PathBuf,
    /// How many it keeps by default, for its own needs.
    own_reserve: u64,
    total_blocks: u64,
}

/// All in bytes.
#[derive(Clone, Copy)]
pub struct DiskUsage {
    /// What the blocks of its files can take at most, and what they take, with writes that are still in memory.
    pub capacity: u64,
    pub blocks: u64,
    /// The part of its inode tables that is in use.
    pub inodes: u64,
    /// What its image takes on the host.
    pub on_host: u64,
}

/// A guard that syncs a mounted disk when dropped. If any write was lost, as on a full host, it destroys the disk,
/// which would otherwise look intact.
pub struct Flush(pub Arc<Disk>);

impl Formatter {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch, templates: Mutex::default() }
    }

    /// Creates a new disk image at `path`, replacing whatever is there.
    pub fn create(&self, path: &Path, size: u64) -> Result<()> {
        let template = self.template(size)?;
        let write = || {
            let _ = fs::remove_file(path);
            let image = File::create_new(path)?;
            image.set_len(size)?;
            template.iter().try_for_each(|extent| image.write_all_at(&extent.data, extent.offset))
        };
        write().with_context(|| format!("write {}", path.display()))
    }

    fn template(&self, size: u64) -> Result<Arc<Vec<Extent>>> {
        let mut templates = self.templates.lock();
        if let Some(template) = templates.get(&size) {
            return Ok(template.clone());
        }
        let image = tempfile::NamedTempFile::new_in(&self.scratch)?;
        image.as_file().set_len(size)?;
        // Scratch space needs no journal, no backup superblocks and no reserve for root.
        let options = "-q -F -T default -b 4096 -i 8192 -m 0 -O ^has_journal,^resize_inode,sparse_super2 \
                       -E num_backup_sb=0,lazy_itable_init=1,nodiscard,root_owner=0:0";
        let made = run_tool("mkfs.ext4", options, image.path())?;
        ensure!(made.status.success(), "mkfs.ext4: {}", String::from_utf8_lossy(&made.stderr).trim());
        let template = Arc::new(extents(image.as_file(), size)?);
        Ok(templates.entry(size).or_insert(template).clone())
    }
}

/// The runs of blocks that are not all zero.
fn extents(image: &File, size: u64) -> Result<Vec<Extent>> {
    let mut extents: Vec<Extent> = Vec::new();
    let mut next = 0;
    while let Some(offset) = seek(image, SeekFrom::Data(next)).ok().filter(|at| at + BLOCK as u64 <= size) {
        let mut data = vec![0; BLOCK];
        image.read_exact_at(&mut data, offset)?;
        match extents.last_mut() {
            _ if data == [0; BLOCK] => {}
            Some(last) if last.offset + last.data.len() as u64 == offset => last.data.extend(data),
            _ => extents.push(Extent { offset, data }),
        }
        next = offset + BLOCK as u64;
    }
    Ok(extents)
}

/// Attaches the image, first repairing what a host crash did to it. `None` means that it is missing or beyond repair.
pub fn attach(path: &Path) -> Result<Option<Attached>> {
    let image = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("open {}", path.display()))?,
    };
    lock(&image).with_context(|| format!("lock {}", path.display()))?;
    if !is_sound(&image, path)? {
        return Ok(None);
    }
    let control = File::open("/dev/loop-control").context("open /dev/loop-control")?;
    // Another process can take the free device first.
    for _ in 0..1000 {
        let number = sys::free_loop_device(&control).context("find a free loop device")?;
        let name = format!("/dev/loop{number}");
        let attach = |device: File| sys::attach_loop_device(&device, &image).map(|()| device);
        match File::options().read(true).write(true).open(&name).and_then(attach) {
            Ok(device) => return Ok(Some(Attached { number, _device: device, image })),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => std::thread::yield_now(),
            Err(error) => return Err(error).with_context(|| format!("attach {name}")),
        }
    }
    bail!("every free loop device was taken first")
}

/// Locks the image, so that neither this daemon nor its successor mounts it twice. The loop device keeps the open file,
/// and so the lock, for as long as it is attached.
fn lock(image: &File) -> Result<()> {
    let began = Instant::now();
    loop {
        match image.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < UNMOUNT_TIMEOUT => sleep(Duration::from_millis(1)),
            other => return Ok(other?),
        }
    }
}

/// Waits until the kernel has written out a disk that a daemon left mounted as it died.
pub fn await_unmounted(path: &Path) {
    let _ = File::open(path).inspect(|image| drop(lock(image)));
}

pub(super) fn is_sound(image: &File, path: &Path) -> Result<bool> {
    // The superblock's `s_magic` and `s_state`. The kernel clears the "valid" bit while the disk is mounted.
    let mut fields = [0; 4];
    match image.read_exact_at(&mut fields, 1024 + 0x38).map(|()| fields) {
        Ok([0x53, 0xEF, 1, 0]) => Ok(true),
        // e2fsck exits with 4 if errors remain, and with 8 if it could not read the disk.
        Ok([0x53, 0xEF, ..]) => Ok(run_tool("e2fsck", "-p", path)?.status.code().is_some_and(|code| code < 4)),
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Ok(false),
    }
}

/// A detached mount of a loop device, whose owners are those of `user_namespace`, whichever range of the host that maps to.
/// `None` means that the kernel finds the file system corrupt.
pub fn mount(number: u32, user_namespace: &File) -> Result<Option<OwnedFd>> {
    let context = rustix::mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC).context("open ext4")?;
    fsconfig_set_string(&context, "source", format!("/dev/loop{number}"))?;
    // Deleted files give their space back to the host, and unused inode tables take none.
    ["discard", "noinit_itable", "nobarrier"].into_iter().try_for_each(|flag| fsconfig_set_flag(&context, flag))?;
    match fsconfig_create(&context) {
        // The options have been checked already, so `INVAL` is about the superblock.
        Err(Errno::UCLEAN | Errno::BADMSG | Errno::INVAL) => return Ok(None),
        other => other.with_context(|| format!("mount /dev/loop{number}"))?,
    }
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    let mount = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    sys::idmap_mount(mount.as_fd(), user_namespace.as_fd()).context("map the disk's owners")?;
    Ok(Some(mount))
}

impl Disk {
    pub(super) fn new(Attached { number, image, .. }: Attached, mount: &OwnedFd, root_id: u32) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::openat(mount, ".", flags, Mode::empty()).context("open the disk")?;
        let reserve_setting = PathBuf::from(format!("/sys/fs/ext4/loop{number}/reserved_clusters"));
        let own_reserve = fs::read_to_string(&reserve_setting).context("read the disk's reserve")?.trim().parse()?;
        let total_blocks = rustix::fs::fstatvfs(&root)?.f_blocks;
        let queue = WriteQueue::new(number, image.try_clone()?).context("read the disk's queue in /sys")?;
        let (working, has_lost_writes) = Default::default();
        Ok(Self {
            queue,
            number,
            root_id,
            root,
            working,
            has_lost_writes,
            image,
            reserve_setting,
            own_reserve,
            total_blocks,
        })
    }

    /// Runs `work` in a thread whose root directory is the disk's.
    pub(super) fn inside<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let _working = self.working.lock();
        confined_to(self.root.as_fd(), self.root_id, work)
    }

    pub(super) fn has(&self, path: &str) -> bool {
        rustix::fs::statat(&self.root, path, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// Writes the disk out, and has `copy` copy its image. Nothing in its sandbox may write meanwhile.
    pub fn copy_with<T>(&self, copy: impl FnOnce() -> T) -> Result<T> {
        let _working = self.working.lock();
        self.sync().context("write the workspace out")?;
        let copied = copy();
        disk_image::forget_cached(&self.image);
        Ok(copied)
    }

    /// Fails if any write has been lost since the disk was mounted. The kernel reports each loss only once.
    fn sync(&self) -> io::Result<()> {
        rustix::fs::syncfs(&self.root).inspect_err(|_| self.has_lost_writes.store(true, Ordering::Relaxed))?;
        if self.has_lost_writes.load(Ordering::Relaxed) { Err(Errno::IO.into()) } else { Ok(()) }
    }

    pub fn usage(&self) -> Result<DiskUsage> {
        let on_host = self.image.metadata()?.blocks() * 512;
        let disk = rustix::fs::fstatvfs(&self.root)?;
        Ok(DiskUsage {
            capacity: self.total_blocks.saturating_sub(self.own_reserve) * BLOCK as u64,
            blocks: disk.f_blocks.saturating_sub(disk.f_bfree) * BLOCK as u64,
            inodes: disk.f_files.saturating_sub(disk.f_ffree) * INODE_SIZE,
            on_host,
        })
    }

    /// Has any write fail with ENOSPC that would take the blocks of its files beyond `bytes`. The setting is not stored
    /// on the disk.
    pub fn set_ceiling(&self, bytes: u64) -> Result<()> {
        let reserve = self.total_blocks.saturating_sub(bytes / BLOCK as u64).max(self.own_reserve);
        fs::write(&self.reserve_setting, reserve.to_string()).context("set the disk's reserve in /sys")
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        self.0.queue.close();
        if let Err(error) = self.0.sync() {
            tracing::error!(%error, "a workspace could not be written out, and will be reset");
            let _ = self.0.image.set_len(0);
        }
    }
}

pub fn probe_mkfs() -> Result<()> {
    run_tool("mkfs.ext4", "-V", "".as_ref()).map(drop)
}

fn run_tool(name: &str, options: &str, image: &Path) -> Result<Output> {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut tool = Command::new(name);
    tool.env("PATH", path).args(options.split_whitespace()).arg(image).stdin(Stdio::null());
    tool.output().with_context(|| format!("run {name}"))
}
