//! Carries a workspace's staged files over to a copy of it, so that the copy's reviews list them too.

use std::{
    fs::{self, File},
    io::{BufWriter, ErrorKind, Write},
    path::Path,
};

use super::record::Workspace;
use crate::{
    model::*,
    store::format::{decode, encode},
};

/// The name of the file, in a copy's folder, that has one of them on each line.
const FILES: &str = "staged";

/// About how many bytes `save` writes.
pub fn size_of(workspace: &Workspace) -> u64 {
    size_in_records(workspace.files().values().map(|staged| &staged.entry.file))
}

/// Saves the staged files, and the removals that no approver has seen, oldest first. This blocks.
pub fn save(workspace: &Workspace, folder: &Path) -> std::io::Result<()> {
    let removals: Vec<_> = workspace.unapproved_removals().collect();
    let mut entries: Vec<_> = workspace.files().values().map(|staged| &staged.entry).chain(&removals).collect();
    entries.sort_by_key(|entry| entry.number);
    let mut file = BufWriter::new(File::create_new(folder.join(FILES))?);
    entries.into_iter().try_for_each(|entry| writeln!(file, "{}", encode(entry)))?;
    file.flush()
}

pub fn link(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::hard_link(from.join(FILES), to.join(FILES))
}

/// Records all that a copy holds as one write to an empty workspace. It does nothing if there is no copy. This blocks.
pub fn take_over(workspace: &mut Workspace, folder: &Path) -> Result<()> {
    let lines = match fs::read_to_string(folder.join(FILES)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.map_err(Error::provider)?,
    };
    workspace.inherit(lines.lines().map(decode).collect::<Result<_>>()?);
    Ok(())
}
