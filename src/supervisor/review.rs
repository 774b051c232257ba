//! Works out what an approver is shown, and the digest that binds it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::{
    Supervisor, format_1,
    gate::Job,
    named_files::NamedFiles,
    session::{Live, Session},
    survey::Inspector,
    workspace::Workspace,
    writes::WorkspaceLock,
};
use crate::{
    model::*,
    sandbox::{Placement, Stat},
    store::format::Stored,
};

pub const MAX_PROCESSES: usize = 32;

/// A review that is not yet part of a record.
pub struct Draft {
    pub digest: Digest,
    pub shown: Shown,
    profile: ProfileSummary,
    background: Vec<ProcessInfo>,
}

/// The files of a review.
pub struct Shown {
    /// For a command, those that it names and the first page of the others.
    pub files: Vec<FileInfo>,
    count: usize,
    workspace: Option<ReviewedWorkspace>,
    /// For a command: what stands in the digest for all the files that it binds.
    state: Option<Digest>,
}

impl Supervisor {
    pub(super) async fn draft_review(
        &self,
        job: &Job,
        live: &Option<Arc<Live>>,
        lock: &mut WorkspaceLock,
    ) -> Result<Draft> {
        let call = job.call.current();
        let profile = self.profile_under_review(&job.session, live)?;
        let shown = match (&call.request, live) {
            (Request::RunCommand(_), Some(live)) => self.files_of_command(job, live, lock, &profile).await?,
            (request, Some(live)) if request.function().is_write() => Shown::only(files_of_write(live, &call).await?),
            _ => Shown::only(call.files.iter().map(bound).collect()),
        };
        let function = call.request.function();
        let shows_processes = function.effect() == Effect::Execute || function.is_write();
        let background = if shows_processes { background(&job.session).await? } else { Vec::new() };

        let digest = digest_of(&call, &profile, &shown);
        let stillness = live.as_ref().and_then(|live| live.sandbox.stillness());
        let is_surveyed = lock.as_ref().is_some_and(|workspace| workspace.surveyed_during == stillness);
        *job.call.drafted.lock() = stillness.filter(|_| is_surveyed).map(|stillness| (digest, stillness));
        Ok(Draft { digest, shown, profile, background })
    }

    /// Whether a command's review is known to hold with no look at the files: nothing has been written or has run.
    pub(super) fn is_as_drafted(&self, job: &Job, live: &Option<Arc<Live>>, lock: &WorkspaceLock) -> Result<bool> {
        let call = job.call.current();
        let (Some(review), Some(reviewed), Some(workspace)) = (&call.review, call.reviewed_workspace(), &**lock) else {
            return Ok(false);
        };
        let stillness = live.as_ref().and_then(|live| live.sandbox.stillness());
        Ok(stillness.is_some_and(|stillness| *job.call.drafted.lock() == Some((review.digest, stillness)))
            && workspace.head().revision == reviewed.revision
            && self.profile_under_review(&job.session, live)? == review.profile)
    }

    fn profile_under_review(&self, session: &Session, live: &Option<Arc<Live>>) -> Result<ProfileSummary> {
        let record = session.record();
        let mut profile = self.profile(&record)?.summary(&record.profile, &record.image);
        // After a reload a running sandbox still has the limits that the kernel was given.
        if let Some(Limits { memory, cpus, processes, .. }) = live.as_ref().map(|live| live.limits.clone()) {
            profile.limits = Limits { memory, cpus, processes, ..profile.limits };
            profile.writable_root = record.writable_root;
        }
        Ok(profile)
    }

    async fn files_of_command(
        &self,
        Job { session, call }: &Job,
        live: &Arc<Live>,
        lock: &mut WorkspaceLock,
        profile: &ProfileSummary,
    ) -> Result<Shown> {
        let (record, last_command_at) = (call.current(), session.record().last_command_at);
        let command = call.exact.get().unwrap_or(&record.request).command().cloned();
        let command = command.ok_or_else(|| Error::provider("the call has no command"))?;
        let is_of_format_1 = record.review.as_ref().is_some_and(|it| it.workspace.is_none() && it.profile == *profile);

        let examine = move |workspace: &mut Workspace, live: &Live| {
            let mut inspector = Inspector::new(live)?;
            let stillness = live.sandbox.stillness();
            inspector.survey(workspace, stillness, last_command_at)?;
            let mut named = NamedFiles::find(&command, &inspector, workspace)?;
            let first_position = record.reviewed_workspace().map(|reviewed| reviewed.first_position);
            let (reviewed, count) = workspace.for_review(named.files(), first_position);
            let stdin = named.mark(&mut inspector, workspace, &reviewed, &record, stillness.is_none())?;
            if is_of_format_1 && format_1::review_holds(&record.files, workspace, named.files()) {
                return Ok(Shown::only(record.files.to_vec()));
            }
            let state =
                Some(Digest::of_value(&(workspace.head().revision, workspace.head().changes_by_processes, stdin)));
            Ok(Shown { files: named.into_files(), count, workspace: Some(reviewed), state })
        };
        let mut shown = self.with_workspace(session, live, lock, examine).await?;
        if let Some(reviewed) = &shown.workspace {
            let id = WorkspaceId::of_session(&session.record());
            self.store.add_first_page(&id, reviewed, shown.count, &mut shown.files).await?;
        }
        Ok(shown)
    }
}

