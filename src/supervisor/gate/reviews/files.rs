//! What an approver can read of a review's files: their list, a page at a time, and their bytes.

use std::{fs::File, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};

use super::Reviews;
use crate::{
    model::*,
    policy::masking::{Masker, OwnNames, mask},
    sandbox::OpenFile,
    supervisor::{
        access::{
            Authorized,
            rights::{GetToolCall, ReadReviewFile},
        },
        gate::{
            function::{Binds, function_of},
            inputs,
            reader::{Content, Piece, WorkspaceReader, stream_file},
        },
        sessions::workspace::{LockedWorkspace, Workspace},
    },
};

const MAX_DOCUMENT: Size = Size(32 << 20);

/// The bytes of one file of a review.
struct Source {
    content: Content,
    /// The digest that the review showed, if it showed one.
    digest: Option<Digest>,
    may_hold_credential: bool,
}

impl Reviews {
    /// Up to `count` of a call's files, from the one at `first` on.
    pub async fn page_of_files(
        &self,
        _: &Authorized<GetToolCall>,
        call: &ToolCall,
        first: usize,
        count: usize,
    ) -> Result<Vec<FileInfo>> {
        let mut files: Vec<_> = call.files.iter().skip(first).take(count).cloned().collect();
        let next = first.saturating_add(files.len());
        if let Some(reviewed) = call.reviewed_workspace().filter(|_| files.len() < count && next < call.file_count) {
            let id = WorkspaceId::of_call(call);
            let skip = next - reviewed.named_count;
            files.extend(self.shared.store.reviewed_files(&id, reviewed, skip, count - files.len()).await?);
        }
        Ok(files)
    }

