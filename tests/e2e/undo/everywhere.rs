//! What works in another way as root and rootless, and on each version of cgroups.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, net::UnixListener},
};

use super::FREE;
use crate::harness::*;

fn operations(seed: &str, count: usize) -> String {
    format!("python3 -IS - {seed} {count} <<'EOF'\n{}EOF", include_str!("operations.py"))
}

/// `REHEARSAL_ROUNDS` makes it a longer search.
#[tokio::test]
async fn random_operations_leave_the_same_tree_when_they_are_rehearsed_and_kept() {
    let rounds = std::env::var("REHEARSAL_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let daemon = Daemon::start("commands.rehearsal_timeout = '4m'").await;
    let (plain, other) = (daemon.open("plain").await, daemon.open("rehearsed").await);
    let look = operations("0", 0);
    let mut tree = other.approved(&look).await;
    for round in 0..rounds {
        let line = operations(&round.to_string(), if round % 2 == 0 { 120 } else { 25 });
        let expected = plain.approved(&line).await;
        if round % 3 == 1 {
            daemon.api.reject(&other.rehearsed(&line).await.call, "no").await.unwrap();
            assert_eq!(other.approved(&look).await, tree, "round {round} was rejected");
        }
        let rehearsed = other.rehearsed(&line).await;
        assert_eq!(rehearsed.rehearsal().state(), RehearsalState::Complete, "{}", rehearsed.rehearsal().notice);
        let kept = rehearsed.approve(&daemon.api).await;
        assert!(kept.result().rehearsed);
        assert_eq!(kept.stdout, expected, "round {round} in its rehearsal: {}", kept.stderr);
        tree = other.approved(&look).await;
        assert_eq!(tree.trim_start(), expected.split_once('\n').unwrap().1, "round {round} once it was kept");
    }
}

#[tokio::test]
async fn a_snapshot_is_one_instant_and_a_restore_brings_all_of_it_back() {
    let daemon = Daemon::start(FREE).await;
    let mut workspace = daemon.open("c").await;
    workspace
        .sh("mkdir -p .git/x; echo 1 >.git/x/a; ln .git/x/a b; chmod 500 .git/x; echo 2 >~/h; echo 3 >/tmp/t")
        .await;
    // At any instant, `first` has as many lines as `second`, or one more.
    let job = "(while :; do echo >>first; echo >>second; done) & until [ -s second ]; do sleep 0.1; done";
    let job = workspace.run(job).await.call;
    assert_eq!(workspace.snapshot("").await.unwrap().name, "1");
    workspace.sh("n=$(wc -l <second); while [ $(wc -l <second) = $n ]; do sleep 0.1; done").await;
    workspace.sh("chmod -R u+w .; rm -rf .git b ~/h /tmp/t; touch later").await;

    let stale = workspace.clone();
    workspace.restore("1").await.unwrap();
    assert_eq!(refusal(stale.read("b").await).metadata["cause"], "restored");
    assert_eq!(daemon.api.call(&job.id).await.result.unwrap().background.unwrap().outcome(), Outcome::Cancelled);
    let look =
        "cat .git/x/a ~/h /tmp/t; stat -c '%a %h' .git/x b; ls; echo $(( ($(wc -l <first) - $(wc -l <second)) / 2 ))";
    assert_eq!(workspace.sh(look).await, "1\n2\n3\n500 2\n644 2\nb\nfirst\nsecond\n0\n");

    let fork = workspace.fork("fork", "").await.unwrap();
    fork.sh("echo fork >b").await;
    let earlier = workspace.fork("earlier", "1").await.unwrap();
    workspace.sh("echo parent >b").await;
    workspace.delete(false).await;
    assert_eq!([fork.sh("cat .git/x/a").await, earlier.sh("cat b").await], ["fork\n", "1\n"]);
    assert_eq!(fork.snapshots().await, [""; 0]);
}

#[tokio::test]
async fn a_mount_can_be_read_and_reaches_nothing_else_of_the_host() {
    let dir = tempfile::TempDir::new().unwrap();
    let shared = dir.path().join("shared: a,b");
    fs::create_dir(&shared).unwrap();
    fs::write(dir.path().join("canary"), "canary").unwrap();
    host_shell(&shared, "echo data >data; mkfifo -m 666 fifo; ln -s \"$PWD/../canary\" out").await;
    let socket = UnixListener::bind(shared.join("socket")).unwrap();
    fs::set_permissions(shared.join("socket"), fs::Permissions::from_mode(0o777)).unwrap();
    socket.set_nonblocking(true).unwrap();
    let _reader =
        rustix::fs::open(shared.join("fifo"), rustix::fs::OFlags::NONBLOCK, rustix::fs::Mode::empty()).unwrap();
    let daemon = Daemon::start_in(dir, "profiles.default.mounts = { '/data/sets' = 'shared: a,b' }").await;

    let workspace = daemon.open("c").await;
    let probe = r#"cd /data/sets; cat data; cat out; touch new data; echo more >>data; rm data
        python3 -c 'import os; os.open("fifo", os.O_WRONLY | os.O_NONBLOCK); print("opened")'
        python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect("socket"); print("connected")'; ls"#;
    let expected = "data\ndata\nfifo\nout\nsocket\n";
    assert_eq!(workspace.approved(probe).await, expected);
    let rehearsed = workspace.rehearsed(probe).await;
    assert_eq!(rehearsed.call.review.clone().unwrap().profile.unwrap().mounts, ["/data/sets"]);
    assert_eq!(rehearsed.approve(&daemon.api).await.stdout, expected);
    assert_eq!(workspace.read("/data/sets/data").await.unwrap(), "data\n");
    assert!(workspace.put("/data/sets/data", "x").await.is_err() && socket.accept().is_err());
}

#[tokio::test]
async fn a_session_that_works_in_its_home_is_watched_paused_forked_and_rehearsed() {
    let daemon = Daemon::start("").await;
    let asked = OpenSessionRequest { works_in_home: true, ..opening("", "", "", "home") };
    let workspace = daemon.api.open(asked).await.unwrap();
    let mut sandbox = daemon.api.sandbox();
    let watch = sandbox.watch_files(WatchFilesRequest { session: workspace.session(), ..Default::default() }).await;
    let id = watch.unwrap().into_inner().call.unwrap().id;
    assert!(workspace.rehearsed("echo $(whoami) $PWD >file").await.approve(&daemon.api).await.result().rehearsed);
    let taken = sandbox.take_file_events(TakeFileEventsRequest { id, wait: None }).await.unwrap().into_inner();
    assert!(taken.events.iter().any(|event| event.path == "file"), "{taken:?}");

    let pause =
        |paused| UpdateSessionRequest { conversation: "home".into(), paused: Some(paused), ..Default::default() };
    sandbox.update_session(pause(true)).await.unwrap();
    assert_eq!(reason(workspace.read("file").await), "SESSION_PAUSED");
    sandbox.update_session(pause(false)).await.unwrap();
    assert_eq!(workspace.fork("fork", "").await.unwrap().read("~/file").await.unwrap(), "user /home/user\n");
}

#[tokio::test]
async fn the_console_shows_how_full_a_live_session_s_disk_is() {
    let daemon = Daemon::start("server.console = '127.0.0.1:0'").await;
    daemon.open("c").await.approved("head -c 20M /dev/zero >file").await;
    let (console, token) =
        (format!("http://127.0.0.1:{}", daemon.port("console")), daemon.token("ada --role operator").await);
    let visit = format!("curl -sfL -c jar -H 'Origin: {console}' -d token={token} -d next=/sessions {console}/sign-in");
    let page = host_shell(daemon.dir.path(), &visit).await;
    let meter = page.split_once(r#"<meter aria-label="Disk""#).unwrap_or_else(|| panic!("{page}")).1;
    let used: u64 = meter.split_once("value=").unwrap().1.split('"').nth(1).unwrap().parse().unwrap();
    assert!((20 << 20..22 << 20).contains(&used), "{used}");
}
