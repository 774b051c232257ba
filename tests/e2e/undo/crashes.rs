//! A daemon that dies while it keeps a rehearsal, or restores a snapshot, leaves all of that or none.

use std::{fs, path::Path};

use nix::sys::signal::SIGKILL;

use super::FREE;
use crate::harness::*;

const FILES: usize = 5000;

/// Kills the daemon the moment that the condition holds, or once `work` is over. A poll with pauses would miss it.
async fn kill_when(daemon: &mut Daemon, work: impl Future + Send + 'static, holds: impl Fn() -> bool) {
    let work = tokio::spawn(async { drop(work.await) });
    while !holds() && !work.is_finished() {
        tokio::task::yield_now().await;
    }
    daemon.stop(SIGKILL).await;
    work.abort();
    daemon.restart().await;
}

#[tokio::test]
async fn as_root_a_kill_while_keeping_leaves_every_change() {
    let mut daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.approved(&format!("mkdir d old; cd d; seq {FILES} | xargs touch")).await;
    let roots = daemon.descendants().into_iter().map(|pid| format!("/proc/{pid}/root/workspace/old"));
    let old = roots.rev().find(|path| Path::new(path).exists()).unwrap();

    let call = workspace.rehearsed("mv old new; for f in d/*; do echo kept >$f; done").await.call;
    let api = daemon.api.clone();
    let keep = async move {
        api.approve(&call).await.unwrap();
        std::future::pending::<()>().await;
    };
    // A renamed folder is the first to move.
    kill_when(&mut daemon, keep, || !Path::new(&old).exists()).await;
    let workspace = daemon.open("c").await;
    assert_eq!(workspace.approved("ls; cat d/* | wc -l").await, format!("d\nnew\n{FILES}\n"));
}

#[tokio::test]
async fn as_root_a_rehearsal_does_not_outlast_its_daemon_and_its_digest_approves_nothing_else() {
    let mut daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let free = "df --output=avail /workspace | tail -1";
    let free_before: i64 = workspace.approved(free).await.trim().parse().unwrap();
    let call = workspace.rehearsed("head -c 50M /dev/zero >large").await.call;
    daemon.stop(SIGKILL).await;
    daemon.restart().await;

    // The approval is refused, or else voided before anything runs.
    let _ = daemon.api.approve(&call).await;
    let is_void =
        |it: ToolCall| it.state() == CallState::Pending && it.rehearsal.unwrap().state() == RehearsalState::Void;
    until("it is reviewed again", async || is_void(daemon.api.call(&call.id).await)).await;
    let workspace = daemon.open("c").await;
    assert_eq!(workspace.names().await, [""; 0]);
    assert!(free_before - workspace.approved(free).await.trim().parse::<i64>().unwrap() < 1024);
}

#[tokio::test]
async fn as_root_a_kill_while_restoring_leaves_the_old_workspace_or_the_snapshot() {
    let mut daemon = Daemon::start(FREE).await;
    let fill = |text: &str| format!("for n in $(seq 200); do echo {text} >$n; done; head -c 20M /dev/zero >.large");
    let workspace = daemon.open("c").await;
    workspace.sh(&fill("snapshot")).await;
    workspace.snapshot("a").await.unwrap();
    let session = fs::read_dir(daemon.path("state/sessions")).unwrap().next().unwrap().unwrap().path();
    let has_any = |folder: &Path| fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
    let spool = daemon.path("state/spool");

    for moment in ["copying", "arrived", "moved in"] {
        let mut workspace = daemon.open("c").await;
        workspace.put("staged", "").await.unwrap();
        workspace.sh(&fill("later")).await;
        let generation = workspace.at.generation;
        let arrival = session.join(format!("arrivals/{}", generation + 1));
        let has_come = || match moment {
            "copying" => has_any(&spool),
            "arrived" => arrival.exists(),
            _ => arrival.exists() && !arrival.join("disk").exists(),
        };
        kill_when(&mut daemon, async move { workspace.restore("a").await }, has_come).await;

        let workspace = daemon.open("c").await;
        let expected = if workspace.at.generation == generation { "200 later" } else { "200 snapshot" };
        assert_eq!(workspace.sh("cat [0-9]* | uniq -c").await.trim(), expected, "{moment}");
        assert!(!has_any(&spool), "{moment}");
    }
}
