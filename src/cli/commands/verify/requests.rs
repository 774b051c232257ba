//! Checks of what an approver can add to the policy: grants, and hosts on request.

use anyhow::{Context, Result, ensure};
use humantime::format_duration;

use super::{
    finding::{Finding, Grade::*},
    trial::{Trial, refused},
};
use crate::{
    cli::{prompt, render::print::span},
    client::{Giving, Workspace},
    policy::{HostName, Rule},
    proto::*,
};

/// No `allow` rule matches a line with a redirection, so the function's own mode decides.
const LINE: &str = ": >probe";

pub async fn grants(trial: &Trial) -> Result<Finding> {
    let users = match &trial.policy.self_approval[..] {
        [] => "no user approves their own agent".into(),
        functions => format!("a user may decide their own {}", functions.join(", ")),
    };
    let workspace = trial.open().await?;
    let first = trial.ask(&workspace, LINE, None).await?.call;
    let pauses = async |workspace: &Workspace| {
        anyhow::Ok(trial.ask(workspace, LINE, None).await?.call.state() == CallState::Pending)
    };
    if first.state() != CallState::Pending {
        let should_pause =
            trial.policy.rulings.iter().any(|it| it.subject == "run_command" && it.mode() == Mode::Confirm);
        ensure!(!should_pause, "a command ran with neither an approval nor a grant");
        return Ok((Pass, format!("commands need no approval, so no grant adds to that; {users}")));
    }
    let giving = Giving { grants: vec!["commands".into()], ..Giving::default() };
    let approved = prompt::approve_with(&trial.approver, &first, giving).await;
    let longest = span(trial.policy.max_grant);
    if longest.is_zero() {
        refused(approved, "INVALID_ARGUMENT", "a grant was given, though max_grant is zero")?;
        return Ok((Pass, format!("grants are off, and one was refused; {users}")));
    }
    let id = approved?.decision.and_then(|mut it| it.grants.pop()).context("the approval has no grant")?.id;
    let next = trial.ask(&workspace, LINE, None).await?.call;
    if next.state() == CallState::Pending {
        return Ok((Pass, format!("a grant lifts no command, by {}; {users}", next.rule)));
    }
    ensure!(pauses(&trial.open().await?).await?, "a grant held in another conversation");
    trial.approver.calls().revoke_grant(RevokeGrantRequest { id }).await?;
    ensure!(pauses(&workspace).await?, "a grant held after it was revoked");
    let permitted = format!("an approver can let every command run for up to {}", format_duration(longest));
    Ok((Pass, format!("{permitted}; that held in one conversation only, until it was revoked; {users}")))
}

/// Only looks a name up, which the daemon answers itself, so that nothing is dialled.
pub async fn hosts(trial: &Trial) -> Result<Finding> {
    let workspace = trial.open().await?;
    let naming =
        |host: &str, line: &str| Command { shell: line.into(), hosts: vec![host.into()], ..Default::default() };
    let unlisted = trial.send(&workspace, naming("verify.invalid:1", "true")).await;
    refused(unlisted, "FUNCTION_DISABLED", "a host that is not in network.ask could be asked for")?;
    let rules = trial.profile.ask.join(", ");
    let Some(host) = host_to_ask_for(trial).await? else {
        return Ok(match rules.is_empty() {
            true => (Pass, "no host can be asked for, and a request was refused".into()),
            false => (NotTried, format!("an approver can open {rules}, where no name was found to try")),
        });
    };
    let name = host.split(':').next().unwrap_or_default();
    let look_up = format!("getent ahostsv4 {name} || nslookup {name}");
    if trial.run(&workspace, "command -v getent || command -v nslookup").await?.exit_code != Some(0) {
        return Ok((NotTried, format!("an approver can open {rules}; the image has neither getent nor nslookup")));
    }
    let attempt = trial.send(&workspace, naming(&host, &look_up)).await?;
    ensure!(attempt.call.state() == CallState::Pending, "a command that named {host} did not pause");
    prompt::approve(&trial.approver, &attempt.call).await?;
    let opened = attempt.end().await?.result.unwrap_or_default();
    ensure!(opened.denials.is_empty(), "{host} was denied to the command that was approved for it");
    let afterwards = trial.run(&workspace, &look_up).await?;
    ensure!(afterwards.denials.iter().any(|it| it.host == name), "{host} stayed open after its command");

    let tried = format!("{host} was open only during the command that was approved for it");
    Ok(match trial.profile.ask.iter().any(|rule| rule == "*") {
        true => (Warn, format!("an approver can open any public name; {tried}")),
        false => (Pass, format!("an approver can open {rules}; {tried}")),
    })
}

/// A name, perhaps with a port, that is closed until an approver opens it.
pub async fn host_to_ask_for(trial: &Trial) -> Result<Option<String>> {
    for rule in &trial.profile.ask {
        let example = if rule == "*" { "verify.example.org".into() } else { rule.replace('*', "verify") };
        let first_of_preset =
            Rule::requested(rule).ok().filter(|_| rule.starts_with('@')).and_then(|it| it.hosts().next());
        let host = first_of_preset.map_or(example, |host| host.to_string());
        if host.split(':').next().is_some_and(|name| name.parse::<HostName>().is_ok()) {
            let inquiry = ExplainPolicyRequest { host: host.clone(), ..trial.asker.clone() };
            let rulings = trial.client.admin().explain_policy(inquiry).await?.into_inner().rulings;
            if rulings.iter().any(|ruling| ruling.mode() == Mode::Confirm) {
                return Ok(Some(host));
            }
        }
    }
    Ok(None)
}
