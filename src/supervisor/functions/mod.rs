//! What an agent can do. Each function is an implementation of the gate's trait `Function`, beside the use case that
//! front doors call. None has any state of its own.

mod artifacts;
mod files;
mod fork;
mod forward;
mod hosts;
mod publish;
mod reset;
mod run;
mod snapshots;
mod tool;
mod visit;

pub(super) use artifacts::content_of;
pub use artifacts::{list_artifacts, read_artifact};
pub use files::{
    Download, FolderPart, Part, list_files, move_file, read_file, remove_file, stage_files, take_file_events,
    watch_files,
};
pub use fork::fork_session;
pub use forward::forward_port;
pub(super) use forward::{connect, open_forward};
pub use hosts::request_host;
pub use publish::publish_files;
pub use reset::reset_workspace;
pub use run::{resize_terminal, run_command, signal_command, write_stdin};
pub use snapshots::{create_snapshot, delete_snapshot, list_snapshots, restore_snapshot};
pub use tool::call_tool;
pub use visit::visit_port;
