//! Reads a call with all its files, and waits for a call to finish.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::{Client, Failure};
use crate::proto::{call_event::Event, *};

impl Client {
    /// The call, with every page of its files.
    pub async fn whole(&self, mut call: ToolCall) -> Result<ToolCall> {
        while !call.next_file_page_token.is_empty() {
            let request = GetToolCallRequest { id: call.id.clone(), file_page_token: call.next_file_page_token };
            let page = self.calls().get_tool_call(request).await?.into_inner();
            let digest = |review: &Option<Review>| review.as_ref().map(|review| review.digest.clone());
            ensure!(digest(&page.review) == digest(&call.review), "the review changed while it was read; try again");
            call.files.extend(page.files);
            call.next_file_page_token = page.next_file_page_token;
        }
        Ok(call)
    }

    /// Fetches a call, with only the first page of its files.
    pub async fn call(&self, id: &str) -> Result<ToolCall> {
        let request = GetToolCallRequest { id: id.into(), ..Default::default() };
        Ok(self.calls().get_tool_call(request).await?.into_inner())
    }

    /// Returns a pending command's call once it has been rehearsed.
    pub async fn rehearse(&self, id: &str) -> Result<ToolCall> {
        Ok(self.calls().rehearse_tool_call(RehearseToolCallRequest { id: id.into() }).await?.into_inner())
    }

    /// Up to `limit` bytes of a review's file from `offset` on, and the size of all of it.
    pub async fn read_for_review(
        &self,
        request: ReadReviewFileRequest,
        offset: u64,
        limit: usize,
    ) -> Result<(Vec<u8>, u64)> {
        let mut messages = self.calls().read_review_file(request).await?.into_inner();
        let mut data = Vec::new();
        let mut size = 0;
        // Read to the end, since only then does the daemon report bytes that differ from the reviewed ones.
        while let Some(message) = messages.message().await? {
            let room = limit - data.len();
            data.extend(message.data.iter().skip(offset.saturating_sub(size) as usize).take(room));
            size += message.data.len() as u64;
        }
        Ok((data, size))
    }

    /// Waits for a call to finish, including any approval. If the call failed, returns its error.
    pub async fn finished(&self, call: Option<ToolCall>) -> Result<ToolCall> {
        self.reached(call, CallState::Finished).await
    }

    /// The same, for a state or any later one.
    pub async fn reached(&self, call: Option<ToolCall>, state: CallState) -> Result<ToolCall> {
        let mut call = call.context("the daemon's answer has no call")?;
        if call.state() < state {
            if call.state() == CallState::Pending {
                self.observer().waiting(&call);
            }
            let request = WatchToolCallRequest { id: call.id.clone(), ..Default::default() };
            let mut events = self.calls().watch_tool_call(request).await?.into_inner();
            while call.state() < state
                && let Some(event) = events.message().await?
            {
                if let Some(Event::Call(latest)) = event.event {
                    call = *latest;
                }
            }
        }
        match call.error.take() {
            Some(error) => Err(Failure::from(error).into()),
            None => Ok(call),
        }
    }
}

/// Says which background job has ended and why.
pub fn describe_end(job: &EndedJob) -> String {
    let names: Vec<_> = job.processes.iter().take(4).map(|process| process.command.as_str()).collect();
    format!("the background job of the call {} has ended, since {}: {}", job.call_id, job.cause, names.join(", "))
}

/// What a denial was for: a name that was looked up, or a host and a port.
pub fn destination(Denial { host, port, .. }: &Denial) -> String {
    if *port == 0 { host.clone() } else { format!("{host}:{port}") }
}

/// What an approver could open of all that a command was denied.
pub fn hosts_to_ask_for(result: &CommandResult) -> BTreeSet<&str> {
    result.denials.iter().map(|denial| denial.ask.as_str()).filter(|host| !host.is_empty()).collect()
}

/// What a call that is no command and has no path is about.
pub fn named_in_arguments(call: &ToolCall) -> Option<&String> {
    ["host", "new_conversation", "snapshot"].iter().find_map(|name| call.arguments.get(*name))
}
