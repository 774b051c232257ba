//! `sandboxd sessions`.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        prompt,
        render::{print, report::Sheet},
    },
    client::{Client, json, new_request_id},
    model::escape,
    proto::*,
};

#[derive(Subcommand)]
pub enum Sessions {
    /// List sessions, newest first
    List {
        #[arg(long)]
        org: Option<String>,
        #[arg(long)]
        user: Option<String>,
        #[arg(long, value_parser = json::number("SessionState"))]
        state: Option<i32>,
    },
    /// Show a session, with its limits and isolation
    Show(Named),
    /// Make a new conversation whose workspace starts as a copy of this one's
    Fork {
        #[command(flatten)]
        session: Named,
        /// An id that has never been used
        new_conversation: String,
        /// Copy this snapshot, and not the workspace as it is now
        #[arg(long, value_name = "NAME")]
        snapshot: Option<String>,
    },
    /// Stop a session's processes and empty its workspace; this needs approval by default
    Reset {
        #[command(flatten)]
        session: Named,
        /// Approve it too
        #[arg(long, short)]
        yes: bool,
    },
    /// Erase a session, and refuse its conversation from now on
    Delete {
        #[command(flatten)]
        session: Named,
        /// Erase its tool calls and artifacts too
        #[arg(long)]
        purge: bool,
    },
    /// Retire the sessions whose conversations are not listed, and restore those that are
    Reconcile(Reconcile),
}

#[derive(Args)]
pub struct Named {
    conversation: String,
    #[command(flatten)]
    org: Org,
}

#[derive(Args)]
pub struct Reconcile {
    /// The ids of the live conversations, one to a line; - reads stdin
    #[arg(long, value_name = "FILE")]
    live: PathBuf,
    #[command(flatten)]
    org: Org,
    #[arg(long, default_value = "default")]
    scope: String,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Confirm that an empty list is meant
    #[arg(long)]
    allow_empty: bool,
}

impl Sessions {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        match self {
            Self::List { org, user, state } => {
                let org = org.unwrap_or_default();
                let user = user.unwrap_or_default();
                let state = state.unwrap_or_default();
                list(
                    &client,
                    ListSessionsRequest { org, user, state, page_size: 250, ..Default::default() },
                    global.json,
                )
                .await
            }
            Self::Show(named) => {
                let session = named.get(&client).await?;
                print::outcome(global.json, &session, describe(&session))
            }
            Self::Fork { session: parent, new_conversation, snapshot } => {
                let request = ForkSessionRequest {
                    session: client.workspace(parent.get(&client).await?).session,
                    request_id: new_request_id(),
                    new_conversation: new_conversation.clone(),
                    snapshot: snapshot.unwrap_or_default(),
                    ..Default::default()
                };
                client.finished(client.sandbox().fork_session(request).await?.into_inner().call).await?;
                let fork = Named { conversation: new_conversation, ..parent }.get(&client).await?;
                print::outcome(global.json, &fork, format_args!("forked as {}", escape(&fork.conversation)))
            }
            Self::Reset { session: named, yes } => {
                let session = client.workspace(named.get(&client).await?).session;
                let request = ResetWorkspaceRequest { session, request_id: new_request_id() };
                prompt::finish(&client, client.sandbox().reset_workspace(request).await?.into_inner().call, yes)
                    .await?;
                let session = named.get(&client).await?;
                print::outcome(global.json, &session, format_args!("reset; now at generation {}", session.generation))
            }
            Self::Delete { session: Named { conversation, org }, purge } => {
                let request = DeleteConversationRequest { org: org.name(), conversation, purge };
                let answer = client.sandbox().delete_conversation(request).await?.into_inner();
                print::outcome(
                    global.json,
                    &answer,
                    if answer.existed { "deleted" } else { "deleted; it had no session" },
                )
            }
            Self::Reconcile(reconcile) => reconcile.execute(&client, global.json).await,
        }
    }
}

impl Named {
    async fn get(&self, client: &Client) -> Result<Session> {
        let request = GetSessionRequest { org: self.org.name(), conversation: self.conversation.clone() };
        Ok(client.sandbox().get_session(request).await?.into_inner())
    }
}

