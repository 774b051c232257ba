//! `sandboxd drain`.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use clap::Args;

use crate::{
    cli::{options::Global, render::print},
    model::escape,
    proto::{ActiveCommand, DrainRequest},
};

#[derive(Args)]
pub struct Drain {
    /// Take work again
    #[arg(long)]
    undo: bool,
    /// Return at once
    #[arg(long, conflicts_with = "undo")]
    no_wait: bool,
    /// Fail after this long, such as 30s, and leave the daemon draining [default: wait for each command's own timeout]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, conflicts_with_all = ["undo", "no_wait"])]
    timeout: Option<Duration>,
}

impl Drain {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let began = Instant::now();
        let mut admin = global.connect().await?.admin();
        let mut named = HashSet::new();
        let mut observe = false;
        loop {
            let state = admin.drain(DrainRequest { undo: self.undo, observe }).await?.into_inner();
            let left = state.active_commands;
            if self.undo {
                return print::outcome(global.json, &state, "in service");
            } else if !state.draining {
                bail!("the daemon is in service again: it was restarted, or the drain was undone");
            } else if left == 0 {
                return print::outcome(global.json, &state, "drained");
            }
            // A command is named again when it becomes a background job.
            let news = state.waiting_for.iter().filter(|it| named.insert((it.call_id.clone(), it.background)));
            news.for_each(|command| print::note(format_args!("waiting for {}", describe(command))));
            if self.no_wait {
                return print::outcome(global.json, &state, format_args!("draining; {left} commands are at work"));
            } else if self.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                bail!(
                    "{left} commands are still at work; end them with `sandboxd calls cancel ID`, or stop the daemon"
                );
            }
            observe = true;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

fn describe(ActiveCommand { call_id, org, conversation, summary, background, deadline }: &ActiveCommand) -> String {
    let kind = if *background { "the background job of" } else { "the call" };
    let until = deadline.map(|at| format!(", until {} at most", print::time(Some(at)))).unwrap_or_default();
    escape(&format!("{kind} {call_id} in {org}/{conversation}{until}: {summary}"))
}
