//! Background tasks. Each of them runs until the daemon stops.

mod cleanup;
mod failover;
mod signals;

pub use cleanup::Cleanup;
pub use failover::Failover;
pub use signals::Signals;
