//! `sandboxd grants`.

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        render::print,
    },
    model::escape,
    proto::*,
};

#[derive(Subcommand)]
pub enum Grants {
    /// List the grants that are in force, newest first
    List {
        #[arg(short, long, value_name = "ID")]
        conversation: Option<String>,
        #[command(flatten)]
        org: Org,
    },
    /// End a grant, and close the connections to its host
    Revoke { id: String },
}

impl Grants {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut calls = global.connect().await?.calls();
        match self {
            Self::List { conversation, org } => {
                let grants = pages(usize::MAX, async |page_token| {
                    let conversation = conversation.clone().unwrap_or_default();
                    let request = ListGrantsRequest { org: org.name(), conversation, page_size: 1000, page_token };
                    let page = calls.list_grants(request).await?.into_inner();
                    Ok((page.grants, page.next_page_token))
                });
                let header = ["ID", "ORG", "CONVERSATION", "GIVEN BY", "AS USER", "EXPIRES", "GRANT"];
                print::listing(global.json, &grants.await?, header, |it| {
                    let Grant { id, org, conversation, giver, giver_user, expire_time, scope, .. } = it.clone();
                    [id, org, conversation, giver, giver_user, print::time(expire_time), scope]
                })
            }
            Self::Revoke { id } => {
                let grant = calls.revoke_grant(RevokeGrantRequest { id }).await?.into_inner();
                print::outcome(global.json, &grant, format_args!("{} revoked: {}", grant.id, escape(&grant.scope)))
            }
        }
    }
}
