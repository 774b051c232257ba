//! The messages between the daemon and the launcher, init and file servers, and the constants that they share.

use std::{collections::BTreeMap, ffi::OsString, net::Ipv4Addr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use crate::model::{
    Exit, FileInfo, FileKind, HOME, ListRequest, MoveRequest, Program, RemoveRequest, Search, WORKSPACE,
};

pub const HOST_NAME: &str = "sandbox";
/// The address that the sandbox's own name stands for.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
/// The sandbox's own address, and that of its DNS server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// Empty directories, relative to the state directory, where each init assembles its root in its own namespace.
pub const ROOT_MOUNT: &str = "mnt/root";
pub const DISK_MOUNT: &str = "mnt/disk";
/// Nothing is ever mounted on this one.
pub const EMPTY_FOLDER: &str = "mnt/empty";

/// A directory on the session's disk.
pub struct Scratch {
    pub path: &'static str,
    pub name: &'static str,
    pub mode: u32,
}

pub const SCRATCH: [Scratch; 4] = [
    Scratch { path: WORKSPACE, name: "workspace", mode: 0o755 },
    Scratch { path: HOME, name: "home", mode: 0o750 },
    Scratch { path: "/tmp", name: "tmp", mode: 0o1777 },
    Scratch { path: "/var/tmp", name: "var-tmp", mode: 0o1777 },
];
/// The names on the disk of a working directory that is none of those, and of a writable root's changes.
pub const WORKING_DIR: &str = "working-dir";
pub const ROOT_CHANGES: &str = "root";

/// A root file system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    /// Relative to the state directory, and made ready by `prepare_root`.
    pub dir: PathBuf,
    /// Directories of the host that appear at the same path, read-only.
    pub binds: Vec<PathBuf>,
    /// Directories that appear empty.
    pub masks: Vec<PathBuf>,
}

/// A request from the daemon to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Start an init. It comes with init's end of its channel. The answer is a `Launched`, with a pidfd.
    Launch { owner: Option<u32> },
    /// Kill every sandbox and exit at this time on the [`uptime`] clock, unless a later message extends it.
    LiveUntil(Duration),
}

pub type Launched = Result<i32, Fault>;

/// The first message to init, sent once its ids are mapped. Its descriptors are those that `storage` names, a writable
/// root, the shared folders unless `storage` is memory, the files that join the cgroup `work`, and as many that join
/// `init`. The answer is a `Ready`, with the descriptors of [`NetworkSockets`](super::NetworkSockets).
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub root: Root,
    pub writable_root: bool,
    pub user: Ids,
    /// Whether the accounts are to call that user `user`.
    pub renames_user: bool,
    /// The folder that commands start in.
    pub working_dir: PathBuf,
    /// Whether that is one more folder of the disk, mounted over the image's.
    pub mounts_working_dir: bool,
    /// How many CPUs the sandbox appears to have.
    pub cpus: usize,
    pub storage: Storage,
    /// The host's shared folders, by their places in the sandbox.
    pub mounts: BTreeMap<PathBuf, PathBuf>,
    pub shm_size: u64,
    /// The size up to which the kernel may grow a TCP socket's buffers by itself.
    pub socket_buffer: u64,
    /// Settings of /proc/sys/user, by name.
    pub kernel_quotas: Vec<(String, u64)>,
    /// Cgroup directories, and where each appears under /sys/fs/cgroup.
    pub cgroup_views: Vec<(PathBuf, String)>,
}

/// Where a sandbox's writable folders lie.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Storage {
    /// Comes with the disk.
    Disk,
    /// A tmpfs of this size.
    Memory(u64),
    /// Comes with an overlay for each of the folders.
    Layers,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// Comes with the workspace if that lies in memory, and then with the sockets of the network.
pub type Ready = Result<Confinement, Fault>;

#[derive(Serialize, Deserialize)]
pub struct Confinement {
    pub landlock_abi: u8,
    /// Whether the daemon decides on each outbound connection before its handshake.
    pub holds_connections: bool,
}

/// A request from the daemon to init. The files that join the child's cgroup follow the descriptors named here.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start a child that waits for a command. Comes with the child's channel, and a pipe for an `Ended`. On that channel
    /// the child is sent `()`, with a file that holds an `Exec` and with stdio. It answers only with a `StartFailure`.
    Prepare { as_root: bool },
    /// Start a file server. Comes with a channel for `FileRequest`s.
    ServeFiles(Rights),
}

/// What a file server may do.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Rights {
    /// Exactly what a command may.
    Command,
    /// It may also read the session's files whatever their modes, as a command could after a `chmod`.
    Review,
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub program: Program,
    pub cwd: String,
    pub env: BTreeMap<String, String>,
    pub stdin_path: Option<String>,
    /// Whether stdin is a terminal, which becomes the command's controlling terminal.
    pub on_terminal: bool,
    pub as_root: bool,
}

#[derive(Serialize, Deserialize)]
pub enum StartFailure {
    Enter(i32),
    Cwd(i32),
    Stdin(FileError),
    Exec(i32),
}

#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub exit: Exit,
    pub max_rss: u64,
    pub disk_full: bool,
}

