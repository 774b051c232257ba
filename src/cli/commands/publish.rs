//! `sandboxd publish`.

use anyhow::Result;
use clap::Args;

use crate::{
    cli::{
        options::{Conversation, Global},
        render::print,
    },
    client::{Failure, new_request_id},
    proto::*,
};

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

impl Publish {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        let session = client.open(self.whose.opening()).await?.session;
        let request_id = self.request_id.unwrap_or_else(new_request_id);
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
        print::artifacts(global.json, &call.published.into_iter().filter_map(|it| it.artifact).collect::<Vec<_>>())
    }
}
