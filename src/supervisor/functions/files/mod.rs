//! The functions that put files into a workspace, read them, move them and remove them.

mod list;
mod move_remove;
mod read;
mod read_folder;
mod stage;
mod upload;
mod watch;

pub use list::list_files;
pub use move_remove::{move_file, remove_file};
pub use read::{Download, read_file};
pub use read_folder::FolderPart;
pub use stage::stage_files;
pub use upload::Part;
pub use watch::{take_file_events, watch_files};
