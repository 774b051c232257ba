//! The product's nouns: ids, records, limits and the error type. No I/O.

mod call;
mod command;
mod digest;
mod error;
mod file;
mod ids;
mod limits;
mod network;
mod session;
mod text;
mod time;

pub use call::*;
pub use command::*;
pub use digest::*;
pub use error::*;
pub use file::*;
pub use ids::*;
pub use limits::*;
pub use network::*;
pub use session::*;
pub use text::*;
pub use time::*;
