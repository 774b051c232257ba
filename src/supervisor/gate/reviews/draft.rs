//! Works out what an approver is shown, and the digest that binds it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::{Locked, Reviews, named_files::NamedFiles};
use crate::{
    model::*,
    resources::Work,
    sandbox::{Files, Placement, Stat},
    store::format::Stored,
    supervisor::{
        gate::{
            call::Job,
            function::{Binds, function_of},
        },
        sessions::{
            LiveSandbox, Processes, Session,
            workspace::{Inspector, LockedWorkspace, Workspace, review_of_format_1_holds},
        },
    },
};

/// A review that is not yet part of a record.
pub struct Draft {
    pub digest: Digest,
    shown: Shown,
    profile: ProfileSummary,
    background: Vec<ProcessInfo>,
    open_hosts: Vec<String>,
    rehearsal: Option<Rehearsal>,
}

/// The files of a review.
struct Shown {
    /// The listed files. A command's review lists the files that it names, then the first page of the others.
    files: Vec<FileInfo>,
    count: usize,
    workspace: Option<ReviewedWorkspace>,
    /// One digest that stands for all the files that a command's review binds. Other calls have none.
    state: Option<Digest>,
}

impl Reviews {
    pub(in crate::supervisor::gate) async fn draft(&self, job: &Job, locked: &mut Locked) -> Result<Draft> {
        let Locked { sandbox: live, workspace } = locked;
        let call = job.call.current();
        let profile = self.profile_under_review(&job.session, live)?;
        let sandbox = || live.as_ref().ok_or_else(|| Error::provider("the review needs a sandbox"));
        let shown = match function_of(&job.call.request).binds() {
            Binds::Nothing | Binds::FrozenCopies => Shown::only(call.files.iter().map(bound).collect()),
            Binds::Workspace(command) => {
                let workspace = workspace.as_mut().ok_or_else(|| Error::provider("the review needs the workspace"))?;
                self.files_of_command(job, command, sandbox()?, workspace, &profile).await?
            }
            Binds::Upload => Shown::only(files_of_upload(sandbox()?, call.files.clone()).await?),
            Binds::Paths(paths) => Shown::only(files_at(sandbox()?, &paths).await?),
        };
        let function = call.request.function();
        let shows_processes = function.effect() == Effect::Execute || function.is_write();
        let background = if shows_processes { background(&job.session).await? } else { Vec::new() };

        let stillness = live.as_ref().and_then(|live| live.sandbox.stillness());
        let rehearsal = job.call.rehearsals.current(locked).map(|it| it.report.clone());
        // A rehearsal never changes, and its id is random. So the id stands for all of it, and tells the agent nothing.
        let digest = digest_of(&call, &profile, &shown);
        let digest = rehearsal.as_ref().map_or(digest, |rehearsal| Digest::of_value(&(digest, &rehearsal.id)));
        let is_surveyed = locked
            .workspace
            .as_ref()
            .and_then(LockedWorkspace::loaded)
            .is_some_and(|workspace| workspace.surveyed_during == stillness);
        *job.call.drafted.lock() = stillness.filter(|_| is_surveyed).map(|stillness| (digest, stillness));
        let open_hosts = job.session.permissions.open_hosts(self.shared.config().policy(), call.generation);
        Ok(Draft { digest, shown, profile, background, open_hosts, rehearsal })
    }

    /// Whether a command's review is known to hold with no look at the files: nothing has been written or has run.
    pub(in crate::supervisor::gate) fn is_as_drafted(
        &self,
        job: &Job,
        Locked { sandbox: live, workspace }: &Locked,
    ) -> Result<bool> {
        let call = job.call.current();
        let (Some(review), Some(reviewed), Some(workspace)) =
            (&call.review, call.reviewed_workspace(), workspace.as_ref().and_then(LockedWorkspace::loaded))
        else {
            return Ok(false);
        };
        let stillness = live.as_ref().and_then(|live| live.sandbox.stillness());
        Ok(stillness.is_some_and(|stillness| *job.call.drafted.lock() == Some((review.digest, stillness)))
            && workspace.head().revision == reviewed.revision
            && self.profile_under_review(&job.session, live)? == review.profile)
    }

