//! Takes over the staged files and the pending reviews that format 1 stored.

use super::{record::Workspace, survey::Inspector};
use crate::{model::*, store::StagedInFormat1, supervisor::sessions::LiveSandbox};

/// Gives each listed file an entry, under the path that it resolves to. Returns the position of the last command.
pub fn adopt(
    workspace: &mut Workspace,
    live: &LiveSandbox,
    staged: Vec<StagedInFormat1>,
    last_command_at: Timestamp,
) -> Result<u64> {
    let mut inspector = Inspector::new(live)?;
    let places = inspector.locate(staged.iter().map(|file| &file.path))?;
    let mut approved_position = 0;
    for (found, file) in inspector.describe(&places)?.into_iter().zip(staged) {
        workspace.adopt(found, file.digest);
        if file.staged_at <= last_command_at {
            approved_position = workspace.approve();
        }
    }
    Ok(approved_position)
}

/// Whether nothing has been written since the upgrade, and every file that the old review bound is as it showed it.
/// `named` are the files that the command names, as they are now.
pub fn review_holds(shown: &[FileInfo], workspace: &Workspace, named: &[FileInfo]) -> bool {
    let is_unchanged = |old: &FileInfo| {
        let staged = workspace.files().get(&old.path).map(|staged| &staged.entry.file);
        let now = named.iter().find(|file| file.path == old.path).or(staged);
        now.is_some_and(|now| (now.kind, now.mode, now.own_digest()) == (old.kind, old.mode, old.own_digest()))
    };
    let bound = shown.iter().filter(|file| file.has(FileMark::Binding));
    workspace.head().revision == workspace.id().first_revision()
        && bound.clone().count() >= workspace.files().len()
        && bound.clone().all(is_unchanged)
}
