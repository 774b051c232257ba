//! The tools that start commands and other work, and the wait for any call's result.

use anyhow::{Context, Result};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject};
use tonic::Streaming;

use super::{
    Turn,
    arguments::{GetToolCall, Nothing, RequestHost, RunCommand},
    report::{Report, keep_images_visible},
    window::{BUDGET, Window},
};
use crate::{
    client::{json, new_request_id},
    model::shorten,
    proto::{call_event::Event, *},
};

impl Turn<'_> {
    pub async fn run_command(&self, asked: RunCommand) -> Result<CallToolResult> {
        let command = Command {
            shell: asked.command,
            cwd: asked.cwd,
            env: asked.env.into_iter().collect(),
            timeout: asked.timeout_seconds.map(|seconds| prost_types::Duration { seconds: seconds.into(), nanos: 0 }),
            reason: asked.reason,
            as_root: asked.as_root,
            hosts: asked.hosts,
            ..Command::default()
        };
        let request = RunCommandRequest {
            session: self.server.workspace().await?,
            request_id: new_request_id(),
            command: Some(command),
            stdin: asked.stdin.map(Into::into),
            ..Default::default()
        };
        let events = self.server.client.sandbox().run_command(request).await?.into_inner();
        Ok(self.follow(events, [None; 2]).await?.1.into())
    }

    pub async fn request_host(&self, RequestHost { host, reason }: RequestHost) -> Result<CallToolResult> {
        let session = self.server.workspace().await?;
        let request = RequestHostRequest { session, request_id: new_request_id(), host, reason };
        self.settle(self.server.client.sandbox().request_host(request).await?.into_inner().call).await
    }

    pub async fn reset_workspace(&self, _: Nothing) -> Result<CallToolResult> {
        let request = ResetWorkspaceRequest { session: Some(self.server.open().await?), request_id: new_request_id() };
        self.settle(self.server.client.sandbox().reset_workspace(request).await?.into_inner().call).await
    }

    pub async fn call_tool(&self, name: &str, arguments: JsonObject) -> Result<CallToolResult> {
        let function = self.server.function_named(name).await?;
        let session = self.server.workspace().await?;
        let arguments_json = serde_json::to_string(&arguments)?;
        let request =
            CallToolRequest { session, request_id: new_request_id(), function, arguments_json, no_wait: true };
        match self.server.client.sandbox().call_tool(request).await?.into_inner() {
            CallToolResponse { call, result_json } if result_json.is_empty() => self.settle(call).await,
            answer => relayed(answer),
        }
    }

    /// Waits until a submitted call finishes or the wait times out, and returns the tool's result.
    pub async fn settle(&self, call: Option<ToolCall>) -> Result<CallToolResult> {
        let id = call.context("the daemon's answer has no call")?.id;
        Box::pin(self.answer(GetToolCall { id, ..GetToolCall::default() }, |result, _| result)).await
    }

    /// Waits for a call until it finishes or the wait times out, and fetches no result.
    pub(super) async fn wait_for(&self, id: &str) -> Result<(ToolCall, Report)> {
        let request = WatchToolCallRequest { id: id.into(), ..Default::default() };
        self.follow(self.server.client.calls().watch_tool_call(request).await?.into_inner(), [None; 2]).await
    }

    pub async fn resume(&self, asked: GetToolCall) -> Result<CallToolResult> {
        self.answer(asked, reported).await
    }

    /// `fit` makes another server's result fit the output schema of the tool that was asked.
    async fn answer(
        &self,
        asked: GetToolCall,
        fit: fn(CallToolResult, Report) -> CallToolResult,
    ) -> Result<CallToolResult> {
        let pages = [asked.stdout_offset, asked.stderr_offset];
        let [stdout_offset, stderr_offset] = pages.map(Option::unwrap_or_default);
        let request = WatchToolCallRequest { id: asked.id, stdout_offset, stderr_offset, ..Default::default() };
        let (call, report) =
            self.follow(self.server.client.calls().watch_tool_call(request).await?.into_inner(), pages).await?;
        if call.outcome() != Outcome::Succeeded || pages != [None; 2] {
            return Ok(report.into());
        }
        // Repeating the request under the same id returns the call's result, without running it again.
        let session =
            Some(SessionRef { org: call.org.clone(), conversation: call.conversation.clone(), ..Default::default() });
        match call.function.as_str() {
            "reset_workspace" | "restore_snapshot" => {
                let mut generations = self.server.generations.lock();
                let known = generations.entry((call.org, call.conversation)).or_default();
                *known = (call.generation + 1).max(*known);
                Ok(report.into())
            }
            "read_file" | "list_files" | "list_artifacts" => self.fetch_again(session, call).await,
            _ if !call.arguments_json.is_empty() && call.credentials.is_empty() => {
                let ToolCall { request_id, function, arguments_json, .. } = call;
                let request = CallToolRequest { session, request_id, function, arguments_json, no_wait: false };
                Ok(fit(relayed(self.server.client.sandbox().call_tool(request).await?.into_inner())?, report))
            }
            _ => Ok(report.into()),
        }
    }

    /// Follows a call's events until it finishes or the wait times out. It always waits for the call's first record.
    async fn follow(&self, mut events: Streaming<CallEvent>, pages: [Option<u64>; 2]) -> Result<(ToolCall, Report)> {
        let mut call = None::<Box<ToolCall>>;
        let mut windows = pages.map(Window::new);
        while call.as_ref().is_none_or(|call| call.state() != CallState::Finished) {
            let event = tokio::select! {
                event = events.message() => event?.context("the daemon ended the stream early")?.event,
                () = tokio::time::sleep_until(self.deadline), if call.is_some() => break,
            };
            match event {
                Some(Event::Call(latest)) => {
                    self.status.send_replace(format!("{} is {}", latest.id, json::word("CallState", latest.state)));
                    call = Some(latest);
                }
                Some(Event::Output(it)) => {
                    windows[usize::from(it.stream() == OutputStream::Stderr)].add(it.offset, &it.data)
                }
                None => {}
            }
        }
        let call = *call.unwrap_or_default();
        let [(stdout, next_stdout_offset), (stderr, next_stderr_offset)] = windows.map(Window::text);
        let mut report = Report { stdout, stderr, next_stdout_offset, next_stderr_offset, ..Report::of(&call) };
        if next_stdout_offset.or(next_stderr_offset).is_some() {
            report.advise(
                "For the output that is not shown, give get_tool_call this id and stdout_offset or stderr_offset.",
            );
        }
        Ok((call, report))
    }
}

