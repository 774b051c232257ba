//! Images in files: an OCI layout, as a folder or an archive; an archive from `docker save`; a tarball of a root.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, BufReader, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream::LocalBoxStream};
use oci_client::{
    Reference,
    manifest::{ImageIndexEntry, OciImageIndex},
};
use serde::Deserialize;

use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio_util::io::ReaderStream;

use super::source::{MAX_DOCUMENT, Source, descend};
use crate::{images::decompress, model::Digest};

const MAX_MEMBERS: usize = 10_000;
/// The annotations that name an image. `docker save` has the full name in the first, and only the tag in the second.
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// The annotation of an entry that is about an image, such as its signature.
const SUBJECT: &str = "io.containerd.manifest.subject";

/// A byte range of a file.
#[derive(Clone)]
pub struct Extent {
    file: Arc<File>,
    start: u64,
    size: u64,
}

/// The files that make up an image. An archive's are read in place, so no name in it is used as a local path.
enum Members {
    Folder(PathBuf),
    Archive(HashMap<PathBuf, Extent>),
}

/// An entry of `docker save`'s manifest.json.
#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

pub fn read(path: &Path, tag: Option<&str>) -> Result<Source> {
    let source = open(path, tag).with_context(|| format!("read {}", path.display()))?;
    Ok(Source { label: path.file_name().unwrap_or(path.as_ref()).display().to_string(), ..source })
}

fn open(path: &Path, tag: Option<&str>) -> Result<Source> {
    let found = path.metadata()?;
    if found.is_dir() {
        ensure!(path.join("oci-layout").exists(), "a folder must be an OCI layout; make a tarball of a root");
        return Members::Folder(path.into()).layout(tag);
    }
    ensure!(found.is_file(), "it is not a regular file");
    if !holds_an_image(path).context("it is not a tar archive")? {
        ensure!(tag.is_none(), "a tarball of a root has no tags");
        return Ok(Source { layers: vec![Extent::whole(File::open(path)?)?.layer()], ..Source::default() });
    }
    let members = Members::of(plain(File::open(path)?)?)?;
    if members.find("oci-layout".as_ref()).is_ok() { members.layout(tag) } else { members.saved(tag) }
}

fn holds_an_image(path: &Path) -> Result<bool> {
    for entry in tar::Archive::new(decompress(BufReader::new(File::open(path)?))?).entries()? {
        let name = tidy(&entry?.path()?);
        if name == *"oci-layout" || name == *"manifest.json" {
            return Ok(true);
        } else if ["bin", "etc", "usr"].iter().any(|dir| name.starts_with(dir)) {
            break;
        }
    }
    Ok(false)
}

