//! `sandboxd doctor`.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{
    cli::{options::Global, render::print, standalone},
    client::{Client, json},
    config::Config,
    proto::{call_event::Event, *},
    sandbox::Unfit,
};

pub async fn execute(global: &Global) -> Result<ExitCode> {
    let config = Config::parse("functions.run_command = 'enabled'\nstorage.min_free = 0")?;
    let (layers, faults) = match standalone::privately(config, try_a_session).await {
        Ok(layers) => (layers, Vec::new()),
        Err(error) => (Vec::new(), error.downcast::<Unfit>()?.with_other_faults()),
    };
    if global.json {
        let faults =
            faults.iter().map(|it| json!({ "name": it.mechanism.to_string(), "cause": it.cause, "fix": it.fix() }));
        print::json(
            &json!({ "ok": faults.len() == 0, "layers": json::list(&layers), "faults": faults.collect::<Vec<_>>() }),
        )?;
    } else if faults.is_empty() {
        print::line(print::columns([""; 3], layers.into_iter().map(|it| ["ok".into(), it.name, it.level])))?;
        print::line("This host can isolate commands.")?;
    } else {
        for fault in &faults {
            print::line(format_args!("FAILED  {fault}\n        Fix: {}", fault.fix()))?;
        }
        print::line(
            "This host cannot isolate commands. Run this again after the fix: a failure can hide a later one.",
        )?;
    }
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn try_a_session(client: &Client) -> Result<Vec<IsolationLayer>> {
    let opening = OpenSessionRequest { conversation: "doctor".into(), ..Default::default() };
    let session = client.sandbox().open_session(opening).await?.into_inner();
    let command = Some(Command { shell: "echo ok >probe && cat probe".into(), ..Default::default() });
    let request =
        RunCommandRequest { session: client.workspace(session.clone()).session, command, ..Default::default() };
    let mut events = client.sandbox().run_command(request).await?.into_inner();
    let mut printed = Vec::new();
    while let Some(event) = events.message().await.context("run a command")? {
        if let Some(Event::Output(output)) = event.event {
            printed.extend(output.data);
        }
    }
    ensure!(printed == b"ok\n", "a command in the sandbox printed {:?}", String::from_utf8_lossy(&printed));
    Ok(session.isolation)
}
