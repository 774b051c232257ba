//! The record of an image.

use std::collections::BTreeMap;

use super::Timestamp;

/// The name and the digest of the built-in image.
pub const HOST_IMAGE: &str = "host";

#[derive(Clone, Debug)]
pub struct ImageRecord {
    pub name: String,
    /// `sha256:` and 64 digits, or [`HOST_IMAGE`].
    pub digest: String,
    pub state: ImageState,
    pub source: String,
    pub size: u64,
    pub file_count: u64,
    pub env: BTreeMap<String, String>,
    /// Its `WorkingDir`, with no link in it.
    pub working_dir: Option<String>,
    /// Its `User`, which is root if it names none. Absent if that is not known.
    pub user: Option<ImageUser>,
    pub imported_at: Timestamp,
    pub approved_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ImageUser {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ImageState {
    Unapproved,
    Approved,
    Retired,
}

pub struct Package {
    pub name: String,
    pub version: String,
}

pub fn is_image_name(text: &str) -> bool {
    let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-');
    (1..=128).contains(&text.len()) && text.bytes().all(is_plain)
}