    fn profile_under_review(&self, session: &Session, live: &Option<Arc<LiveSandbox>>) -> Result<ProfileSummary> {
        let record = session.record();
        let mut profile = self.shared.profile(&record)?.summary(&record.profile, &record.image, &record.layout);
        // After a reload a running sandbox still has the limits that the kernel was given.
        if let Some(Limits { memory, cpus, processes, .. }) = live.as_ref().map(|live| live.limits.clone()) {
            profile.limits = Limits { memory, cpus, processes, ..profile.limits };
            profile.writable_root = record.writable_root;
        }
        if let Some(live) = live {
            profile.mounts = live.spec.mounts.keys().map(|place| place.to_string_lossy().into_owned()).collect();
        }
        Ok(profile)
    }

    async fn files_of_command(
        &self,
        Job { session, call }: &Job,
        command: &Command,
        live: &Arc<LiveSandbox>,
        workspace: &mut LockedWorkspace,
        profile: &ProfileSummary,
    ) -> Result<Shown> {
        let record = call.current();
        let last_command_at = session.record().last_command_at;
        let command = command.clone();
        let is_of_format_1 = record.review.as_ref().is_some_and(|it| it.workspace.is_none() && it.profile == *profile);

        let examine = move |workspace: &mut Workspace, live: &LiveSandbox| {
            let mut inspector = Inspector::new(live)?;
            let stillness = live.sandbox.stillness();
            inspector.survey(workspace, stillness, last_command_at)?;
            let mut named = NamedFiles::find(&command, live, &inspector, workspace)?;
            let first_position = record.reviewed_workspace().map(|reviewed| reviewed.first_position);
            let (reviewed, count) = workspace.for_review(named.files(), first_position);
            let stdin = named.mark(&mut inspector, workspace, &reviewed, &record, stillness.is_none())?;
            if is_of_format_1 && review_of_format_1_holds(&record.files, workspace, named.files()) {
                return Ok(Shown::only(record.files.to_vec()));
            }
            let state =
                Some(Digest::of_value(&(workspace.head().revision, workspace.head().changes_by_processes, stdin)));
            Ok(Shown { files: named.into_files(), count, workspace: Some(reviewed), state })
        };
        let mut shown = workspace.with(live, examine).await?;
        if let Some(reviewed) = &shown.workspace {
            let id = WorkspaceId::of_session(&session.record());
            self.shared.store.add_first_page(&id, reviewed, shown.count, &mut shown.files).await?;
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
    pub fn files(&self) -> &[FileInfo] {
        &self.shown.files
    }

    pub fn shows_the_same_as(&self, ToolCall { review, files, rehearsal, .. }: &ToolCall) -> bool {
        let is_cut_off = rehearsal.as_ref().is_some_and(|it| it.state == RehearsalState::Running);
        let Some(review) = review.as_ref().filter(|_| !is_cut_off) else { return false };
        let outline = |files: &[FileInfo]| -> BTreeSet<_> {
            let unbound = files.iter().filter(|file| !file.has(FileMark::Binding));
            unbound.map(|file| (file.path.clone(), file.size, file.modified)).collect()
        };
        let position = |workspace: &Option<ReviewedWorkspace>| workspace.as_ref().map(|reviewed| reviewed.position);
        self.digest == review.digest
            && self.background == review.background
            && self.open_hosts == review.open_hosts
            && position(&self.shown.workspace) == position(&review.workspace)
            && outline(&self.shown.files) == outline(files)
    }

    /// Makes `call` pending on this review.
    pub fn put_in(self, call: &mut ToolCall, expires_at: Timestamp) {
        let last = call.review.take();
        let has_just_rehearsed = call.rehearsal.as_ref().is_some_and(|it| it.state == RehearsalState::Running);
        match self.rehearsal {
            Some(rehearsal) => call.rehearsal = Some(rehearsal),
            None => call.rehearsal.iter_mut().for_each(Rehearsal::void),
        }
        call.files = Arc::new(self.shown.files);
        call.file_count = self.shown.count;
        call.state = CallState::Pending;
        call.queued_by = None;
        call.review = Some(Review {
            digest: self.digest,
            expires_at: last.as_ref().map_or(expires_at, |last| last.expires_at),
            profile: self.profile,
            background: self.background,
            changes: last
                .as_ref()
                .map_or(0, |last| last.changes + u32::from(last.digest != self.digest && !has_just_rehearsed)),
            voided: last.as_ref().map_or(0, |last| last.voided),
            proposed_grants: last.map(|last| last.proposed_grants).unwrap_or_default(),
            open_hosts: self.open_hosts,
            workspace: self.shown.workspace,
        });
    }
}

fn digest_of(call: &ToolCall, profile: &ProfileSummary, shown: &Shown) -> Digest {
    let mut files: Vec<_> =
        shown.files.iter().filter(|file| shown.state.is_none() && file.has(FileMark::Binding)).collect();
    files.sort_by_key(|file| &file.path);
    let files: Vec<_> = files.into_iter().map(FileInfo::content).collect();
    let digest =
        Digest::of_value(&(&call.id, call.fingerprint, call.tool.to_form(), profile.to_form(), call.generation, files));

    // Fields newer than format 1 are hashed only when set, so that its pending calls keep their digests.
    let detours = shown.files.iter().filter_map(|file| Some((&file.path, file.resolved_path.as_ref()?)));
    match (shown.state, detours.collect::<Vec<_>>()) {
        (None, detours) if detours.is_empty() => digest,
        additions => Digest::of_value(&(digest, additions)),
    }
}

async fn files_of_upload(live: &Arc<LiveSandbox>, files: Arc<Vec<FileInfo>>) -> Result<Vec<FileInfo>> {
    check_each_file_can_be_read(&files)?;
    let describe = move |server: &Files| {
        let placements: Vec<_> = files.iter().map(Placement::of).collect();
        with_resolved_paths(server, files.iter().map(bound), &placements)
    };
    live.with_files_for_review(describe).await
}

/// What is now at each path, such as the two ends of a move.
async fn files_at(live: &Arc<LiveSandbox>, paths: &[&WorkspacePath]) -> Result<Vec<FileInfo>> {
    let paths: Vec<_> = paths.iter().map(ToString::to_string).collect();
    let describe = move |server: &Files| {
        let placements: Vec<_> = paths.iter().map(|path| Placement::at(path)).collect();
        let under_its_path = |(path, stat): (&String, Option<Stat>)| FileInfo {
            path: path.clone(),
            ..stat.map(|stat| stat.info).unwrap_or_default()
        };
        with_resolved_paths(server, paths.iter().zip(server.stat(&paths)?).map(under_its_path), &placements)
    };
    live.with_files_for_review(describe).await
}

/// Has each file say where its path really leads.
fn with_resolved_paths(
    server: &Files,
    files: impl Iterator<Item = FileInfo>,
    placements: &[Placement],
) -> Result<Vec<FileInfo>> {
    let resolved = |(file, place): (FileInfo, Result<String>)| match place {
        Ok(place) => file.resolved_to(place),
        Err(_) => file,
    };
    Ok(files.zip(server.locate(placements)?).map(resolved).collect())
}

/// Refuses an upload that has two contents for one path. An approver reads files by path and so sees only the last, but
/// an upload that stops half-way could leave either in place.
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

/// Marks a file that the call itself brings as bound by the review.
fn bound(file: &FileInfo) -> FileInfo {
    let flag = file.has(FileMark::Credential).then_some(FileMark::Credential);
    FileInfo { marks: [FileMark::Binding].into_iter().chain(flag).collect(), resolved_path: None, ..file.clone() }
}

/// The processes that the session's commands have running.
async fn background(session: &Session) -> Result<Vec<ProcessInfo>> {
    let commands = session.processes();
    if commands.is_empty() {
        return Ok(Vec::new());
    }
    let list = move || commands.iter().flat_map(Processes::list).take(Processes::MAX_LISTED).collect();
    session.account.run(Work::Short, list).await
}
