//! Suspension, generations, deletion and reconciliation.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::*;

async fn until_state(workspace: &Workspace, state: SessionState) {
    until("the session's state changes", async || workspace.get().await.unwrap().state() == state).await;
}

async fn reconcile(api: &Api, request: ReconcileRequest) -> Result<ReconcileResponse, tonic::Status> {
    Ok(api.sandbox().reconcile(futures::stream::iter([request])).await?.into_inner())
}

async fn listing(api: &Api, live: &[&str]) -> ReconcileRequest {
    let as_of = api.sandbox().list_sessions(ListSessionsRequest::default()).await.unwrap().into_inner().server_time;
    ReconcileRequest {
        as_of,
        live_conversations: live.iter().map(ToString::to_string).collect(),
        complete: true,
        ..Default::default()
    }
}

#[tokio::test]
async fn a_session_belongs_to_the_identity_that_opened_it() {
    let daemon = Daemon::start("[profiles.big]").await;
    let open = || OpenSessionRequest { conversation: "../é\n".into(), user: "ada".into(), ..Default::default() };
    let first = daemon.api.open(open()).await.unwrap().get().await.unwrap();
    assert_eq!(daemon.api.open(open()).await.unwrap().get().await.unwrap().create_time, first.create_time);
    for (other, want) in [
        (OpenSessionRequest { user: "other".into(), ..open() }, "SESSION_MISMATCH"),
        (OpenSessionRequest { agent: "other".into(), ..open() }, "SESSION_MISMATCH"),
        (OpenSessionRequest { profile: "big".into(), ..open() }, "SESSION_MISMATCH"),
        (OpenSessionRequest { conversation: "new".into(), profile: "unknown".into(), ..open() }, "INVALID_ARGUMENT"),
        (OpenSessionRequest { conversation: "x".repeat(257), ..open() }, "INVALID_ARGUMENT"),
    ] {
        assert_eq!(reason(daemon.api.open(other).await), want);
    }
    daemon.api.open(OpenSessionRequest { org: "other".into(), user: "other".into(), ..open() }).await.unwrap();
}

#[tokio::test]
async fn a_spare_sandbox_serves_one_session_and_only_under_its_own_limits() {
    let daemon = Daemon::start(ENABLED).await;
    // Each network has a file of its own there. Unlike /proc/PID/ns/net, it is open to a user who is not root.
    let own_network = "stat -c %i /proc/self/net/dev";
    let networks = || {
        let inits = daemon.descendants().into_iter().filter(|&pid| status_field(pid, "Name") == "init");
        let files = inits.filter_map(|pid| rustix::fs::stat(format!("/proc/{pid}/net/dev")).ok());
        files.map(|file| format!("{}\n", file.st_ino)).collect::<Vec<_>>()
    };
    let spare = networks();
    let first = daemon.open("first").await;
    assert_eq!([first.sh(&format!("touch f; {own_network}")).await], spare[..]);

    until("there is a new spare", async || networks().len() == 2).await;
    let second = daemon.open("second").await;
    assert_ne!(second.sh(own_network).await, spare[0]);
    assert_eq!(second.sh("ls").await, "");

    daemon.reconfigure(&format!("profiles.default.limits.processes = 77\n{ENABLED}")).await.ok();
    let third = daemon.open("third").await;
    assert_eq!(third.sh("cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null; true").await, "77\n");
}

#[tokio::test]
async fn an_idle_session_is_suspended_and_resumes_with_its_files() {
    let daemon =
        Daemon::start(&format!("lifecycle = {{ suspend_after = '1ms', spare_sandboxes = 0 }}\n{ENABLED}")).await;
    let busy = daemon.open("busy").await;
    let idle = daemon.open("idle").await;
    busy.sh("sleep 600 &").await;
    idle.sh("echo 1 >f; echo 2 >~/f; echo 3 >/tmp/f").await;
    until_state(&idle, SessionState::Suspended).await;
    let inits = daemon.descendants_named("init").len();
    assert_eq!(inits, if is_root() { 1 } else { 2 });
    assert_eq!(idle.sh("cat f ~/f /tmp/f").await, "1\n2\n3\n");
    assert_eq!(busy.sh("pgrep -c sleep").await, "1\n");
}

