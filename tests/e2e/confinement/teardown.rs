//! Nothing is left behind.

use std::{fs, path::PathBuf};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use walkdir::WalkDir;

use crate::harness::*;

/// What a daemon has on the host.
#[derive(Debug, PartialEq)]
struct Footprint {
    processes: usize,
    cgroups: usize,
    mounts: usize,
    loop_devices: usize,
    descriptors: usize,
    files: Vec<PathBuf>,
}

fn cgroup_roots(daemon: &Daemon) -> Vec<PathBuf> {
    fs::read_to_string(daemon.path("state/cgroups")).unwrap().lines().map(PathBuf::from).collect()
}

fn loop_devices(daemon: &Daemon) -> usize {
    let backing = |device: fs::DirEntry| fs::read_to_string(device.path().join("loop/backing_file")).ok();
    let all = fs::read_dir("/sys/block").unwrap().flatten().filter_map(backing);
    all.filter(|file| file.contains(daemon.dir.path().to_str().unwrap())).count()
}

fn footprint(daemon: &Daemon) -> Footprint {
    let beneath = |dir: PathBuf| WalkDir::new(dir).into_iter().flatten();
    let process = |file: &str| format!("/proc/{}/{file}", daemon.pid());
    // The database's own come and go with its connections.
    let links = fs::read_dir(process("fd")).unwrap().flatten().filter_map(|fd| fs::read_link(fd.path()).ok());
    // Each spare has a new name.
    let spares = daemon.path("state/spares");
    let name = |path: PathBuf| if path.parent() == Some(&spares) { spares.join("one") } else { path };
    let mut files: Vec<_> = beneath(daemon.path("state")).map(|entry| name(entry.path().to_owned())).collect();
    files.sort();
    Footprint {
        processes: daemon.descendants().len(),
        cgroups: cgroup_roots(daemon).into_iter().flat_map(beneath).filter(|entry| entry.file_type().is_dir()).count(),
        mounts: fs::read_to_string(process("mountinfo")).unwrap().lines().count(),
        loop_devices: loop_devices(daemon),
        descriptors: links.filter(|target| !target.starts_with(daemon.path("state/database"))).count(),
        files,
    }
}

/// Taken with the test's own connection open.
async fn baseline(daemon: &Daemon) -> Footprint {
    daemon.api.records(Default::default()).await;
    until("the spare has its child", async || !daemon.descendants_named("waiting").is_empty()).await;
    footprint(daemon)
}

async fn until_back_at(daemon: &Daemon, baseline: &Footprint) {
    let settled = until("the footprint is back", async || footprint(daemon) == *baseline);
    let _ = tokio::time::timeout(PATIENCE / 8, settled).await;
    assert_eq!(footprint(daemon), *baseline);
}

fn all_gone(pids: &[i32]) -> bool {
    pids.iter().all(|&pid| matches!(status_field(pid, "State").chars().next(), None | Some('Z')))
}

#[tokio::test]
async fn a_hundred_sessions_leave_nothing() {
    let daemon = Daemon::start(ENABLED).await;
    let baseline = baseline(&daemon).await;
    assert_eq!((baseline.processes, baseline.loop_devices), (3, usize::from(is_root())), "the launcher and a spare");
    // An emulated machine takes seconds for each.
    for round in 0..if std::env::var_os("SANDBOXD_TEST_GUEST").is_some() { 10 } else { 100 } {
        let workspace = daemon.open(&round.to_string()).await;
        workspace.put("f", "data").await.unwrap();
        workspace.sh("setsid sleep 600 & cat f").await;
        if round == 0 {
            until("there is a new spare", async || loop_devices(&daemon) == 2 * baseline.loop_devices).await;
            let busy = footprint(&daemon);
            assert!(busy.processes > 3 && busy.cgroups > baseline.cgroups && busy.files.len() > baseline.files.len());
        }
        assert!(workspace.delete(false).await);
    }
    until_back_at(&daemon, &baseline).await;
}

