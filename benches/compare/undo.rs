//! Rehearsals, snapshots, forks and mounts, in a workspace of 50,000 files and 500 MiB.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use sandboxd::proto::{call_event::Event, *};
use tonic::Streaming;

use crate::{daemon::*, measure::*};

const FILL: &str =
    "for d in $(seq 100); do mkdir $d; head -c 5120000 /dev/urandom | split -b 10240 -a 3 - $d/; done; sync";
const CHANGE: &str = "for d in $(seq 10); do echo more >>$d/aaa; done; echo";
const ROUNDS: usize = 50;
const COPY_ROUNDS: usize = 7;

fn session(conversation: &str) -> Option<SessionRef> {
    Some(SessionRef { conversation: conversation.into(), ..Default::default() })
}

pub async fn rehearsals() -> Result<()> {
    let plain = Daemon::start(ENABLED).await?;
    let asking = Daemon::start("").await?;
    let harmless = Daemon::start("commands = { allow_harmless = true, rehearsal_timeout = '1s' }").await?;
    let small = "for d in $(seq 10); do mkdir $d; echo >$d/aaa; done";
    for (daemon, conversation, fill) in
        [(&asking, "large", FILL), (&asking, "small", small), (&harmless, "large", FILL)]
    {
        daemon.open(conversation).await?;
        let (events, call) = pending(daemon, conversation, fill).await?;
        approve(daemon, call, events).await?;
    }
    let mut table = Table::default();
    for round in 0..ROUNDS {
        let new = &round.to_string();
        table
            .time("a new session's first command", async { plain.open(new).await.and(plain.run_true(new).await) })
            .await?;
        plain.delete(new).await?;
        tokio::time::sleep(3 * GAP).await;
        table.time("a harmless cat", harmless.run("large", argv(&["/bin/cat", "1/aaa"]))).await?;
        tokio::time::sleep(3 * GAP).await;
        let (events, call) = pending(&asking, "large", CHANGE).await?;
        table.time("an ordinary approval", approve(&asking, call, events)).await?;
        for conversation in ["large", "small"] {
            let (events, call) = pending(&asking, conversation, CHANGE).await?;
            let rehearse =
                async { Ok(asking.calls().rehearse_tool_call(RehearseToolCallRequest { id: call.id }).await?) };
            let call = table.time(&format!("rehearsing 10 changes, {conversation}"), rehearse).await?.into_inner();
            ensure!(call.rehearsal.as_ref().is_some_and(|it| it.state() == RehearsalState::Complete), "{call:?}");
            table.time(&format!("keeping them, {conversation}"), approve(&asking, call, events)).await?;
        }
    }
    table.print(|name| {
        if name.contains("cat") || name.contains("new") {
            "a new session's first command"
        } else {
            "an ordinary approval"
        }
    });
    Ok(())
}

pub async fn copies() -> Result<()> {
    let config = format!("{ENABLED}functions.restore_snapshot = 'enabled'");
    for has_reflinks in [false, true] {
        let mut daemon = Daemon::start(&config).await?;
        if has_reflinks {
            daemon.stop().await;
            shell(
                daemon.dir.path(),
                "rm -r state; mkdir state; truncate -s 30G xfs; mkfs.xfs -q xfs; mount -o loop xfs state",
            )?;
            daemon.restart().await?;
        }
        println!("  {}", if has_reflinks { "on XFS" } else { "on the host's file system" });
        let timed = time_copies(&daemon).await;
        daemon.stop().await;
        if has_reflinks {
            shell(daemon.dir.path(), "umount -l state")?;
        }
        timed?;
    }
    Ok(())
}

async fn time_copies(daemon: &Daemon) -> Result<()> {
    const BASE: &str = "cp --sparse";
    let dir = daemon.dir.path();
    daemon.open("c").await?;
    daemon.run("c", line(FILL)).await?;
    let mut table = Table::default();
    for round in 0..COPY_ROUNDS {
        let name = &round.to_string();
        // Each side starts with nothing left to write, and with every image out of the cache.
        let tidy = || {
            shell(
                dir,
                "rm -f state/copy; sync; for d in $(find . -name disk); do dd if=$d iflag=nocache count=0 status=none; done",
            )
        };
        tidy()?;
        table
            .time(BASE, async { shell(dir, "cp --sparse=always --reflink=never state/sessions/*/disk state/copy") })
            .await?;
        tidy()?;
        let request = CreateSnapshotRequest { session: session("c"), name: name.clone(), ..Default::default() };
        table.time("snapshot", async { Ok(daemon.sandbox().create_snapshot(request).await?) }).await?;
        tidy()?;
        let request = RestoreSnapshotRequest { session: session("c"), name: name.clone(), ..Default::default() };
        let restore = async {
            daemon.sandbox().restore_snapshot(request).await.map_err(Into::into).and(daemon.run_true("c").await)
        };
        table.time("restore, and a command", restore).await?;
        tidy()?;
        let request =
            ForkSessionRequest { session: session("c"), new_conversation: name.clone(), ..Default::default() };
        let fork =
            async { daemon.sandbox().fork_session(request).await.map_err(Into::into).and(daemon.run_true(name).await) };
        table.time("fork, and a command", fork).await?;
        daemon.delete(name).await?;
    }
    table.print(|_| BASE);
    Ok(())
}

pub async fn mounts() -> Result<()> {
    const BASE: &str = "5 readers of 200 MB on the host";
    let data = scratch()?;
    shell(data.path(), "chmod 755 .; head -c 200MB /dev/urandom >file; sync; cat file >/dev/null")?;
    let daemon = Daemon::start(&format!("{ENABLED}profiles.default.mounts.'/data' = {:?}", data.path())).await?;
    let readers = ["1", "2", "3", "4", "5"];
    try_join_all(readers.map(|name| daemon.open(name))).await?;
    let mut table = Table::default();
    let cached = || proc_sum("/proc/meminfo", &["Cached"]);
    let cached_before = cached()?;
    for _ in 0..ROUNDS {
        table
            .time(BASE, async { shell(data.path(), "for n in 1 2 3 4 5; do cat file >/dev/null & done; wait") })
            .await?;
        let reads = readers.map(|name| daemon.run(name, line("cat /data/file >/dev/null")));
        table.time("the same in 5 sessions", try_join_all(reads)).await?;
    }
    table.print(|_| BASE);
    println!(
        "  the page cache grew by {:.0} MiB, and the five sessions' folders hold:",
        (cached()? - cached_before) / 1024.0
    );
    succeed(program(&["du", "-sh", "state/sessions"]).current_dir(daemon.dir.path()))
}

async fn pending(daemon: &Daemon, conversation: &str, shell: &str) -> Result<(Streaming<CallEvent>, ToolCall)> {
    let mut events = daemon.send(conversation, line(shell)).await?;
    loop {
        if let Event::Call(call) = next(&mut events).await?
            && call.state() == CallState::Pending
        {
            return Ok((events, *call));
        }
    }
}

/// Approves, and waits for the result.
async fn approve(daemon: &Daemon, call: ToolCall, events: Streaming<CallEvent>) -> Result<()> {
    let digest = call.review.context("it did not pause")?.digest;
    daemon.calls().approve_tool_call(ApproveToolCallRequest { id: call.id, digest, ..Default::default() }).await?;
    finish(events).await
}
