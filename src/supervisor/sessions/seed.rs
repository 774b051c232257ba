//! Fills a new workspace with what its image has in the folders that the session's disk is mounted over.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use walkdir::WalkDir;

use super::live::LiveSandbox;
use crate::{
    model::*,
    resources::{Work, in_blocks},
    sandbox::Files,
};

/// `seeds` has each folder of the sandbox, with the image's on the host. The copies belong to the session's user. They
/// are part of an approved image, so they are not recorded as writes.
pub async fn fill(live: &Arc<LiveSandbox>, seeds: Vec<(String, PathBuf)>) -> Result<()> {
    for (folder, source) in seeds {
        let copy = async {
            let measured = source.clone();
            let size = live.account.run(Work::Long, move || size_on_disk(&measured)).await?;
            let _allowance = live.allow_writes(size, drop)?;
            let folder = folder.clone();
            live.with_files(move |files| copy_tree(files, &source, folder.as_ref())).await
        };
        let explain = |error: Error| Error { message: format!("copy the image's {folder}: {error}"), ..error };
        copy.await.map_err(explain)?;
    }
    Ok(())
}

fn size_on_disk(top: &Path) -> u64 {
    let entries = WalkDir::new(top).into_iter().flatten().flat_map(|entry| fs::symlink_metadata(entry.path()));
    entries.map(|found| 512 + in_blocks(found.len())).sum()
}

/// A name that is not UTF-8 is left out. An import has left every folder open to its owner, so none blocks the copy.
fn copy_tree(server: &Files, source: &Path, folder: &Path) -> Result<()> {
    let nothing = File::open("/dev/null").map_err(Error::provider)?;
    for entry in WalkDir::new(source).min_depth(1) {
        let entry = entry.map_err(Error::provider)?;
        let path = folder.join(entry.path().strip_prefix(source).unwrap_or(entry.path()));
        let Some(file) = describe(entry.path(), &path).context("read the image")? else { continue };
        let content = (file.kind == FileKind::File).then(|| File::open(entry.path())).transpose();
        let content = content.map_err(Error::provider)?;
        server.put(&[file], content.as_ref().unwrap_or(&nothing), ".sandboxd-seed", &mut Vec::new())?;
    }
    Ok(())
}

fn describe(source: &Path, path: &Path) -> std::io::Result<Option<FileInfo>> {
    let found = fs::symlink_metadata(source)?;
    let link_target = found.is_symlink().then(|| fs::read_link(source)).transpose()?;
    let (Some(path), Ok(link_target)) =
        (path.to_str(), link_target.map(|it| it.into_os_string().into_string()).transpose())
    else {
        return Ok(None);
    };
    let kind = match found.file_type() {
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::File,
    };
    Ok(Some(FileInfo {
        path: path.into(),
        kind,
        size: if found.is_file() { found.len() } else { 0 },
        mode: Some(found.mode() & 0o777),
        link_target,
        modified: found.is_file().then(|| Timestamp::from_parts(found.mtime(), found.mtime_nsec())),
        ..FileInfo::default()
    }))
}
