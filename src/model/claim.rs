//! What is counted per user, organization and host.

use std::time::Duration;

use super::{Error, Name, Reason, Result};

/// Who asks for one more, and how many there may be.
#[derive(Clone)]
pub struct Claim {
    pub kind: Counted,
    pub org: Name,
    pub user: Name,
    /// Per user, organization and host.
    pub limits: [usize; 3],
}

/// The first word of the configuration keys, as in `commands_per_user`.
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

    /// Whether one more fits beside so many of the user's, the organization's and the host's.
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
