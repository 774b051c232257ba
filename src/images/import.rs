//! Unpacks an image into a folder of its own, checking each part against the digest that names it.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use oci_client::manifest::OciImageManifest;
use serde::Deserialize;
use tempfile::TempDir;

use super::{
    Image,
    layer::{Bounds, Tree},
};
use crate::{
    model::{Digest, Hasher, ImageRecord, ImageState, Timestamp, WorkspacePath},
    sandbox::prepare_root,
};

const MAX_LAYERS: usize = 256;
const MAX_ENV_BYTES: usize = 64 << 10;

/// An import in progress. Dropping it removes what has been unpacked.
pub struct Import {
    dir: TempDir,
    tree: Tree,
    /// The image's digest. It is known from the start, unless the image is a bare tarball.
    digest: Option<String>,
    env: BTreeMap<String, String>,
    /// As the configuration has them. Each is empty if it has none.
    working_dir: String,
    user: String,
    /// For each layer still to come, topmost first: the digests of its bytes as sent, and unpacked.
    expected: Vec<[Option<String>; 2]>,
}

#[derive(Deserialize)]
struct Configuration {
    architecture: Option<String>,
    os: Option<String>,
    config: Option<Runtime>,
    rootfs: Layers,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Runtime {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Vec<String>,
}

struct Hashing<R>(R, Hasher);

impl Import {
    /// Starts an import. `manifest` or `config` is empty if the image has none.
    pub fn begin(scratch: &Path, manifest: &[u8], config: &[u8], bounds: Bounds) -> Result<Self> {
        let dir = TempDir::with_prefix_in("import-", scratch)?;
        let tree = Tree::new(dir.path(), bounds)?;
        let (env, working_dir, user) = Default::default();
        let mut import = Self { dir, tree, digest: None, env, working_dir, user, expected: vec![[None, None]] };
        if !config.is_empty() {
            import.read_configuration(config)?;
        }
        if !manifest.is_empty() {
            import.read_manifest(manifest)?;
        }
        Ok(import)
    }

    pub fn add_layer(&mut self, layer: impl Read) -> Result<()> {
        let expected = self.expected.pop().context("it has more layers than its configuration lists")?;
        let mut sent = BufReader::with_capacity(256 << 10, Hashing(layer, Hasher::default()));
        let mut plain = Hashing(decompress(&mut sent)?, Hasher::default());
        self.tree.apply(&mut plain)?;
        let unpacked = name(plain.into_digest());
        io::copy(&mut sent.by_ref().take(1 << 20), &mut io::sink())?;
        let sent = name(sent.into_inner().into_digest());
        for (expected, found) in expected.into_iter().zip([&sent, &unpacked]) {
            let expected = expected.as_ref().unwrap_or(found);
            ensure!(expected == found, "the layer {expected} has the digest {found}");
        }
        self.digest.get_or_insert(sent);
        Ok(())
    }

    /// Checks that the image is complete, syncs it to disk, and returns its record and its folder.
    pub fn finish(mut self, name: String, source: String) -> Result<(ImageRecord, TempDir)> {
        ensure!(self.expected.is_empty(), "{} of its layers are missing", self.expected.len());
        let Bounds { bytes: size, files: file_count } = self.tree.used();
        let has_programs = ["bin", "usr"].iter().any(|dir| self.dir.path().join(dir).symlink_metadata().is_ok());
        ensure!(has_programs, "it has no /bin and no /usr, so it is not a root file system");
        let user = Image::unpacked_at(self.dir.path()).find_user(&self.user);
        prepare_root(self.dir.path())?;
        let working_dir = self.make_working_dir();
        fs::set_permissions(self.dir.path(), fs::Permissions::from_mode(0o755))?;
        rustix::fs::syncfs(fs::File::open(self.dir.path())?)?;
        let record = ImageRecord {
            name,
            digest: self.digest.context("it has no layer")?,
            state: ImageState::Unapproved,
            source,
            size,
            file_count,
            env: self.env,
            working_dir,
            user,
            imported_at: Timestamp::now(),
            approved_at: None,
        };
        Ok((record, self.dir))
    }

    /// Returns the `WorkingDir` with its links resolved. As in Docker, it is made if it is missing.
    fn make_working_dir(&mut self) -> Option<String> {
        let real = Image::unpacked_at(self.dir.path()).real_path(&format!("/{}", self.working_dir))?;
        let real = real.to_str()?.parse::<WorkspacePath>().ok().filter(|dir| &**dir != "/")?;
        self.tree.make_directories(Path::new(&*real)).ok().map(|_| real.to_string())
    }

    fn read_configuration(&mut self, bytes: &[u8]) -> Result<()> {
        let Configuration { architecture, os, config, rootfs } =
            serde_json::from_slice(bytes).context("its configuration is not valid")?;
        let own = oci_client::config::Architecture::default().to_string();
        let architecture = architecture.unwrap_or(own.clone());
        let os = os.unwrap_or("linux".into());
        ensure!(architecture == own && os == "linux", "it is for {os}/{architecture}, and this host is linux/{own}");
        ensure!(rootfs.diff_ids.len() <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        let Runtime { env, working_dir, user } = config.unwrap_or_default();
        self.working_dir = working_dir.unwrap_or_default();
        self.user = user.unwrap_or_default();
        let env = env.unwrap_or_default();
        let is_fit = env.concat().len() <= MAX_ENV_BYTES && !env.concat().contains('\0');
        ensure!(is_fit, "its Env is over 64 KiB, or holds a NUL");
        self.env = env.iter().filter_map(|entry| entry.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect();
        self.expected = rootfs.diff_ids.into_iter().rev().map(|unpacked| [None, Some(unpacked)]).collect();
        self.digest = Some(name(Digest::of(bytes)));
        Ok(())
    }

    fn read_manifest(&mut self, bytes: &[u8]) -> Result<()> {
        let manifest: OciImageManifest = serde_json::from_slice(bytes).context("its manifest is not valid")?;
        ensure!(
            self.digest == Some(manifest.config.digest),
            "its configuration is not the one that its manifest names"
        );
        ensure!(manifest.layers.len() == self.expected.len(), "its manifest and configuration list different layers");
        for ([sent, _], layer) in self.expected.iter_mut().rev().zip(manifest.layers) {
            *sent = Some(layer.digest);
        }
        self.digest = Some(name(Digest::of(bytes)));
        Ok(())
    }
}

/// Decompresses by magic number, since a layer's media type is not trusted and an archive has none.
pub fn decompress<'a>(mut source: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(6).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(source);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(whole)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, 0x31, 0x41] => {
            bail!("it is compressed with xz or bzip2; use gzip, zstd or plain tar")
        }
        _ => Box::new(whole),
    })
}

fn name(digest: Digest) -> String {
    format!("sha256:{digest}")
}

impl<R> Hashing<R> {
    fn into_digest(self) -> Digest {
        self.1.finish()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.update(&buffer[..length]))
    }
}
