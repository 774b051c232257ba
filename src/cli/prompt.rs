//! Asking the person at the terminal for a decision.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use tonic::Streaming;

use super::render::{print, report};
use crate::{
    client::{Client, Failure, Giving},
    model::escape,
    proto::*,
};

/// The most of a file that is shown at the terminal.
const PREVIEW_BYTES: usize = 64 << 10;

/// In a review of more lines than this, the command at the top may have scrolled off the screen.
const SCREEN_LINES: usize = 22;

#[derive(Debug, thiserror::Error)]
#[error("there is nobody to ask, since stdin has ended; pass --yes to approve")]
pub struct NoAnswer;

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
pub async fn ask(client: &Client, call: &ToolCall, giving: Giving, may_skip: bool) -> Result<Option<ToolCall>> {
    let review = describe(client, call).await?;
    writeln!(io::stderr(), "{review}")?;
    if review.lines().count() > SCREEN_LINES {
        writeln!(io::stderr(), "{:<12}{}", "Again", escape(&report::gist(call)))?;
    }
    if !giving.grants.is_empty() {
        writeln!(io::stderr(), "{:<12}{}", "Granting", escape(&giving.grants.join(", ")))?;
    }
    let proposed = call.review.as_ref().map_or(&[][..], |review| &review.proposed_grants);
    loop {
        let files = if report::leaves_files_out(call) { ", [f]iles" } else { "" };
        let skip = if may_skip { ", [s]kip" } else { "" };
        let grant = if proposed.is_empty() { "" } else { ", [g]rant NUMBER... [for 1h]" };
        let answer = prompt(format!("Approve? [y]es, [n]o REASON, [v]iew PATH{files}{grant}{skip}: ")).await?;
        let (choice, rest) = answer.trim().split_once(' ').unwrap_or((answer.trim(), ""));
        match choice.to_lowercase().as_str() {
            "y" | "yes" if !rest.starts_with("for ") => return approve_with(client, call, giving).await.map(Some),
            "y" | "yes" | "g" | "grant" => {
                let approved = async { approve_with(client, call, with_typed(giving.clone(), rest, proposed)?).await };
                match approved.await {
                    Err(error) if Failure::of(&error).reason == "INVALID_ARGUMENT" => Failure::of(&error).print(),
                    other => return other.map(Some),
                }
            }
            "n" | "no" => {
                let request = RejectToolCallRequest { id: call.id.clone(), reason: rest.trim().into() };
                return Ok(Some(client.calls().reject_tool_call(request).await?.into_inner()));
            }
            "v" | "view" => match preview(client, call, rest.trim()).await {
                Ok(text) => writeln!(io::stderr(), "{text}")?,
                Err(error) => Failure::of(&error).print(),
            },
            "f" | "files" => writeln!(io::stderr(), "{}", all_files(client, call).await?)?,
            "s" | "skip" if may_skip => return Ok(None),
            _ => {}
        }
    }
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
    Ok(writeln!(io::stderr(), "{}", describe(client, call).await?)?)
}

/// Describes a call. If it is pending and has stdin, a preview of that follows.
pub async fn describe(client: &Client, call: &ToolCall) -> Result<String> {
    let has_stdin = call.state() == CallState::Pending && call.command.as_ref().is_some_and(|it| it.stdin_size > 0);
    match has_stdin {
        true => Ok(format!("{}\n{}", report::describe(call), preview(client, call, "").await?)),
        false => Ok(report::describe(call)),
    }
}

pub async fn all_files(client: &Client, call: &ToolCall) -> Result<String> {
    Ok(report::file_table(&client.whole(call.clone()).await?.files))
}

pub async fn approve(client: &Client, call: &ToolCall) -> Result<ToolCall> {
    approve_with(client, call, Giving::default()).await
}

pub async fn approve_with(client: &Client, call: &ToolCall, giving: Giving) -> Result<ToolCall> {
    let digest = call.review.as_ref().context("this call has needed no approval")?.digest.clone();
    client.approve(call.id.clone(), digest, giving).await
}

/// A file of the review or, without a path, the call's stdin.
async fn preview(client: &Client, call: &ToolCall, path: &str) -> Result<String> {
    let request = ReadReviewFileRequest { id: call.id.clone(), path: path.into() };
    let mut chunks = client.calls().read_review_file(request).await?.into_inner();
    let mut shown = Vec::new();
    let mut total = 0;
    // Read to the end, since only then does the daemon report bytes that differ from the reviewed ones.
    while let Some(chunk) = chunks.message().await? {
        total += chunk.data.len();
        shown.extend(chunk.data.iter().take(PREVIEW_BYTES - shown.len()));
    }
    let mut sheet = report::Sheet::default();
    sheet.add_lines(
        if path.is_empty() { "Input" } else { "Content" },
        String::from_utf8_lossy(&shown).trim_end_matches('\n'),
    );
    if total > shown.len() {
        sheet.add("", format!("{} more are not shown", print::size((total - shown.len()) as u64)));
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
