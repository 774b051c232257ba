//! `sandboxd publish` and `sandboxd artifacts`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::{
    Global,
    client::{Client, Conversation, Org, Workspace, new_request_id, pages},
    failure::Failure,
    files::summarize,
    print,
};
use crate::proto::*;

#[derive(Args)]
pub struct Publish {
    #[command(flatten)]
    whose: Conversation,
    /// Repeating it finishes a partial publish, with no second approval
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Files, or folders of them
    #[arg(required = true)]
    paths: Vec<String>,
}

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
}

#[derive(Args)]
pub struct Publisher {
    /// The conversation that published
    #[arg(short, long, value_name = "ID")]
    conversation: String,
    #[command(flatten)]
    org: Org,
}

impl Publish {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = Client::connect(global).await?;
        let (session, request_id) =
            (client.open(&self.whose).await?.session, self.request_id.unwrap_or_else(new_request_id));
        let request = PublishFilesRequest { session, request_id: request_id.clone(), paths: self.paths };
        let published =
            async { client.finished(client.sandbox().publish_files(request).await?.into_inner().call).await };
        let call = published.await.inspect_err(|error| {
            if Failure::of(error).reason == "PARTIAL_PUBLISH" {
                print::note(format_args!(
                    "to release the copies that are left, repeat this with --request-id {request_id:?}"
                ));
            }
        })?;
        list(global.json, &call.published.into_iter().filter_map(|it| it.artifact).collect::<Vec<_>>())
    }
}

impl Artifacts {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = Client::connect(global).await?;
        match self {
            Self::List(whose) => {
                let session = archive(&client, whose).session;
                let artifacts = pages(usize::MAX, async |page_token| {
                    let (session, request_id) = (session.clone(), new_request_id());
                    let request = ListArtifactsRequest { session, request_id, page_size: 0, page_token };
                    let mut page = client.sandbox().list_artifacts(request.clone()).await?.into_inner();
                    if let Some(pending) = page.call.take_if(|call| call.state() != CallState::Finished) {
                        client.finished(Some(pending)).await?;
                        page = client.sandbox().list_artifacts(request).await?.into_inner();
                    }
                    Ok((page.artifacts, page.next_page_token))
                });
                list(global.json, &artifacts.await?)
            }
            Self::Get { whose, id, dest } => {
                let file = archive(&client, whose).fetch_artifact(id, dest.as_deref()).await?;
                if dest.is_some_and(|dest| dest == *"-") { Ok(()) } else { summarize(global.json, "fetched", &[file]) }
            }
        }
    }
}

/// Opens no session, since artifacts outlive theirs.
fn archive(client: &Client, Publisher { conversation, org }: Publisher) -> Workspace {
    client.workspace(Session { org: org.name(), conversation, ..Default::default() })
}

fn list(as_json: bool, artifacts: &[Artifact]) -> Result<()> {
    print::listing(as_json, artifacts, ["ID", "PUBLISHED", "SIZE", "TYPE", "SHA-256", "PATH"], |it| {
        let Artifact { id, create_time, size, media_type, sha256, path, .. } = it.clone();
        [id, print::time(create_time), print::size(size), media_type, sha256, path]
    })
}