impl Shown {
    fn only(files: Vec<FileInfo>) -> Self {
        Self { count: files.len(), files, workspace: None, state: None }
    }
}

impl Draft {
    pub fn shows_the_same_as(&self, review: &Review, files: &[FileInfo]) -> bool {
        let outline = |files: &[FileInfo]| -> BTreeSet<_> {
            let unbound = files.iter().filter(|file| !file.has(FileMark::Binding));
            unbound.map(|file| (file.path.clone(), file.size, file.modified)).collect()
        };
        let position = |workspace: &Option<ReviewedWorkspace>| workspace.as_ref().map(|reviewed| reviewed.position);
        self.digest == review.digest
            && self.background == review.background
            && position(&self.shown.workspace) == position(&review.workspace)
            && outline(&self.shown.files) == outline(files)
    }

    /// Makes `call` pending on this review.
    pub fn put_in(self, call: &mut ToolCall, expires_at: Timestamp) -> &mut Review {
        let last = call.review.take();
        (call.files, call.file_count) = (Arc::new(self.shown.files), self.shown.count);
        (call.state, call.queued_by) = (CallState::Pending, None);
        call.review.insert(Review {
            digest: self.digest,
            expires_at: last.as_ref().map_or(expires_at, |last| last.expires_at),
            profile: self.profile,
            background: self.background,
            changes: last.as_ref().map_or(0, |last| last.changes + u32::from(last.digest != self.digest)),
            voided: last.map_or(0, |last| last.voided),
            workspace: self.shown.workspace,
        })
    }
}

fn digest_of(call: &ToolCall, profile: &ProfileSummary, shown: &Shown) -> Digest {
    let mut files: Vec<_> =
        shown.files.iter().filter(|file| shown.state.is_none() && file.has(FileMark::Binding)).collect();
    files.sort_by_key(|file| &file.path);
    let files: Vec<_> = files.into_iter().map(FileInfo::content).collect();
    let digest =
        Digest::of_value(&(&call.id, call.fingerprint, call.tool.to_form(), profile.to_form(), call.generation, files));

    // What format 1 lacked is added only where there is some, so that its pending calls keep their digests.
    let detours = shown.files.iter().filter_map(|file| Some((&file.path, file.resolved_path.as_ref()?)));
    match (shown.state, detours.collect::<Vec<_>>()) {
        (None, detours) if detours.is_empty() => digest,
        additions => Digest::of_value(&(digest, additions)),
    }
}

/// An upload's files, or the two ends of a move, or what is to be removed. Each says where its path really leads.
async fn files_of_write(live: &Arc<Live>, call: &Arc<ToolCall>) -> Result<Vec<FileInfo>> {
    check_each_file_can_be_read(&call.files)?;
    let call = call.clone();
    live.with_files_for_review(move |server| {
        let (files, placements): (Vec<_>, Vec<_>) = match &call.request {
            Request::StageFiles => call.files.iter().map(|file| (bound(file), Placement::of(file))).unzip(),
            request => {
                let destination = if let Request::MoveFile(it) = request { Some(&it.destination) } else { None };
                let paths: Vec<_> = request.path().into_iter().chain(destination).map(ToString::to_string).collect();
                let described = |(path, stat): (&String, Option<Stat>)| {
                    let found = stat.map(|stat| stat.info).unwrap_or_default();
                    (FileInfo { path: path.clone(), ..found }, Placement::at(path))
                };
                paths.iter().zip(server.stat(&paths)?).map(described).unzip()
            }
        };
        let resolved = |(file, place): (FileInfo, Result<String>)| match place {
            Ok(place) => file.resolved_to(place),
            Err(_) => file,
        };
        Ok(files.into_iter().zip(server.locate(&placements)?).map(resolved).collect())
    })
    .await
}

/// An approver reads an upload's files by path, and an upload that stops half-way may leave any of them in place.
fn check_each_file_can_be_read(files: &[FileInfo]) -> Result<()> {
    let mut digests = HashMap::new();
    match files.iter().find(|file| *digests.entry(&file.path).or_insert(file.sha256) != file.sha256) {
        Some(file) => Err(Error::invalid(format_args!(
            "an upload that needs approval cannot have two contents for {}; send the last one alone",
            file.path
        ))),
        None => Ok(()),
    }
}

/// A file that the call itself brings.
fn bound(file: &FileInfo) -> FileInfo {
    let flag = file.has(FileMark::Credential).then_some(FileMark::Credential);
    FileInfo { marks: [FileMark::Binding].into_iter().chain(flag).collect(), resolved_path: None, ..file.clone() }
}

async fn background(session: &Session) -> Result<Vec<ProcessInfo>> {
    let groups: Vec<_> = session.calls.lock().iter().filter_map(|call| call.processes.lock().clone()).collect();
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    let list = move || {
        let processes = groups.iter().flat_map(|(group, deadline)| group.processes(MAX_PROCESSES, *deadline));
        processes.take(MAX_PROCESSES).collect()
    };
    Ok(tokio::task::spawn_blocking(list).await?)
}
