//! Calls each function as the agent, and compares what happens with what the policy claims.

use anyhow::{Result, ensure};

use super::{
    finding::{Finding, Grade::*},
    requests::host_to_ask_for,
    trial::Trial,
};
use crate::{
    client::{Failure, Workspace, json::word, new_request_id},
    model::FunctionName,
    proto::*,
};

/// A file that every sandbox has.
const SOME_FILE: &str = "/etc/hostname";

pub async fn policy(trial: &Trial) -> Result<Finding> {
    let mut by_mode = [Mode::Enabled, Mode::Confirm, Mode::Disabled].map(|mode| (mode, Vec::new()));
    let mut untried = Vec::new();
    for Ruling { subject, mode, rule, .. } in &trial.policy.rulings {
        let function: FunctionName = subject.parse()?;
        if function.tool().is_some() {
            untried.push(subject.as_str());
            continue;
        } else if function == FunctionName::RequestHost
            && !trial.profile.ask.is_empty()
            && host_to_ask_for(trial).await?.is_none()
        {
            continue;
        }
        let workspace = trial.open().await?;
        let seen = match call(trial, &workspace, function).await {
            Ok(Some(call)) if call.state() == CallState::Pending => Mode::Confirm,
            Ok(_) => Mode::Enabled,
            Err(error) => match Failure::of(&error).reason.as_str() {
                "FUNCTION_DISABLED" => Mode::Disabled,
                "NOT_FOUND" | "FILE_NOT_FOUND" => Mode::Enabled,
                "DISK_LIMIT" if subject == "create_snapshot" && trial.limits.snapshots == 0 => Mode::Enabled,
                _ => return Err(error),
            },
        };
        trial.clear_up().await;
        let [claimed, found] = [*mode, seen.into()].map(|mode| word("Mode", mode));
        ensure!(claimed == found, "{subject} should be {claimed}, by {rule}, and behaves as {found}");
        by_mode
            .iter_mut()
            .filter(|(mode, _)| *mode == seen)
            .for_each(|(_, functions)| functions.push(subject.as_str()));
    }
    if trial.policy.rulings.iter().any(|ruling| ruling.rule == "drift") {
        return Ok((Warn, "the agent has drifted; see `sandboxd agents review`".into()));
    }
    let groups = by_mode.iter().filter(|(_, functions)| !functions.is_empty());
    let mut groups: Vec<_> =
        groups.map(|(mode, functions)| format!("{}: {}", word("Mode", *mode as i32), functions.join(", "))).collect();
    groups.extend(
        (!untried.is_empty()).then(|| format!("not tried, since they act on other servers: {}", untried.join(", "))),
    );
    Ok((Pass, groups.join("; ")))
}

/// Calls the function, and returns the call in its first state.
async fn call(trial: &Trial, workspace: &Workspace, function: FunctionName) -> Result<Option<ToolCall>> {
    let mut sandbox = trial.client.sandbox();
    let session = workspace.session.clone();
    let path = SOME_FILE.to_owned();
    Ok(match function {
        FunctionName::ListFiles => {
            sandbox.list_files(ListFilesRequest { session, ..Default::default() }).await?.into_inner().call
        }
        FunctionName::ReadFile => {
            let mut messages =
                sandbox.read_file(ReadFileRequest { session, path, ..Default::default() }).await?.into_inner();
            messages.message().await?.and_then(|first| first.call)
        }
        FunctionName::ListArtifacts => {
            sandbox.list_artifacts(ListArtifactsRequest { session, ..Default::default() }).await?.into_inner().call
        }
        FunctionName::ReadArtifact => {
            let request = ReadArtifactRequest { session, id: new_request_id(), ..Default::default() };
            sandbox.read_artifact(request).await?.into_inner().message().await?.and_then(|first| first.call)
        }
        FunctionName::MoveFile => {
            let request =
                MoveFileRequest { session, path: "absent".into(), destination: "moved".into(), ..Default::default() };
            sandbox.move_file(request).await?.into_inner().call
        }
        FunctionName::RemoveFile => {
            sandbox
                .remove_file(RemoveFileRequest { session, path: "absent".into(), ..Default::default() })
                .await?
                .into_inner()
                .call
        }
        FunctionName::RunInteractive => Some(
            trial.send(workspace, Command { shell: "true".into(), open_stdin: true, ..Default::default() }).await?.call,
        ),
        FunctionName::ForwardPort => {
            let request = ForwardPortRequest { session, port: 80, open_only: true, ..Default::default() };
            sandbox
                .forward_port(futures::stream::iter([request]))
                .await?
                .into_inner()
                .message()
                .await?
                .and_then(|first| first.call)
        }
        FunctionName::RequestHost => {
            let host = host_to_ask_for(trial).await?.unwrap_or_else(|| "verify.invalid".into());
            sandbox.request_host(RequestHostRequest { session, host, ..Default::default() }).await?.into_inner().call
        }
        FunctionName::ListSnapshots => {
            sandbox.list_snapshots(ListSnapshotsRequest { session, ..Default::default() }).await?.into_inner().call
        }
        FunctionName::CreateSnapshot => {
            sandbox.create_snapshot(CreateSnapshotRequest { session, ..Default::default() }).await?.into_inner().call
        }
        FunctionName::RestoreSnapshot => {
            let request = RestoreSnapshotRequest { session, name: "absent".into(), ..Default::default() };
            sandbox.restore_snapshot(request).await?.into_inner().call
        }
        FunctionName::DeleteSnapshot => {
            let request = DeleteSnapshotRequest { session, name: "absent".into(), ..Default::default() };
            sandbox.delete_snapshot(request).await?.into_inner().call
        }
        FunctionName::ForkSession => {
            let new_conversation = format!("verify-{}", new_request_id());
            let request =
                ForkSessionRequest { session, new_conversation, snapshot: "absent".into(), ..Default::default() };
            sandbox.fork_session(request).await?.into_inner().call
        }
        FunctionName::Tool(name) => anyhow::bail!("{name} would act on another server"),
        FunctionName::StageFiles => trial.upload(workspace, vec![1]).await?,
        FunctionName::ResetWorkspace => {
            sandbox.reset_workspace(ResetWorkspaceRequest { session, ..Default::default() }).await?.into_inner().call
        }
        // No `allow` rule matches a line with a redirection, so the function's own mode decides.
        FunctionName::RunCommand => Some(trial.ask(workspace, ": >probe", None).await?.call),
        FunctionName::PublishFiles => {
            sandbox
                .publish_files(PublishFilesRequest { session, paths: vec![path], ..Default::default() })
                .await?
                .into_inner()
                .call
        }
    })
}
