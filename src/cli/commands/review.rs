//! `sandboxd review`.

use anyhow::Result;
use clap::Args;

use crate::{
    cli::{
        options::Global,
        prompt::{NoAnswer, ask, next_pending, verb, watch},
        render::print,
    },
    client::Failure,
};

#[derive(Args)]
pub struct Review {
    /// Only this organization's calls
    #[arg(long)]
    org: Option<String>,
}

impl Review {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        print::note("waiting for calls; Ctrl-C ends");
        let mut pending = watch(&client, self.org).await?;
        while let Some(call) = next_pending(&client, &mut pending).await? {
            match ask(&client, &call, true).await {
                Ok(Some(decided)) => {
                    print::outcome(global.json, &decided, format_args!("{} {}\n", call.id, verb(&decided)))?
                }
                Ok(None) => {}
                Err(error) if error.is::<NoAnswer>() => return Ok(()),
                // Someone else decided the call, or it changed or expired. A changed call is shown again.
                Err(error) => Failure::of(&error).print(),
            }
        }
        Ok(())
    }
}