#[tokio::test]
async fn a_killed_daemon_takes_its_sandboxes_with_it_and_the_next_one_carries_on() {
    let mut daemon = Daemon::start(ENABLED).await;
    let baseline = baseline(&daemon).await;
    let before = daemon.open("c").await;
    before.put("kept", "data").await.unwrap();
    let once = || shell("echo ran >>count; echo ready; sleep 600");
    let running = before.start_as("once", once()).await.printed("ready").await;
    let processes = daemon.descendants();
    let cgroups = cgroup_roots(&daemon);

    daemon.stop(Signal::SIGKILL).await;
    let is_clean =
        async || all_gone(&processes) && loop_devices(&daemon) == 0 && !cgroups.iter().any(|dir| dir.exists());
    until("nothing of it is left", is_clean).await;

    daemon.restart().await;
    let after = daemon.open("c").await;
    let repeat = after.start_as("once", once()).await.end().await;
    assert_eq!(
        (&repeat.call.id, repeat.call.outcome(), repeat.stdout.as_str()),
        (&running.call.id, Outcome::Interrupted, "ready\n")
    );
    assert_eq!(error_of(&repeat.call).metadata["started"], "true");
    match is_root() {
        true => assert_eq!(after.sh("cat kept count").await, "dataran\n"),
        false => assert_eq!(after.get().await.unwrap().last_reset.unwrap().cause(), ResetCause::Restarted),
    }
    after.delete(false).await;
    until_back_at(&daemon, &baseline).await;
}

#[tokio::test]
async fn the_next_start_removes_what_a_daemon_and_its_launcher_could_not() {
    let mut daemon = Daemon::start(ENABLED).await;
    let _running = daemon.open("c").await.occupy().await;
    let cgroups = cgroup_roots(&daemon);
    kill(Pid::from_raw(daemon.descendants()[0]), Signal::SIGKILL).unwrap();
    daemon.stop(Signal::SIGKILL).await;
    assert!(cgroups.iter().all(|dir| dir.exists()));
    let orphan = daemon.path("state/sessions").join(uuid::Uuid::now_v7().to_string());
    fs::create_dir(&orphan).unwrap();

    daemon.restart().await;
    assert!(!orphan.exists() && !cgroups.iter().any(|dir| dir.exists()));
}

#[tokio::test]
async fn sigterm_interrupts_commands_and_leaves_only_the_state() {
    let mut daemon = Daemon::start(ENABLED).await;
    let running = daemon.open("c").await.occupy().await;
    let processes = daemon.descendants();
    let cgroups = cgroup_roots(&daemon);
    assert!(daemon.stop(Signal::SIGTERM).await);
    assert_eq!(running.end().await.call.outcome(), Outcome::Interrupted);
    assert!(all_gone(&processes) && !cgroups.iter().any(|dir| dir.exists()) && !daemon.path("socket").exists());
    until("the loop device is free", async || loop_devices(&daemon) == 0).await;
}

#[tokio::test]
async fn a_dead_init_or_launcher_is_replaced() {
    let daemon = Daemon::start(ENABLED).await;
    let running = daemon.open("c").await.occupy().await;
    let is_victim =
        |pid: &i32| status_field(*pid, "Name") == "init" || status_field(*pid, "PPid") == daemon.pid().to_string();
    let victims = &daemon.descendants().into_iter().filter(is_victim).collect::<Vec<_>>();
    victims.iter().for_each(|&pid| kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap());
    assert_eq!(running.end().await.call.outcome(), Outcome::Interrupted);
    until("both are dead", async || all_gone(victims)).await;

    // Files that were held in memory went with init.
    let first = daemon.open("c").await.run("true").await;
    assert_eq!(
        first.call.error.is_some().then(|| error_of(&first.call).reason),
        (!is_root()).then(|| "WORKSPACE_RESET".into())
    );
    assert_eq!(daemon.open("c").await.sh("echo back").await, "back\n");
}
