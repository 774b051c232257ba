//! How a check says which setting is wrong.

use std::time::Duration;

use crate::policy::{Key, key};

/// The result of a check. An error has the key of the wrong setting, and what it should be.
pub type Checked = Result<(), (Key, String)>;

pub const YEAR: Duration = Duration::from_hours(366 * 24);

pub fn is_span(span: Duration) -> bool {
    !span.is_zero() && span <= YEAR
}

pub fn require(holds: bool, setting: &[&str], problem: &str) -> Checked {
    if holds { Ok(()) } else { Err((key(setting), problem.into())) }
}
