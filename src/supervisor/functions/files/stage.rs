//! The function `stage_files`: puts a received upload into the workspace.

use std::{collections::BTreeMap, fs::File, io::Read, sync::Arc, time::Duration};

use futures::Stream;

use super::upload::{self, Part};
use crate::{
    model::*,
    policy::guard::{self, Field},
    resources::in_blocks,
    sandbox::{Files, Placement, Stat},
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
        sessions::workspace::Workspace,
    },
};

/// The files of an upload under their resolved paths, up to the first whose path leads nowhere.
struct Located {
    files: Vec<FileInfo>,
    failure: Option<Error>,
}

/// An error in `parts` abandons the upload.
pub async fn stage_files(
    gate: &Arc<Gate>,
    target: Target<rights::StageFiles>,
    parts: impl Stream<Item = Result<Vec<Part>>>,
) -> Result<Arc<ToolCall>> {
    let mut submission = gate.begin(target, StageRequest).await?;
    submission.attachments = upload::receive(&submission, parts).await?;
    submission.note_arrival();
    submission.submit().await?.settled().await
}

impl Function for StageRequest {
    type Right = rights::StageFiles;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Upload
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, call: &ToolCall) -> String {
        match call.file_count {
            1 => "1 file".into(),
            count => format!("{count} files"),
        }
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let asked = call.handle().current().files.clone();
        let spool = File::open(call.shared().dir.input(&call.handle().id)).map_err(Error::provider)?;
        let limits = call.profile()?.limits;
        let is_still = call.reader()?.is_still();

        let plan = {
            let asked = asked.clone();
            let session = call.session().clone();
            move |workspace: &Workspace, server: &Files| {
                asked.iter().try_for_each(|file| check_what_it_replaces(server, file, &limits))?;
                let located = locate(server, &asked)?;
                let paths: Vec<_> = located.files.iter().map(|file| file.path.clone()).collect();
                workspace.check_room_for(paths.iter().filter(|path| !workspace.files().contains_key(*path)).count())?;
                session.spend_in(located.files.iter().map(|file| file.size).sum(), &limits)?;
                Ok((WritePaths::Stage(paths), located))
            }
        };
        let act = move |workspace: &mut Workspace, server: &Files, located: Located, temporary_name: &str| {
            let mut placed = Vec::new();
            let outcome = put_all(server, &located.files, &spool, temporary_name, &mut placed);
            if let Err(error) = outcome.and(located.failure.map_or(Ok(()), Err)) {
                // An error marked `started` makes the daemon inspect the workspace, and record the files it finds.
                let started = error.started || !placed.is_empty();
                return Err(Error { started, ..error }.with("staged_count", placed.len()));
            }
            record(workspace, &placed, is_still);
            Ok(placed)
        };
        let placed = call.write(asked.iter().map(size_on_disk).sum(), plan, act).await?;

        let as_asked = |(Stat { info, .. }, asked): (Stat, &FileInfo)| {
            let place = info.path.clone();
            FileInfo { path: asked.path.clone(), ..info }.resolved_to(place)
        };
        let files = placed.into_iter().zip(Arc::as_ref(&asked)).map(as_asked).collect();
        call.succeed(|record| record.set_files(files)).await
    }
}

/// With its entry in its folder.
fn size_on_disk(file: &FileInfo) -> u64 {
    let is_in_its_inode = file.kind == FileKind::File && file.size == 0;
    512 + if is_in_its_inode { 0 } else { in_blocks(file.size.max(1)) }
}

fn check_what_it_replaces(server: &Files, file: &FileInfo, limits: &Limits) -> Result<()> {
    let Some(expected) = file.replaces else { return Ok(()) };
    let old = server.open(&file.path)?;
    limits.check_file_size(&old.stat.info)?;
    let mut hasher = Hasher::default();
    std::io::copy(&mut old.file.take(old.stat.info.size), &mut hasher).map_err(Error::provider)?;
    let changed = || Reason::FileChanged.because(format_args!("{} has changed since it was read", file.path));
    (hasher.finish() == expected).then_some(()).ok_or_else(changed)
}

fn locate(server: &Files, asked: &[FileInfo]) -> Result<Located> {
    let places = server.locate(&asked.iter().map(Placement::of).collect::<Vec<_>>())?;
    let mut located = Located { files: Vec::with_capacity(asked.len()), failure: None };
    for (file, place) in asked.iter().zip(places) {
        match place.and_then(|place| guard::check_resolved(&file.path, place)) {
            Ok(path) => located.files.push(FileInfo {
                path,
                resolved_path: None,
                follows_link: false,
                replaces: None,
                ..file.clone()
            }),
            Err(error) if located.files.is_empty() => return Err(error.with("staged_count", 0)),
            Err(error) => return Ok(Located { failure: Some(error), ..located }),
        }
    }
    Ok(located)
}

/// Stops at the first file that fails. `placed` has those before it.
fn put_all(
    server: &Files,
    files: &[FileInfo],
    spool: &File,
    temporary_name: &str,
    placed: &mut Vec<Stat>,
) -> Result<()> {
    let is_closed = |file: &FileInfo| file.mode.is_some_and(|mode| mode & 0o700 != 0o700);
    // A directory's own mode may forbid writing into it, and each write changes its time, so both are set last.
    let is_finished_last =
        |file: &FileInfo| file.kind == FileKind::Directory && (is_closed(file) || file.modified.is_some());
    let opened = |file: &FileInfo| match is_finished_last(file) {
        true => FileInfo { mode: file.mode.map(|mode| mode | 0o700), modified: None, ..file.clone() },
        false => file.clone(),
    };
    server.put(&files.iter().map(opened).collect::<Vec<_>>(), spool, temporary_name, placed)?;
    let unfinished: Vec<_> = files.iter().rev().filter(|file| is_finished_last(file)).cloned().collect();
    let mut finished = Vec::new();
    server.put(&unfinished, spool, temporary_name, &mut finished)?;

    let finished: BTreeMap<_, _> = finished.iter().map(|stat| (&stat.info.path, &stat.info)).collect();
    for (file, Stat { info, .. }) in files.iter().zip(placed) {
        let &FileInfo { mode, modified, .. } = finished.get(&file.path).copied().unwrap_or(info);
        *info = FileInfo { mode, modified, ..file.clone() };
        info.marks.retain(|mark| *mark == FileMark::Credential);
    }
    Ok(())
}

/// Records the placed files. Their stamps are kept only if no process could have had them memory-mapped.
fn record(workspace: &mut Workspace, placed: &[Stat], is_still: bool) {
    let last_at_each_path: BTreeMap<_, _> = placed.iter().map(|stat| (&stat.info.path, stat)).collect();
    // A review lists the newest entry first, so adding them in reverse lists them by name.
    for Stat { info, stamp } in last_at_each_path.into_values().rev() {
        workspace.add_written(Stat { info: info.clone(), stamp: stamp.filter(|_| is_still) });
    }
}