#[tokio::test]
async fn a_reset_starts_a_generation_and_tells_callers_what_was_lost() {
    let daemon = Daemon::start(ENABLED).await;
    let old = daemon.open("c").await;
    old.put("data.csv", "1").await.unwrap();
    let running = old.occupy().await;
    let request = ResetWorkspaceRequest { session: old.session(), request_id: "r".into() };
    for _ in 0..2 {
        let answer = daemon.api.sandbox().reset_workspace(request.clone()).await.unwrap().into_inner();
        assert_eq!(answer.session.unwrap().generation, 2);
    }
    assert_eq!(running.end().await.call.outcome(), Outcome::Cancelled);

    let stale = refusal(old.start_as("again", shell("true")).await.trailer().await);
    let told = ["recoverable", "cause", "generation", "lost_files"].map(|key| stale.metadata[key].as_str());
    assert_eq!(
        (stale.reason.as_str(), told),
        ("WORKSPACE_RESET", ["true", "requested", "2", r#"["/workspace/data.csv"]"#])
    );
    let new = daemon.open("c").await;
    assert_eq!(new.start_as("again", shell("true")).await.end().await.call.outcome(), Outcome::Exited);
    assert!(new.names().await.is_empty());
}

#[tokio::test]
async fn an_unused_workspace_and_old_records_expire() {
    let daemon = Daemon::start(&format!("lifecycle.expire_after = '2s'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    until("it expires", async || workspace.get().await.unwrap().generation == 2).await;
    assert_eq!(fs::read_dir(daemon.path("state/sessions")).unwrap().count(), 0);
    assert_eq!(refusal(workspace.read("f").await).metadata["cause"], "expired");

    let daemon = Daemon::start(&format!("lifecycle.keep_tool_calls = '1ms'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    let running = workspace.occupy().await;
    let done = workspace.run("echo output").await.call;
    until("the finished call goes", async || daemon.api.records(Default::default()).await.len() == 1).await;
    assert_eq!(daemon.api.call(&running.call.id).await.state(), CallState::Running);
    let stored = async || host_shell(daemon.dir.path(), "find state/sessions -type f").await;
    until("its output goes", async || !stored().await.contains(&done.id)).await;
}

#[tokio::test]
async fn a_damaged_disk_is_a_reset() {
    let mut daemon = Daemon::start(ENABLED).await;
    let before = daemon.open("c").await;
    before.put("f", "1").await.unwrap();
    daemon.stop(Signal::SIGTERM).await;
    host_shell(daemon.dir.path(), "for dir in state/sessions/*; do echo rubbish >$dir/disk; done").await;
    daemon.restart().await;
    let stale = refusal(Workspace { api: daemon.api.clone(), ..before }.read("f").await);
    assert_eq!(stale.metadata["cause"], if is_root() { "damaged" } else { "restarted" });
    assert_eq!(daemon.open("c").await.sh("ls; echo usable").await, "usable\n");
}

#[tokio::test]
async fn a_deleted_conversation_cannot_come_back() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let running = workspace.ask("echo secret; sleep 600").await;
    daemon.api.approve(&running.call).await.unwrap();
    let running = running.printed("secret").await;
    let pending = workspace.ask("true").await;
    assert!(workspace.delete(false).await && !workspace.delete(false).await);
    let running = running.end().await.call;
    let pending = pending.end().await.call;
    assert_eq!([running.outcome(), pending.outcome()], [Outcome::Cancelled; 2]);
    let erased = daemon.api.watch(&running.id, 0).await.end().await;
    assert_eq!((erased.stdout.as_str(), erased.skipped), ("", 7));
    assert_eq!(reason(workspace.read("f").await), "CONVERSATION_DELETED");

    assert_eq!(daemon.api.records(Default::default()).await.len(), 2);
    workspace.delete(true).await;
    assert_eq!(daemon.api.records(Default::default()).await, []);

    let unknown = Workspace { at: SessionRef { conversation: "never".into(), ..Default::default() }, ..workspace };
    assert_eq!(reason(unknown.get().await), "SESSION_NOT_FOUND");
    assert!(!unknown.delete(false).await);
    let late = OpenSessionRequest { conversation: "never".into(), ..Default::default() };
    assert_eq!(reason(daemon.api.open(late).await), "CONVERSATION_DELETED");
}

#[tokio::test]
async fn reconcile_retires_only_what_it_should_and_can_be_undone() {
    let daemon = Daemon::start(ENABLED).await;
    let api = &daemon.api;
    let gone = daemon.open("gone").await;
    gone.put("f", "kept").await.unwrap();
    let running = gone.occupy().await;
    daemon.open("listed").await;
    api.open(OpenSessionRequest { conversation: "theirs".into(), scope: "other".into(), ..Default::default() })
        .await
        .unwrap();
    let request = listing(api, &["listed"]).await;
    daemon.open("newer").await;

    assert_eq!(
        reason(reconcile(api, ReconcileRequest { complete: false, ..request.clone() }).await),
        "INVALID_ARGUMENT"
    );
    assert_eq!(reason(reconcile(api, listing(api, &[]).await).await), "INVALID_ARGUMENT");
    assert_eq!(reconcile(api, ReconcileRequest { dry_run: true, ..request.clone() }).await.unwrap().retired, ["gone"]);
    assert_eq!(gone.get().await.unwrap().state(), SessionState::Live);

    assert_eq!(reconcile(api, request).await.unwrap().retired, ["gone"]);
    assert_eq!(running.end().await.call.outcome(), Outcome::Cancelled);
    assert_eq!(reason(gone.read("f").await), "SESSION_RETIRED");
    assert_eq!(reconcile(api, listing(api, &["gone", "listed", "newer"]).await).await.unwrap().restored, ["gone"]);
    assert_eq!(gone.read("f").await.unwrap(), "kept");
}

#[tokio::test]
async fn a_retired_workspace_is_erased_after_its_grace() {
    let daemon = Daemon::start("lifecycle.retire_grace = '1ms'").await;
    let workspace = daemon.open("c").await;
    reconcile(&daemon.api, ReconcileRequest { allow_empty: true, ..listing(&daemon.api, &[]).await }).await.unwrap();
    until("it is erased", async || workspace.get().await.unwrap().last_reset.is_some()).await;
    until_state(&workspace, SessionState::Retired).await;
    assert_eq!(fs::read_dir(daemon.path("state/sessions")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_crash_of_the_host_resets_only_the_workspaces_that_were_in_use() {
    let mut daemon = Daemon::start(ENABLED).await;
    daemon.open("resting").await.put("f", "kept").await.unwrap();
    daemon.stop(Signal::SIGTERM).await;
    daemon.restart().await;
    daemon.open("busy").await.put("f", "in doubt").await.unwrap();
    daemon.stop(Signal::SIGKILL).await;
    fs::write(daemon.path("state/boot"), "another boot").unwrap();
    daemon.restart().await;

    let busy = daemon.open("busy").await;
    let cause = if is_root() { ResetCause::Damaged } else { ResetCause::Restarted };
    assert_eq!((busy.get().await.unwrap().last_reset.unwrap().cause(), busy.names().await), (cause, vec![]));
    // The daemon's own death is no reason for that.
    busy.put("f", "kept").await.unwrap();
    daemon.stop(Signal::SIGKILL).await;
    daemon.restart().await;
    for conversation in ["resting", "busy"] {
        assert_eq!(daemon.open(conversation).await.read("f").await.ok().as_deref(), is_root().then_some("kept"));
    }
}
