//! What the daemon knows of a workspace's files: its revision, and an entry for each file that came through the API.

mod format_1;
pub(super) mod inheritance;
mod record;
mod survey;
mod writes;

pub use format_1::review_holds as review_of_format_1_holds;
pub use record::Workspace;
pub use survey::Inspector;
pub use writes::LockedWorkspace;
