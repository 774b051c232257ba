//! `sandboxd mcp`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::{
    cli::options::{Conversation, Global},
    mcp,
};

#[derive(Args)]
#[command(mut_arg("conversation", |it| it.required(false)))]
pub struct Mcp {
    #[command(flatten)]
    whose: Conversation,
    /// How long a tool waits for approval or for its command, before it says how to resume [default: 45s]
    #[arg(long, value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
}

impl Mcp {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut opening = self.whose.opening();
        opening.conversation = self.whose.conversation.unwrap_or_default();
        mcp::serve_stdio(global.connect().await?, opening, self.wait).await
    }
}
