//! Pure decisions, with no I/O.

mod address;
mod allowlist;
mod host;
mod mode;

pub use allowlist::{Allowlist, Rule};
pub use host::{Host, HostName};
pub use mode::{Mode, Verdict, verdict};
