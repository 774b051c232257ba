//! Looks into an image from outside, following its links as a sandbox would and never out of it.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::{Image, packaged::DPKG_STATUS};
use crate::{
    model::{Layout, Package},
    sandbox::is_mounted_over,
};

const MAX_LINKS: usize = 40;
const MAX_DATABASE: u64 = 64 << 20;
const MAX_PACKAGES: usize = 10_000;
/// The package databases: each one's path, and the line prefixes of a package's name and version.
const DATABASES: [(&str, &str, &str); 2] =
    [(DPKG_STATUS, "Package: ", "Version: "), ("/lib/apk/db/installed", "P:", "V:")];

/// What a path in a sandbox resolves to.
enum Place {
    /// This path of the image, which has no link in it.
    Image(PathBuf),
    Nowhere,
    /// The path passes through something that a command can change.
    Unknown,
}

impl Image {
    /// Whether looking `program` up in `search_path` ends in the image, whatever has been written.
    pub fn holds_program(&self, program: &str, search_path: &str, layout: &Layout) -> bool {
        let is_writable = |path: &Path| is_mounted_over(path) || path.starts_with(layout.working_dir());
        let dirs = if program.contains('/') { "" } else { search_path };
        for candidate in dirs.split(':').map(|dir| Path::new(dir).join(program)) {
            match self.locate(&candidate, is_writable) {
                Place::Image(path)
                    if self.on_host(&path).metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o1 != 0) =>
                {
                    return true;
                }
                Place::Unknown => return false,
                _ => {}
            }
        }
        false
    }

    /// Up to `limit` bytes of a regular file.
    pub fn read(&self, path: &str, limit: u64) -> Option<Vec<u8>> {
        let Place::Image(path) = self.locate(path.as_ref(), is_mounted_over) else { return None };
        read(&self.on_host(&path), limit)
    }

    /// Where an absolute path leads among the image's own files, whether or not a sandbox mounts something there.
    pub(super) fn real_path(&self, path: &str) -> Option<PathBuf> {
        if let Place::Image(path) = self.locate(path.as_ref(), |_| false) { Some(path) } else { None }
    }

    pub fn packages(&self) -> Vec<Package> {
        let mut packages = Vec::new();
        for (path, name, version) in DATABASES {
            // The built-in image has the host's programs but not its package database, so read the host's.
            let is_host = !self.root.binds.is_empty();
            let bytes = if is_host { read(path.as_ref(), MAX_DATABASE) } else { self.read(path, MAX_DATABASE) };
            for entry in String::from_utf8_lossy(&bytes.unwrap_or_default()).split("\n\n") {
                let field =
                    |prefix| entry.lines().find_map(|line| line.strip_prefix(prefix)).filter(|it| it.len() < 150);
                let is_installed = field("Status: ").is_none_or(|status| status.ends_with(" installed"));
                if let (Some(name), Some(version), true) = (field(name), field(version), is_installed) {
                    packages.push(Package { name: name.into(), version: version.into() });
                }
            }
        }
        packages.sort_by(|a, b| a.name.cmp(&b.name));
        packages.truncate(MAX_PACKAGES);
        packages
    }

    fn locate(&self, path: &Path, is_writable: impl Fn(&Path) -> bool) -> Place {
        let mut path = path.to_owned();
        'links: for _ in 0..MAX_LINKS {
            let mut inside = PathBuf::new();
            let mut parts = path.components();
            while let Some(part) = parts.next() {
                match part {
                    Component::ParentDir => drop(inside.pop()),
                    part => inside.push(part),
                }
                if inside.is_relative() || is_writable(&inside) {
                    return Place::Unknown;
                }
                if let Ok(target) = fs::read_link(self.on_host(&inside)) {
                    path = inside.with_file_name("").join(target).join(parts.as_path());
                    continue 'links;
                }
            }
            let is_masked = self.root.masks.iter().any(|mask| inside.starts_with(mask));
            return if is_masked { Place::Nowhere } else { Place::Image(inside) };
        }
        Place::Nowhere
    }

    pub(super) fn on_host(&self, inside: &Path) -> PathBuf {
        match self.root.binds.iter().any(|bind| inside.starts_with(bind)) {
            true => inside.to_owned(),
            false => self.path.join(inside.strip_prefix("/").unwrap_or(inside)),
        }
    }
}

fn read(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path))?.ok()?.take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
}
