//! Finds out what the host's packages expect outside /usr.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
};

use md5::{Digest, Md5};

use crate::policy::credentials::first_kind;

pub const DPKG_STATUS: &str = "/var/lib/dpkg/status";

/// The files in /etc that dpkg has installed, each with the digest that it had in its package.
pub struct PackagedFiles(HashMap<PathBuf, String>);

impl PackagedFiles {
    /// There are none on a host without dpkg.
    pub fn of_host() -> Self {
        let status = fs::read(DPKG_STATUS).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let conffiles = status.lines().filter(|line| line.starts_with(" /etc/")).filter_map(|line| {
            let (path, digest) = line.trim().rsplit_once(' ').filter(|(_, digest)| digest.len() == 32)?;
            Some((path.into(), digest.into()))
        });
        Self(conffiles.collect())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    /// A file's content, if it is still exactly as its package has it. A private package may ship a credential, so a file
    /// with one is left out too.
    pub fn read_public(&self, path: &Path) -> Option<Vec<u8>> {
        let digest = self.0.get(path)?;
        fs::read(path)
            .ok()
            .filter(|content| hex::encode(Md5::digest(content)) == *digest && first_kind(content).is_none())
    }
}

/// The folders that packages have made directly in /run at boot. Programs take systemd's as a sign that it is running.
pub fn runtime_folders() -> BTreeSet<String> {
    let files = fs::read_dir("/usr/lib/tmpfiles.d").into_iter().flatten().flatten();
    let rules: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
    let folder_of = |rule: &str| {
        let mut fields = rule.split_whitespace();
        fields.next().filter(|kind| matches!(*kind, "d" | "D"))?;
        let name = fields.next()?.trim_start_matches("/var").strip_prefix("/run/")?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        (is_plain && !name.is_empty() && name != "systemd").then(|| name.to_owned())
    };
    rules.iter().flat_map(|file| file.lines()).filter_map(folder_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_public_only_if_it_is_unchanged_and_holds_no_credential() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_public = |packaged: &str, now: &str| {
            fs::write(&file, now).unwrap();
            let files = PackagedFiles([(file.path().into(), hex::encode(Md5::digest(packaged)))].into());
            files.read_public(file.path()).is_some()
        };
        let with_login = format!("index-url = https://build:{}@packages.example.org", "hunter2");
        assert!(is_public("timeout = 5", "timeout = 5"));
        assert!(!is_public("timeout = 5", "timeout = 6"));
        assert!(!is_public(&with_login, &with_login));
    }
}
