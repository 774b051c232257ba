//! `sandboxd calls`.

use std::time::SystemTime;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::{
    cli::{
        follow::{Sink, Source, follow},
        options::Global,
        paging::pages,
        prompt,
        rehearsal::{self, Extent},
        render::{print, report},
    },
    client::{Client, Giving, json},
    model::describe_approver,
    proto::*,
};

#[derive(Subcommand)]
pub enum Calls {
    /// List calls, newest first
    List(Filter),
    /// Show a call: its review, decision and result
    Show {
        id: String,
        /// List all of its files, in place of the rest
        #[arg(long)]
        files: bool,
    },
    /// Run a pending command in a throwaway sandbox, and show its review with all that it did
    Rehearse { id: String },
    /// Approve a pending call, after showing its review
    Approve {
        id: String,
        /// Approve without asking, if the review still has this digest
        #[arg(long)]
        digest: Option<String>,
        /// Approve whatever the review now is, without asking
        #[arg(long, short, conflicts_with = "digest")]
        yes: bool,
        #[command(flatten)]
        giving: Giving,
    },
    /// Reject a pending call
    Reject {
        id: String,
        /// What the agent is told
        #[arg(long)]
        reason: String,
    },
    /// End a call, and kill all that it started
    Cancel { id: String },
    /// Signal all that a command has started
    Signal {
        id: String,
        /// Such as INT, SIGTERM or 9
        #[arg(value_parser = signal)]
        signal: u32,
    },
    /// Print a command's output, following it until it ends
    Output { id: String },
}

#[derive(Args)]
pub struct Filter {
    /// Only calls that wait for a decision
    #[arg(long)]
    pending: bool,
    #[arg(short, long, value_name = "ID")]
    conversation: Option<String>,
    #[arg(long)]
    org: Option<String>,
    #[arg(long)]
    user: Option<String>,
    #[arg(long)]
    agent: Option<String>,
    #[arg(long)]
    function: Option<String>,
    #[arg(long, value_parser = json::number("Outcome"))]
    outcome: Option<i32>,
    /// A time such as 2030-01-31T09:00:00Z, or an age such as 2h
    #[arg(long, value_parser = moment)]
    since: Option<SystemTime>,
    /// Likewise
    #[arg(long, value_parser = moment)]
    until: Option<SystemTime>,
    /// The most calls to list
    #[arg(long, default_value_t = 100)]
    limit: usize,
}

impl Calls {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        let mut calls = client.calls();
        let call = match self {
            Self::List(filter) => return filter.list(&client, global.json).await,
            Self::Output { id } => return output(&client, id, global.json).await,
            Self::Signal { id, signal } => {
                let answer = client.sandbox().signal_command(SignalCommandRequest { id, signal }).await?.into_inner();
                return print::outcome(global.json, &answer, "signalled");
            }
            Self::Show { id, files } => {
                let call = client.call(&id).await?;
                return match (global.json, files) {
                    (true, _) => print::json(&json::of(&client.whole(call).await?)),
                    (false, true) => print::line(prompt::all_files(&client, &call).await?),
                    (false, false) => print::line(prompt::describe(&client, &call, Extent::Start).await?),
                };
            }
            Self::Rehearse { id } => {
                let call = client.rehearse(&id).await?;
                return match global.json {
                    true => print::json(&rehearsal::as_json(&client, &call).await?),
                    false => print::line(prompt::describe(&client, &call, Extent::Whole).await?),
                };
            }
            Self::Approve { id, digest: Some(digest), giving, .. } => client.approve(id, digest, giving).await?,
            Self::Approve { id, yes, giving, .. } => match client.call(&id).await? {
                call if yes || call.state() != CallState::Pending => {
                    prompt::show(&client, &call).await?;
                    prompt::approve_with(&client, &call, giving).await?
                }
                call => prompt::ask(&client, &call, giving, prompt::Setting::OneCall).await?.unwrap_or(call),
            },
            Self::Reject { id, reason } => {
                calls.reject_tool_call(RejectToolCallRequest { id, reason }).await?.into_inner()
            }
            Self::Cancel { id } => {
                let call =
                    calls.cancel_tool_call(CancelToolCallRequest { id, ..Default::default() }).await?.into_inner();
                return print::outcome(global.json, &call, format_args!("{} {}", call.id, report::status(&call)));
            }
        };
        print::outcome(global.json, &call, report::decided(&call))
    }
}

impl Filter {
    async fn list(self, client: &Client, as_json: bool) -> Result<()> {
        let request = ListToolCallsRequest {
            page_size: self.limit.min(1000) as u32,
            org: self.org.unwrap_or_default(),
            conversation: self.conversation.unwrap_or_default(),
            user: self.user.unwrap_or_default(),
            agent: self.agent.unwrap_or_default(),
            function: self.function.unwrap_or_default(),
            state: if self.pending { CallState::Pending.into() } else { 0 },
            outcome: self.outcome.unwrap_or_default(),
            since: self.since.map(Into::into),
            until: self.until.map(Into::into),
            ..Default::default()
        };
        let calls = pages(self.limit, async |page_token| {
            let page = client
                .calls()
                .list_tool_calls(ListToolCallsRequest { page_token, ..request.clone() })
                .await?
                .into_inner();
            Ok((page.calls, page.next_page_token))
        })
        .await?;
        print::listing(
            as_json,
            &calls,
            ["ID", "MADE", "CONVERSATION", "USER", "FUNCTION", "STATUS", "RULE", "DECIDED BY", "REQUEST"],
            |call| {
                let ToolCall { id, conversation, user, function, .. } = call.clone();
                [
                    id,
                    print::time(call.create_time),
                    conversation,
                    user,
                    function,
                    report::status(call),
                    call.rule.clone(),
                    decider(call),
                    report::gist(call),
                ]
            },
        )
    }
}

/// Who decided the call, or gave the grant that it ran under.
fn decider(call: &ToolCall) -> String {
    let approver = call.decision.as_ref().map(|it| (&it.principal, &it.user));
    let giver = call.grants.first().map(|it| (&it.giver, &it.giver_user));
    approver.or(giver).map(|(principal, user)| describe_approver(principal, Some(user))).unwrap_or_default()
}

async fn output(client: &Client, id: String, as_json: bool) -> Result<()> {
    // The output is escaped, so that a workload cannot send control sequences to an approver's terminal.
    let mut sink = Sink { collect: as_json, escape: true, ..Sink::default() };
    follow(client, Source::Call(id), &mut sink, |_| {}).await?;
    let [stdout, stderr] = sink.collected();
    if as_json { print::json(&serde_json::json!({ "stdout": stdout, "stderr": stderr })) } else { Ok(()) }
}

pub fn moment(text: &str) -> Result<SystemTime, String> {
    let age = humantime::parse_duration(text).ok().and_then(|age| SystemTime::now().checked_sub(age));
    age.or_else(|| humantime::parse_rfc3339_weak(text).ok()).ok_or_else(|| "use a time in RFC 3339, or an age".into())
}

fn signal(text: &str) -> Result<u32, &'static str> {
    let named = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse::<nix::sys::signal::Signal>();
    named.map(|signal| signal as u32).or_else(|_| text.parse()).map_err(|_| "use a signal's name or number")
}
