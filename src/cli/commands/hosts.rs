//! `sandboxd hosts`.

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::{
    cli::{
        options::{Conversation, Global},
        render::print,
    },
    client::new_request_id,
    proto::*,
};

#[derive(Subcommand)]
pub enum Hosts {
    /// Ask an approver to open a host to a conversation, and wait for the decision
    Request {
        #[command(flatten)]
        whose: Conversation,
        /// A host from the profile's network.ask, or a preset such as @pypi
        #[arg(value_name = "HOST[:PORT]")]
        host: String,
        /// Why, for the approver
        #[arg(long)]
        reason: Option<String>,
    },
}

impl Hosts {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let Self::Request { whose, host, reason } = self;
        let client = global.connect().await?;
        let session = client.open(whose.opening()).await?.session;
        let request =
            RequestHostRequest { session, request_id: new_request_id(), host, reason: reason.unwrap_or_default() };
        let call = client.finished(client.sandbox().request_host(request).await?.into_inner().call).await?;
        let grant = call.decision.and_then(|mut decision| decision.grants.pop()).context("the call has no grant")?;
        let host = grant.scope.trim_start_matches("host:");
        print::outcome(global.json, &grant, format_args!("{host} is open until {}", print::time(grant.expire_time)))
    }
}
