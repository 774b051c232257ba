//! Running the daemon: doctor, reload, drain, metrics, systemd's notices and retention.

use std::{fs, os::unix::net::UnixDatagram};

use nix::sys::signal::{SIGHUP, SIGTERM, kill};

use crate::harness::*;

fn doctor() -> std::process::Command {
    let mut doctor = daemon_command();
    doctor.args(["doctor", "--json"]);
    doctor
}

#[tokio::test]
async fn doctor_lists_each_layer_or_each_fault_with_its_fix() {
    let report = run_program(doctor(), "").await.ok().json();
    let layers: Vec<_> = report["layers"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect();
    assert_eq!(layers, ["namespaces", "users", "cgroups", "disk", "network", "capabilities", "landlock", "seccomp"]);
    let report = without_system_call(libc::SYS_landlock_create_ruleset, doctor()).fails_with("lsm=").json();
    assert_eq!((&report["ok"], &report["faults"][0]["name"]), (&false.into(), &"landlock".into()));
}

/// Each fault is made in a mount namespace of the test's own.
#[tokio::test]
async fn as_root_doctor_names_what_the_host_lacks() {
    let no_mkfs = "mount --bind /dev/null $(realpath $(PATH=$PATH:/usr/sbin type -P mkfs.ext4))";
    let no_loop = "mount --bind -o nodev,ro /dev/null /dev/loop-control";
    for (damage, faults, fix) in [
        (no_mkfs, "mkfs", "e2fsprogs"),
        (no_loop, "disk", "modprobe -a loop"),
        (&format!("{no_mkfs}; {no_loop}"), "mkfs disk", "e2fsprogs"),
        ("mount --bind /dev/null /proc/uptime", "proc", "Unmask /proc"),
    ] {
        let mut doctor = in_own_cgroup("unshare");
        doctor.args(["--mount", "bash", "-ec", &format!("{damage}; exec \"$0\" doctor --json"), &BINARY]);
        let report = run_program(doctor, "").await.fails_with(fix).json();
        let found: Vec<_> =
            report["faults"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect();
        assert_eq!(found.join(" "), faults);
    }
}

#[tokio::test]
async fn a_reload_takes_effect_and_an_invalid_file_changes_nothing() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    assert!(daemon.reconfigure(ENABLED).await.ok().stdout.contains("functions.run_command      unset -> \"enabled\""));
    daemon.reconfigure("functions.run_command = 'disabled'\nconcurency = 1").await.fails_with("line 2");
    daemon.reconfigure("server.metrics = '127.0.0.1:0'").await.fails_with("needs a restart");
    daemon.signal(SIGHUP);
    until("the signal is heard", async || daemon.log().contains("not reloaded")).await;
    workspace.sh("true").await;

    fs::write(daemon.path("config.toml"), "").unwrap();
    daemon.signal(SIGHUP);
    until("commands pause", async || workspace.fate(shell("true")).await == CallState::Pending).await;
    let pending = workspace.ask("touch ran").await;
    daemon.reconfigure("functions.run_command = 'disabled'").await.ok();
    assert_eq!(error_of(&pending.end().await.call).reason, "FUNCTION_DISABLED");
}

#[tokio::test]
async fn draining_lets_commands_finish_and_takes_no_new_work() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let running =
        workspace.start(shell("echo ready; until [ -e go ]; do sleep 0.05; done")).await.printed("ready").await;
    assert_eq!(daemon.words("--json drain --no-wait").await.json()["active_commands"], 1);
    assert_eq!(error_of(&workspace.run("true").await.call).reason, "DRAINING");
    assert_eq!(reason(daemon.api.open(opening("", "", "", "new")).await), "DRAINING");
    let health = tonic_health::pb::health_client::HealthClient::new(daemon.api.channel());
    let status = async || {
        health.clone().check(tonic_health::pb::HealthCheckRequest::default()).await.unwrap().into_inner().status
    };
    until("health says so", async || status().await == 2).await;

    let (drained, _) = tokio::join!(daemon.words("drain"), workspace.put("go", ""));
    assert_eq!((&*drained.ok().stdout, running.end().await.call.outcome()), ("drained\n", Outcome::Exited));
    daemon.words("drain --undo").await.ok();
    workspace.sh("true").await;
}

#[tokio::test]
async fn a_drain_that_waits_does_not_reverse_an_undo() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let _running = workspace.start(shell("echo ready; sleep 600")).await.printed("ready").await;
    let undo = async {
        until("it drains", async || daemon.words("audit list").await.stdout.contains("drain.started")).await;
        daemon.words("drain --undo").await.ok();
    };
    let (waited, ()) = tokio::join!(daemon.words("drain"), undo);
    assert!(waited.stderr.contains("in service again"), "{}", waited.stderr);
    workspace.sh("true").await;
}

