//! Checks that run into a limit.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use humantime::format_duration;

use super::{
    finding::{Finding, Grade::*},
    trial::{Trial, refused},
};
use crate::{
    cli::render::{
        print::{size, span},
        report,
    },
    client::Failure,
    proto::*,
};

/// Limits above these values are not tried, since that would burden the host.
const MAX_UPLOAD: u64 = 4 << 30;
const MAX_FILES: u64 = 256;
const MAX_COMMANDS: u32 = 512;

pub async fn timeout(trial: &Trial) -> Result<Finding> {
    let workspace = trial.open().await?;
    let longest = span(trial.limits.max_command_timeout);
    let short = longest.min(Duration::from_secs(1));
    let call = trial.start(&workspace, "sleep 10 & sleep 10", Some(short)).await?.end().await?;
    ensure!(
        call.outcome() == Outcome::TimedOut,
        "a command that outlasts its timeout ended as {}",
        report::status(&call)
    );
    ensure!(call.result.is_some_and(|result| result.left_running.is_empty()), "the timeout left a child running");
    let too_long = trial.ask(&workspace, "true", Some(longest + Duration::from_secs(1))).await;
    refused(too_long, "INVALID_ARGUMENT", "a timeout over max_command_timeout was accepted")?;
    Ok((Pass, format!("a command and its child were ended on time, and over {} is refused", format_duration(longest))))
}

pub async fn file_size(trial: &Trial) -> Result<Finding> {
    let limit = trial.limits.file_size_bytes;
    if limit >= MAX_UPLOAD {
        return Ok((NotTried, format!("{} is too much to send", size(limit))));
    }
    let workspace = trial.open().await?;
    refused(trial.upload(&workspace, vec![limit + 1]).await, "TRANSFER_LIMIT", "a file over the limit went in")?;
    trial.make_file(&workspace, "large", limit + 1).await?;
    refused(trial.download(&workspace, "large").await, "TRANSFER_LIMIT", "a file over the limit came out")?;
    Ok((Pass, format!("a file over {} was refused, in and out", size(limit))))
}

pub async fn transfer_in(trial: &Trial) -> Result<Finding> {
    let limit = trial.limits.transfer_in_bytes;
    let Some(sizes) = just_over(limit, trial).filter(|_| limit < MAX_UPLOAD) else {
        return Ok((NotTried, format!("{} is too much to send", size(limit))));
    };
    refused(trial.upload(&trial.open().await?, sizes).await, "TRANSFER_LIMIT", "an upload over the limit went in")?;
    Ok((Pass, format!("an upload over {} was refused", size(limit))))
}

pub async fn transfer_out(trial: &Trial) -> Result<Finding> {
    let limit = trial.limits.transfer_out_bytes;
    let Some(sizes) = just_over(limit, trial) else {
        return Ok((NotTried, format!("{} takes too many files", size(limit))));
    };
    let workspace = trial.open().await?;
    trial.make_file(&workspace, "large", sizes[0]).await?;
    let all = async {
        for _ in sizes {
            trial.download(&workspace, "large").await?;
        }
        Ok(())
    };
    refused(all.await, "TRANSFER_LIMIT", "more than the limit came out")?;
    Ok((Pass, format!("reading over {} in an hour was refused", size(limit))))
}

/// The sizes of files that are each within `file_size`, and together over `total`.
fn just_over(total: u64, trial: &Trial) -> Option<Vec<u64>> {
    let each = trial.limits.file_size_bytes.min(total.saturating_add(1));
    let count = total.checked_div(each)? + 1;
    (count <= MAX_FILES.min(trial.limits.files_per_transfer.into())).then(|| vec![each; count as usize])
}

/// Starts commands until one has to wait, with a new user whenever another limit than this one is in the way.
pub async fn concurrency(trial: &Trial, name: &str, limit: u32) -> Result<Finding> {
    if limit > MAX_COMMANDS {
        return Ok((NotTried, format!("{limit} commands are too many to start")));
    }
    let per_user = if name == "commands_per_user" { u32::MAX } else { trial.policy.commands_per_user.max(1) };
    let mut workspace = trial.open().await?;
    let longest = span(trial.limits.max_command_timeout);
    let mut running = Vec::new();
    for count in 0..=limit {
        if count > 0 && count % per_user == 0 {
            workspace = trial.client.workspace(trial.open_as(format!("verify-{count}")).await?);
        }
        let waits_under = match trial.start(&workspace, "sleep 300", Some(longest)).await {
            Ok(attempt) if attempt.call.start_time.is_some() => {
                running.push(attempt.call.id);
                continue;
            }
            Ok(attempt) => attempt.call.queued_by,
            // Where calls may not queue, the limit refuses the command at once.
            Err(error) if Failure::of(&error).message.ends_with(&format!("({name})")) => name.into(),
            Err(error) => return Err(error),
        };
        return Ok(match waits_under == name {
            true => (Pass, format!("with {count} of our commands running, the next had to wait")),
            false => (NotTried, format!("{waits_under} is reached first")),
        });
    }
    if trial.client.call(&running[0]).await?.state() == CallState::Finished {
        return Ok((NotTried, "the first command ended before the last had started".into()));
    }
    bail!("{} commands ran at once, over the limit of {limit}", running.len())
}