impl Reconcile {
    async fn execute(self, client: &Client, as_json: bool) -> Result<()> {
        let clock = ListSessionsRequest { org: self.org.name(), page_size: 1, ..Default::default() };
        let as_of = client.sandbox().list_sessions(clock).await?.into_inner().server_time;
        let live = read_ids(&self.live).with_context(|| format!("read {}", self.live.display()))?;
        ensure!(self.allow_empty || !live.is_empty(), "the list is empty; pass --allow-empty to retire every session");

        let Self { org, scope, dry_run, allow_empty, .. } = self;
        let mut messages =
            vec![ReconcileRequest { org: org.name(), scope, as_of, dry_run, allow_empty, ..Default::default() }];
        messages.extend(
            live.chunks(4096).map(|ids| ReconcileRequest { live_conversations: ids.into(), ..Default::default() }),
        );
        messages.push(ReconcileRequest { complete: true, ..Default::default() });
        let changed = client.sandbox().reconcile(futures::stream::iter(messages)).await?.into_inner();

        let [retire, restore] = if dry_run { ["would retire", "would restore"] } else { ["retired", "restored"] };
        let each = changed.retired.iter().map(|id| (retire, id)).chain(changed.restored.iter().map(|id| (restore, id)));
        let lines: String = each.map(|(verb, id)| format!("{verb} {}\n", escape(id))).collect();
        let retired = changed.retired_count;
        let restored = changed.restored_count;
        print::outcome(as_json, &changed, format_args!("{lines}in all: {retire} {retired}, {restore} {restored}"))
    }
}

/// An id that is misread would retire its session, so anything but plain UTF-8 lines is refused.
fn read_ids(path: &Path) -> Result<Vec<String>> {
    let text = if path == "-" { io::read_to_string(io::stdin())? } else { fs::read_to_string(path)? };
    ensure!(!text.contains('\0'), "it holds NUL bytes, as UTF-16 does; save it as UTF-8");
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
    // Spaces round an id may be part of it, or a slip. Keeping both readings retires neither.
    let readings = lines.filter(|line| !line.trim().is_empty()).flat_map(|line| [line, line.trim()]);
    Ok(readings.collect::<std::collections::BTreeSet<_>>().into_iter().map(String::from).collect())
}

async fn list(client: &Client, request: ListSessionsRequest, as_json: bool) -> Result<()> {
    let sessions = pages(usize::MAX, async |page_token| {
        let page =
            client.sandbox().list_sessions(ListSessionsRequest { page_token, ..request.clone() }).await?.into_inner();
        Ok((page.sessions, page.next_page_token))
    })
    .await?;
    print::listing(
        as_json,
        &sessions,
        ["CONVERSATION", "ORG", "USER", "AGENT", "STATE", "GENERATION", "LAST USED"],
        |it| {
            let Session { conversation, org, user, agent, state, generation, last_use_time, .. } = it.clone();
            [
                conversation,
                org,
                user,
                agent,
                json::word("SessionState", state),
                generation.to_string(),
                print::time(last_use_time),
            ]
        },
    )
}

fn describe(session: &Session) -> String {
    let mut sheet = Sheet::default();
    sheet.add("Session", format!("{} ({})", session.conversation, json::word("SessionState", session.state)));
    sheet.add("Owner", format!("agent {} for user {} in organization {}", session.agent, session.user, session.org));
    sheet.add("Scope", &session.scope);
    sheet.add("Generation", session.generation.to_string());
    if let Some(reset) = &session.last_reset {
        let at = print::time(reset.reset_time);
        let cause = json::word("ResetCause", reset.cause);
        match reset.cause() {
            ResetCause::Restored => sheet.add("Restored", at),
            _ => sheet.add("Last reset", format!("{at} ({cause}); {} staged files were lost", reset.lost_file_count)),
        }
    }
    sheet.add("Opened", print::time(session.create_time));
    sheet.add("Last used", print::time(session.last_use_time));
    sheet.add("Erased at", print::time(session.erase_time));
    session.profile.iter().for_each(|profile| sheet.add_profile(profile));
    sheet.add_lines(
        "Isolation",
        &print::columns([""; 2], session.isolation.iter().cloned().map(|it| [it.name, it.level])),
    );
    sheet.text()
}
