//! The root file systems that sandboxes start from.

mod host;
mod import;
mod inspect;
mod layer;
mod layout;
mod packaged;
mod trust;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use import::{Import, decompress};
pub use layer::Bounds;
pub use trust::add_trust_variables;

use crate::{
    model::{HOST_IMAGE, ImageRecord, ImageUser},
    sandbox::{Root, add_runtime_files},
};

/// The folder of images, relative to the state directory.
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
    working_dir: Option<String>,
    user: Option<ImageUser>,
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
        let ImageRecord { env, working_dir, user, .. } = record.clone();
        Image { path: self.state_dir.join(&root.dir), root, env, working_dir, user }
    }

    pub fn path(&self, digest: &str) -> PathBuf {
        self.state_dir.join(relative(digest))
    }

    /// The paths in the images folder that belong to none of the `known` images.
    pub fn strays(&self, known: &[ImageRecord]) -> std::io::Result<Vec<PathBuf>> {
        let all = std::fs::read_dir(self.state_dir.join(DIR))?.flatten().map(|entry| entry.path());
        Ok(all.filter(|path| !known.iter().any(|image| self.path(&image.digest) == *path)).collect())
    }
}

impl Image {
    /// A folder that is being imported, to look into.
    fn unpacked_at(path: &Path) -> Self {
        let root = Root { dir: PathBuf::new(), binds: Vec::new(), masks: Vec::new() };
        Self { root, env: BTreeMap::new(), working_dir: None, user: None, path: path.into() }
    }

    /// Adds what this run of the daemon needs in the root: trust in its `authority`, and all that this version expects.
    pub fn refresh(&self, authority: &str) -> std::io::Result<()> {
        add_runtime_files(&self.path)?;
        self.trust(authority)
    }
}

fn relative(digest: &str) -> PathBuf {
    Path::new(DIR).join(digest.trim_start_matches("sha256:"))
}
