//! `sandboxd verify`: the checklist before an agent goes to production. Each check tries what it reports on.

mod finding;
mod functions;
mod limits;
mod requests;
mod safety;
mod trial;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::json;

use self::{
    finding::{Finding, Grade},
    trial::Trial,
};
use crate::{
    cli::{
        interruption::interruption,
        options::{Asker, Global, token},
        render::print,
    },
    client::Failure,
};

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    asker: Asker,
    /// Leave a check out; may be repeated
    #[arg(long, value_name = "CHECK")]
    skip: Vec<Check>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Check {
    Image,
    Approval,
    Timeout,
    FileSize,
    TransferIn,
    TransferOut,
    UserConcurrency,
    OrgConcurrency,
    Network,
    Hosts,
    Grants,
    Policy,
    Teardown,
}

impl Verify {
    pub async fn execute(self, global: &Global) -> Result<ExitCode> {
        let client = global.connect().await?;
        let approver = match token("SANDBOXD_APPROVER_TOKEN") {
            Some(token) => global.connect_as(Some(token)).await?,
            None => client.clone(),
        };
        let trial = Trial::new(client, approver, self.asker.inquiry()).await?;
        let mut findings = Vec::new();
        let mut interrupted = Box::pin(interruption()?);
        for &check in Check::value_variants() {
            let outcome = tokio::select! {
                outcome = self.attempt(check, &trial) => Some(outcome),
                () = &mut interrupted => None,
            };
            trial.clear_up().await;
            let Some(outcome) = outcome else { return Ok((128 + libc::SIGINT as u8).into()) };
            let (grade, detail) = outcome.unwrap_or_else(|error| grade_error(&error));
            if !global.json {
                print::line(format_args!(
                    "{:<11}{check:<18}{}",
                    grade.to_string().replace('_', " "),
                    crate::model::escape(&detail)
                ))?;
            }
            findings
                .push((grade, json!({ "check": check.to_string(), "result": grade.to_string(), "detail": detail })));
        }
        let has_failed = findings.iter().any(|(grade, _)| *grade == Grade::Fail);
        if global.json {
            print::json(&findings.into_iter().map(|(_, finding)| finding).collect())?;
        }
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    async fn attempt(&self, check: Check, trial: &Trial) -> Result<Finding> {
        match check {
            _ if self.skip.contains(&check) => Ok((Grade::NotTried, "left out with --skip".into())),
            Check::Image => safety::image(trial).await,
            Check::Approval => safety::approval(trial).await,
            Check::Timeout => limits::timeout(trial).await,
            Check::FileSize => limits::file_size(trial).await,
            Check::TransferIn => limits::transfer_in(trial).await,
            Check::TransferOut => limits::transfer_out(trial).await,
            Check::UserConcurrency => {
                limits::concurrency(trial, "commands_per_user", trial.policy.commands_per_user).await
            }
            Check::OrgConcurrency => {
                limits::concurrency(trial, "commands_per_org", trial.policy.commands_per_org).await
            }
            Check::Network => safety::network(trial).await,
            Check::Hosts => requests::hosts(trial).await,
            Check::Grants => requests::grants(trial).await,
            Check::Policy => functions::policy(trial).await,
            Check::Teardown => safety::teardown(trial).await,
        }
    }
}

fn grade_error(error: &anyhow::Error) -> Finding {
    let Failure { reason, message, .. } = Failure::of(error);
    match reason.as_str() {
        "FUNCTION_DISABLED" | "IMAGE_NOT_APPROVED" | "AGENT_NOT_ALLOWED" | "CONCURRENCY_LIMIT" => {
            (Grade::NotTried, message)
        }
        "PERMISSION_DENIED" => (
            Grade::NotTried,
            format!("{message}; set SANDBOXD_TOKEN to a runtime's and SANDBOXD_APPROVER_TOKEN to an approver's"),
        ),
        _ => (Grade::Fail, message),
    }
}
