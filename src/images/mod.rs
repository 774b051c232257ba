//! The root file systems that sandboxes start from.

mod host;

use std::collections::BTreeMap;

pub use host::build_host_image;

use crate::sandbox::Root;

/// A root, and the environment that its programs expect.
#[derive(Clone, Debug)]
pub struct Image {
    pub root: Root,
    pub env: BTreeMap<String, String>,
}
