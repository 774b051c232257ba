//! The tools that read and decide calls, and those for grants.

use std::time::Duration;

use anyhow::Result;
use rmcp::model::CallToolResult;
use serde_json::Value;

use super::{
    Turn,
    arguments::{
        ApproveToolCall, GetToolCall, ListToolCalls, Listing, OneCall, ReadReviewFile, RejectToolCall, RevokeGrant,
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

    pub async fn cancel_tool_call(&self, OneCall { id }: OneCall) -> Result<CallToolResult> {
        self.record(&id, "").await?;
        Ok(done(
            self.server
                .client
                .calls()
                .cancel_tool_call(CancelToolCallRequest { id, ..Default::default() })
                .await?
                .get_ref(),
        ))
    }

    pub async fn read_review_file(&self, asked: ReadReviewFile) -> Result<CallToolResult> {
        let ReadReviewFile { id, path, rehearsal_part, offset } = asked;
        let rehearsal_part = match rehearsal_part {
            Some(word) => RehearsalPart::from_str_name(&format!("REHEARSAL_PART_{}", word.to_uppercase()))
                .ok_or(Failure::invalid("rehearsal_part is stdout, stderr or diff"))?,
            None => RehearsalPart::Unspecified,
        };
        let request = ReadReviewFileRequest { id, path, rehearsal_part: rehearsal_part.into() };
        let (data, size) = self.server.client.read_for_review(request, offset, BUDGET).await?;
        Ok(page_of_file(Report::default(), "", offset, data, size))
    }

    pub async fn rehearse_tool_call(&self, OneCall { id }: OneCall) -> Result<CallToolResult> {
        self.server.client.rehearse(&id).await?;
        self.get_tool_call(GetToolCall { id, ..GetToolCall::default() }).await
    }

    pub async fn approve_tool_call(&self, asked: ApproveToolCall) -> Result<CallToolResult> {
        let ApproveToolCall { id, digest, grants, grant_seconds, snapshot_first } = asked;
        let duration = grant_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(done(&self.server.client.approve(id, digest, Giving { grants, duration, snapshot_first }).await?))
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
