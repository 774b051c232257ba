//! The ids of sandboxes and snapshots, and the secrets that follow from them.

use std::{fmt, ops::Deref};

use ring::hmac;

use super::problem::{Answer, Kind};
use crate::model::{Digest, TOKEN_PREFIX};

const SANDBOX: char = 'i';
const SNAPSHOT: char = 's';
const RANDOM_DIGITS: usize = 28;
const CHECK_DIGITS: usize = 8;

/// A conversation's id that fits in one label of a host name: a letter for its kind, random digits, and digits that
/// bind it to its organization. With those, no other organization can take over the address of one that has ended.
#[derive(Clone, PartialEq)]
pub struct SandboxId(String);

impl SandboxId {
    /// The same `seed` gives the same id.
    pub fn of_sandbox(org: &str, seed: &str) -> Self {
        Self::new(SANDBOX, org, seed)
    }

    pub fn of_snapshot(org: &str, seed: &str) -> Self {
        Self::new(SNAPSHOT, org, seed)
    }

    pub fn parse(text: &str) -> Answer<Self> {
        Self::of_kind(SANDBOX, text).ok_or_else(|| Kind::Gone.because("that is no sandbox's id"))
    }

    pub fn parse_snapshot(text: &str) -> Option<Self> {
        Self::of_kind(SNAPSHOT, text)
    }

    pub fn belongs_to(&self, org: &str) -> bool {
        let (start, check) = self.split_at(1 + RANDOM_DIGITS);
        check == check_digits(org, start)
    }

    /// The secret of its session's token. The same key always gives the same one, so connecting stores nothing new.
    pub fn access_token(&self, key: &str) -> String {
        secret(key, &format!("access {self}"))
    }

    pub fn traffic_token(&self, key: &str) -> String {
        secret(key, &format!("traffic {self}"))
    }

    /// The secret that whoever knows the id can work out. It is a token only if the sandbox's ports are public.
    pub fn public_token(&self) -> String {
        secret(self, "public")
    }

    fn new(kind: char, org: &str, seed: &str) -> Self {
        let start = format!("{kind}{:.RANDOM_DIGITS$}", Digest::of(seed.as_bytes()).to_string());
        Self(format!("{start}{}", check_digits(org, &start)))
    }

    fn of_kind(kind: char, text: &str) -> Option<Self> {
        let digits = text.strip_prefix(kind).filter(|digits| digits.len() == RANDOM_DIGITS + CHECK_DIGITS)?;
        digits.bytes().all(|digit| digit.is_ascii_hexdigit()).then(|| Self(text.into()))
    }
}

fn check_digits(org: &str, start: &str) -> String {
    format!("{:.CHECK_DIGITS$}", Digest::of_value(&(org, start)).to_string())
}

pub fn secret(key: &str, purpose: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), purpose.as_bytes());
    format!("{TOKEN_PREFIX}{}", hex::encode(tag))
}

impl Deref for SandboxId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
