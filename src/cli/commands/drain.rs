//! `sandboxd drain`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;

use crate::{
    cli::{options::Global, render::print},
    proto::DrainRequest,
};

#[derive(Args)]
pub struct Drain {
    /// Take work again
    #[arg(long)]
    undo: bool,
    /// Return at once
    #[arg(long, conflicts_with = "undo")]
    no_wait: bool,
}

impl Drain {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut admin = global.connect().await?.admin();
        let mut shown = 0;
        loop {
            let state = admin.drain(DrainRequest { undo: self.undo, observe: shown > 0 }).await?.into_inner();
            match state.active_commands {
                _ if self.undo => return print::outcome(global.json, &state, "in service"),
                _ if !state.draining => {
                    bail!("the daemon is in service again: it was restarted, or the drain was undone")
                }
                0 => return print::outcome(global.json, &state, "drained"),
                left if self.no_wait => {
                    return print::outcome(global.json, &state, format_args!("draining; {left} commands are at work"));
                }
                left if left != shown => print::note(format_args!("waiting for {left} commands")),
                _ => {}
            }
            shown = state.active_commands;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
