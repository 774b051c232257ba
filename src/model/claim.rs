//! Concurrency limits per user, organization and host.

use std::time::Duration;

use super::{Error, Name, Reason, Result};

/// A request for one more command, session or pending call, with the limits that apply to it.
#[derive(Clone)]
pub struct Claim {
    pub kind: Counted,
    pub org: Name,
    pub user: Name,
    /// The limits per user, organization and host, in that order.
    pub limits: [usize; 3],
}

/// What is counted. Its name starts the configuration keys, as in `commands_per_user`.
#[derive(Clone, Copy, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Counted {
    Commands,
    Sessions,
    Pending,
}

impl Claim {
    /// Checks that one more fits, given the current counts for the user, the organization and the host.
    pub fn check(&self, counts: [usize; 3]) -> Result<()> {
        check_levels(self.kind.into(), counts, self.limits)
    }
}

/// Fails if the user, the organization or the host has reached its limit on a resource, and names the first that has.
pub fn check_levels(resource: &str, counts: [usize; 3], limits: [usize; 3]) -> Result<()> {
    let mut levels = ["user", "org", "host"].into_iter().zip(counts).zip(limits);
    let full = levels.find(|((_, count), limit)| count >= limit);
    full.map_or(Ok(()), |((level, _), limit)| Err(exceeded(&format!("{resource}_per_{level}"), limit)))
}

pub fn exceeded(limit: &str, value: usize) -> Error {
    let message = format_args!("the limit of {value} is reached");
    Error::limit(Reason::ConcurrencyLimit, limit, message).retry_after(Duration::from_secs(1))
}
