//! Keeps a workspace's record true through every write, even one that fails half-way or is cut off by a crash.
//!
//! A write first has the sandbox resolve its paths. It is then stored as unsettled, acts, and stores its result. If the
//! result is in doubt, the workspace is inspected at every path that the write could have touched.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use tokio::sync::OwnedMutexGuard;

use super::{format_1, inheritance, record::Workspace, survey::Inspector};
use crate::{
    model::*,
    resources::Work,
    sandbox::{Files, Stat},
    supervisor::{
        sessions::{LiveSandbox, Session},
        shared::Shared,
    },
};

/// A session's workspace, in which no other write or command starts while this lives.
pub struct LockedWorkspace {
    shared: Arc<Shared>,
    session: Arc<Session>,
    /// Empty until the workspace has been read from the store.
    lock: OwnedMutexGuard<Option<Workspace>>,
}

impl LockedWorkspace {
    pub async fn acquire(shared: &Arc<Shared>, session: &Arc<Session>) -> Self {
        Self { lock: session.workspace.clone().lock_owned().await, shared: shared.clone(), session: session.clone() }
    }

    /// The workspace, if it is in memory.
    pub fn loaded(&self) -> Option<&Workspace> {
        self.lock.as_ref()
    }

    pub async fn revision(&mut self, live: &Arc<LiveSandbox>) -> Result<Digest> {
        match self.loaded().filter(|it| *it.id() == WorkspaceId::of_session(&self.session.record())) {
            Some(workspace) => Ok(workspace.head().revision),
            None => self.with(live, |workspace, _| Ok(workspace.head().revision)).await,
        }
    }

    /// Notes that an approver has seen all that is there now, so that the next review leads with what comes later.
    pub fn mark_approved(&mut self) {
        if let Some(position) = self.lock.as_mut().map(Workspace::approve) {
            self.session.edit(|record| record.approved_position = position);
        }
    }

    /// Runs `work` on the workspace, off the runtime's threads, and stores what it has changed.
    pub async fn with<T: Send + 'static>(
        &mut self,
        live: &Arc<LiveSandbox>,
        work: impl FnOnce(&mut Workspace, &LiveSandbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let workspace = match self.lock.take().filter(|it| *it.id() == WorkspaceId::of_session(&self.session.record()))
        {
            Some(workspace) => workspace,
            None => self.load(live).await?,
        };
        // If the store fails, the workspace is dropped, and its next use reads what is stored.
        let (workspace, outcome) = self.change(workspace, live, work).await?;
        *self.lock = Some(workspace);
        outcome
    }

