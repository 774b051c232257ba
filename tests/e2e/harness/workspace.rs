use std::time::Duration;

use tonic::{Status, Streaming};

use super::{call_event::Event, *};

/// A session, at the generation that it had when it was opened.
#[derive(Clone)]
pub struct Workspace {
    pub api: Api,
    pub at: SessionRef,
}

/// A call's stream, with what has come through it so far.
pub struct Running {
    events: Streaming<CallEvent>,
    pub call: ToolCall,
    pub stdout: String,
    pub stderr: String,
    pub skipped: u64,
}

pub fn shell(line: &str) -> Command {
    Command { shell: line.into(), ..Default::default() }
}

pub fn within(seconds: f64, line: &str) -> Command {
    Command { timeout: Duration::from_secs_f64(seconds).try_into().ok(), ..shell(line) }
}

pub fn file(path: &str, data: impl Into<bytes::Bytes>) -> FilePart {
    FilePart { path: path.into(), data: data.into(), ..Default::default() }
}

impl Api {
    pub async fn open(&self, request: OpenSessionRequest) -> Result<Workspace, Status> {
        let Session { org, conversation, generation, .. } = self.sandbox().open_session(request).await?.into_inner();
        Ok(Workspace { api: self.clone(), at: SessionRef { org, conversation, generation, ..Default::default() } })
    }

