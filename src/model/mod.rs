//! The product's nouns: ids, records, limits and the error type. No I/O.

mod agent;
mod artifact;
mod audit;
mod call;
mod command;
mod digest;
mod error;
mod file;
mod function;
mod ids;
mod image;
mod limits;
mod network;
mod notice;
mod session;
mod text;
mod time;
mod token;

pub use agent::*;
pub use artifact::*;
pub use audit::*;
pub use call::*;
pub use command::*;
pub use digest::*;
pub use error::*;
pub use file::*;
pub use function::*;
pub use ids::*;
pub use image::*;
pub use limits::*;
pub use network::*;
pub use notice::*;
pub use session::*;
pub use text::*;
pub use time::*;
pub use token::*;
