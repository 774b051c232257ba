//! The tools for files and artifacts.

use anyhow::{Context, Result};
use base64::prelude::*;
use rmcp::model::{CallToolResult, ContentBlock};

use super::{
    Turn,
    arguments::{self, ListFiles, MoveFile, PublishFiles, ReadFile, RemoveFile, SearchFiles, WriteFile},
    report::{PAGE, Report, keep_images_visible},
    window::BUDGET,
};
use crate::{
    client::{Failure, new_request_id},
    model::{raster_type, whole_length},
    proto::*,
    resources::Permit,
};

const MAX_IMAGE_BYTES: u64 = 4 << 20;
/// One byte more than a page, which tells whether another follows.
const PAGE_AND_MORE: u64 = BUDGET as u64 + 1;
const PART_BYTES: usize = 1 << 20;

/// The answer to a read.
pub(super) struct Received {
    pub call: ToolCall,
    pub data: Vec<u8>,
    _room: Option<Permit>,
}

impl Turn<'_> {
    pub async fn write_file(
        &self,
        WriteFile { path, content, base64, executable }: WriteFile,
    ) -> Result<CallToolResult> {
        let data = if base64 { BASE64_STANDARD.decode(content).map_err(Failure::invalid)? } else { content.into() };
        self.write(FilePart { path, mode: executable.then_some(0o755), ..Default::default() }, &data).await
    }

    /// Stages one file as an editor would save it: through a link, if its path is one.
    pub(super) async fn write(&self, first: FilePart, data: &[u8]) -> Result<CallToolResult> {
        let part = |part| StageFilesRequest { parts: vec![part], ..Default::default() };
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let mut messages = vec![StageFilesRequest { session, request_id, follow_links: true, ..part(first) }];
        messages.extend(
            data.chunks(PART_BYTES).map(|it| part(FilePart { data: it.to_vec().into(), ..Default::default() })),
        );
        messages.push(StageFilesRequest { complete: true, ..Default::default() });
        self.settle(self.server.client.sandbox().stage_files(futures::stream::iter(messages)).await?.into_inner().call)
            .await
    }

    pub async fn read_file(&self, ReadFile { path, start_line, end_line, offset }: ReadFile) -> Result<CallToolResult> {
        let length = Some(if raster_type(&path).is_some() && offset == 0 { MAX_IMAGE_BYTES } else { PAGE_AND_MORE });
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        self.read(ReadFileRequest {
            session,
            request_id,
            path,
            offset,
            length,
            start_line,
            end_line,
            ..Default::default()
        })
        .await
    }

    pub async fn search_files(
        &self,
        SearchFiles { pattern, glob, path, offset }: SearchFiles,
    ) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let search = Some(Search { pattern, glob });
        self.read(ReadFileRequest {
            session,
            request_id,
            path,
            offset,
            length: Some(PAGE_AND_MORE),
            search,
            ..Default::default()
        })
        .await
    }

    pub async fn list_files(&self, ListFiles { path, recursive, page_token }: ListFiles) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let page_size = PAGE as u32;
        self.list(ListFilesRequest {
            session,
            request_id,
            path,
            recursive,
            page_size,
            page_token,
            skip_tool_folders: recursive,
            depth: None,
        })
        .await
    }

    pub async fn move_file(&self, MoveFile { path, destination, overwrite }: MoveFile) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let request = MoveFileRequest { session, request_id, path, destination, overwrite };
        self.settle(self.server.client.sandbox().move_file(request).await?.into_inner().call).await
    }

    pub async fn remove_file(&self, RemoveFile { path, recursive }: RemoveFile) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let request = RemoveFileRequest { session, request_id, path, recursive };
        self.settle(self.server.client.sandbox().remove_file(request).await?.into_inner().call).await
    }

    pub async fn publish_files(&self, PublishFiles { paths }: PublishFiles) -> Result<CallToolResult> {
        let request =
            PublishFilesRequest { session: self.server.workspace().await?, request_id: new_request_id(), paths };
        self.settle(self.server.client.sandbox().publish_files(request).await?.into_inner().call).await
    }

    pub async fn list_artifacts(
        &self,
        arguments::Listing { page_token }: arguments::Listing,
    ) -> Result<CallToolResult> {
        let session = Some(self.server.open().await?);
        let request_id = new_request_id();
        self.artifacts(ListArtifactsRequest { session, request_id, page_size: PAGE as u32, page_token }).await
    }

    /// Gets the result of a finished read or listing, by repeating the request in its record under the same id.
    pub async fn fetch_again(&self, session: Option<SessionRef>, call: ToolCall) -> Result<CallToolResult> {
        // The record has a masked pattern, which would not repeat the request.
        if !call.credentials.is_empty() {
            let mut report = Report::of(&call);
            report.advise("Send the search again for its results.");
            return Ok(report.into());
        }
        let ToolCall { function, request_id, path, mut arguments, .. } = call;
        let page_size = PAGE as u32;
        let page_token = arguments.remove("page_token").unwrap_or_default();
        let number = |name| arguments.get(name).and_then(|text| text.parse().ok());
        let text = |name| arguments.get(name).cloned();
        let flag = |name| arguments.get(name).is_some_and(|it| it == "true");
        match function.as_str() {
            "read_file" => {
                let [offset, start_line, end_line] =
                    ["offset", "start_line", "end_line"].map(|name| number(name).unwrap_or(0));
                let length = number("length");
                let recursive = flag("recursive");
                let search = text("pattern").zip(text("glob")).map(|(pattern, glob)| Search { pattern, glob });
                self.read(ReadFileRequest {
                    session,
                    request_id,
                    path,
                    offset,
                    length,
                    recursive,
                    start_line,
                    end_line,
                    search,
                })
                .await
            }
            "list_files" => {
                let recursive = flag("recursive");
                let skip_tool_folders = flag("skip_tool_folders");
                self.list(ListFilesRequest {
                    session,
                    request_id,
                    path,
                    recursive,
                    page_size,
                    page_token,
                    skip_tool_folders,
                    depth: None,
                })
                .await
            }
            _ => self.artifacts(ListArtifactsRequest { session, request_id, page_size, page_token }).await,
        }
    }

    async fn read(&self, request: ReadFileRequest) -> Result<CallToolResult> {
        let Received { call, data, _room } = self.receive(request.clone(), MAX_IMAGE_BYTES).await?;
        let (CallState::Finished, Some(file)) = (call.state(), call.files.first()) else {
            return self.settle(Some(call)).await;
        };
        let is_search = request.search.is_some();
        let report = Report { files: (!is_search).then(|| vec![file.into()]), ..Report::of(&call) };
        let is_whole_file = !is_search && request.start_line == 0 && request.end_line == 0;
        let size = if is_whole_file { file.size } else { request.offset.saturating_add(data.len() as u64) };
        Ok(page_of_file(report, &file.path, request.offset, data, size))
    }

    /// The call of a read, and about `limit` bytes of its data at most. A call that is pending has none.
    pub(super) async fn receive(&self, request: ReadFileRequest, limit: u64) -> Result<Received> {
        let most = request.length.unwrap_or(limit).min(limit);
        let mut messages = self.server.client.sandbox().read_file(request).await?.into_inner();
        let call = messages.message().await?.and_then(|first| first.call).context("the daemon's answer has no call")?;
        let _room = self.server.room_for(call.files.first().map_or(0, |file| file.size.min(most)) as usize).await?;
        let mut data = Vec::new();
        while let Some(message) =
            messages.message().await?.filter(|it| it.parts.is_empty() && (data.len() as u64) < limit)
        {
            data.extend(message.data);
        }
        Ok(Received { call, data, _room })
    }

    async fn list(&self, request: ListFilesRequest) -> Result<CallToolResult> {
        let page = self.server.client.sandbox().list_files(request).await?.into_inner();
        self.listed(page.call, page.files.iter().map(Into::into).collect(), page.next_page_token).await
    }

    async fn artifacts(&self, request: ListArtifactsRequest) -> Result<CallToolResult> {
        let page = self.server.client.sandbox().list_artifacts(request).await?.into_inner();
        self.listed(page.call, page.artifacts.iter().map(Into::into).collect(), page.next_page_token).await
    }

    async fn listed(
        &self,
        call: Option<ToolCall>,
        files: Vec<super::report::File>,
        token: String,
    ) -> Result<CallToolResult> {
        match call.as_ref().filter(|call| call.state() == CallState::Finished) {
            Some(call) => Ok(Report { files: Some(files), ..Report::of(call) }.paged(token).into()),
            None => self.settle(call).await,
        }
    }
}

/// Adds one page of a file to a report. `data` starts at `offset`, in a file of `size` bytes.
pub fn page_of_file(mut report: Report, path: &str, offset: u64, mut data: Vec<u8>, size: u64) -> CallToolResult {
    let is_text = !data.contains(&0);
    match raster_type(path) {
        Some(kind) if !is_text && data.len() as u64 == size => {
            let mut result = CallToolResult::from(report);
            result.content.insert(0, ContentBlock::image(BASE64_STANDARD.encode(data), kind));
            return keep_images_visible(result);
        }
        _ if !is_text => report.advise("It is not text, or is an image that is too large. Convert it with a command."),
        _ => {
            data.truncate(BUDGET);
            if offset.saturating_add(data.len() as u64) < size {
                data.truncate(whole_length(&data));
                report.next_offset = Some(offset + data.len() as u64);
                report.advise("For more, ask again with next_offset as the offset.");
            }
            report.content = Some(String::from_utf8_lossy(&data).into());
        }
    }
    report.into()
}
