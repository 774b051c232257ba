//! Works out what an approver is shown, and the digest that binds it.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, BufReader, Read},
    sync::Arc,
};

use tokio::{sync::OwnedMutexGuard, task::spawn_blocking};

use super::{
    Supervisor,
    gate::Job,
    session::{Live, Session, Staged},
};
use crate::{
    model::*,
    sandbox::{Files, Stat},
    store::format::Stored,
};

/// Words of a command that are tried as paths.
const MAX_NAMED: usize = 256;
pub const MAX_PROCESSES: usize = 32;

/// A review that is not yet part of a record.
pub struct Draft {
    pub digest: Digest,
    pub files: Vec<FileInfo>,
    profile: ProfileSummary,
    background: Vec<ProcessInfo>,
}

impl Supervisor {
    pub(super) async fn draft_review(
        &self,
        Job { session, call }: &Job,
        live: &Option<Arc<Live>>,
        mut staged: OwnedMutexGuard<Staged>,
    ) -> Result<(Draft, OwnedMutexGuard<Staged>)> {
        let (call, record) = (call.current(), session.record());
        let mut profile = self.profile(&record)?.summary(&record.profile, &record.image);
        // After a reload a running sandbox still has the limits that the kernel was given.
        if let Some(Limits { memory, cpus, processes, .. }) = live.as_ref().map(|live| live.limits.clone()) {
            profile.limits = Limits { memory, cpus, processes, ..profile.limits };
            profile.writable_root = record.writable_root;
        }
        self.load_staged(session, &mut staged).await?;
        let (live, session) = (live.clone(), session.clone());
        spawn_blocking(move || {
            let bind = |file: &FileInfo| {
                let flag = file.has(FileMark::Credential).then_some(FileMark::Credential);
                FileInfo { marks: [FileMark::Binding].into_iter().chain(flag).collect(), ..file.clone() }
            };
            let (files, background) = match call.request.command().zip(live) {
                Some((command, live)) => {
                    (survey(&live, &mut staged, command, record.last_command_at)?, background(&session))
                }
                None if matches!(call.request, Request::ForwardPort(_)) => (Vec::new(), background(&session)),
                None => (call.files.iter().map(bind).collect(), Vec::new()),
            };
            let mut bound: Vec<_> = files.iter().filter(|file| file.has(FileMark::Binding)).collect();
            bound.sort_by_key(|file| &file.path);
            let bound: Vec<_> = bound.into_iter().map(FileInfo::content).collect();
            let digest = Digest::of_value(&(
                &call.id,
                call.fingerprint,
                call.tool.to_form(),
                profile.to_form(),
                call.generation,
                &bound,
            ));
            drop(bound);
            Ok((Draft { digest, files, profile, background }, staged))
        })
        .await?
    }

    pub(super) async fn load_staged(&self, session: &Session, staged: &mut Staged) -> Result<()> {
        let generation = session.record().generation;
        if staged.generation != generation {
            *staged = Staged { generation, files: self.store.staged_files(&session.id).await?, ..Staged::default() };
        }
        Ok(())
    }
}

impl Draft {
    pub fn shows_the_same_as(&self, review: &Review, files: &[FileInfo]) -> bool {
        let outline = |files: &[FileInfo]| -> BTreeSet<_> {
            let unbound = files.iter().filter(|file| !file.has(FileMark::Binding));
            unbound.map(|file| (file.path.clone(), file.size, file.modified)).collect()
        };
        self.digest == review.digest && self.background == review.background && outline(&self.files) == outline(files)
    }

    /// Makes `call` pending on this review, with what differs from its last one marked.
    pub fn put_in(mut self, call: &mut ToolCall, expires_at: Timestamp) -> &mut Review {
        let last = call.review.take();
        if call.request.command().is_some() {
            let before: HashMap<_, _> = call.files.iter().map(|file| (&file.path, file)).collect();
            for file in self.files.iter_mut().filter(|file| last.is_some() && file.has(FileMark::Binding)) {
                let old = before.get(&file.path);
                if old.is_none_or(|old| old.content() != file.content() || old.has(FileMark::ChangedSinceReview)) {
                    file.marks.push(FileMark::ChangedSinceReview);
                }
            }
            // So that the first page holds what most needs a look.
            let first = [FileMark::ChangedSinceReview, FileMark::Named, FileMark::ChangedSinceStaging, FileMark::New];
            self.files.sort_by_key(|file| first.map(|mark| !file.has(mark)));
        }
        call.set_files(self.files);
        (call.state, call.queued_by) = (CallState::Pending, None);
        call.review.insert(Review {
            digest: self.digest,
            expires_at: last.as_ref().map_or(expires_at, |last| last.expires_at),
            profile: self.profile,
            background: self.background,
            changes: last.as_ref().map_or(0, |last| last.changes + u32::from(last.digest != self.digest)),
            voided: last.map_or(0, |last| last.voided),
        })
    }
}

