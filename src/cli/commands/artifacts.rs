//! `sandboxd artifacts`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};

use super::links;
use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        render::print,
    },
    client::{Client, Workspace, new_request_id},
    proto::*,
};

#[derive(Subcommand)]
pub enum Artifacts {
    /// List a conversation's artifacts, newest first
    List(Publisher),
    /// Fetch one
    Get {
        #[command(flatten)]
        whose: Publisher,
        id: String,
        /// Where to put it; - is stdout [default: its name, here]
        dest: Option<PathBuf>,
    },
    /// Print a link from which anyone can download one
    Link {
        #[command(flatten)]
        whose: Publisher,
        id: String,
        /// For how long, up to 7d [default: 1h]
        #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
        duration: Option<Duration>,
    },
}

#[derive(Args)]
pub struct Publisher {
    /// The conversation that published
    #[arg(short, long, value_name = "ID")]
    conversation: String,
    #[command(flatten)]
    org: Org,
}

impl Artifacts {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        match self {
            Self::List(whose) => {
                let session = archive(&client, whose).session;
                let artifacts = pages(usize::MAX, async |page_token| {
                    let session = session.clone();
                    let request_id = new_request_id();
                    let request = ListArtifactsRequest { session, request_id, page_size: 0, page_token };
                    let mut page = client.sandbox().list_artifacts(request.clone()).await?.into_inner();
                    if let Some(pending) = page.call.take_if(|call| call.state() != CallState::Finished) {
                        client.finished(Some(pending)).await?;
                        page = client.sandbox().list_artifacts(request).await?.into_inner();
                    }
                    Ok((page.artifacts, page.next_page_token))
                });
                print::artifacts(global.json, &artifacts.await?)
            }
            Self::Link { whose, id, duration } => {
                links::make(global, &archive(&client, whose), create_link_request::Target::ArtifactId(id), duration)
                    .await
            }
            Self::Get { whose, id, dest } => {
                let file = archive(&client, whose).fetch_artifact(id, dest.as_deref()).await?;
                if dest.is_some_and(|dest| dest == *"-") {
                    Ok(())
                } else {
                    print::transferred(global.json, "fetched", &[file])
                }
            }
        }
    }
}

/// Opens no session, since artifacts outlive theirs.
fn archive(client: &Client, Publisher { conversation, org }: Publisher) -> Workspace {
    client.workspace(Session { org: org.name(), conversation, ..Default::default() })
}
