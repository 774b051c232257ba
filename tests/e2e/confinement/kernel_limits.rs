//! What a session can make the kernel hold, outside its cgroup's limits, is bounded too.

use std::fs;

use crate::harness::*;

/// Holds up to 600 MiB in sockets that nobody reads, and says how much it has at each step. It then stays, until the
/// daemon has had every chance to notice.
const HOARD: &str = r#"
import socket, sys, time
kind, held, kept = sys.argv[1], 0, []
server = socket.create_server(("127.0.0.1", 0), backlog=4096)
while held < 600 << 20 and len(kept) < 4000:
    if kind == "udp":
        reader = socket.socket(type=socket.SOCK_DGRAM)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        reader.bind(("127.0.0.1", 0))
        for _ in range(16): reader.sendto(bytes(60000), reader.getsockname())
        kept.append(reader)
    else:
        writer = socket.create_connection(server.getsockname())
        kept.append((writer, kind == "tcp" and server.accept()))
        writer.setblocking(False)
        try:
            while True: writer.send(bytes(65536))
        except BlockingIOError: pass
    if len(kept) % 50 == 0:
        rows = [row.split() for name in ("tcp", "udp") for row in open("/proc/net/" + name).readlines()[1:]]
        held = sum(int(queue, 16) for row in rows for queue in row[4].split(":"))
        if held > 64 << 20: time.sleep(60)
print(held)
"#;

const TAKE_WATCHERS: &str = "import ctypes, time
count = 0
while ctypes.CDLL(None).inotify_init() >= 0: count += 1
print(count, 'taken', flush=True)
time.sleep(600)";

#[tokio::test]
async fn sockets_that_nobody_reads_stay_within_the_memory_limit() {
    let daemon = Daemon::start(&format!("profiles.default.limits.memory = '64MiB'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    workspace.put("hoard.py", HOARD).await.unwrap();
    for kind in ["tcp", "udp", "unaccepted"] {
        let done = workspace.start(within(200.0, &format!("exec python3 hoard.py {kind}"))).await.end().await;
        let is_held_back = done.stdout.trim().parse::<u64>().is_ok_and(|held| held < 64 << 20);
        assert!(done.call.outcome() == Outcome::OutOfMemory || is_held_back, "{kind}: {}{}", done.stdout, done.stderr);
        assert_eq!(done.limits_hit(), [Limit::Memory], "{kind}");
    }
    let ordinary = "python3 -m http.server 8000 2>/dev/null & head -c 5M /dev/zero >f
        curl -s --retry 60 --retry-connrefused --retry-delay 1 localhost:8000/f | wc -c; kill $!";
    let done = workspace.run(ordinary).await;
    assert_eq!((done.stdout.trim(), done.limits_hit()), ("5242880", vec![]));
}

#[tokio::test]
async fn a_session_that_takes_every_watcher_leaves_the_host_and_its_neighbours_theirs() {
    let daemon = Daemon::start(ENABLED).await;
    let greedy = daemon.open("greedy").await;
    let command = Command { argv: ["python3", "-c", TAKE_WATCHERS].map(String::from).into(), ..Default::default() };
    let holding = greedy.start(command).await.printed("taken").await;
    assert!(!holding.stdout.starts_with("0 "));

    let take_one = "python3 -c 'import ctypes; exit(ctypes.CDLL(None).inotify_init() < 0)'";
    daemon.open("neighbour").await.sh(take_one).await;
    host_shell(daemon.dir.path(), take_one).await;
}

#[tokio::test]
async fn sandboxes_rank_above_the_daemon_as_victims_whatever_its_own_score() {
    let mut daemon = Daemon::start(ENABLED).await;
    daemon.stop(nix::sys::signal::Signal::SIGTERM).await;
    daemon.restart_under(&["choom", "-n", "1000", "--"]).await;
    assert_eq!(daemon.open("c").await.sh("cat /proc/self/oom_score_adj").await, "1000\n");
    assert_eq!(fs::read_to_string(format!("/proc/{}/oom_score_adj", daemon.pid())).unwrap(), "900\n");
}

/// Only a rootless daemon's commands can stop a file server, so the test does that from outside.
#[tokio::test]
async fn a_file_server_that_is_stopped_or_kept_waiting_holds_no_thread() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let lease = "import fcntl, signal, time
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(file := open('leased', 'w'), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('leased', flush=True)
time.sleep(600)";
    let command = Command { argv: ["python3", "-c", lease].map(String::from).into(), ..Default::default() };
    let holding = workspace.start(command).await.printed("leased").await;
    assert_eq!(reason(workspace.read("leased").await), "PROVIDER_ERROR");
    daemon.api.cancel(&holding.call).await;

    workspace.sh("seq 2000 | xargs touch").await;
    let known = daemon.descendants();
    let list = || workspace.list(ListFilesRequest { recursive: true, ..Default::default() });
    let stop_newcomers = async {
        loop {
            let newcomers = daemon.descendants().into_iter().filter(|pid| !known.contains(pid));
            for pid in newcomers.filter(|pid| status_field(*pid, "NSpid").split('\t').next_back() != Some("1")) {
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), nix::sys::signal::Signal::SIGSTOP);
            }
            tokio::task::yield_now().await;
        }
    };
    let failure = until("a listing fails", async || tokio::time::timeout(PATIENCE, list()).await.unwrap().is_err());
    tokio::select! {
        () = failure => {}
        () = stop_newcomers => {}
    }
    until("files are served again", async || list().await.is_ok()).await;
}

#[tokio::test]
async fn no_command_can_keep_its_pipes_locked_against_the_daemon() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let splices = "import errno, os, shutil, signal, socket
signal.alarm(20)
silent, other_end = socket.socketpair()
for wait in (lambda: os.splice(silent.fileno(), 1, 9), lambda: os.sendfile(1, silent.fileno(), None, 9)):
    try: wait()
    except OSError as error: print(errno.errorcode[error.errno], flush=True)
shutil.copyfile('text', 'copy')
os.sendfile(1, os.open('copy', os.O_RDONLY), 0, 9)";
    workspace.put("splices.py", splices).await.unwrap();
    assert_eq!(workspace.sh("echo a file >text; python3 splices.py").await, "EINVAL\nEINVAL\na file\n");
}

#[tokio::test]
async fn a_sandbox_that_keeps_the_processor_busy_gives_way_until_it_stops() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let trees = fs::read_to_string(daemon.dir.path().join("state/cgroups")).unwrap();
    let has_low_weight = || {
        let sandboxes = trees.lines().flat_map(|tree| fs::read_dir(tree).unwrap().flatten());
        let files = sandboxes.flat_map(|sandbox| ["cpu.shares", "cpu.weight"].map(|name| sandbox.path().join(name)));
        files.flat_map(fs::read_to_string).any(|weight| ["64", "6"].contains(&weight.trim()))
    };
    assert!(!has_low_weight());
    let spinning = workspace.start(within(200.0, "echo on; while :; do :; done")).await.printed("on").await;
    until("its weight is low", async || has_low_weight()).await;
    daemon.api.cancel(&spinning.call).await;
    until("it has its weight back", async || !has_low_weight()).await;
}
