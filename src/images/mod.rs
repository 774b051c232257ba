//! The root file systems that sandboxes start from.

mod host;
mod import;
mod inspect;
mod layer;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use import::{Bounds, Import, decompress};

use crate::{
    model::{HOST_IMAGE, ImageRecord},
    sandbox::Root,
};

/// Relative to the state directory.
const DIR: &str = "images";

/// The images in a state directory.
pub struct Library {
    state_dir: PathBuf,
    host: Root,
}

/// A root, and the environment that its programs expect.
#[derive(Clone, Debug)]
pub struct Image {
    pub root: Root,
    pub env: BTreeMap<String, String>,
    /// Where the root is on the host.
    path: PathBuf,
}

impl Library {
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        Ok(Self { host: host::build(state_dir, Path::new(DIR).join(HOST_IMAGE))?, state_dir: state_dir.to_owned() })
    }

    pub fn host_root(&self) -> Root {
        self.host.clone()
    }

    pub fn image(&self, record: &ImageRecord) -> Image {
        let root = match record.digest.as_str() {
            HOST_IMAGE => self.host_root(),
            digest => Root { dir: relative(digest), binds: Vec::new(), masks: Vec::new() },
        };
        Image { path: self.state_dir.join(&root.dir), root, env: record.env.clone() }
    }

    pub fn path(&self, digest: &str) -> PathBuf {
        self.state_dir.join(relative(digest))
    }

    /// What lies in the library that is none of these images.
    pub fn strays(&self, known: &[ImageRecord]) -> std::io::Result<Vec<PathBuf>> {
        let all = std::fs::read_dir(self.state_dir.join(DIR))?.flatten().map(|entry| entry.path());
        Ok(all.filter(|path| !known.iter().any(|image| self.path(&image.digest) == *path)).collect())
    }
}

fn relative(digest: &str) -> PathBuf {
    Path::new(DIR).join(digest.trim_start_matches("sha256:"))
}
