//! Looks into an image from outside, following its links as a sandbox would and never out of it.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::Image;
use crate::{model::Package, sandbox::is_mounted_over};

const MAX_LINKS: usize = 40;
const MAX_DATABASE: u64 = 64 << 20;
const MAX_PACKAGES: usize = 10_000;
/// The package databases: each one's path, and the line prefixes of a package's name and version.
const DATABASES: [(&str, &str, &str); 2] =
    [("/var/lib/dpkg/status", "Package: ", "Version: "), ("/lib/apk/db/installed", "P:", "V:")];

/// What a path in a sandbox resolves to.
enum Place {
    /// A file of the image, at this path on the host.
    Image(PathBuf),
    Nowhere,
    /// The path passes through something that a command can change.
    Unknown,
}

impl Image {
    /// Whether looking `program` up in `search_path` ends in the image, whatever commands have done.
    pub fn holds_program(&self, program: &str, search_path: &str) -> bool {
        let dirs = if program.contains('/') { "" } else { search_path };
        for candidate in dirs.split(':').map(|dir| Path::new(dir).join(program)) {
            match self.locate(&candidate) {
                Place::Image(path) if path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o1 != 0) => {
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
        let Place::Image(path) = self.locate(path.as_ref()) else { return None };
        read(&path, limit)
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

    fn locate(&self, path: &Path) -> Place {
        let mut path = path.to_owned();
        'links: for _ in 0..MAX_LINKS {
            let mut inside = PathBuf::new();
            let mut parts = path.components();
            while let Some(part) = parts.next() {
                match part {
                    Component::ParentDir => drop(inside.pop()),
                    part => inside.push(part),
                }
                if inside.is_relative() || is_mounted_over(&inside) {
                    return Place::Unknown;
                }
                if let Ok(target) = fs::read_link(self.on_host(&inside)) {
                    path = inside.with_file_name("").join(target).join(parts.as_path());
                    continue 'links;
                }
            }
            let is_masked = self.root.masks.iter().any(|mask| inside.starts_with(mask));
            return if is_masked { Place::Nowhere } else { Place::Image(self.on_host(&inside)) };
        }
        Place::Nowhere
    }

    fn on_host(&self, inside: &Path) -> PathBuf {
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
