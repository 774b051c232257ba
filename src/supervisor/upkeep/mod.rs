//! Background tasks. Each of them runs until the daemon stops.

mod accounting;
mod cleanup;
mod failover;
mod signals;

pub use accounting::Accounting;
pub use cleanup::Cleanup;
pub use failover::Failover;
pub use signals::Signals;
