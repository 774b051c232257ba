//! How much a disk's loop device may have on its way to the host's disk.
//!
//! A sync waits for all that the host's disk has cached, whoever wrote it. So beside a sandbox that writes at full
//! speed, each commit of the database takes a tenth of a second. A *narrow* queue has only a few requests under way and
//! syncs each, which makes the writer wait for its own data.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use parking_lot::Mutex;
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

const SECTOR: u64 = 512;
/// The fewest that the kernel allows.
const NARROW_REQUESTS: u64 = 4;
const NARROW_REQUEST_KIB: u64 = 128;
const NARROW_DISCARD_BYTES: u64 = 1 << 20;
/// The kernel's default for a loop device.
const WIDE_REQUEST_KIB: u64 = 1280;

pub struct WriteQueue {
    /// The device's folder in /sys.
    device: PathBuf,
    image: File,
    state: Mutex<State>,
    /// The device goes on counting from where its last user left it.
    sectors_at_start: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Wide,
    Narrow,
    /// It stays wide from now on.
    Closed,
}

impl WriteQueue {
    /// The queue starts wide. A device and an image keep their settings, so a crash may have left either narrow.
    pub(super) fn new(loop_number: u32, image: File) -> io::Result<Self> {
        let device = format!("/sys/block/loop{loop_number}").into();
        let mut queue = Self { device, image, state: State::Wide.into(), sectors_at_start: 0 };
        queue.sectors_at_start = queue.sectors_written();
        if queue.read("queue/nr_requests", 0)? == NARROW_REQUESTS {
            queue.widen()?;
        }
        queue.sync_each_write(false);
        Ok(queue)
    }

    pub fn bytes_written(&self) -> u64 {
        self.sectors_written().saturating_sub(self.sectors_at_start) * SECTOR
    }

    fn sectors_written(&self) -> u64 {
        self.read("stat", 6).unwrap_or(0)
    }

    /// This blocks until the requests that are under way are done.
    pub fn set_narrow(&self, is_wanted: bool) -> io::Result<()> {
        let mut state = self.state.lock();
        // It counts as narrow until all is undone, so that a failure is mended by a later call.
        match (*state, is_wanted) {
            (State::Wide, true) => {
                *state = State::Narrow;
                self.narrow()
            }
            (State::Narrow, false) => self.widen().map(|()| *state = State::Wide),
            _ => Ok(()),
        }
    }

    /// Widens it for good, so that a sandbox that is stopping is written out at full speed.
    pub(super) fn close(&self) {
        if std::mem::replace(&mut *self.state.lock(), State::Closed) == State::Narrow {
            let _ = self.widen();
        }
    }

    fn narrow(&self) -> io::Result<()> {
        self.sync_each_write(true);
        self.write("queue/nr_requests", NARROW_REQUESTS)?;
        self.write("queue/max_sectors_kb", NARROW_REQUEST_KIB)?;
        self.limit_discards(NARROW_DISCARD_BYTES)
    }

    fn widen(&self) -> io::Result<()> {
        self.sync_each_write(false);
        self.limit_discards(u64::MAX)?;
        self.write("queue/max_sectors_kb", WIDE_REQUEST_KIB.min(self.read("queue/max_hw_sectors_kb", 0)?))?;
        self.write("queue/nr_requests", self.read("mq/0/nr_tags", 0)?)
    }

    /// A file system that lacks the flag, such as tmpfs, is left as it is.
    fn sync_each_write(&self, is_wanted: bool) {
        if let Ok(flags) = ioctl_getflags(&self.image)
            && flags.contains(IFlags::SYNC) != is_wanted
        {
            let _ = ioctl_setflags(&self.image, flags ^ IFlags::SYNC);
        }
    }

    fn limit_discards(&self, bytes: u64) -> io::Result<()> {
        let bytes = bytes.min(self.read("queue/discard_max_hw_bytes", 0)?);
        // The device discards nothing if the host's file system cannot punch holes.
        let Some(excess) = bytes.checked_rem(self.read("queue/discard_granularity", 0)?) else { return Ok(()) };
        self.write("queue/discard_max_bytes", bytes - excess)
    }

    fn read(&self, file: &str, column: usize) -> io::Result<u64> {
        let text = fs::read_to_string(self.device.join(file))?;
        text.split_whitespace().nth(column).unwrap_or_default().parse().map_err(io::Error::other)
    }

    fn write(&self, file: &str, value: u64) -> io::Result<()> {
        fs::write(self.device.join(file), value.to_string())
    }
}

/// The bytes that the host has sent to any block device. It is far cheaper to read than every disk's figure.
pub fn bytes_written_by_host() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let kibibytes = counters.lines().find_map(|line| line.strip_prefix("pgpgout ")?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}
