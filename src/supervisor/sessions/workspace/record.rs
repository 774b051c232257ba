//! The record of one workspace in memory: its revision, and the current entry of each staged file.
//!
//! Changes collect here until `LockedWorkspace::with` stores them. Nothing here does any I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::*,
    sandbox::{Stamp, Stat, Stillness},
    store::{EntryChanges, format::Stored},
};

/// The most staged files and folders in one workspace. The daemon keeps them all in memory.
const MAX_STAGED: usize = 300_000;

pub struct Workspace {
    id: WorkspaceId,
    head: WorkspaceHead,
    /// The staged files, by the path that the sandbox resolved.
    files: BTreeMap<String, StagedFile>,
    /// The paths of the links among them. A link's entry has the digest of the file that it leads to.
    links: BTreeSet<String>,
    /// The number of the last entry that any review may refer to.
    reviewed_position: u64,
    approved_position: u64,
    /// How many of the files' entries come after `approved_position`.
    new_files: usize,
    /// The number of each removal after `approved_position`, by its path.
    removals: BTreeMap<String, u64>,
    unsaved: EntryChanges,
    /// When the files were last compared with their entries.
    pub surveyed_at: Timestamp,
    /// While the sandbox has this stillness, the files are known to match their entries.
    pub surveyed_during: Option<Stillness>,
    /// There has been a write since the last survey, which may have changed what links lead to.
    pub is_written_since_survey: bool,
}

pub struct StagedFile {
    pub entry: Entry,
    /// The file matches its entry for as long as it has this stamp.
    pub stamp: Option<Stamp>,
    /// When a survey last found that a background job was writing the file.
    pub unbound_at: Option<Timestamp>,
}

impl Workspace {
    /// `entries` are the current ones, and the removals after `approved_position`.
    pub fn new(id: WorkspaceId, head: WorkspaceHead, entries: Vec<Entry>, approved_position: u64) -> Self {
        let (removals, files): (Vec<_>, Vec<_>) = entries.into_iter().partition(Entry::is_removal);
        let links = files.iter().filter(|entry| entry.file.kind == FileKind::Symlink);
        let staged = |entry: Entry| (entry.file.path.clone(), StagedFile { entry, stamp: None, unbound_at: None });
        Self {
            id,
            reviewed_position: head.position,
            head,
            approved_position,
            new_files: files.iter().filter(|entry| entry.number > approved_position).count(),
            removals: removals.into_iter().map(|entry| (entry.file.path, entry.number)).collect(),
            links: links.map(|entry| entry.file.path.clone()).collect(),
            files: files.into_iter().map(staged).collect(),
            unsaved: EntryChanges::default(),
            surveyed_at: Timestamp::default(),
            surveyed_during: None,
            is_written_since_survey: true,
        }
    }

    pub fn id(&self) -> &WorkspaceId {
        &self.id
    }

    pub fn head(&self) -> &WorkspaceHead {
        &self.head
    }

    pub fn files(&self) -> &BTreeMap<String, StagedFile> {
        &self.files
    }

    pub fn links(&self) -> &BTreeSet<String> {
        &self.links
    }

    /// The staged files at and under `top`.
    pub fn beneath(&self, top: &str) -> impl Iterator<Item = (&String, &StagedFile)> {
        // `0` is the character after `/`.
        self.files.get_key_value(top).into_iter().chain(self.files.range(format!("{top}/")..format!("{top}0")))
    }

    pub fn check_room_for(&self, new_paths: usize) -> Result<()> {
        if self.files.len() + new_paths <= MAX_STAGED {
            return Ok(());
        }
        let message = format_args!("a workspace holds at most {MAX_STAGED} staged files and folders; stage an archive");
        Err(Error::limit(Reason::TransferLimit, "staged_files", message))
    }

    pub fn take_unsaved(&mut self) -> EntryChanges {
        std::mem::take(&mut self.unsaved)
    }

    /// Voids every review so far, and says what may be about to change.
    pub fn begin(&mut self, write: Write) {
        self.head.revision = Digest::of_value(&(self.head.revision, write.to_form()));
        self.head.position += 1;
        self.head.unsettled = Some(write);
        self.is_written_since_survey = true;
    }

    /// Ends the write that has begun. The revision takes in the entries that it has added.
    pub fn settle(&mut self) {
        let written: Vec<_> = self.unsaved.added.iter().map(|entry| entry.file.content()).collect();
        let revision = Digest::of_value(&(self.head.revision, &written));
        drop(written);
        self.head.revision = revision;
        self.head.unsettled = None;
    }

