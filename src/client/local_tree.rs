//! Chooses and describes the local files of an upload.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use ignore::{DirEntry, Walk, WalkBuilder, gitignore::GitignoreBuilder};

use super::Observer;
use crate::{
    model::escape,
    proto::{FileKind, FilePart},
};

const GIT: &str = ".git";

/// What to leave out of a folder.
#[derive(Clone, Default, clap::Args)]
pub struct Filter {
    /// Leave out of a folder what matches this pattern, written as in .gitignore
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Leave out of a folder what its .gitignore files ignore
    #[arg(long)]
    gitignore: bool,
}

pub struct LocalFile {
    pub source: PathBuf,
    pub first_part: FilePart,
    pub size: u64,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.exclude.is_empty() && !self.gitignore
    }

    /// The paths beneath `top` that are kept, each folder before its content.
    fn paths(&self, top: &Path) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in self.walk(top, top, None)? {
            let entry = entry?;
            paths.push(entry.path().into());
            // Git's ignore files say nothing about its own folder, so that has a walk of its own.
            let git = entry.path().join(GIT);
            if self.gitignore && is_folder(&entry) && git.symlink_metadata().is_ok() {
                for entry in self.walk(top, entry.path(), Some(git))?.skip(1) {
                    paths.push(entry?.into_path());
                }
            }
        }
        Ok(paths)
    }

    /// With `only_git`, it keeps to that entry of `start`, and obeys no ignore file.
    fn walk(&self, top: &Path, start: &Path, only_git: Option<PathBuf>) -> Result<Walk> {
        let gitignore = self.gitignore && only_git.is_none();
        let mut excluded = GitignoreBuilder::new(top);
        for pattern in &self.exclude {
            let pattern = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern);
            excluded.add_line(None, pattern).context("read --exclude")?;
        }
        let excluded = excluded.build()?;
        // Outside a repository, the files above the folder have nothing to do with it.
        let is_in_repository = top.ancestors().any(|folder| folder.join(GIT).exists());
        Ok(WalkBuilder::new(start)
            .standard_filters(false)
            .git_ignore(gitignore)
            .git_exclude(gitignore)
            .parents(gitignore && is_in_repository)
            .require_git(is_in_repository)
            .sort_by_file_name(Ord::cmp)
            .filter_entry(move |entry| {
                let is_for_this_walk = match &only_git {
                    Some(git) => entry.path().starts_with(git),
                    None => !(gitignore && entry.file_name() == GIT),
                };
                is_for_this_walk && !excluded.matched(entry.path(), is_folder(entry)).is_ignore()
            })
            .build())
    }
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_some_and(|kind| kind.is_dir())
}

/// All that `source` holds, under its paths beneath `dest`. A link is followed only if it is the source itself.
pub fn collect(source: &Path, dest: &Path, filter: &Filter, observer: &dyn Observer) -> Result<Vec<LocalFile>> {
    let top = fs::canonicalize(source).with_context(|| format!("read {}", source.display()))?;
    let mut files = Vec::new();
    for local in &filter.paths(&top)? {
        match describe(local, &top, dest).with_context(|| format!("read {}", local.display()))? {
            Some(file) => files.push(file),
            None => {
                let name = escape(&local.to_string_lossy()).to_string();
                ensure!(*local != top, "{name} is not a file, a folder or a link");
                observer.note(format_args!("skipped {name}: it is a socket, a FIFO or a device"));
            }
        }
    }
    Ok(files)
}

fn describe(local: &Path, top: &Path, dest: &Path) -> Result<Option<LocalFile>> {
    let found = fs::symlink_metadata(local)?;
    let text = |path: &Path| {
        path.to_str().map(String::from).context("its name is not UTF-8; exclude it, or stage an archive of it")
    };
    let mut part = FilePart { path: text(&dest.join(local.strip_prefix(top)?))?, ..Default::default() };
    match found.file_type() {
        kind if kind.is_file() => part.set_kind(FileKind::File),
        kind if kind.is_dir() => part.set_kind(FileKind::Directory),
        kind if kind.is_symlink() => part.set_kind(FileKind::Symlink),
        _ => return Ok(None),
    }
    if found.is_symlink() {
        part.link_target = text(&fs::read_link(local)?)?;
    } else if found.is_file() || local != top {
        // The top folder may already exist in the workspace, so it keeps its mode and its time.
        part.mode = Some(found.mode() & 0o777);
        part.modify_time = Some(found.modified()?.into());
    }
    Ok(Some(LocalFile { source: local.into(), first_part: part, size: if found.is_file() { found.len() } else { 0 } }))
}
