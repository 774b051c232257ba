//! The tools for files and artifacts.

use anyhow::{Context, Result};
use base64::prelude::*;
use rmcp::model::{CallToolResult, ContentBlock};

use super::{
    Turn,
    arguments::{self, ListFiles, MoveFile, PublishFiles, ReadFile, RemoveFile, WriteFile},
    report::{PAGE, Report},
    window::BUDGET,
};
use crate::{
    client::{Failure, new_request_id},
    model::{raster_type, whole_length},
    proto::*,
};

const MAX_IMAGE_BYTES: u64 = 4 << 20;
const PART_BYTES: usize = 1 << 20;

impl Turn<'_> {
    pub async fn write_file(
        &self,
        WriteFile { path, content, base64, executable }: WriteFile,
    ) -> Result<CallToolResult> {
        let data = if base64 { BASE64_STANDARD.decode(content).map_err(Failure::invalid)? } else { content.into() };
        let part = |part| StageFilesRequest { parts: vec![part], ..Default::default() };
        let first = FilePart { path, mode: executable.then_some(0o755), ..Default::default() };
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        let mut messages = vec![StageFilesRequest { session, request_id, ..part(first) }];
        messages.extend(
            data.chunks(PART_BYTES).map(|it| part(FilePart { data: it.to_vec().into(), ..Default::default() })),
        );
        messages.push(StageFilesRequest { complete: true, ..Default::default() });
        self.settle(self.server.client.sandbox().stage_files(futures::stream::iter(messages)).await?.into_inner().call)
            .await
    }

    pub async fn read_file(&self, ReadFile { path, offset }: ReadFile) -> Result<CallToolResult> {
        let length = Some(if raster_type(&path).is_some() && offset == 0 { MAX_IMAGE_BYTES } else { BUDGET as u64 });
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        self.read(ReadFileRequest { session, request_id, path, offset, length, recursive: false }).await
    }

    pub async fn list_files(&self, ListFiles { path, recursive, page_token }: ListFiles) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request_id = new_request_id();
        self.list(ListFilesRequest { session, request_id, path, recursive, page_size: PAGE as u32, page_token }).await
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
        let ToolCall { function, request_id, path, mut arguments, .. } = call;
        let page_size = PAGE as u32;
        let page_token = arguments.remove("page_token").unwrap_or_default();
        let number = |name| arguments.get(name).and_then(|text| text.parse().ok());
        match function.as_str() {
            "read_file" => {
                let offset = number("offset").unwrap_or(0);
                let length = number("length");
                self.read(ReadFileRequest { session, request_id, path, offset, length, recursive: false }).await
            }
            "list_files" => {
                let recursive = arguments.get("recursive").is_some_and(|it| it == "true");
                self.list(ListFilesRequest { session, request_id, path, recursive, page_size, page_token }).await
            }
            _ => self.artifacts(ListArtifactsRequest { session, request_id, page_size, page_token }).await,
        }
    }

    async fn read(&self, request: ReadFileRequest) -> Result<CallToolResult> {
        let mut messages = self.server.client.sandbox().read_file(request.clone()).await?.into_inner();
        let call = messages.message().await?.and_then(|first| first.call).context("the daemon's answer has no call")?;
        let (CallState::Finished, Some(file)) = (call.state(), call.files.first()) else {
            return self.settle(Some(call)).await;
        };
        let mut data = Vec::new();
        while let Some(message) = messages.message().await?.filter(|_| (data.len() as u64) < MAX_IMAGE_BYTES) {
            data.extend(message.data);
        }
        let report = Report { files: Some(vec![file.into()]), ..Report::of(&call) };
        Ok(page_of_file(report, &file.path, request.offset, data, file.size))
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
            return result;
        }
        _ if !is_text => report.advise("It is not text, or is an image that is too large. Convert it with a command."),
        _ => {
            data.truncate(BUDGET);
            if offset.saturating_add(data.len() as u64) < size {
                data.truncate(whole_length(&data));
                report.next_offset = Some(offset + data.len() as u64);
                report.advise("For more, read it again with next_offset as the offset.");
            }
            report.content = Some(String::from_utf8_lossy(&data).into());
        }
    }
    report.into()
}
