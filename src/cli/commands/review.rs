//! `sandboxd review`.

use anyhow::Result;
use clap::Args;

use crate::{
    cli::{
        options::Global,
        prompt::{NoAnswer, Setting, ask, next_pending, watch},
        render::{print, report},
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
            match ask(&client, &call, Default::default(), Setting::Queue).await {
                Ok(Some(decided)) => print::outcome(global.json, &decided, report::decided(&decided) + "\n")?,
                Ok(None) => {}
                Err(error) if error.is::<NoAnswer>() => return Ok(()),
                // Someone else decided the call, or it changed or expired. A changed call is shown again.
                Err(error) => Failure::of(&error).print(),
            }
        }
        Ok(())
    }
}
