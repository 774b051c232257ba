//! The tools that read and decide calls, and those for grants.

use std::time::Duration;

use anyhow::Result;
use rmcp::model::CallToolResult;
use serde_json::Value;

use super::{
    Turn,
    arguments::{
        ApproveToolCall, CancelToolCall, GetToolCall, ListToolCalls, Listing, ReadReviewFile, RejectToolCall,
        RevokeGrant,
    },
    files::page_of_file,
    report::{PAGE, Report},
    window::BUDGET,
};
use crate::{
    client::{Failure, Giving, json},
    model::{self, Reason},
    proto::*,
};

const CALLS_PER_PAGE: u32 = 25;

impl Turn<'_> {
    pub async fn get_tool_call(&self, asked: GetToolCall) -> Result<CallToolResult> {
        let mut call = self.record(&asked.id, &asked.page_token).await?;
        if self.server.is_agent()
            || call.state() == CallState::Finished && call.result.is_some() && call.command.is_some()
        {
            return self.resume(asked).await;
        }
        let first: usize = asked.page_token.parse().unwrap_or(0);
        call.files.truncate(PAGE);
        let next = Some(first + call.files.len()).filter(|next| *next < call.file_count as usize);
        call.next_file_page_token.clear();
        let review = if let Value::Object(mut fields) = json::of(&call) {
            fields.insert("digest".into(), call.review.as_ref().map(|review| review.digest.clone()).into());
            Some(fields)
        } else {
            None
        };
        Ok(Report { review, next: None, next_page_token: next.map(|it| it.to_string()), ..Report::of(&call) }.into())
    }

    pub async fn list_tool_calls(
        &self,
        ListToolCalls { pending, page_token }: ListToolCalls,
    ) -> Result<CallToolResult> {
        let OpenSessionRequest { mut org, conversation, .. } = self.server.opening.clone();
        if self.server.is_agent() {
            org = self.server.open().await?.org;
        }
        let state = if pending { CallState::Pending } else { CallState::Unspecified }.into();
        let request = ListToolCallsRequest {
            org,
            conversation,
            state,
            page_size: CALLS_PER_PAGE,
            page_token,
            ..Default::default()
        };
        let page = self.server.client.calls().list_tool_calls(request).await?.into_inner();
        let calls = Some(page.calls.into_iter().map(Into::into).collect());
        Ok(Report { calls, ..Report::default() }.paged(page.next_page_token).into())
    }

    pub async fn cancel_tool_call(&self, CancelToolCall { id }: CancelToolCall) -> Result<CallToolResult> {
        self.record(&id, "").await?;
        Ok(done(self.server.client.calls().cancel_tool_call(CancelToolCallRequest { id }).await?.get_ref()))
    }

    pub async fn read_review_file(
        &self,
        ReadReviewFile { id, path, offset }: ReadReviewFile,
    ) -> Result<CallToolResult> {
        let request = ReadReviewFileRequest { id, path };
        let mut messages = self.server.client.calls().read_review_file(request).await?.into_inner();
        let mut data = Vec::new();
        let mut seen = 0;
        // Read to the end of the stream, where the daemon reports if these are not the reviewed bytes.
        while let Some(message) = messages.message().await? {
            let room = BUDGET - data.len();
            data.extend(message.data.iter().skip(offset.saturating_sub(seen) as usize).take(room));
            seen += message.data.len() as u64;
        }
        Ok(page_of_file(Report::default(), "", offset, data, seen))
    }

    pub async fn approve_tool_call(&self, asked: ApproveToolCall) -> Result<CallToolResult> {
        let duration = asked.grant_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(done(&self.server.client.approve(asked.id, asked.digest, Giving { grants: asked.grants, duration }).await?))
    }

    pub async fn list_grants(&self, Listing { page_token }: Listing) -> Result<CallToolResult> {
        let OpenSessionRequest { org, conversation, .. } = self.server.opening.clone();
        let request = ListGrantsRequest { org, conversation, page_size: PAGE as u32, page_token };
        let page = self.server.client.calls().list_grants(request).await?.into_inner();
        let grants = Some(page.grants.iter().map(Into::into).collect());
        Ok(Report { grants, ..Report::default() }.paged(page.next_page_token).into())
    }

    pub async fn revoke_grant(&self, RevokeGrant { id }: RevokeGrant) -> Result<CallToolResult> {
        let grant = self.server.client.calls().revoke_grant(RevokeGrantRequest { id }).await?.into_inner();
        Ok(Report { grants: Some(vec![(&grant).into()]), ..Report::default() }.into())
    }

    pub async fn reject_tool_call(&self, RejectToolCall { id, reason }: RejectToolCall) -> Result<CallToolResult> {
        Ok(done(self.server.client.calls().reject_tool_call(RejectToolCallRequest { id, reason }).await?.get_ref()))
    }

    /// Fetches a call. An agent's token may serve many conversations, so calls of the others are hidden from it.
    async fn record(&self, id: &str, page_token: &str) -> Result<ToolCall> {
        let request = GetToolCallRequest { id: id.into(), file_page_token: page_token.into() };
        let call = self.server.client.calls().get_tool_call(request).await?.into_inner();
        if self.server.is_agent() {
            let SessionRef { org, conversation, .. } = self.server.open().await?;
            if (&call.org, &call.conversation) != (&org, &conversation) {
                let error: model::Error = Reason::CallNotFound.because(format_args!("there is no call {id}"));
                return Err(Failure::from(&tonic::Status::from(error)).into());
            }
        }
        Ok(call)
    }
}

/// The result of a decision or a cancellation. The call's own error is left out, since the tool itself succeeded.
fn done(call: &ToolCall) -> CallToolResult {
    Report { error: None, next: None, ..Report::of(call) }.into()
}
