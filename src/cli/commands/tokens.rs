//! `sandboxd tokens`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org, OwnCalls},
        paging::pages,
        render::print,
    },
    client::json,
    proto::*,
};

#[derive(Subcommand)]
pub enum Tokens {
    /// Make a token, and print its secret, this once
    Create {
        /// Who will hold it, as records are to name them
        principal: String,
        /// runtime, approver, operator, admin or delegator
        #[arg(long, value_parser = json::number("Role"))]
        role: i32,
        #[command(flatten)]
        org: Org,
        /// Limit it to this agent; may be repeated
        #[arg(long)]
        agent: Vec<String>,
        #[command(flatten)]
        own: OwnCalls,
        /// How long it lasts [default: 90d, or 12h if a delegator makes it]
        #[arg(long, value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
        /// Give a runtime's token the form that E2B's SDKs insist on
        #[arg(long)]
        e2b: bool,
    },
    /// List tokens, newest first
    List(Org),
    /// End a token, and its open streams
    Revoke { id: String },
}

impl Tokens {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut admin = global.connect().await?.admin();
        match self {
            Self::Create { principal, role, org, agent, own, ttl, e2b } => {
                let ttl = ttl.map(TryInto::try_into).transpose()?;
                let [user, conversation] = [own.user, own.conversation].map(Option::unwrap_or_default);
                let request = CreateTokenRequest {
                    principal,
                    role,
                    org: org.name(),
                    agents: agent,
                    user,
                    conversation,
                    ttl,
                    for_e2b: e2b,
                };
                let made = admin.create_token(request).await?.into_inner();
                if let Some(token) = made.token.as_ref().filter(|_| !global.json) {
                    print::note(format_args!("token {} lasts until {}", token.id, print::time(token.expire_time)));
                }
                print::outcome(global.json, &made, &made.secret)
            }
            Self::List(org) => {
                let tokens = pages(usize::MAX, async |page_token| {
                    let request = ListTokensRequest { org: org.name(), page_size: 1000, page_token };
                    let page = admin.list_tokens(request).await?.into_inner();
                    Ok((page.tokens, page.next_page_token))
                });
                let header = ["ID", "PRINCIPAL", "ROLE", "ORG", "AGENTS", "EXPIRES", "REVOKED", "USER", "CONVERSATION"];
                print::listing(global.json, &tokens.await?, header, |it| {
                    let Token {
                        id, principal, role, org, agents, expire_time, revoke_time, user, conversation, ..
                    } = it.clone();
                    [
                        id,
                        principal,
                        json::word("Role", role),
                        org,
                        agents.join(","),
                        print::time(expire_time),
                        print::time(revoke_time),
                        user,
                        conversation,
                    ]
                })
            }
            Self::Revoke { id } => {
                let token = admin.revoke_token(RevokeTokenRequest { id }).await?.into_inner();
                print::outcome(global.json, &token, format_args!("{} revoked", token.id))
            }
        }
    }
}
