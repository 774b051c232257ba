//! The root file systems that sandboxes start from.

mod host;
mod import;
mod inspect;
mod layer;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use import::{Import, decompress};
pub use layer::Bounds;

use crate::{
    model::{HOST_IMAGE, ImageRecord},
    sandbox::{Root, TRUST_BUNDLE},
};

/// The folder of images, relative to the state directory.
const DIR: &str = "images";
/// Where distributions keep their CA bundles.
const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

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

    /// The paths in the images folder that belong to none of the `known` images.
    pub fn strays(&self, known: &[ImageRecord]) -> std::io::Result<Vec<PathBuf>> {
        let all = std::fs::read_dir(self.state_dir.join(DIR))?.flatten().map(|entry| entry.path());
        Ok(all.filter(|path| !known.iter().any(|image| self.path(&image.digest) == *path)).collect())
    }
}

impl Image {
    /// Writes the CA bundle for sandboxes that have secrets: the image's own certificates, and `authority`.
    pub fn trust(&self, authority: &str) -> std::io::Result<()> {
        let own = BUNDLES.iter().find_map(|path| self.read(path, 4 << 20)).unwrap_or_default();
        std::fs::write(self.path.join(TRUST_BUNDLE.trim_start_matches('/')), [authority.as_bytes(), &own].concat())
    }
}

fn relative(digest: &str) -> PathBuf {
    Path::new(DIR).join(digest.trim_start_matches("sha256:"))
}