/// Every staged file and the stdin file as they are now, and the other files that the command names.
fn survey(live: &Live, staged: &mut Staged, command: &Command, last_command: Timestamp) -> Result<Vec<FileInfo>> {
    let mut named = named_paths(command);
    let stdin = command.stdin_path().map(ToString::to_string);
    named.extend(stdin.clone());
    let paths: Vec<_> = staged.files.keys().chain(&named).cloned().collect::<BTreeSet<_>>().into_iter().collect();
    // With no process about, and none able to start, nothing has a file mapped to write to it unstamped.
    let is_quiet = live.sandbox.is_quiet();
    let mut reader = Reader { server: live.sandbox.files()?, is_quiet, allowance: live.limits.disk.0 };

    let mut files = Vec::new();
    for (path, stat) in paths.iter().zip(reader.server.stat(&paths)?) {
        let as_staged = staged.files.get(path).cloned();
        let binding = as_staged.is_some() || Some(path) == stdin.as_ref();
        let mut file = match stat {
            Some(stat) if binding => reader.with_digest(stat, staged)?,
            None if binding => FileInfo { path: path.clone(), ..FileInfo::default() },
            Some(stat) if stat.info.kind != FileKind::Directory => stat.info,
            _ => continue,
        };
        let marks = [
            (FileMark::Binding, binding),
            (FileMark::Named, named.contains(path)),
            (FileMark::New, as_staged.as_ref().is_some_and(|it| it.staged_at > last_command)),
            (FileMark::Credential, as_staged.as_ref().is_some_and(|it| it.has_credential)),
            (FileMark::ChangedSinceStaging, as_staged.is_some_and(|it| it.digest != file.own_digest())),
        ];
        file.marks = marks.into_iter().filter_map(|(mark, applies)| applies.then_some(mark)).collect();
        files.push(file);
    }
    Ok(files)
}

struct Reader {
    server: Files,
    is_quiet: bool,
    /// Bytes left to read. Only sparse files can add up to more than their disk.
    allowance: u64,
}

impl Reader {
    /// Adds the digest of what reading the path gives, which for a link is its target's content.
    fn with_digest(&mut self, Stat { mut info, stamp }: Stat, staged: &mut Staged) -> Result<FileInfo> {
        if let Some((_, digest)) = staged.digests.get(&info.path).filter(|(known, _)| Some(*known) == stamp) {
            return Ok(FileInfo { sha256: Some(*digest), ..info });
        }
        let opened = match self.server.open(&info.path) {
            Ok(opened) => opened,
            Err(error) if error.recoverable() => return Err(error),
            Err(_) if info.kind == FileKind::File => return Ok(FileInfo { kind: FileKind::Missing, ..info }),
            Err(_) => return Ok(info),
        };
        info.size = opened.stat.info.size;
        self.allowance = self.allowance.checked_sub(info.size).ok_or_else(|| {
            let message = format_args!("{} has grown too large to review; stage it again", info.path);
            Error::limit(Reason::DiskLimit, "disk", message)
        })?;
        let mut hasher = Hasher::default();
        let mut content = BufReader::with_capacity(256 << 10, opened.file.take(info.size));
        io::copy(&mut content, &mut hasher).map_err(Error::provider)?;
        let digest = *info.sha256.insert(hasher.finish());
        if self.is_quiet && info.kind == FileKind::File {
            staged.remember(&info.path, stamp, digest);
        }
        Ok(info)
    }
}

/// The words of a command that could be paths of scratch files, however the shell goes on to split it.
fn named_paths(command: &Command) -> BTreeSet<String> {
    let words = command.program.words();
    let quoted = words.iter().flat_map(|word| shlex::split(word)).flatten();
    let is_separator = |c: char| c.is_whitespace() || "|&;<>()'\"`=,".contains(c);
    let bare = words.iter().flat_map(|word| word.split(is_separator)).map(String::from);
    let paths = words.iter().cloned().chain(quoted).chain(bare).filter_map(|word| {
        let path = if word.starts_with('/') { word } else { format!("{}/{word}", command.cwd) };
        let path = path.parse::<WorkspacePath>().ok()?.to_string();
        ["/workspace/", "/home/", "/tmp/", "/var/tmp/"].iter().any(|dir| path.starts_with(dir)).then_some(path)
    });
    let mut named = BTreeSet::new();
    for path in paths {
        if named.insert(path) && named.len() == MAX_NAMED {
            break;
        }
    }
    named
}

fn background(session: &Session) -> Vec<ProcessInfo> {
    let groups: Vec<_> = session.calls.lock().iter().filter_map(|call| call.processes.lock().clone()).collect();
    groups.iter().flat_map(|(group, deadline)| group.processes(MAX_PROCESSES, *deadline)).take(MAX_PROCESSES).collect()
}
