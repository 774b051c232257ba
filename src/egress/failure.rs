//! Why a connection was not relayed.

use std::io;

use crate::{model::DenialReason, policy::Host};

pub enum Failure {
    Refused(Refused),
    Io(io::Error),
}

/// A destination that the policy refuses.
pub struct Refused {
    pub host: String,
    pub port: u16,
    pub reason: DenialReason,
}

impl Refused {
    pub fn new(host: &Host, port: u16, reason: DenialReason) -> Self {
        Self { host: host.to_string(), port, reason }
    }
}

impl From<Refused> for Failure {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}
