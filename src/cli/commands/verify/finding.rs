//! What one check has found.

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Grade {
    Pass,
    Warn,
    Fail,
    NotTried,
}

/// A check that returns an error has failed, unless it was not allowed to try.
pub type Finding = (Grade, String);
