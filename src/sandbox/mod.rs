//! Kernel isolation. This layer knows nothing of tenants, approvals or SQL.
//!
//! The modules here run in the daemon. Those under [`inside`] run in the launcher, in a session's init, and in init's
//! children; all that the two sides say to each other is in [`protocol`].

mod attributes;
mod cgroup;
mod channel;
mod disk;
mod disk_image;
mod disk_thread;
mod fault;
mod files;
mod group;
mod host;
mod inside;
mod instance;
mod launcher;
mod layers;
mod overlay;
mod owners;
mod parking;
mod process;
mod protocol;
mod shared_folders;
mod skeleton;
mod sockets;
mod tree;
mod weight;
mod write_queue;

pub use cgroup::delegate::{ensure_delegated, execute_again};
pub use disk::{Disk, DiskUsage, await_unmounted};
pub use disk_image::{copy_image, prepare_image, sync_with_name};
pub use fault::Unfit;
pub use files::{Files, OpenFile};
pub use group::{Group, GroupId, Stillness, Usage};
pub use host::{HoldSockets, Host, LaunchError, NetworkSockets, Spec};
pub use inside::launcher::main as launcher_main;
pub use instance::Sandbox;
pub use launcher::LAUNCHER_ARGUMENT;
pub use layers::Layers;
pub use owners::{Socket, SocketOwners};
pub use process::{Input, PreparedSpawn, Process, Status};
pub use protocol::{
    Ended, Exec, GATEWAY, HOST_NAME, Listing, OWN_ADDRESS, Placement, Root, Stamp, Stat, WatchRequest, Watched, uptime,
};
pub use shared_folders::check_shared_folder;
pub use skeleton::{add_runtime_files, is_mount_point_beneath, is_mounted_over, prepare_root};
pub use sockets::socket_memory_of_host;
pub use tree::{FileTime, Manifest, Node, Packing, Region, file_clock};
pub use write_queue::bytes_written_by_host;
