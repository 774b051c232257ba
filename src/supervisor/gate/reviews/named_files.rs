//! The files that a command names, with which its review begins.

use std::collections::BTreeSet;

use crate::{
    model::*,
    supervisor::sessions::{
        LiveSandbox,
        workspace::{Inspector, Workspace},
    },
};

/// The most words of a command that are tried as paths.
const MAX_NAMED: usize = 256;

pub struct NamedFiles {
    files: Vec<FileInfo>,
    /// The resolved path of the command's stdin.
    stdin: Option<String>,
}

impl NamedFiles {
    /// Finds the files that `command` names, under their resolved paths. Staged files are described from their entries,
    /// so the caller must have just surveyed the workspace.
    pub fn find(command: &Command, live: &LiveSandbox, inspector: &Inspector, workspace: &Workspace) -> Result<Self> {
        let stdin = command.stdin_path().map(ToString::to_string);
        let places = inspector.locate(stdin.iter().chain(&candidates(command, live)))?;
        let stdin = stdin.and(places.first().cloned());
        let places: Vec<_> = places.into_iter().collect::<BTreeSet<_>>().into_iter().collect();

        let files = inspector.stat(&places)?.into_iter().map(|stat| stat.info).filter_map(|found| {
            let is_stdin = Some(&found.path) == stdin.as_ref();
            match workspace.files().get(&found.path) {
                _ if found.kind == FileKind::Directory && !is_stdin => None,
                Some(staged) => Some(staged.entry.file.clone()),
                None => (is_stdin || found.kind != FileKind::Missing).then_some(found),
            }
        });
        Ok(Self { files: files.collect(), stdin })
    }

    pub fn files(&self) -> &[FileInfo] {
        &self.files
    }

    pub fn into_files(self) -> Vec<FileInfo> {
        self.files
    }

    /// Gives each file its marks. A stdin file that was never staged is bound here, and its digest is returned.
    pub fn mark(
        &mut self,
        inspector: &mut Inspector,
        workspace: &Workspace,
        reviewed: &ReviewedWorkspace,
        call: &ToolCall,
        has_processes: bool,
    ) -> Result<Option<Digest>> {
        let mut stdin_content = None;
        for file in &mut self.files {
            match workspace.files().get(&file.path) {
                Some(staged) => *file = reviewed.show(&staged.entry),
                None if Some(&file.path) != self.stdin.as_ref() => file.marks = vec![FileMark::Named],
                None => {
                    file.marks = vec![FileMark::Binding, FileMark::Named];
                    inspector.read_into(file)?;
                    let earlier = call.files.iter().find(|earlier| earlier.path == file.path);
                    earlier.inspect(|earlier| compare(file, earlier, has_processes));
                    stdin_content = Some(Digest::of_value(&file.content()));
                }
            }
        }
        let most_notable = [FileMark::ChangedSinceReview, FileMark::ChangedSinceStaging, FileMark::New];
        self.files.sort_by_key(|file| most_notable.map(|mark| !file.has(mark)));
        Ok(stdin_content)
    }
}

/// Marks how the stdin file differs from the call's last review. Once a review has said that a job writes the file, it
/// is no longer bound.
fn compare(file: &mut FileInfo, earlier: &FileInfo, has_processes: bool) {
    let has_changed = earlier.content() != file.content();
    if has_changed || earlier.has(FileMark::ChangedSinceReview) {
        file.marks.push(FileMark::ChangedSinceReview);
    }
    let is_same_file = earlier.kind == file.kind && earlier.link_target == file.link_target;
    if is_same_file && (earlier.has(FileMark::BeingWritten) || has_changed && has_processes) {
        file.sha256 = None;
        file.marks.retain(|mark| *mark != FileMark::Binding);
        file.marks.push(FileMark::BeingWritten);
    }
}

/// The words of a command that could be paths of scratch files, however the shell goes on to split it.
fn candidates(command: &Command, LiveSandbox { layout, env, .. }: &LiveSandbox) -> BTreeSet<String> {
    let home = command.env.get("HOME").or(env.get("HOME")).map_or(layout.home(), String::as_str);
    let folders = Folders { working_dir: command.cwd.to_string(), home: home.into() };
    let scratch = [WORKSPACE, "/home", "/run", "/tmp", "/var/tmp", layout.working_dir(), layout.home()];
    let words = command.program.words();
    let quoted = words.iter().flat_map(|word| shlex::split(word)).flatten();
    let is_separator = |c: char| c.is_whitespace() || "|&;<>()'\"`=,".contains(c);
    let bare = words.iter().flat_map(|word| word.split(is_separator)).map(String::from);
    let paths = words.iter().cloned().chain(quoted).chain(bare).filter_map(|word| {
        let path = folders.resolve(&word).ok()?.to_string();
        let is_in = |dir: &&str| path.strip_prefix(dir).is_some_and(|rest| rest.starts_with('/'));
        scratch.iter().any(is_in).then_some(path)
    });
    let mut named = BTreeSet::new();
    for path in paths {
        if named.insert(path) && named.len() == MAX_NAMED {
            break;
        }
    }
    named
}