/// The archive itself if it is plain tar. Otherwise a decompressed copy, in an unnamed file that cannot be left behind.
fn plain(archive: File) -> Result<File> {
    let mut magic = [0; 5];
    if archive.read_exact_at(&mut magic, 257).is_ok() && magic == *b"ustar" {
        return Ok(archive);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut decompress(BufReader::new(archive))?, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

fn tidy(name: &Path) -> PathBuf {
    name.components().fold(PathBuf::new(), |mut tidy, part| {
        match part {
            Component::Normal(part) => tidy.push(part),
            Component::ParentDir => drop(tidy.pop()),
            _ => {}
        }
        tidy
    })
}

/// The one image that `tag` names or, without a tag, the only one. An image may be listed again under other names.
fn choose<T: PartialEq>(mut images: Vec<(Vec<String>, T)>, tag: Option<&str>) -> Result<T> {
    let known = images.iter().filter_map(|(names, _)| names.first().cloned()).collect::<Vec<_>>().join(", ");
    images.retain(|(names, _)| tag.is_none_or(|tag| names.iter().any(|name| is_same_name(name, tag))));
    match images.pop() {
        Some((_, image)) if images.iter().all(|(_, other)| *other == image) => Ok(image),
        _ => bail!("choose one image with --tag; it has: {known}"),
    }
}

/// Compares as Docker does, for which `python` is `docker.io/library/python:latest`.
fn is_same_name(one: &str, other: &str) -> bool {
    let in_full = |name: &str| name.parse::<Reference>().map_or(name.into(), |reference| reference.whole());
    in_full(one) == in_full(other)
}

fn names_of(entry: &ImageIndexEntry) -> Vec<String> {
    NAMES.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
}

impl Members {
    fn of(archive: File) -> Result<Self> {
        let archive = Arc::new(archive);
        let mut files = HashMap::new();
        let mut links = Vec::new();
        for entry in tar::Archive::new(&*archive).entries_with_seek()? {
            let entry = entry?;
            let name = tidy(&entry.path()?);
            ensure!(files.len() + links.len() < MAX_MEMBERS, "it has over {MAX_MEMBERS} members");
            match entry.link_name()? {
                // `docker save` writes a layer that repeats as a link to the first.
                Some(target) => links.push((tidy(&name.with_file_name("").join(target)), name)),
                None => drop(files.insert(
                    name,
                    Extent { file: archive.clone(), start: entry.raw_file_position(), size: entry.size() },
                )),
            }
        }
        for (target, name) in links {
            files.extend(files.get(&target).cloned().map(|extent| (name, extent)));
        }
        Ok(Self::Archive(files))
    }

    fn find(&self, name: &Path) -> Result<Extent> {
        match self {
            Self::Folder(dir) => File::open(dir.join(name)).and_then(Extent::whole).ok(),
            Self::Archive(files) => files.get(&tidy(name)).cloned(),
        }
        .with_context(|| format!("{name:?} is missing"))
    }

    fn blob(&self, digest: &str) -> Result<Extent> {
        let digits: Digest = digest.strip_prefix("sha256:").context("only SHA-256 digests are taken")?.parse()?;
        self.find(format!("blobs/sha256/{digits}").as_ref())
    }

    fn layout(&self, tag: Option<&str>) -> Result<Source> {
        let mut index: OciImageIndex = serde_json::from_slice(&self.find("index.json".as_ref())?.document()?)?;
        index.manifests.retain(|entry| entry.annotations.as_ref().is_none_or(|all| !all.contains_key(SUBJECT)));
        // Entries that share their names, or have none, differ by platform.
        let mut images = BTreeMap::<_, Vec<_>>::new();
        index.manifests.iter().for_each(|entry| images.entry(names_of(entry)).or_default().push(entry.digest.clone()));
        let mut chosen = choose(images.into_iter().collect(), tag)?;
        index.manifests.retain(|entry| chosen.extract_if(.., |digest| *digest == entry.digest).count() > 0);
        let found = descend(serde_json::to_vec(&index)?.into(), async |digest| self.blob(digest)?.document());
        let (manifest, parsed) = found.now_or_never().context("a read of a file has waited")??;
        let layers = parsed.layers.iter().map(|layer| Ok(self.blob(&layer.digest)?.layer())).collect::<Result<_>>()?;
        Ok(Source { manifest, config: self.blob(&parsed.config.digest)?.document()?, layers, ..Source::default() })
    }

    fn saved(&self, tag: Option<&str>) -> Result<Source> {
        let all: Vec<Saved> = serde_json::from_slice(&self.find("manifest.json".as_ref())?.document()?)?;
        let image = choose(all.into_iter().map(|it| (it.repo_tags.clone().unwrap_or_default(), it)).collect(), tag)?;
        let config = self.find(&image.config)?.document()?;
        let named = image.config.file_stem().and_then(|stem| stem.to_str()?.parse::<Digest>().ok());
        ensure!(named.is_none_or(|digest| digest == Digest::of(&config)), "{:?} has another digest", image.config);
        let layers = image.layers.iter().map(|layer| Ok(self.find(layer)?.layer())).collect::<Result<_>>()?;
        Ok(Source { config, layers, ..Source::default() })
    }
}

impl Extent {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, size: file.metadata()?.len(), file: Arc::new(file) })
    }

    fn document(&self) -> Result<Bytes> {
        ensure!(self.size <= MAX_DOCUMENT, "a manifest or configuration is over 1 MiB");
        let mut bytes = vec![0; self.size as usize];
        self.file.read_exact_at(&mut bytes, self.start)?;
        Ok(bytes.into())
    }

    /// The extent's size and bytes. Extents of one file share its file offset, so read their layers one at a time.
    pub fn layer(self) -> (u64, LocalBoxStream<'static, Result<Bytes>>) {
        let size = self.size;
        let open = async move {
            let mut file = tokio::fs::File::from_std(self.file.try_clone()?);
            file.seek(SeekFrom::Start(self.start)).await?;
            io::Result::Ok(ReaderStream::with_capacity(file.take(size), 512 << 10))
        };
        (size, futures::stream::once(open).try_flatten().err_into().boxed_local())
    }
}
