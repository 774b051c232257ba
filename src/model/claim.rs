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
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Counted {
    Commands,
    Sessions,
    Pending,
}

impl Claim {
    pub fn owner(&self) -> (Name, Name) {
        (self.org.clone(), self.user.clone())
    }

    /// Checks that one more fits, given the current counts for the user, the organization and the host.
    pub fn check(&self, counts: [usize; 3]) -> Result<()> {
        let mut levels = ["user", "org", "host"].into_iter().zip(counts).zip(self.limits);
        let full = levels.find(|((_, count), limit)| count >= limit);
        full.map_or(Ok(()), |((level, _), limit)| Err(exceeded(&format!("{}_per_{level}", self.kind), limit)))
    }
}

pub fn exceeded(limit: &str, value: usize) -> Error {
    let message = format_args!("the limit of {value} is reached");
    Error::limit(Reason::ConcurrencyLimit, limit, message).retry_after(Duration::from_secs(1))
}
