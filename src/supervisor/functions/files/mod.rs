//! The functions that put files into a workspace, read them, move them and remove them.

mod list;
mod move_remove;
mod read;
mod stage;
mod upload;

pub use list::list_files;
pub use move_remove::{move_file, remove_file};
pub use read::read_file;
pub use stage::stage_files;
pub use upload::Part;
