//! What every tool answers with. The comments on its fields are what a model reads.

use rmcp::model::{CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    client::{Failure, describe_end, destination, hosts_to_ask_for, is_write_beside_process, json, named_in_arguments},
    model::{Timestamp, describe_approver, shorten},
    proto::{self, CallState, Outcome, ToolCall},
};

/// The most items in one list of a report.
pub const PAGE: usize = 100;

#[derive(Default, Serialize, JsonSchema)]
pub struct Report {
    /// The call's id, for get_tool_call.
    pub id: Option<String>,
    pub function: Option<String>,
    /// pending, queued, running or finished.
    pub state: Option<String>,
    /// How it finished, such as exited, succeeded, timed_out or rejected.
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    /// Where the part of stdout that is not shown starts.
    pub next_stdout_offset: Option<u64>,
    pub next_stderr_offset: Option<u64>,
    pub limits_hit: Option<Vec<String>>,
    /// Destinations that the network refused.
    pub denials: Option<Vec<String>>,
    /// Processes that outlived the command, and are still running. get_tool_call has their later output.
    pub left_running: Option<Vec<String>>,
    /// When the command's timeout kills them.
    pub left_running_until: Option<String>,
    /// Background jobs that have ended, and why: this command's, and earlier ones' that were cut short.
    pub ended_jobs: Option<Vec<String>>,
    /// A page of a file's text.
    pub content: Option<String>,
    /// Where the file's next page starts.
    pub next_offset: Option<u64>,
    pub files: Option<Vec<File>>,
    pub calls: Option<Vec<Summary>>,
    /// Those that were listed or given, or that let the call run.
    pub grants: Option<Vec<Grant>>,
    pub snapshots: Option<Vec<String>>,
    /// The id of the conversation that a fork has made.
    pub fork: Option<String>,
    pub next_page_token: Option<String>,
    /// For an approver: who asks, the whole request, the profile, the files and the digest.
    pub review: Option<Map<String, Value>>,
    pub error: Option<Problem>,
    /// What to do now.
    pub next: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct File {
    path: String,
    /// file, directory, symlink, other or artifact.
    kind: String,
    size: u64,
    /// An artifact's.
    id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Summary {
    id: String,
    function: String,
    /// Its state or, once it has one, its outcome.
    status: String,
    agent: String,
    /// The start of what was asked.
    request: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Grant {
    id: String,
    scope: String,
    conversation: String,
    giver: String,
    until: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Problem {
    reason: String,
    message: String,
    // Whether the same call can succeed later. As a description, this would be in every tool's schema.
    recoverable: bool,
}

impl Report {
    pub fn failed(Failure { reason, message, recoverable, advice, mut details }: Failure) -> Self {
        let advice = details
            .get("lost_files")
            .map(|lost| match details.get("cause").is_some_and(|cause| cause == "restored") {
                true => "The files are a snapshot's now. Look at them again before you repeat the call.".into(),
                false => {
                    format!("The workspace is empty now. Write its files again, then repeat the call. Lost: {lost}")
                }
            })
            .or(advice);
        let unknown = "Look in list_tool_calls for whether it started, before you send it again.";
        Self {
            id: details.remove("call_id"),
            error: Some(Problem { reason, message, recoverable }),
            next: advice.or(Some(unknown.into())),
            ..Self::default()
        }
    }

    pub fn of(call: &ToolCall) -> Self {
        let result = call.result.clone().unwrap_or_default();
        let some = |items: Vec<String>| (!items.is_empty()).then_some(items);
        let denial =
            |it: &proto::Denial| destination(it) + if it.uncertain { " (perhaps another command's)" } else { "" };
        let given = call.decision.iter().flat_map(|decision| &decision.grants);
        let grants: Vec<_> = call.grants.iter().chain(given).map(Grant::from).collect();
        let artifacts: Vec<_> = call.published.iter().flat_map(|it| &it.artifact).take(PAGE).map(File::from).collect();
        let is_done = call.outcome() == Outcome::Succeeded;
        let deadline = result.left_running.first().and_then(|process| process.deadline);
        let failure = call.error.clone().map(|error| Self::failed(error.into())).unwrap_or_default();
        Self {
            id: Some(call.id.clone()),
            function: Some(call.function.clone()),
            state: Some(json::word("CallState", call.state)),
            outcome: (call.outcome != 0).then(|| json::word("Outcome", call.outcome)),
            exit_code: result.exit_code,
            signal: result.signal,
            limits_hit: some(result.limits_hit.iter().map(|&limit| json::word("Limit", limit)).collect()),
            denials: some(result.denials.iter().map(denial).collect()),
            left_running: some(result.left_running.iter().map(|it| it.command.clone()).collect()),
            left_running_until: deadline.map(|at| Timestamp::from_parts(at.seconds, 0).to_string()),
            ended_jobs: some(result.background.iter().chain(&result.ended_jobs).map(describe_end).collect()),
            files: (!artifacts.is_empty()).then_some(artifacts),
            grants: (!grants.is_empty()).then_some(grants),
            snapshots: (is_done && (call.function == "list_snapshots" || !call.snapshots.is_empty()))
                .then(|| call.snapshots.iter().map(|it| it.name.clone()).collect()),
            fork: call.arguments.get("new_conversation").filter(|_| is_done).cloned(),
            next: failure.next.or_else(|| advice(call).map(String::from)).or_else(|| advice_on_denials(&result)),
            error: failure.error,
            ..Self::default()
        }
    }

    pub fn advise(&mut self, advice: &str) {
        self.next = Some(self.next.take().map_or_else(|| advice.into(), |first| format!("{first} {advice}")));
    }

    pub fn paged(self, token: String) -> Self {
        Self { next_page_token: (!token.is_empty()).then_some(token), ..self }
    }
}

fn advice(call: &ToolCall) -> Option<&'static str> {
    Some(match (call.state(), call.outcome()) {
        (CallState::Pending, _) if is_write_beside_process(call) => {
            "It waits for a person's approval, as a change to a file does while an approved command or its background \
             job runs. Do not send it again. Tell the user, then use get_tool_call with this id to wait. To change \
             files freely, first end that command with cancel_tool_call."
        }
        (CallState::Pending, _) => {
            "It waits for a person's approval, and has not run. Do not send it again. Tell the user, then use \
             get_tool_call with this id to wait for its result."
        }
        (CallState::Queued | CallState::Running, _) => {
            "It is under way. Do not send it again. Use get_tool_call with this id to wait, or cancel_tool_call."
        }
        (_, Outcome::TimedOut) => "It was killed at its timeout. Do less at once, or raise timeout_seconds.",
        (_, Outcome::OutOfMemory) => "It was killed at the memory limit. Work on less at once.",
        _ => return None,
    })
}

fn advice_on_denials(result: &proto::CommandResult) -> Option<String> {
    result.denials.first()?;
    let hosts = hosts_to_ask_for(result);
    Some(match hosts.is_empty() {
        true => "The hosts in `denials` are not allowed. Do without them, or ask the user to have them allowed.".into(),
        false => format!(
            "An approver can open what you need. Send the command again with hosts: {}, or use request_host to keep a \
             host open for later commands.",
            serde_json::json!(hosts)
        ),
    })
}

impl From<Report> for CallToolResult {
    /// An exit code other than 0 is a result, and no error.
    fn from(report: Report) -> Self {
        let was_killed = matches!(report.outcome.as_deref(), Some("timed_out" | "out_of_memory"));
        let mut fields = serde_json::to_value(&report).unwrap_or_default();
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        if report.error.is_some() || was_killed { Self::structured_error(fields) } else { Self::structured(fields) }
    }
}

/// Some clients show only a result's structured content, if it has any. So a result with an image has it as text alone.
pub fn keep_images_visible(mut result: CallToolResult) -> CallToolResult {
    let has_media = result.content.iter().any(|block| matches!(block, ContentBlock::Image(_) | ContentBlock::Audio(_)));
    if let Some(displaced) = result.structured_content.take_if(|_| has_media) {
        let mut texts = result.content.iter().filter_map(ContentBlock::as_text);
        if !texts.any(|block| serde_json::from_str(&block.text).is_ok_and(|it: serde_json::Value| it == displaced)) {
            result.content.push(ContentBlock::text(displaced.to_string()));
        }
    }
    result
}

impl From<&proto::File> for File {
    fn from(file: &proto::File) -> Self {
        Self { path: file.path.clone(), kind: json::word("FileKind", file.kind), size: file.size, id: None }
    }
}

impl From<&proto::Artifact> for File {
    fn from(it: &proto::Artifact) -> Self {
        Self { path: it.path.clone(), kind: "artifact".into(), size: it.size, id: Some(it.id.clone()) }
    }
}

impl From<&proto::Grant> for Grant {
    fn from(grant: &proto::Grant) -> Self {
        let proto::Grant { id, scope, conversation, giver, giver_user, expire_time, .. } = grant.clone();
        let giver = describe_approver(&giver, Some(&giver_user));
        let until = Timestamp::from_parts(expire_time.unwrap_or_default().seconds, 0).to_string();
        Self { id, scope, conversation, giver, until }
    }
}

impl From<ToolCall> for Summary {
    fn from(call: ToolCall) -> Self {
        let status =
            if call.outcome == 0 { json::word("CallState", call.state) } else { json::word("Outcome", call.outcome) };
        let named = named_in_arguments(&call).cloned().unwrap_or_default();
        let command = call.command.unwrap_or_default();
        let request = [command.shell, command.argv.join(" "), call.path, call.arguments_json, named].concat();
        Self { id: call.id, function: call.function, status, agent: call.agent, request: shorten(&request, 200).into() }
    }
}
