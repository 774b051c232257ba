//! What an approver can read of a review's files: their list, a page at a time, and their bytes.

use std::{fs::File, sync::Arc};

use bytes::Bytes;
use futures::{Stream, StreamExt};

use super::{Caller, Piece, Supervisor, session::Live, workspace::Workspace};
use crate::{
    model::*,
    policy::masking::{Masker, OwnNames},
    sandbox::OpenFile,
};

impl Supervisor {
    /// Up to `count` of a call's files, from the one at `first` on.
    pub async fn files_of(&self, call: &ToolCall, first: usize, count: usize) -> Result<Vec<FileInfo>> {
        let mut files: Vec<_> = call.files.iter().skip(first).take(count).cloned().collect();
        let next = first.saturating_add(files.len());
        if let Some(reviewed) = call.reviewed_workspace().filter(|_| files.len() < count && next < call.file_count) {
            let (id, skip) = (WorkspaceId::of_call(call), next - reviewed.named_count);
            files.extend(self.store.reviewed_files(&id, reviewed, skip, count - files.len()).await?);
        }
        Ok(files)
    }

    /// The file that a review has at this path, on whichever page.
    pub async fn review_file(self: &Arc<Self>, call: &ToolCall, path: &WorkspacePath) -> Result<FileInfo> {
        let at_hand = call.files.iter().rfind(|file| file.path == **path && !file.has(FileMark::Removed));
        let not_found = || Reason::FileNotFound.because("that is not one of the review's files");
        let (None, Some(reviewed)) = (at_hand, call.reviewed_workspace()) else {
            return at_hand.cloned().ok_or_else(not_found);
        };
        let path = path.clone();
        let find = move |workspace: &Workspace| workspace.files().get(&*path).map(|staged| staged.entry.clone());
        match self.read_workspace(call, find).await? {
            Some(entry) if entry.number <= reviewed.position => Ok(reviewed.show(&entry)),
            Some(_) => Err(changed()),
            None => Err(not_found()),
        }
    }

    /// A file that an unfinished call's review shows, or without a path its stdin. Credentials are masked, except for
    /// any part that could be a name or a command.
    pub async fn read_review_file(
        self: &Arc<Self>,
        caller: &Caller,
        id: &Id,
        path: Option<WorkspacePath>,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let call = self.get_call(caller, id).await?;
        if call.review.is_none() || call.is_finished() {
            return Err(Reason::AlreadyDecided.because("only a call that is under review has files to read"));
        }
        let input =
            || File::open(self.inputs_of(&call).into_iter().next().unwrap_or_default()).map_err(Error::provider);
        let (expected, is_flagged, pieces) = match (&call.request, &path) {
            (Request::RunCommand(Command { stdin: Stdin::Bytes { size, sha256 }, .. }), None) => {
                (Some(*sha256), !call.credentials.is_empty(), self.stream(None, input()?, 0..*size))
            }
            (_, None) => return Err(Reason::FileNotFound.because("the call has no stdin; name one of its files")),
            (Request::StageFiles | Request::PublishFiles(_), Some(path)) => {
                let file = self.review_file(&call, path).await?;
                let at = call.files.iter().rposition(|it| it.path == file.path).unwrap_or_default();
                let start = call.files[..at].iter().map(|file| file.size).sum();
                (file.sha256, file.has(FileMark::Credential), self.stream(None, input()?, start..start + file.size))
            }
            (_, Some(path)) => {
                let shown = self.review_file(&call, path).await?;
                let (live, path) = (self.live_for(&call).await?, path.clone());
                let OpenFile { file, stat } = live.with_files_for_review(move |files| files.open(&path)).await?;
                if shown.sha256.is_none() {
                    live.limits.check_file_size(&stat.info)?;
                }
                let is_flagged = shown.has(FileMark::Credential) || shown.sha256.is_none();
                (shown.sha256, is_flagged, self.stream(Some(live), file, 0..stat.info.size))
            }
        };
        let mut masker =
            Masker::for_review(if is_flagged { self.own_names(&call).await? } else { OwnNames::default() });
        Ok(pieces.map(move |piece| match piece? {
            Piece::Data(data) => Ok(masker.update(&data).into()),
            Piece::End(digest) if expected.is_none_or(|expected| expected == digest) => Ok(masker.finish().into()),
            Piece::End(_) => Err(changed()),
        }))
    }

    /// The names that the agent has given to files, in the workspace and in the call.
    async fn own_names(self: &Arc<Self>, call: &ToolCall) -> Result<OwnNames> {
        let mut names = OwnNames::default();
        names.extend(call.files.iter().map(|file| &file.path));
        // What is published does not run here.
        if matches!(call.request, Request::PublishFiles(_)) {
            return Ok(names);
        }
        let add_staged = move |workspace: &Workspace| {
            names.extend(workspace.files().keys());
            names
        };
        self.read_workspace(call, add_staged).await
    }

    async fn live_for(self: &Arc<Self>, call: &ToolCall) -> Result<Arc<Live>> {
        let session = self.session(&call.key).await?;
        self.detached(async move |this| this.resume(&session).await).await
    }

    async fn read_workspace<T: Send + 'static>(
        self: &Arc<Self>,
        call: &ToolCall,
        read: impl FnOnce(&Workspace) -> T + Send + 'static,
    ) -> Result<T> {
        let session = self.session(&call.key).await?;
        self.detached(async move |this| {
            let live = this.resume(&session).await?;
            let mut lock = session.workspace.clone().lock_owned().await;
            this.with_workspace(&session, &live, &mut lock, |workspace, _| Ok(read(workspace))).await
        })
        .await
    }
}

fn changed() -> Error {
    Reason::ReviewChanged.because("the file has changed since the review")
}