    /// Performs a write. `plan` resolves its paths, and `act` makes the change and records it. An error of `act` that
    /// has `started`, or is the host's, leaves the result in doubt.
    pub async fn write<P: Send + 'static, T: Send + 'static>(
        &mut self,
        call: &Id,
        live: &Arc<LiveSandbox>,
        plan: impl FnOnce(&Workspace, &Files) -> Result<(WritePaths, P)> + Send + 'static,
        act: impl FnOnce(&mut Workspace, &Files, P, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let temporary_name = format!("{STAGING_PREFIX}{call}");
        let name = temporary_name.clone();
        let begin = move |workspace: &mut Workspace, live: &LiveSandbox| {
            if workspace.files().is_empty() {
                workspace.surveyed_during = live.sandbox.stillness();
            }
            let server = live.sandbox.files()?;
            let (paths, planned) = plan(workspace, &server)?;
            workspace.begin(Write { temporary_name: name, paths });
            Ok((server, planned))
        };
        let (server, planned) = self.with(live, begin).await?;
        // The next draft of each review waits for the lock, and so sees the result.
        self.session.outdate_reviews();

        let finish = move |workspace: &mut Workspace, _: &LiveSandbox| {
            let outcome = act(workspace, &server, planned, &temporary_name);
            if !outcome.as_ref().is_err_and(|error| error.started || error.recoverable()) {
                workspace.settle();
            }
            Ok(outcome)
        };
        let outcome = self.with(live, finish).await.map_err(Error::after_start)?;
        self.lock.take_if(|workspace| workspace.head().unsettled.is_some());
        outcome
    }

    async fn load(&self, live: &Arc<LiveSandbox>) -> Result<Workspace> {
        let record = self.session.record();
        let id = WorkspaceId::of_session(&record);
        let Some(head) = self.shared.store.workspace_head(&id).await? else {
            let empty = Workspace::new(id.clone(), WorkspaceHead::new(&id), Vec::new(), 0);
            let staged = self.shared.store.staged_files_of_format_1(&record.id).await?;
            if staged.is_empty() {
                return self.inherit(empty, live).await;
            }
            let adopt = move |it: &mut _, live: &_| format_1::adopt(it, live, staged, record.last_command_at);
            let (workspace, approved_position) = self.change(empty, live, adopt).await?;
            let approved_position = approved_position?;
            self.session.edit(|record| record.approved_position = approved_position);
            return Ok(workspace);
        };
        let entries = self.shared.store.current_entries(&id, record.approved_position).await?;
        let workspace = Workspace::new(id, head, entries, record.approved_position);
        let (workspace, settled) = self.change(workspace, live, settle_by_inspection).await?;
        settled.map(|()| workspace)
    }

    /// A workspace that a restore or a fork has made starts with the staged files of its copy.
    async fn inherit(&self, empty: Workspace, live: &Arc<LiveSandbox>) -> Result<Workspace> {
        let arrival = self.shared.dir.arrival(empty.id());
        if !arrival.exists() {
            return Ok(empty);
        }
        let folder = arrival.clone();
        let (workspace, taken) = self.change(empty, live, move |it, _| inheritance::take_over(it, &folder)).await?;
        taken?;
        let account = self.session.account.clone();
        self.session.account.run(Work::Short, move || account.remove(&arrival)).await??;
        Ok(workspace)
    }

    /// Runs `work` and stores its changes. The outer error is the store's, and the inner one that of `work`.
    async fn change<T: Send + 'static>(
        &self,
        mut workspace: Workspace,
        live: &Arc<LiveSandbox>,
        work: impl FnOnce(&mut Workspace, &LiveSandbox) -> Result<T> + Send + 'static,
    ) -> Result<(Workspace, Result<T>)> {
        let live = live.clone();
        let before = (workspace.head().revision, workspace.head().position);
        let turn = live.turn_for_files().await?;
        let work = move || {
            let outcome = work(&mut workspace, &live);
            (workspace, outcome)
        };
        let (mut workspace, outcome) = turn.run(work).await?;
        if (workspace.head().revision, workspace.head().position) != before {
            let changes = workspace.take_unsaved();
            self.session.account.add_record(size_in_records(changes.added.iter().map(|entry| &entry.file)));
            self.shared.store.save_workspace(workspace.id(), workspace.head(), &changes).await?;
        }
        Ok((workspace, outcome))
    }
}

/// Records whatever an unsettled write may have left. It errs on the side of showing more.
fn settle_by_inspection(workspace: &mut Workspace, live: &LiveSandbox) -> Result<()> {
    let Some(write) = workspace.head().unsettled.clone() else { return Ok(()) };
    let paths: Vec<_> = paths_in_reach(workspace, &write).into_iter().collect();
    for info in Inspector::new(live)?.describe(&paths)?.into_iter().rev() {
        let FileInfo { path, kind, .. } = &info;
        let known = workspace.files().get(path).map(|staged| &staged.entry.file);
        let is_source =
            matches!(&write.paths, WritePaths::Move { from: top, .. } | WritePaths::Remove(top) if top == path);
        // A folder that is still there may have lost files that were never staged.
        let is_removed = is_source && matches!(kind, FileKind::Missing | FileKind::Directory);
        let is_written = known.map_or(!is_source, |known| known.content() != info.content());
        if is_removed {
            workspace.add_removal(path.clone());
        }
        if *kind == FileKind::Missing {
            workspace.take(path);
        } else if is_written {
            workspace.add_written(Stat { info, stamp: None });
        }
    }
    workspace.settle();
    Ok(())
}

/// Every path at which a write could have put, or from which it could have taken, bytes that came through the API.
fn paths_in_reach(workspace: &Workspace, Write { temporary_name, paths }: &Write) -> BTreeSet<String> {
    let temporary = |path: &str| Path::new(path).with_file_name(temporary_name).to_string_lossy().into_owned();
    let (source, tops) = match paths {
        WritePaths::Stage(paths) => return paths.iter().flat_map(|path| [path.clone(), temporary(path)]).collect(),
        WritePaths::Move { from, to } => (from, vec![from.clone(), to.clone(), temporary(to)]),
        WritePaths::Remove(path) => (path, vec![path.clone()]),
    };
    let endings: Vec<_> = workspace.beneath(source).map(|(path, _)| &path[source.len()..]).chain([""]).collect();
    tops.iter().flat_map(|top| endings.iter().map(move |ending| format!("{top}{ending}"))).collect()
}