    /// Records a file that a write has put in place.
    pub fn add_written(&mut self, Stat { info, stamp }: Stat) {
        // A new folder does not say that the old one's content is gone, so its removal stays listed.
        if info.kind != FileKind::Directory
            && let Some(removal) = self.removals.remove(&info.path)
        {
            self.end_entry(removal);
        }
        let written_in = self.head.position + 1;
        let written_digest = info.own_digest();
        self.add(info, written_in, written_digest, stamp);
    }

    /// Records the move of the staged files under the folder `from`. Their content is what it was.
    pub fn move_content(&mut self, from: &str, to: &str) {
        let moved = self.take_beneath(from);
        self.take_beneath(to);
        for StagedFile { entry, stamp, .. } in moved.into_iter().rev().filter(|it| it.entry.file.path != from) {
            let file = FileInfo { path: format!("{to}{}", &entry.file.path[from.len()..]), ..entry.file };
            self.add(file, self.head.position + 1, entry.written_digest, stamp);
        }
    }

    /// Ends the entries at and under `top`.
    pub fn take_beneath(&mut self, top: &str) -> Vec<StagedFile> {
        let paths: Vec<_> = self.beneath(top).map(|(path, _)| path.clone()).collect();
        paths.iter().filter_map(|path| self.take(path)).collect()
    }

    /// Ends a path's entry.
    pub fn take(&mut self, path: &str) -> Option<StagedFile> {
        let staged = self.files.remove(path)?;
        self.links.remove(path);
        self.new_files -= usize::from(staged.entry.number > self.approved_position);
        self.end_entry(staged.entry.number);
        Some(staged)
    }

    pub fn add_removal(&mut self, path: String) {
        self.head.position += 1;
        if let Some(earlier) = self.removals.insert(path.clone(), self.head.position) {
            self.end_entry(earlier);
        }
        self.unsaved.added.push(removal(path, self.head.position));
    }

    pub fn unapproved_removals(&self) -> impl Iterator<Item = Entry> {
        self.removals.iter().map(|(path, &number)| removal(path.clone(), number))
    }

    /// Records the entries of the workspace that this one is a copy of, as if they had just been written.
    pub fn inherit(&mut self, entries: Vec<Entry>) {
        for entry in entries.into_iter().filter(|entry| !entry.file.has(FileMark::Restored)) {
            match entry.is_removal() {
                true => self.add_removal(entry.file.path),
                false => _ = self.add(entry.file, self.head.position + 1, entry.written_digest, None),
            }
        }
        let (path, marks) = (WORKSPACE.into(), vec![FileMark::Restored]);
        let whole = FileInfo { path, kind: FileKind::Directory, mode: Some(0o755), marks, ..FileInfo::default() };
        self.add(whole, self.head.position + 1, None, None);
        self.settle();
    }

    /// Records a staged file as a survey has found it. If it differs, the reviews that bound it are void.
    pub fn observe(&mut self, Stat { mut info, stamp }: Stat) {
        let Some(staged) = self.files.get_mut(&info.path) else { return };
        info.marks.extend(staged.entry.file.has(FileMark::Restored).then_some(FileMark::Restored));
        let was_bound = !staged.entry.file.has(FileMark::BeingWritten);
        let is_bound = !info.has(FileMark::BeingWritten);
        let unbound_at = (!is_bound).then(Timestamp::now);
        if was_bound == is_bound && (!is_bound || staged.entry.file.content() == info.content()) {
            staged.stamp = stamp.filter(|stamp| stamp.has_settled());
            staged.unbound_at = unbound_at;
            return;
        }
        let Entry { written_in, written_digest, .. } = staged.entry;
        self.head.changes_by_processes += u64::from(was_bound);
        self.add(info, written_in, written_digest, stamp).unbound_at = unbound_at;
    }

    /// Takes over a file that format 1 listed. That is no write, so the revision stays.
    pub fn adopt(&mut self, file: FileInfo, staged_digest: Option<Digest>) {
        self.unsaved.replaces_staged_files = true;
        self.add(file, self.head.position + 1, staged_digest, None);
    }

    /// Notes that an approver has seen all that is there now. Returns the position, for the session's record.
    pub fn approve(&mut self) -> u64 {
        self.new_files = 0;
        self.removals.clear();
        self.approved_position = self.head.position;
        self.approved_position
    }