/// A request to a file server. Each is answered by a `Result<_, FileError>`.
#[derive(Serialize, Deserialize)]
pub enum FileRequest {
    /// Answered by a `Stat`, with the descriptor.
    Open(OsString),
    /// Answered like `Open`, with a file that holds the results.
    Search(String, Search),
    /// Answered by a `Vec<Option<Stat>>`. Links are not followed.
    Stat(Vec<String>),
    /// Answered by a `Listing`.
    List(ListRequest),
    /// Answered by a `Result<String, _>` for each: its path with no link and no `..` in it, once all that this server
    /// has located before is in place. The three requests that write take only such paths.
    Locate(Vec<Placement>),
    /// Comes with the file that holds their data, one after another from `offset`. Answered by a `Result<Stat, _>` for
    /// each, up to the first that fails.
    Put { files: Vec<FileInfo>, offset: u64, temporary_name: String },
    /// Answered by `()`.
    Move { request: MoveRequest, temporary_name: String },
    /// Answered by `()`.
    Remove(RemoveRequest),
    /// Comes with an empty file, to which the snapshot is written. Answered by `()`.
    Snapshot,
    /// Comes with a snapshot. Answered by `Changes`.
    Compare,
    /// Comes with a file that holds `Region`s. Answered by `()`, with one that holds a `Manifest`.
    Describe,
    /// Comes with a file that holds paths. Answered by `()`, with one that holds a digest for each.
    Hash,
    /// Comes with a file that holds a workbook's bytes. Answered by `()`, with one that holds a `Document`.
    ReadWorkbook,
    /// Comes with a file that holds a `Packing`, and an empty one for the pack. Answered by `()`.
    Pack,
    /// Comes with a pack. Answered by `()`.
    Unpack,
    /// Answered by `()`, with a new inotify instance.
    Inotify,
    /// Comes with an inotify instance, and a file that holds a `WatchRequest`. Answered by `()`, with a file that holds
    /// a `Vec<Watched>`.
    Watch,
    /// Answered by `()`, with the master and slave sides of a new pseudoterminal, in that order.
    Terminal,
    /// Answered by `()`, with TCP sockets in the sandbox's network: one for IPv4 and, if available, one for IPv6.
    Sockets,
    /// Answered by how many files /run and /dev/shm hold, where those are in memory.
    CountFilesInMemory,
}

/// A path, and what is to be put there. The kind `Missing` means that nothing is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    pub path: String,
    pub kind: FileKind,
    pub link_target: Option<String>,
    /// Whether a link at the end of `path` is followed.
    pub follows_link: bool,
}

#[derive(Serialize, Deserialize)]
pub enum FileError {
    Os(i32),
    /// An OS error after which a move or a removal may be partly done.
    Midway(i32),
    /// The path resolves to one that the API cannot name: it is too long, or is not UTF-8.
    Unnameable,
    NotRegular,
    Exists,
    /// The request cannot be used, for this reason.
    Invalid(String),
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub files: Vec<FileInfo>,
    /// Where the next page starts.
    pub next: Option<Vec<u8>>,
}

/// Asks for watches on a folder, or on what has arrived in one that is being watched.
#[derive(Serialize, Deserialize)]
pub struct WatchRequest {
    pub top: String,
    pub recursive: bool,
    /// New paths, relative to `top`, which are described with all that they hold. Without any, the watch is starting,
    /// and only folders are described.
    pub arrivals: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Watched {
    pub path: String,
    /// The kernel's number for its watch, if it has got one.
    pub number: Option<i32>,
    /// Whether it is a regular file that is not empty.
    pub has_content: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Stat {
    pub info: FileInfo,
    /// Present only where the file system changes it on every write.
    pub stamp: Option<Stamp>,
}

/// Identifies one version of a file. Its time is the ctime, which no program can set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub changed: (i64, i64),
}

impl Setup {
    /// The writable folders, as the sandbox sees them.
    pub fn folders(&self) -> Vec<PathBuf> {
        let scratch = SCRATCH.iter().map(|dir| dir.path.into());
        scratch.chain(self.mounts_working_dir.then(|| self.working_dir.clone())).collect()
    }
}

impl Placement {
    pub fn of(file: &FileInfo) -> Self {
        Self {
            path: file.path.clone(),
            kind: file.kind,
            link_target: file.link_target.clone(),
            follows_link: file.follows_link,
        }
    }

    /// A placement that only resolves `path`, and stages nothing there.
    pub fn at(path: &str) -> Self {
        Self { path: path.into(), kind: FileKind::Missing, link_target: None, follows_link: false }
    }
}

impl Stamp {
    /// Whether a write from now on would change the stamp. The kernel's file clock moves in ticks, so one in the same
    /// tick as the last might not.
    pub fn has_settled(self) -> bool {
        self.changed < super::tree::file_clock()
    }
}

impl FileError {
    pub fn midway(self) -> Self {
        match self {
            Self::Os(errno) | Self::Midway(errno) => Self::Midway(errno),
            Self::Exists => Self::Midway(libc::EEXIST),
            Self::NotRegular | Self::Unnameable | Self::Invalid(_) => Self::Midway(libc::EOPNOTSUPP),
        }
    }
}

impl From<std::io::Error> for FileError {
    fn from(error: std::io::Error) -> Self {
        Self::Os(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<rustix::io::Errno> for FileError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Os(errno.raw_os_error())
    }
}

/// A clock that the daemon and the launcher share.
pub fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}