#[tokio::test]
async fn metrics_count_sessions_queues_approvals_limits_and_denials() {
    let daemon = Daemon::start("server.metrics = '127.0.0.1:0'\nconcurrency.commands_per_user = 1").await;
    let workspace = daemon.open("c").await;
    workspace.approved("getent ahostsv4 denied.test; true").await;
    let mut held = Vec::new();
    for (command, state) in [(within(0.05, "sleep 600"), CallState::Finished), (shell("sleep 600"), CallState::Running)]
    {
        let running = workspace.start(command).await.at(CallState::Pending).await;
        daemon.api.approve(&running.call).await.unwrap();
        held.push(running.at(state).await);
    }
    let queued = workspace.ask("true").await;
    daemon.api.approve(&queued.call).await.unwrap();
    held.extend([queued.until(|it| !it.call.queued_by.is_empty()).await, workspace.ask("true").await]);

    let text = host_shell(
        daemon.dir.path(),
        &format!("curl -sf --noproxy '*' http://127.0.0.1:{}/metrics", daemon.port("metrics")),
    )
    .await;
    for line in [
        "live_sessions 1",
        "running_commands 1",
        "queued_commands 1",
        "pending_approvals 1",
        "approval_wait_seconds_count 4",
        "decisions_total{decision=\"approved\"} 4",
        "limit_hits_total{limit=\"timeout\"} 1",
        "command_duration_seconds_count 2",
        "network_denials_total{reason=\"not_allowed\"} 1",
        "calls_total{function=\"run_command\",outcome=\"exited\"} 1",
    ] {
        assert!(text.contains(&format!("\nsandboxd_{line}\n")), "{line} is not in\n{text}");
    }
}

#[tokio::test]
async fn systemd_hears_of_each_state_and_the_log_can_be_json() {
    let dir = tempfile::tempdir().unwrap();
    let systemd = UnixDatagram::bind(dir.path().join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut notice = [0; 128];
        let length = systemd.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..length]).lines().next().unwrap().to_owned()
    };
    let mut serve = daemon_command();
    serve
        .args(["serve", "--json", "--config", "/dev/null", "--state-dir", "state", "--socket", "socket"])
        .current_dir(dir.path());
    let serve =
        serve.env("NOTIFY_SOCKET", dir.path().join("notify")).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut notices = vec![(next(), dir.path().join("socket").exists())];
    for (signal, count) in [(SIGHUP, 2), (SIGTERM, 1)] {
        kill(nix::unistd::Pid::from_raw(serve.id() as i32), signal).unwrap();
        notices.extend((0..count).map(|_| (next(), true)));
    }
    let log = String::from_utf8(serve.wait_with_output().unwrap().stderr).unwrap();
    assert_eq!(notices, ["READY=1", "RELOADING=1", "READY=1", "STOPPING=1"].map(|notice| (notice.to_owned(), true)));
    let events = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].clone());
    assert_eq!(events.collect::<Vec<_>>(), ["ready", "configuration reloaded", "stopped"]);
}

#[tokio::test]
async fn retention_leaves_nothing_but_an_audit_log_that_still_verifies() {
    let functions = format!("{ENABLED}publish_files = 'enabled'\n");
    let daemon = Daemon::start(&functions).await;
    let workspace = daemon.open("c").await;
    workspace.sh("echo kept | tee out").await;
    workspace.publish("", &["out"]).await.unwrap();
    daemon.token("r --role runtime --ttl 1ms").await;
    let keys = ["suspend_after", "expire_after", "keep_tool_calls", "keep_artifacts", "keep_audit"];
    daemon
        .reconfigure(&format!("{functions}[lifecycle]\n{}", keys.map(|key| format!("{key} = '1s'\n")).concat()))
        .await
        .ok();

    for listing in ["calls list", "sessions list", "tokens list"] {
        until(listing, async || daemon.words(&format!("--json {listing}")).await.json() == serde_json::json!([])).await;
    }
    until("no file is left", async || {
        host_shell(daemon.dir.path(), "find state/{artifacts,sessions,inputs} -mindepth 1").await.is_empty()
    })
    .await;
    until("old entries are gone", async || !daemon.words("audit export").await.ok().stdout.contains("session.opened"))
        .await;
    daemon.words("audit verify").await.ok();
}