/// Another server's content, with our report as the structured part.
fn reported(mut theirs: CallToolResult, report: Report) -> CallToolResult {
    let displaced = std::mem::replace(&mut theirs.structured_content, CallToolResult::from(report).structured_content);
    if !theirs.content.iter().any(|block| block.as_text().is_some()) {
        theirs.content.extend(displaced.map(|value| ContentBlock::text(value.to_string())));
    }
    keep_images_visible(theirs)
}

/// Another server's result, with its text cut to the budget.
fn relayed(CallToolResponse { call, result_json }: CallToolResponse) -> Result<CallToolResult> {
    let theirs: CallToolResult = serde_json::from_str(&result_json)?;
    let mut ours = CallToolResult::success(Vec::new());
    let mut room = 2 * BUDGET;
    let mut is_cut = false;
    for block in theirs.content {
        let size = match &block {
            ContentBlock::Image(_) | ContentBlock::Audio(_) => 0,
            other => other.as_text().map_or(serde_json::to_vec(other)?.len(), |it| it.text.len()),
        };
        is_cut |= size > room;
        let start = block.as_text().filter(|_| room > 0).map(|it| ContentBlock::text(shorten(&it.text, room)));
        ours.content.extend(if size > room { start } else { Some(block) });
        room = room.saturating_sub(size);
    }
    ours.structured_content = theirs.structured_content;
    is_cut |= ours.structured_content.take_if(|value| value.to_string().len() > 2 * BUDGET).is_some();
    if let Some(ToolCall { id, .. }) = call.filter(|_| is_cut) {
        let advice =
            format!("[The result is cut. For all of it, as JSON, use get_tool_call with id {id} and stdout_offset 0.]");
        ours.content.push(ContentBlock::text(advice));
    }
    Ok(keep_images_visible(ours))
}
