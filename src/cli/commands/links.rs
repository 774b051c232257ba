//! `sandboxd links`, and making one for `artifacts link` and `forward --link`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        render::print,
    },
    client::Workspace,
    proto::*,
};

#[derive(Subcommand)]
pub enum Links {
    /// List the links that are in force, newest first
    List {
        #[arg(short, long, value_name = "ID")]
        conversation: Option<String>,
        #[command(flatten)]
        org: Org,
    },
    /// End a link, with its downloads and connections
    Revoke { id: String },
}

impl Links {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut calls = global.connect().await?.calls();
        match self {
            Self::List { conversation, org } => {
                let links = pages(usize::MAX, async |page_token| {
                    let conversation = conversation.clone().unwrap_or_default();
                    let request = ListLinksRequest { org: org.name(), conversation, page_size: 1000, page_token };
                    let page = calls.list_links(request).await?.into_inner();
                    Ok((page.links, page.next_page_token))
                });
                let header = ["ID", "ORG", "CONVERSATION", "MADE BY", "EXPIRES", "LEADS TO"];
                print::listing(global.json, &links.await?, header, |it| {
                    let Link { id, org, conversation, maker, expire_time, .. } = it.clone();
                    [id, org, conversation, maker, print::time(expire_time), leads_to(it)]
                })
            }
            Self::Revoke { id } => {
                let link = calls.revoke_link(RevokeLinkRequest { id }).await?.into_inner();
                print::outcome(global.json, &link, format_args!("{} revoked: {}", link.id, leads_to(&link)))
            }
        }
    }
}

/// Only the URL goes to stdout.
pub async fn make(
    global: &Global,
    workspace: &Workspace,
    target: create_link_request::Target,
    duration: Option<Duration>,
) -> Result<()> {
    let link = workspace.link(target, duration).await?;
    if !global.json {
        print::note(format_args!(
            "link {} leads to {} until {}",
            link.id,
            leads_to(&link),
            print::time(link.expire_time)
        ));
    }
    print::outcome(global.json, &link, &link.url)
}

fn leads_to(link: &Link) -> String {
    match &link.target {
        Some(link::Target::ArtifactId(id)) => format!("artifact {id}"),
        Some(link::Target::Port(port)) => format!("port {port}"),
        None => String::new(),
    }
}
