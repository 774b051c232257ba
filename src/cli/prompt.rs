//! Asking the person at the terminal for a decision.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use tonic::Streaming;

use super::{
    rehearsal::{self, Extent},
    render::{print, report},
};
use crate::{
    client::{Client, Failure, Giving},
    model::FunctionName,
    proto::*,
};

/// The most of a file that is shown at the terminal.
const PREVIEW_BYTES: usize = 64 << 10;

/// In a review of more lines than this, the command at the top may have scrolled off the screen.
const SCREEN_LINES: usize = 22;

#[derive(Debug, thiserror::Error)]
#[error("there is nobody to ask, since stdin has ended; pass --yes to approve")]
pub struct NoAnswer;

/// Where a person is asked, which decides what else they can answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    OneCall,
    /// More calls follow, so one can be skipped.
    Queue,
    /// The workspace ends with the command, so a snapshot would be of no use.
    Standalone,
}

pub async fn watch(client: &Client, org: Option<String>) -> Result<Streaming<ToolCall>> {
    let request = WatchPendingRequest { org: org.unwrap_or_default(), ..Default::default() };
    Ok(client.calls().watch_pending(request).await?.into_inner())
}

/// The next call that is still pending. It skips updates that went stale while the person was deciding.
pub async fn next_pending(client: &Client, pending: &mut Streaming<ToolCall>) -> Result<Option<ToolCall>> {
    while let Some(news) = pending.message().await? {
        if news.state() == CallState::Pending {
            let call = match client.call(&news.id).await {
                Err(error) if Failure::of(&error).reason == "CALL_NOT_FOUND" => continue,
                other => other?,
            };
            if call.state() == CallState::Pending && call.review == news.review {
                return Ok(Some(call));
            }
        }
    }
    Ok(None)
}

/// Shows the review, and carries the answer out. An approval comes with `giving`. `None` means that the call was skipped.
pub async fn ask(client: &Client, call: &ToolCall, mut giving: Giving, setting: Setting) -> Result<Option<ToolCall>> {
    let mut call = call.clone();
    present(client, &call, &giving).await?;
    loop {
        let proposed = call.review.as_ref().map_or(&[][..], |review| &review.proposed_grants);
        let rehearse = match rehearsal::is_readable(&call) {
            true => ", [d]iff and output",
            false if call.function == FunctionName::RunCommand.to_string() => ", [r]ehearse",
            false => "",
        };
        let files = if report::leaves_files_out(&call) { ", [f]iles" } else { "" };
        let skip = if setting == Setting::Queue { ", [s]kip" } else { "" };
        let grant = if proposed.is_empty() { "" } else { ", [g]rant NUMBER... [for 1h]" };
        let snapshot = if setting == Setting::Standalone { "" } else { ", sna[p]shot first" };
        let others = [files, rehearse, grant, snapshot, skip].concat();
        let answer = prompt(format!("Approve? [y]es, [n]o REASON, [v]iew PATH{others}: ")).await?;
        let (choice, rest) = answer.trim().split_once(' ').unwrap_or((answer.trim(), ""));
        match choice.to_lowercase().as_str() {
            "y" | "yes" if !rest.starts_with("for ") => return approve_with(client, &call, giving).await.map(Some),
            "y" | "yes" | "g" | "grant" => {
                let approved = async { approve_with(client, &call, with_typed(giving.clone(), rest, proposed)?).await };
                match approved.await {
                    Err(error) if Failure::of(&error).reason == "INVALID_ARGUMENT" => Failure::of(&error).print(),
                    other => return other.map(Some),
                }
            }
            "n" | "no" => {
                let request = RejectToolCallRequest { id: call.id.clone(), reason: rest.trim().into() };
                return Ok(Some(client.calls().reject_tool_call(request).await?.into_inner()));
            }
            "v" | "view" => match preview(client, &call, rest.trim()).await {
                Ok(text) => writeln!(io::stderr(), "{text}")?,
                Err(error) => Failure::of(&error).print(),
            },
            "f" | "files" => writeln!(io::stderr(), "{}", all_files(client, &call).await?)?,
            "r" | "rehearse" => match client.rehearse(&call.id).await {
                Ok(rehearsed) => {
                    call = rehearsed;
                    present(client, &call, &giving).await?;
                }
                Err(error) if Failure::of(&error).reason == "ALREADY_DECIDED" => return Err(error),
                Err(error) => Failure::of(&error).print(),
            },
            "d" | "diff" => match rehearsal::describe(client, &call, Extent::Whole).await {
                Ok(text) => writeln!(io::stderr(), "{text}")?,
                Err(error) => Failure::of(&error).print(),
            },
            "p" | "snapshot" if setting != Setting::Standalone => {
                giving.snapshot_first ^= true;
                print::note(if giving.snapshot_first {
                    "a snapshot will be taken first"
                } else {
                    "no snapshot will be taken"
                });
            }
            "s" | "skip" if setting == Setting::Queue => return Ok(None),
            _ => {}
        }
    }
}