    /// What a review of this moment refers to, and how many files it has in all. `named` are its first files.
    pub fn for_review(&mut self, named: &[FileInfo], first_position: Option<u64>) -> (ReviewedWorkspace, usize) {
        self.reviewed_position = self.head.position;
        let named_entries: Vec<_> =
            named.iter().filter_map(|file| Some(self.files.get(&file.path)?.entry.number)).collect();
        let named_and_new = named_entries.iter().filter(|number| **number > self.approved_position).count();
        let total = named.len() + self.removals.len() + self.files.len() - named_entries.len();
        let reviewed = ReviewedWorkspace {
            revision: self.head.revision,
            position: self.head.position,
            approved_position: self.approved_position,
            first_position: first_position.unwrap_or(self.head.position),
            named_count: named.len(),
            named_entries,
            leading_count: named.len() + self.removals.len() + self.new_files - named_and_new,
        };
        (reviewed, total)
    }

    fn end_entry(&mut self, number: u64) {
        let is_reviewed = number <= self.reviewed_position;
        if is_reviewed { self.unsaved.ended.push(number) } else { self.unsaved.deleted.push(number) }
    }

    fn add(
        &mut self,
        file: FileInfo,
        written_in: u64,
        written_digest: Option<Digest>,
        stamp: Option<Stamp>,
    ) -> &mut StagedFile {
        self.take(&file.path);
        self.head.position += 1;
        self.new_files += 1;
        self.links.extend((file.kind == FileKind::Symlink).then(|| file.path.clone()));
        let entry = Entry { number: self.head.position, file, written_in, written_digest };
        self.unsaved.added.push(entry.clone());
        let staged = StagedFile { entry, stamp: stamp.filter(|stamp| stamp.has_settled()), unbound_at: None };
        self.files.entry(staged.entry.file.path.clone()).or_insert(staged)
    }
}

fn removal(path: String, number: u64) -> Entry {
    let file = FileInfo { path, marks: vec![FileMark::Removed], ..FileInfo::default() };
    Entry { number, file, written_in: number, written_digest: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workspace() -> Workspace {
        let id = WorkspaceId { session: Id::generate(), generation: 1 };
        Workspace::new(id.clone(), WorkspaceHead::new(&id), Vec::new(), 0)
    }

    fn file(path: &str, content: &str) -> Stat {
        let sha256 = Some(Digest::of(content.as_bytes()));
        Stat { info: FileInfo { path: path.into(), kind: FileKind::File, sha256, ..FileInfo::default() }, stamp: None }
    }

    #[test]
    fn writing_the_same_bytes_again_gives_a_new_revision() {
        let mut workspace = workspace();
        let mut seen = vec![workspace.head.revision];
        for content in ["one", "two", "one"] {
            workspace.begin(Write { temporary_name: String::new(), paths: WritePaths::Stage(vec!["/a".into()]) });
            workspace.add_written(file("/a", content));
            workspace.settle();
            workspace.take_unsaved();
            assert!(!seen.contains(&workspace.head.revision));
            seen.push(workspace.head.revision);
        }
    }

    #[test]
    fn a_move_takes_what_is_in_the_folder_and_not_what_has_a_similar_name() {
        let mut workspace = workspace();
        ["/d/x", "/d/e/y", "/d.txt", "/d0", "/to/stale"].into_iter().for_each(|it| workspace.add_written(file(it, "")));
        workspace.move_content("/d", "/to");
        assert_eq!(workspace.files.keys().collect::<Vec<_>>(), ["/d.txt", "/d0", "/to/e/y", "/to/x"]);
    }

    #[test]
    fn a_replaced_entry_is_kept_only_if_a_review_refers_to_it() {
        let mut workspace = workspace();
        workspace.add_written(file("/a", "reviewed"));
        workspace.for_review(&[], None);
        ["unseen", "last"].into_iter().for_each(|content| workspace.add_written(file("/a", content)));
        let changes = workspace.take_unsaved();
        assert_eq!((changes.ended, changes.deleted), (vec![1], vec![2]));
    }

    #[test]
    fn a_review_leads_with_the_named_files_and_all_since_the_last_approval() {
        let mut workspace = workspace();
        ["/old", "/named", "/edited", "/gone"].into_iter().for_each(|it| workspace.add_written(file(it, "")));
        workspace.approve();
        workspace.add_written(file("/new", ""));
        workspace.observe(file("/edited", "other"));
        workspace.observe(file("/old", ""));
        workspace.take("/gone");
        ["/gone", "/gone", "/back"].into_iter().for_each(|path| workspace.add_removal(path.into()));
        workspace.add_written(file("/back", ""));
        let (reviewed, total) = workspace.for_review(&[file("/named", "").info, file("/new", "").info], None);
        assert_eq!((reviewed.leading_count, total, workspace.head.changes_by_processes), (5, 6, 1));
    }
}
