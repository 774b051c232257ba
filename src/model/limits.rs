//! What a session may use, and the names under which hitting a limit is reported.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{Error, FileInfo, Reason, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(with = "humantime_serde")]
    pub command_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub max_command_timeout: Duration,
    pub memory: Size,
    pub cpus: f64,
    pub processes: u32,
    pub disk: Size,
    pub output: Size,
    pub file_size: Size,
    pub transfer_in: Size,
    pub transfer_out: Size,
    pub files_per_transfer: u32,
    pub connections: u32,
    pub snapshots: u32,
}

/// Bytes, read as `"2GiB"` or as a number, and stored exactly.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "ByteSize")]
pub struct Size(pub u64);

/// A limit that a command can run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Limit {
    Timeout,
    Memory,
    Cpu,
    Processes,
    Disk,
    Output,
    Connections,
    /// The state disk had no more room for the session.
    Storage,
}

impl Limits {
    /// How many CPUs a sandbox appears to have.
    pub fn cpu_count(&self) -> usize {
        (self.cpus.ceil() as usize).max(1)
    }

    pub fn check_file_size(&self, file: &FileInfo) -> Result<()> {
        let message = format_args!("{} is over {}", file.path, self.file_size);
        if file.size > self.file_size.0 {
            Err(Error::limit(Reason::TransferLimit, "file_size", message))
        } else {
            Ok(())
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            command_timeout: Duration::from_mins(2),
            max_command_timeout: Duration::from_hours(1),
            memory: Size(2 << 30),
            cpus: 2.0,
            processes: 512,
            disk: Size(4 << 30),
            output: Size(16 << 20),
            file_size: Size(256 << 20),
            transfer_in: Size(2 << 30),
            transfer_out: Size(2 << 30),
            files_per_transfer: 50_000,
            connections: 256,
            snapshots: 8,
        }
    }
}

impl From<ByteSize> for Size {
    fn from(size: ByteSize) -> Self {
        Self(size.0)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        ByteSize(self.0).fmt(f)
    }
}