/// Shows the review, and what else an approval would bring.
async fn present(client: &Client, call: &ToolCall, giving: &Giving) -> Result<()> {
    let review = describe(client, call, Extent::Start).await?;
    let mut reminders = report::Sheet::default();
    reminders.add("Again", if review.lines().count() > SCREEN_LINES { report::gist(call) } else { String::new() });
    reminders.add("Granting", giving.grants.join(", "));
    reminders.add("Snapshot", if giving.snapshot_first { "one will be taken first" } else { "" });
    Ok(writeln!(io::stderr(), "{}", joined([review, reminders.text()]))?)
}

fn joined(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Adds what was typed: proposals by their numbers or grants in full, and then perhaps `for DURATION`.
fn with_typed(mut giving: Giving, typed: &str, proposed: &[ProposedGrant]) -> Result<Giving> {
    let help = || Failure::invalid("name the grants, as in: g 1 3, or: g 'prefix:git status' for 2h");
    let words = shlex::split(typed).filter(|words| !words.is_empty()).ok_or_else(help)?;
    let (grants, duration) = words.split_at(words.iter().position(|word| word == "for").unwrap_or(words.len()));
    if let [_, duration @ ..] = duration {
        giving.duration = Some(humantime::parse_duration(&duration.join(" ")).map_err(Failure::invalid)?);
    }
    for word in grants {
        let number = word.parse::<usize>().ok();
        ensure!(number.is_none_or(|number| (1..=proposed.len()).contains(&number)), help());
        giving.grants.push(number.map_or(word, |number| &proposed[number - 1].scope).clone());
    }
    Ok(giving)
}

pub async fn show(client: &Client, call: &ToolCall) -> Result<()> {
    Ok(writeln!(io::stderr(), "{}", describe(client, call, Extent::Start).await?)?)
}

/// Describes a call. If it is pending and has stdin, a preview of that follows, and then comes this much of its rehearsal.
pub async fn describe(client: &Client, call: &ToolCall, extent: Extent) -> Result<String> {
    let has_stdin = call.state() == CallState::Pending && call.command.as_ref().is_some_and(|it| it.stdin_size > 0);
    let stdin = if has_stdin { preview(client, call, "").await? } else { String::new() };
    Ok(joined([report::describe(call), stdin, rehearsal::describe(client, call, extent).await?]))
}

pub async fn all_files(client: &Client, call: &ToolCall) -> Result<String> {
    Ok(report::file_table(&client.whole(call.clone()).await?.files))
}

pub async fn approve(client: &Client, call: &ToolCall) -> Result<ToolCall> {
    approve_with(client, call, Giving::default()).await
}

/// Waits for a call to succeed. With `yes`, it approves the call if that pauses.
pub async fn finish(client: &Client, mut call: Option<ToolCall>, yes: bool) -> Result<ToolCall> {
    if let Some(pending) = call.take_if(|call| yes && call.state() == CallState::Pending) {
        call = Some(approve(client, &pending).await?);
    }
    client.finished(call).await
}

pub async fn approve_with(client: &Client, call: &ToolCall, giving: Giving) -> Result<ToolCall> {
    let digest = call.review.as_ref().context("this call has needed no approval")?.digest.clone();
    client.approve(call.id.clone(), digest, giving).await
}

/// A file of the review or, without a path, the call's stdin.
async fn preview(client: &Client, call: &ToolCall, path: &str) -> Result<String> {
    let request = ReadReviewFileRequest { id: call.id.clone(), path: path.into(), ..Default::default() };
    let (shown, total) = client.read_for_review(request, 0, PREVIEW_BYTES).await?;
    let mut sheet = report::Sheet::default();
    sheet.add_lines(
        if path.is_empty() { "Input" } else { "Content" },
        String::from_utf8_lossy(&shown).trim_end_matches('\n'),
    );
    if total > shown.len() as u64 {
        sheet.add("", format!("{} more are not shown", print::size(total - shown.len() as u64)));
    }
    Ok(sheet.text())
}

pub async fn agrees(question: &str) -> Result<bool> {
    Ok(matches!(prompt(format!("{question} [y]es, [n]o: ")).await?.trim().to_lowercase().as_str(), "y" | "yes"))
}

async fn prompt(question: String) -> Result<String> {
    let read = move || {
        // What was typed before the review appeared is no answer to it.
        let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
        write!(io::stderr(), "{question}")?;
        io::stdin().lines().next().transpose()
    };
    Ok(tokio::task::spawn_blocking(read).await??.ok_or(NoAnswer)?)
}
