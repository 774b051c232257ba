//! The child that waits for a session's next command.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::harness::*;

async fn start(config: &str) -> (Daemon, Workspace) {
    let daemon = Daemon::start(&format!("lifecycle.spare_sandboxes = 0\n{config}\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    workspace.sh("true").await;
    (daemon, workspace)
}

async fn parked(daemon: &Daemon) -> i32 {
    until("a child is parked", async || daemon.descendants_named("waiting").len() == 1).await;
    daemon.descendants_named("waiting")[0]
}

#[tokio::test]
async fn the_next_command_is_the_parked_child_and_no_workload_meets_one() {
    let (daemon, workspace) = start("").await;
    let child = parked(&daemon).await;
    until("it has no rights", async || status_field(child, "CapEff").bytes().all(|digit| digit == b'0')).await;
    let inner_pid = status_field(child, "NSpid").split_whitespace().last().unwrap().to_owned();
    assert_eq!(workspace.sh("echo $$").await.trim(), inner_pid);

    workspace.sh("sleep 600 &").await;
    for _ in 0..3 {
        assert!(!workspace.sh("cat /proc/[0-9]*/comm").await.contains("waiting"));
    }
}

#[tokio::test]
async fn a_parked_child_that_has_died_is_replaced() {
    let (daemon, workspace) = start("").await;
    let child = parked(&daemon).await;
    kill(Pid::from_raw(child), Signal::SIGKILL).unwrap();
    until("it is gone", async || !daemon.descendants().contains(&child)).await;
    assert_eq!(workspace.sh("echo ran").await, "ran\n");
}

#[tokio::test]
async fn an_idle_session_gives_up_its_child_and_its_cgroups_files() {
    let (daemon, workspace) = start("").await;
    let open_cgroup_files = || {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
        descriptors.filter(|it| it.path().read_link().is_ok_and(|file| file.starts_with("/sys/fs/cgroup"))).count()
    };
    parked(&daemon).await;
    assert!(open_cgroup_files() > 0);
    until("it has cooled", async || daemon.descendants_named("waiting").is_empty() && open_cgroup_files() == 0).await;
    assert_eq!(workspace.sh("echo ran").await, "ran\n");
}

#[tokio::test]
async fn only_as_many_sessions_stay_warm_as_the_daemon_has_descriptors_for() {
    let (mut daemon, _) = start("").await;
    daemon.stop(Signal::SIGTERM).await;
    daemon.restart_under(&["prlimit", "--nofile=512"]).await;
    for conversation in ["a", "b", "c", "d"] {
        assert_eq!(daemon.open(conversation).await.sh("echo ran").await, "ran\n");
    }
    assert!((1..=2).contains(&daemon.descendants_named("waiting").len()));
}