    /// The file that a review has at this path, on whichever page.
    pub async fn file(
        &self,
        _: &Authorized<ReadReviewFile>,
        call: &ToolCall,
        path: &WorkspacePath,
    ) -> Result<FileInfo> {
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
    /// any part that could be a name or a command. With `seen`, it is only of the review that has that digest.
    pub async fn read_file(
        &self,
        caller: &Authorized<ReadReviewFile>,
        id: &Id,
        path: Option<WorkspacePath>,
        seen: Option<Digest>,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let call = self.under_review(caller, id, seen).await?;
        let source = self.source_of(caller, &call, path.as_ref()).await?;
        let own_names = if source.may_hold_credential { self.own_names(&call).await? } else { OwnNames::default() };
        let mut masker = Masker::for_review(own_names);
        Ok(source.checked().map(move |data| match data? {
            Some(data) => Ok(masker.update(&data).into()),
            None => Ok(masker.finish().into()),
        }))
    }

    /// A PDF or a workbook of the review with the digest `seen`. It is converted unmasked, since masks could damage it
    /// and so hide a part. The text that comes out is masked.
    pub async fn read_document(
        &self,
        caller: &Authorized<ReadReviewFile>,
        id: &Id,
        path: WorkspacePath,
        seen: Option<Digest>,
    ) -> Result<Document> {
        let kind = DocumentKind::of(&path).ok_or_else(|| Error::invalid("it is neither a PDF nor a workbook"))?;
        let call = self.under_review(caller, id, seen).await?;
        let source = self.source_of(caller, &call, Some(&path)).await?;
        let read = async move {
            let (mut content, mut bytes) = (source.checked(), Vec::new());
            while let Some(Some(data)) = content.try_next().await? {
                if (bytes.len() + data.len()) as u64 > MAX_DOCUMENT.0 {
                    return Err(Error::invalid(format_args!("it is over {MAX_DOCUMENT}")));
                }
                bytes.extend(data);
            }
            Ok(bytes)
        };
        let sessions = self.sessions.clone();
        let convert = async move { sessions.convert(&call.key.org, kind, read).await };
        let mut document = self.shared.tasks.detach(convert).await?;
        let sheets = document.sheets.iter_mut().flat_map(|it| it.rows.iter_mut().flatten().chain([&mut it.name]));
        sheets.chain(&mut document.remarks).for_each(|text| *text = mask(text).into_owned());
        Ok(document)
    }

    /// The call, if it is under review, and under the one with the digest `seen` if that is given.
    pub async fn under_review(
        &self,
        caller: &Authorized<ReadReviewFile>,
        id: &Id,
        seen: Option<Digest>,
    ) -> Result<Arc<ToolCall>> {
        let call = self.calls.with_fresh_review(caller, id).await?;
        match call.review.as_ref().filter(|_| !call.is_finished()) {
            None => Err(Reason::AlreadyDecided.because("only a call that is under review has files to read")),
            Some(review) if seen.is_some_and(|seen| seen != review.digest) => {
                Err(Reason::ReviewChanged.because("the review has changed since its page was loaded"))
            }
            Some(_) => Ok(call),
        }
    }

    async fn source_of(
        &self,
        caller: &Authorized<ReadReviewFile>,
        call: &ToolCall,
        path: Option<&WorkspacePath>,
    ) -> Result<Source> {
        let Some(path) = path else { return self.stdin_of(call) };
        let file = self.file(caller, call, path).await?;
        match function_of(&call.request).binds() {
            Binds::Upload | Binds::FrozenCopies => self.copy_of(call, file),
            Binds::Nothing | Binds::Workspace(_) | Binds::Paths(_) => self.in_workspace(call, file).await,
        }
    }

    fn stdin_of(&self, call: &ToolCall) -> Result<Source> {
        let Some(&Stdin::Bytes { size, sha256 }) = call.request.command().map(|command| &command.stdin) else {
            return Err(Reason::FileNotFound.because("the call has no stdin; name one of its files"));
        };
        let content = self.stream_input(call, 0..size)?;
        Ok(Source { content, digest: Some(sha256), may_hold_credential: !call.credentials.is_empty() })
    }

    /// One of the files that a call has brought, or frozen.
    fn copy_of(&self, call: &ToolCall, file: FileInfo) -> Result<Source> {
        let at = call.files.iter().rposition(|it| it.path == file.path).unwrap_or_default();
        let start = call.files[..at].iter().map(|file| file.size).sum();
        let content = self.stream_input(call, start..start + file.size)?;
        Ok(Source { content, digest: file.sha256, may_hold_credential: file.has(FileMark::Credential) })
    }

    async fn in_workspace(&self, call: &ToolCall, shown: FileInfo) -> Result<Source> {
        let session = self.sessions.find(&call.key).await?;
        let sessions = self.sessions.clone();
        let live = self.shared.tasks.detach(async move { sessions.resume(&session).await }).await?;
        let path = shown.path.clone();
        let OpenFile { file, stat } = live.with_files_for_review(move |files| files.open(&path)).await?;
        if shown.sha256.is_none() {
            live.limits.check_file_size(&stat.info)?;
        }
        Ok(Source {
            content: WorkspaceReader::new(live).stream(file, 0..stat.info.size),
            digest: shown.sha256,
            may_hold_credential: shown.has(FileMark::Credential) || shown.sha256.is_none(),
        })
    }

    fn stream_input(&self, call: &ToolCall, range: Range<u64>) -> Result<Content> {
        let file =
            File::open(inputs::content_of(&self.shared.dir, call).unwrap_or_default()).map_err(Error::provider)?;
        Ok(stream_file(&self.shared, self.calls.account_of(call), file, range))
    }

    /// The names that the agent has given to files, in the workspace and in the call.
    async fn own_names(&self, call: &ToolCall) -> Result<OwnNames> {
        let mut names = OwnNames::default();
        names.extend(call.files.iter().map(|file| &file.path));
        // Published files never run here, so the workspace's file names need not stay unmasked in them.
        if matches!(function_of(&call.request).binds(), Binds::FrozenCopies) {
            return Ok(names);
        }
        let add_staged = move |workspace: &Workspace| {
            names.extend(workspace.files().keys());
            names
        };
        self.read_workspace(call, add_staged).await
    }

    async fn read_workspace<T: Send + 'static>(
        &self,
        call: &ToolCall,
        read: impl FnOnce(&Workspace) -> T + Send + 'static,
    ) -> Result<T> {
        let session = self.sessions.find(&call.key).await?;
        let sessions = self.sessions.clone();
        let shared = self.shared.clone();
        let work = async move {
            let live = sessions.resume(&session).await?;
            LockedWorkspace::acquire(&shared, &session).await.with(&live, |workspace, _| Ok(read(workspace))).await
        };
        self.shared.tasks.detach(work).await
    }
}

impl Source {
    /// Its data, and then `None` if that was what the review showed.
    fn checked(self) -> impl Stream<Item = Result<Option<Bytes>>> {
        self.content.map(move |piece| match piece? {
            Piece::Data(data) => Ok(Some(data)),
            Piece::End(digest) if self.digest.is_none_or(|shown| shown == digest) => Ok(None),
            Piece::End(_) => Err(changed()),
        })
    }
}

fn changed() -> Error {
    Reason::ReviewChanged.because("the file has changed since the review")
}