    pub async fn call(&self, id: &str) -> ToolCall {
        self.calls()
            .get_tool_call(GetToolCallRequest { id: id.into(), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn records(&self, filter: ListToolCallsRequest) -> Vec<ToolCall> {
        self.calls().list_tool_calls(filter).await.unwrap().into_inner().calls
    }

    pub async fn watch(&self, id: &str, stdout_offset: u64) -> Running {
        let request = WatchToolCallRequest { id: id.into(), stdout_offset, ..Default::default() };
        Running::new(self.calls().watch_tool_call(request).await.unwrap().into_inner())
    }

    pub async fn review_file(&self, call: &ToolCall, path: &str) -> Result<Vec<u8>, Status> {
        self.read_for_review(ReadReviewFileRequest { id: call.id.clone(), path: path.into(), ..Default::default() })
            .await
    }

    pub async fn read_for_review(&self, request: ReadReviewFileRequest) -> Result<Vec<u8>, Status> {
        let mut chunks = self.calls().read_review_file(request).await?.into_inner();
        let mut data = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            data.extend(chunk.data);
        }
        Ok(data)
    }

    pub async fn approve(&self, call: &ToolCall) -> Result<ToolCall, Status> {
        self.grant(call, &[]).await
    }

    /// Approves the call, with these grants.
    pub async fn grant(&self, call: &ToolCall, grants: &[&str]) -> Result<ToolCall, Status> {
        let digest = call.review.clone().unwrap().digest;
        let grants = grants.iter().map(ToString::to_string).collect();
        let request = ApproveToolCallRequest { id: call.id.clone(), digest, grants, ..Default::default() };
        Ok(self.calls().approve_tool_call(request).await?.into_inner())
    }

    pub async fn grants(&self) -> Vec<Grant> {
        self.calls().list_grants(ListGrantsRequest::default()).await.unwrap().into_inner().grants
    }

    pub async fn reject(&self, call: &ToolCall, reason: &str) -> Result<ToolCall, Status> {
        let request = RejectToolCallRequest { id: call.id.clone(), reason: reason.into() };
        Ok(self.calls().reject_tool_call(request).await?.into_inner())
    }

    pub async fn cancel(&self, call: &ToolCall) -> ToolCall {
        self.calls()
            .cancel_tool_call(CancelToolCallRequest { id: call.id.clone(), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    }
}

impl Workspace {
    pub fn session(&self) -> Option<SessionRef> {
        Some(self.at.clone())
    }

    pub async fn get(&self) -> Result<Session, Status> {
        let request = GetSessionRequest { org: self.at.org.clone(), conversation: self.at.conversation.clone() };
        Ok(self.api.sandbox().get_session(request).await?.into_inner())
    }

    pub async fn send(&self, request: RunCommandRequest) -> Result<Running, Status> {
        let request = RunCommandRequest { session: self.session(), ..request };
        Ok(Running::new(self.api.sandbox().run_command(request).await?.into_inner()))
    }

    pub async fn start_as(&self, request_id: &str, command: Command) -> Running {
        let request = RunCommandRequest { request_id: request_id.into(), command: Some(command), ..Default::default() };
        self.send(request).await.unwrap()
    }

    pub async fn start(&self, command: Command) -> Running {
        self.start_as("", command).await
    }

    pub async fn run(&self, line: &str) -> Running {
        self.start(shell(line)).await.end().await
    }

    /// The stdout of a line that must exit with 0.
    pub async fn sh(&self, line: &str) -> String {
        self.run(line).await.ok(line)
    }

    /// Starts a line, and returns once it waits for approval.
    pub async fn ask(&self, line: &str) -> Running {
        self.start(shell(line)).await.at(CallState::Pending).await
    }

    /// The stdout of a line that pauses, is approved, and exits with 0.
    pub async fn approved(&self, line: &str) -> String {
        let running = self.ask(line).await;
        self.api.approve(&running.call).await.unwrap();
        running.end().await.ok(line)
    }

    /// Has a harmless command approved with these grants, and returns them.
    pub async fn granted(&self, approver: &Api, grants: &[&str]) -> Vec<Grant> {
        let running = self.ask(": >probe").await;
        let decided = approver.grant(&running.call, grants).await.unwrap();
        running.end().await;
        decided.decision.unwrap().grants
    }

    pub async fn pauses(&self, line: &str) -> bool {
        self.fate(shell(line)).await == CallState::Pending
    }

    pub async fn request_host(&self, host: &str) -> Result<ToolCall, Status> {
        let request = RequestHostRequest { session: self.session(), host: host.into(), ..Default::default() };
        Ok(self.api.sandbox().request_host(request).await?.into_inner().call.unwrap())
    }

    /// Starts a command that keeps running, and returns once it does.
    pub async fn occupy(&self) -> Running {
        self.start(shell("echo ready; sleep 600")).await.printed("ready").await
    }

    pub async fn stage_as(&self, request_id: &str, parts: Vec<FilePart>) -> Result<ToolCall, Status> {
        let first = StageFilesRequest { session: self.session(), request_id: request_id.into(), ..Default::default() };
        let batches = parts.chunks(if parts.len() > 1000 { 500 } else { 1 });
        let rest: Vec<_> =
            batches.map(|parts| StageFilesRequest { parts: parts.into(), ..Default::default() }).collect();
        let messages =
            [first].into_iter().chain(rest).chain([StageFilesRequest { complete: true, ..Default::default() }]);
        Ok(self.api.sandbox().stage_files(futures::stream::iter(messages)).await?.into_inner().call.unwrap())
    }

    pub async fn put(&self, path: &str, data: impl Into<bytes::Bytes>) -> Result<ToolCall, Status> {
        self.stage_as("", vec![file(path, data)]).await
    }

    pub async fn read_as(&self, request: ReadFileRequest) -> Result<(ToolCall, Vec<u8>), Status> {
        let request = ReadFileRequest { session: self.session(), ..request };
        let mut messages = self.api.sandbox().read_file(request).await?.into_inner();
        let call = messages.message().await?.unwrap().call.unwrap();
        let mut data = Vec::new();
        while let Some(message) = messages.message().await? {
            data.extend(message.data);
            assert!(message.sha256.is_empty() || message.sha256 == sha256(&data));
        }
        Ok((call, data))
    }

    pub async fn read(&self, path: &str) -> Result<String, Status> {
        let (_, data) = self.read_as(ReadFileRequest { path: path.into(), ..Default::default() }).await?;
        Ok(String::from_utf8(data).unwrap())
    }

    pub async fn list(&self, request: ListFilesRequest) -> Result<ListFilesResponse, Status> {
        Ok(self.api.sandbox().list_files(ListFilesRequest { session: self.session(), ..request }).await?.into_inner())
    }

    pub async fn names(&self) -> Vec<String> {
        let files = self.list(ListFilesRequest { recursive: true, ..Default::default() }).await.unwrap().files;
        files.into_iter().map(|file| file.path.replace("/workspace/", "")).collect()
    }

    pub async fn publish(&self, request_id: &str, paths: &[&str]) -> Result<ToolCall, Status> {
        let paths = paths.iter().map(ToString::to_string).collect();
        let request = PublishFilesRequest { session: self.session(), request_id: request_id.into(), paths };
        Ok(self.api.sandbox().publish_files(request).await?.into_inner().call.unwrap())
    }

    pub async fn artifacts(&self) -> Vec<Artifact> {
        let request = ListArtifactsRequest { session: self.session(), ..Default::default() };
        self.api.sandbox().list_artifacts(request).await.unwrap().into_inner().artifacts
    }

    /// The state in which a line first appears. It is cancelled if it waits.
    pub async fn fate(&self, command: Command) -> CallState {
        let running = self.start(command).await.until(|it| !it.call.id.is_empty()).await;
        if running.call.state() == CallState::Pending {
            self.api.cancel(&running.call).await;
        }
        running.call.state()
    }

    pub async fn rename(&self, path: &str, destination: &str, overwrite: bool) -> Result<ToolCall, Status> {
        let session = self.session();
        let path = path.into();
        let destination = destination.into();
        let request = MoveFileRequest { session, path, destination, overwrite, ..Default::default() };
        Ok(self.api.sandbox().move_file(request).await?.into_inner().call.unwrap())
    }

    pub async fn remove(&self, path: &str, recursive: bool) -> Result<ToolCall, Status> {
        let request = RemoveFileRequest { session: self.session(), path: path.into(), recursive, ..Default::default() };
        Ok(self.api.sandbox().remove_file(request).await?.into_inner().call.unwrap())
    }

    /// The stdout of a line that must exit with 0 as the sandbox's root.
    pub async fn sudo(&self, line: &str) -> String {
        self.start(Command { as_root: true, ..shell(line) }).await.end().await.ok(line)
    }

    pub async fn delete(&self, purge: bool) -> bool {
        let SessionRef { org, conversation, .. } = self.at.clone();
        let request = DeleteConversationRequest { org, conversation, purge };
        self.api.sandbox().delete_conversation(request).await.unwrap().into_inner().existed
    }
}

impl Running {
    fn new(events: Streaming<CallEvent>) -> Self {
        Self { events, call: ToolCall::default(), stdout: String::new(), stderr: String::new(), skipped: 0 }
    }

    /// Reads events until `done`.
    pub async fn until(mut self, done: impl Fn(&Self) -> bool) -> Self {
        let mut partial = Vec::new();
        while !done(&self) {
            let event = tokio::time::timeout(PATIENCE, self.events.message()).await.expect("the call is stuck");
            match event.unwrap().and_then(|event| event.event) {
                Some(Event::Call(call)) => self.call = *call,
                Some(Event::Output(output)) if output.stream() == OutputStream::Stderr => {
                    self.stderr += &String::from_utf8_lossy(&output.data);
                }
                Some(Event::Output(output)) => {
                    self.skipped += output.skipped;
                    partial.extend(output.data);
                    if let Ok(whole) = str::from_utf8(&partial) {
                        self.stdout += whole;
                        partial.clear();
                    }
                }
                None => panic!("the stream ended early: {:#?}\n{}\n{}", self.call, self.stdout, self.stderr),
            }
        }
        self
    }

    pub async fn at(self, state: CallState) -> Self {
        self.until(|it| it.call.state() == state).await
    }

    pub async fn printed(self, text: &str) -> Self {
        self.until(|it| it.stdout.contains(text)).await
    }

    pub async fn end(self) -> Self {
        self.at(CallState::Finished).await
    }

    /// The error with which the stream ends.
    pub async fn trailer(mut self) -> Result<(), Status> {
        while self.events.message().await?.is_some() {}
        Ok(())
    }

    pub fn result(&self) -> &CommandResult {
        self.call.result.as_ref().unwrap_or_else(|| panic!("no result: {:#?}", self.call))
    }

    pub fn limits_hit(&self) -> Vec<Limit> {
        self.result().limits_hit().filter(|limit| *limit != Limit::Cpu).collect()
    }

    fn ok(self, line: &str) -> String {
        assert_eq!(self.result().exit_code, Some(0), "{line}\n{}\n{}\n{:?}", self.stdout, self.stderr, self.result());
        self.stdout
    }
}

/// Sends `data` to a forwarded port, closes that direction, and returns the call with all that came back.
pub async fn exchange(
    workspace: &Workspace,
    request_id: &str,
    port: u32,
    data: &[u8],
) -> Result<(ToolCall, Vec<u8>), Status> {
    let first =
        ForwardPortRequest { session: workspace.session(), request_id: request_id.into(), port, ..Default::default() };
    let rest: Vec<_> = data
        .chunks(1 << 16)
        .map(|data| ForwardPortRequest { data: data.to_vec().into(), ..Default::default() })
        .collect();
    let mut answers = workspace
        .api
        .sandbox()
        .forward_port(futures::stream::iter([first].into_iter().chain(rest)))
        .await?
        .into_inner();
    let call = answers.message().await?.unwrap().call.unwrap();
    let mut received = Vec::new();
    while let Some(answer) = answers.message().await? {
        received.extend(answer.data);
    }
    Ok((call, received))
}

/// A command that prints the errno of each raw system call, given as `number, arguments...`.
pub fn errnos(calls: &[String]) -> String {
    format!(
        "python3 -c 'import ctypes as c, errno\nl = c.CDLL(None, use_errno=True)\nfor call in [{}]:\n  \
         r = l.syscall(*[a if isinstance(a, bytes) else c.c_long(a) for a in call])\n  \
         print(errno.errorcode[c.get_errno()] if r < 0 else \"ok\")'",
        calls.iter().map(|call| format!("({call},)")).collect::<Vec<_>>().join(", ")
    )
}
