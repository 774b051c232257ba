//! Saves a folder that comes from a workspace, whose content is not trusted.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::symlink,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    Observer,
    download::{PartialFile, modification_time},
};
use crate::{
    model::escape,
    proto::{File, FileKind, FolderPart},
};

pub struct FolderWriter {
    remote_top: String,
    /// With no link in it.
    local_top: PathBuf,
    observer: &'static dyn Observer,
    current: Option<(File, PartialFile)>,
    /// Those that this download has made or checked, so that none is a link.
    folders: HashMap<PathBuf, File>,
    saved: Vec<File>,
}

impl FolderWriter {
    pub fn new(remote_top: &str, local: &Path, observer: &'static dyn Observer) -> Result<Self> {
        make_folder(local)?;
        let (current, folders, saved) = Default::default();
        Ok(Self { remote_top: remote_top.into(), local_top: local.canonicalize()?, observer, current, folders, saved })
    }

    pub fn write(&mut self, FolderPart { file, data, sha256 }: FolderPart) -> Result<()> {
        if let Some(file) = file {
            self.begin(file)?;
        }
        if let Some((_, partial)) = &mut self.current {
            partial.write(&data)?;
        }
        if let Some((file, partial)) = self.current.take_if(|_| !sha256.is_empty()) {
            let file = File { sha256, ..file };
            partial.keep(&file)?;
            self.saved.push(file);
        }
        Ok(())
    }

    /// Returns the regular files. A folder's time is set last, since each new entry changes it.
    pub fn finish(self) -> Result<Vec<File>> {
        self.check_between_files()?;
        for (local, folder) in &self.folders {
            let set_time = |time| fs::File::open(local)?.set_modified(time);
            modification_time(folder).map_or(Ok(()), set_time).with_context(|| format!("write {}", local.display()))?;
        }
        Ok(self.saved)
    }

    fn check_between_files(&self) -> Result<()> {
        self.current.as_ref().map_or(Ok(()), |(file, _)| anyhow::bail!("{} arrived incomplete", file.path))
    }

    fn begin(&mut self, file: File) -> Result<()> {
        self.check_between_files()?;
        let relative = Path::new(&file.path).strip_prefix(&self.remote_top).unwrap_or(Path::new(".."));
        ensure!(only_descends(relative), "the daemon sent a path outside the folder");
        let local = self.local_top.join(relative);
        let has_its_folder = local.parent().is_some_and(|it| it == self.local_top || self.folders.contains_key(it));
        let skip = |why| self.observer.note(format_args!("skipped {}: {why}", escape(&file.path)));
        match file.kind() {
            _ if file.lossy_path => skip("its name is not UTF-8"),
            _ if file.link_target.contains(char::REPLACEMENT_CHARACTER) => skip("its target is not UTF-8"),
            _ if !has_its_folder => skip("its folder was not saved"),
            FileKind::File => self.current = Some((file, PartialFile::new(&local)?)),
            FileKind::Directory => {
                // A link that is already here would take the folder's content elsewhere.
                if local.is_symlink() {
                    fs::remove_file(&local).with_context(|| format!("replace {}", local.display()))?;
                }
                make_folder(&local)?;
                self.folders.insert(local, file);
            }
            FileKind::Symlink if self.stays_inside(&local, file.link_target.as_ref()) => {
                let _ = fs::remove_file(&local);
                symlink(&file.link_target, &local).with_context(|| format!("make {}", local.display()))?;
            }
            FileKind::Symlink => skip("it is a link that may lead out of the folder"),
            _ => skip("it is a socket, a FIFO or a device"),
        }
        Ok(())
    }

    /// Whether a link climbs no higher than the top, and then only descends. A `..` after a name could follow another
    /// link, and so lead anywhere. The depth is that of the link's real parent.
    fn stays_inside(&self, link: &Path, target: &Path) -> bool {
        let Some(mut place) = link.parent().and_then(|parent| parent.canonicalize().ok()) else { return false };
        let mut rest = target.strip_prefix(".").unwrap_or(target);
        while let Ok(after) = rest.strip_prefix("..") {
            place.pop();
            rest = after;
        }
        place.starts_with(&self.local_top) && only_descends(rest)
    }
}

fn only_descends(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("make {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{client::observer::Silent, model::Digest};

    /// A job can make that happen by replacing a FIFO with a folder between two pages of the listing.
    #[test]
    fn a_file_that_comes_without_its_folder_is_not_written_through_a_local_link() {
        let dir = tempfile::tempdir().unwrap();
        ["into", "elsewhere"].iter().for_each(|name| fs::create_dir(dir.path().join(name)).unwrap());
        symlink("../elsewhere", dir.path().join("into/data")).unwrap();
        let mut writer = FolderWriter::new("/p", &dir.path().join("into"), &Silent).unwrap();
        for path in ["/p/data/x", "/p/y"] {
            let file = Some(File { path: path.into(), kind: FileKind::File.into(), ..Default::default() });
            writer.write(FolderPart { file, sha256: Digest::of(b"").to_string(), ..Default::default() }).unwrap();
        }
        assert_eq!(writer.finish().unwrap().iter().map(|file| &*file.path).collect::<Vec<_>>(), ["/p/y"]);
        assert!(!dir.path().join("elsewhere/x").exists());
    }
}
