//! Turns a command's call into the events of a process: its start, its output, and its end.

use std::time::Duration;

use async_stream::try_stream;
use base64::prelude::*;
use futures::{Stream, TryStreamExt};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use super::Sandbox;
use crate::{
    client::{self, Failure, destination},
    e2b::problem::{Answer, Kind, Problem},
    proto::{call_event::Event, *},
};

/// The daemon ends a call at its deadline. The stream waits this much longer, so that it reports what is already so.
const GRACE: Duration = Duration::from_millis(250);
/// A shell's status for a command that it may not execute.
const REFUSED: i32 = 126;
/// Above any pid that Linux gives, so that `kill` in the sandbox cannot hit another process by it.
const FIRST_PID: u32 = 1 << 22;

/// A command needs its pid before it is approved, so that is taken from the random end of its call's id.
pub fn pid_of(call: &ToolCall) -> u32 {
    let digits = call.id.get(call.id.len().saturating_sub(8)..).unwrap_or_default();
    FIRST_PID + (u32::from_str_radix(digits, 16).unwrap_or_default() >> 2)
}

impl Sandbox {
    pub(super) fn process_events(self, mut events: Streaming<CallEvent>) -> impl Stream<Item = Answer<Value>> {
        let events = try_stream! {
            let mut has_gap = false;
            let mut latest = None::<Box<ToolCall>>;
            while latest.as_ref().is_none_or(|call| call.state() != CallState::Finished) {
                let Some(next) = self.next_or_silence(events.message()).await.map_err(|late| why_late(late, &latest))? else {
                    // The SDKs take nothing before the start.
                    if latest.is_some() {
                        yield json!({ "keepalive": {} });
                    }
                    continue;
                };
                match next? .and_then(|event| event.event).ok_or_else(|| Kind::Failed.because("the stream broke off"))? {
                    Event::Call(call) => {
                        if latest.is_none() {
                            yield json!({ "start": { "pid": pid_of(&call) } });
                        }
                        latest = Some(call);
                    }
                    Event::Output(output) => {
                        let is_stdout = output.stream() == OutputStream::Stdout;
                        let stream = if is_stdout { "stdout" } else { "stderr" };
                        if output.skipped > 0 {
                            has_gap |= is_stdout && !is_on_terminal(latest.as_deref());
                            let note = format!("{} bytes of {stream} were dropped here (output)", output.skipped);
                            yield remark(latest.as_deref(), &note);
                        }
                        yield data(latest.as_deref(), stream, &output.data);
                    }
                }
            }
            for event in self.ending(&latest.unwrap_or_default(), has_gap).await? {
                yield event;
            }
        };
        events.map_ok(|event: Value| json!({ "event": event }))
    }

    /// Waits for a stream's next item. `None` means that it is time for a keepalive.
    pub(super) async fn next_or_silence<T>(&self, next: impl Future<Output = T>) -> Answer<Option<T>> {
        let end = self.deadline.map(|deadline| deadline + GRACE);
        if end.is_some_and(|end| end <= Instant::now()) {
            return Err(Kind::Late.because("the request's timeout has passed"));
        }
        let wake = Instant::now() + self.keepalive;
        Ok(timeout_at(end.map_or(wake, |end| end.min(wake)), next).await.ok())
    }

    /// A refusal is an exit with its reason on stderr, since that reaches a model through every framework.
    async fn ending(&self, call: &ToolCall, has_gap: bool) -> Answer<Vec<Value>> {
        let result = call.result.clone().unwrap_or_default();
        let failure = call.error.clone().map(Failure::from);
        let (exit_code, status) = match (call.outcome(), failure) {
            (Outcome::TimedOut, _) => {
                return Err(Kind::Late.because("the command was killed at its timeout, or at max_command_timeout"));
            }
            (_, Some(failure)) => match self.explain(failure.into()).await {
                Problem { kind: Kind::Refused, message } => {
                    return Ok(vec![remark(Some(call), &message), end(REFUSED, "refused", Some(message))]);
                }
                Problem { kind: Kind::Conflict, message } if self.time_left().is_none_or(|left| !left.is_zero()) => {
                    return Ok(vec![end(-1, "signal: killed", Some(format!("signal: killed; {message}")))]);
                }
                Problem { kind: Kind::Conflict, message } => return Err(Kind::Late.because(message)),
                Problem { kind: Kind::NotFound, message } => return Err(Kind::Invalid.because(message)),
                problem => return Err(problem),
            },
            _ => match result.exit_code {
                Some(code) => (code, format!("exit status {code}")),
                None => (-1, format!("signal: {}", name_of_signal(result.signal()))),
            },
        };
        if exit_code == 0 && has_gap {
            // A program takes success to mean that it has all of stdout, which may be an archive.
            return Err(Kind::NoSpace
                .because("the command succeeded, but part of its stdout was dropped (output); write it to a file"));
        } else if exit_code == 0 {
            return Ok(vec![end(0, &status, None)]);
        }
        let remarks = causes_of_failure(&result).into_iter().map(|cause| remark(Some(call), &cause));
        Ok(remarks.chain([end(exit_code, &status, Some(status.clone()))]).collect())
    }
}

fn why_late(late: Problem, call: &Option<Box<ToolCall>>) -> Problem {
    match call.as_ref().map(|call| (call.state(), &call.queued_by)) {
        Some((CallState::Pending, _)) => Kind::Late.because("the command was not approved within its timeout"),
        Some((CallState::Queued, limit)) => {
            Kind::Late.because(format_args!("the command's turn did not come ({limit})"))
        }
        _ => late,
    }
}

/// What the sandbox did to a command that has failed. A program has no other way to learn of it.
fn causes_of_failure(result: &CommandResult) -> Vec<String> {
    let limits = result.limits_hit.iter().filter(|&&limit| limit != Limit::Cpu as i32 && limit != Limit::Output as i32);
    let limits = limits.map(|&limit| format!("the command hit the limit on {}", client::json::word("Limit", limit)));
    let denials = result.denials.iter().take(8).map(|it| format!("the network does not allow {}", destination(it)));
    limits.chain(denials).collect()
}

fn name_of_signal(number: i32) -> String {
    match number {
        libc::SIGKILL => "killed".into(),
        libc::SIGTERM => "terminated".into(),
        number => number.to_string(),
    }
}

fn end(exit_code: i32, status: &str, error: Option<String>) -> Value {
    let mut end = json!({ "exitCode": exit_code, "exited": exit_code >= 0, "status": status });
    if let Some(error) = error {
        end["error"] = error.into();
    }
    json!({ "end": end })
}

fn remark(call: Option<&ToolCall>, text: &str) -> Value {
    data(call, "stderr", format!("sandboxd: {text}\n").as_bytes())
}

/// A terminal has one stream for all.
fn data(call: Option<&ToolCall>, stream: &str, bytes: &[u8]) -> Value {
    let stream = if is_on_terminal(call) { "pty" } else { stream };
    json!({ "data": { stream: BASE64_STANDARD.encode(bytes) } })
}

fn is_on_terminal(call: Option<&ToolCall>) -> bool {
    call.and_then(|call| call.command.as_ref()?.terminal).is_some()
}
