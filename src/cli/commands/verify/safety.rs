//! Checks of the image, approval, the network and teardown.

use anyhow::{Result, ensure};

use super::{
    finding::{Finding, Grade::*},
    requests::host_to_ask_for,
    trial::{Trial, refused},
};
use crate::{
    cli::render::report,
    client::{Failure, new_request_id},
    model::HOST_IMAGE,
    policy::HostName,
    proto::*,
};

pub async fn image(trial: &Trial) -> Result<Finding> {
    match trial.open_as(trial.asker.user.clone()).await.map(|session| session.profile.unwrap_or_default()) {
        Ok(profile) if profile.image_digest == HOST_IMAGE => {
            Ok((Warn, "sessions see the host's /usr; import and approve an image".into()))
        }
        Ok(profile) => Ok((Pass, format!("a session started from {} {}", profile.image, profile.image_digest))),
        Err(error) if Failure::of(&error).reason == "PERMISSION_DENIED" => Err(error),
        Err(error) => Ok((Fail, format!("no session can be opened: {}", Failure::of(&error)))),
    }
}

pub async fn approval(trial: &Trial) -> Result<Finding> {
    let workspace = trial.open().await?;
    // Where only offline commands are free, the review that matters is that of a command which names a host.
    let is_free = trial.policy.rulings.iter().any(|it| it.subject == "run_command" && it.mode() == Mode::Enabled);
    let host = host_to_ask_for(trial).await?.filter(|_| is_free && trial.profile.allow.is_empty());
    let subject = if host.is_some() { "offline commands are free; one that named a host" } else { "run_command" };
    let command = Command { shell: "echo >ran".into(), hosts: host.into_iter().collect(), ..Default::default() };
    let attempt = trial.send(&workspace, command).await?;
    let ToolCall { id, rule, .. } = attempt.call.clone();
    ensure!(
        attempt.call.state() == CallState::Pending,
        "run_command did not pause, by {rule}; if that is meant, pass --skip approval"
    );
    trial.approver.calls().reject_tool_call(RejectToolCallRequest { id, reason: "sandboxd verify".into() }).await?;
    let call = attempt.end().await?;
    ensure!(call.outcome() == Outcome::Rejected, "a rejected command ended as {}", report::status(&call));
    ensure!(trial.run(&workspace, "test ! -e ran").await?.exit_code == Some(0), "a rejected command has run");
    Ok((Pass, format!("{subject} paused, by {rule}; the rejected command never ran, and the next one did")))
}

/// Only looks names up, which the daemon answers itself, so that nothing is dialled even if the guard is broken.
pub async fn network(trial: &Trial) -> Result<Finding> {
    let denied = trial.profile.deny.iter().filter_map(|rule| rule.replace('*', "verify").parse::<HostName>().ok());
    let mut names: Vec<_> = denied.take(32).map(|name| name.as_str().to_owned()).collect();
    names.push(format!("{}.invalid", new_request_id()));
    let line = format!("for name in {}; do getent ahostsv4 $name || nslookup $name; done", names.join(" "));
    let workspace = trial.open().await?;
    if trial.run(&workspace, "command -v getent || command -v nslookup").await?.exit_code != Some(0) {
        return Ok((NotTried, "the image has neither getent nor nslookup".into()));
    }
    let denials = trial.run(&workspace, &line).await?.denials;
    for name in &names {
        ensure!(denials.iter().any(|denial| denial.host == *name), "{name} was not denied");
    }
    Ok((
        Pass,
        format!(
            "a name that is not allowed and {} that are denied did not resolve, and were reported",
            names.len() - 1
        ),
    ))
}

pub async fn teardown(trial: &Trial) -> Result<Finding> {
    let workspace = trial.open().await?;
    let attempt = trial.start(&workspace, "sleep 10 & sleep 10", None).await?;
    trial.clear_up().await;
    let call = attempt.end().await?;
    ensure!(
        call.outcome() == Outcome::Cancelled,
        "a command in a deleted conversation ended as {}",
        report::status(&call)
    );
    ensure!(call.result.is_none_or(|result| result.left_running.is_empty()), "a process outlived its conversation");
    refused(
        trial.ask(&workspace, "true", None).await,
        "CONVERSATION_DELETED",
        "a deleted conversation took a command",
    )?;
    Ok((Pass, "deleting the conversation ended its command, and it takes no more".into()))
}
