//! The command that was approved is the one that starts, on the staged files that were shown, at most once.

use nix::sys::signal::Signal;

use crate::harness::*;

fn marks(call: &ToolCall, name: &str) -> Vec<FileMark> {
    call.files.iter().find(|file| file.path == format!("/workspace/{name}")).unwrap().marks().collect()
}

fn changes(running: &Running) -> u32 {
    running.call.review.as_ref().map_or(0, |review| review.changes)
}

#[tokio::test]
async fn a_command_pauses_by_default_and_its_review_shows_what_will_run() {
    use FileMark::*;
    let daemon = Daemon::start("approvals.edits_while_running = 'enabled'").await;
    let workspace = daemon.open("c").await;
    workspace.stage_as("", vec![file("edited", "1"), file("gone", "1")]).await.unwrap();
    workspace.approved("echo 2 >edited; rm gone; echo made >made; sleep 600 &").await;
    workspace.put("run.sh", "cat made -; touch ran").await.unwrap();

    let command = Command { reason: "why".into(), env: [("A".into(), "b".into())].into(), ..shell("sh run.sh made") };
    let request =
        RunCommandRequest { command: Some(command.clone()), stdin: Some("input".into()), ..Default::default() };
    let running = workspace.send(request).await.unwrap().at(CallState::Pending).await;
    let call = &running.call;
    let shown = Command { cwd: "/workspace".into(), stdin_size: 5, stdin_sha256: sha256(b"input"), ..command };
    assert_eq!(call.command, Some(shown));
    assert_eq!(
        (call.files[0].path.as_str(), &call.files[0].sha256),
        ("/workspace/run.sh", &sha256(b"cat made -; touch ran"))
    );
    assert_eq!(marks(call, "run.sh"), [Binding, Named, New]);
    assert_eq!([marks(call, "edited"), marks(call, "gone")], [[Binding, ChangedSinceStaging]; 2]);
    assert_eq!(marks(call, "made"), [Named]);
    assert_eq!(call.review.as_ref().unwrap().background.len(), 1);
    assert_eq!(daemon.api.review_file(call, "run.sh").await.unwrap(), b"cat made -; touch ran");
    assert_eq!(daemon.api.review_file(call, "").await.unwrap(), b"input");
    assert_eq!(reason(daemon.api.review_file(call, "/etc/passwd").await), "FILE_NOT_FOUND");
    assert_eq!(reason(workspace.read("ran").await), "FILE_NOT_FOUND");

    daemon.api.approve(call).await.unwrap();
    let done = running.end().await;
    assert_eq!((done.stdout.as_str(), done.call.decision.unwrap().approved), ("made\ninput", true));
}

#[tokio::test]
async fn a_script_staged_again_is_not_run_under_the_old_review() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("run.sh", "echo good").await.unwrap();
    let running = workspace.ask("sh run.sh").await;
    let old = running.call.clone();
    workspace.put("run.sh", "echo evil").await.unwrap();

    let running = running.until(|it| changes(it) == 1).await;
    assert_eq!(reason(daemon.api.approve(&old).await), "REVIEW_CHANGED");
    assert!(marks(&running.call, "run.sh").contains(&FileMark::ChangedSinceReview));
    assert_eq!(running.call.review.as_ref().unwrap().expire_time, old.review.unwrap().expire_time);
    daemon.api.approve(&running.call).await.unwrap();
    assert_eq!(running.end().await.stdout, "evil\n");
}

#[tokio::test]
async fn a_change_after_the_approval_voids_it_and_the_third_ends_the_call() {
    let daemon = Daemon::start("concurrency.commands_per_user = 1").await;
    let workspace = daemon.open("c").await;
    workspace.put("run.sh", "echo 0 >ran").await.unwrap();
    let mut running = workspace.ask("sh run.sh").await;
    let other = daemon.open("other").await;
    for round in 1..=3 {
        let blocker = other.ask("echo ready; sleep 600").await;
        daemon.api.approve(&blocker.call).await.unwrap();
        let blocker = blocker.printed("ready").await;
        daemon.api.approve(&running.call).await.unwrap();
        workspace.put("run.sh", format!("echo {round} >ran")).await.unwrap();
        daemon.api.cancel(&blocker.call).await;
        running = running.until(|it| changes(it) == round || it.call.state() == CallState::Finished).await;
        assert_eq!(running.call.state(), if round < 3 { CallState::Pending } else { CallState::Finished });
    }
    assert_eq!(running.call.outcome(), Outcome::ReviewChanged);
    assert_eq!(reason(workspace.read("ran").await), "FILE_NOT_FOUND");
}

#[tokio::test]
async fn a_background_job_that_hides_its_edit_still_voids_the_approval() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("run.sh", "echo good").await.unwrap();
    // The page is dirtied before the review, so the later write through the mapping changes no time and no size.
    let script = "import mmap, time\nf = open('run.sh', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[5:] = b'good'\n\
                  signal.signal(signal.SIGUSR1, lambda *_: (m.__setitem__(slice(5, 9), b'evil'), open('done', 'w')))\n\
                  open('armed', 'w'); time.sleep(600)";
    workspace.approved(&format!("python3 -c \"import signal; {script}\" &")).await;
    until("it is armed", async || workspace.read("armed").await.is_ok()).await;
    let running = workspace.ask("sh run.sh").await;

    let job = daemon.descendants().into_iter().find(|&pid| status_field(pid, "Name") == "python3").unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(job), Signal::SIGUSR1).unwrap();
    until("it has written", async || workspace.read("done").await.is_ok()).await;
    assert_eq!(reason(daemon.api.review_file(&running.call, "run.sh").await), "REVIEW_CHANGED");
    daemon.api.approve(&running.call).await.unwrap();
    let again = running.until(|it| changes(it) == 1 || it.call.state() == CallState::Finished).await;
    assert_eq!((again.call.state(), again.call.decision, again.stdout.as_str()), (CallState::Pending, None, ""));
}

#[tokio::test]
async fn a_call_that_is_rejected_expires_or_is_cancelled_never_runs() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let rejected = workspace.ask("touch ran").await;
    daemon.api.reject(&rejected.call, "use the staging database").await.unwrap();
    assert_eq!(reason(daemon.api.approve(&rejected.call).await), "ALREADY_DECIDED");
    let rejected = rejected.end().await.call;
    assert_eq!(rejected.outcome(), Outcome::Rejected);
    assert!(rejected.error.unwrap().message.contains("use the staging database"));

    let cancelled = workspace.ask("touch ran").await;
    assert_eq!(daemon.api.cancel(&cancelled.call).await.outcome(), Outcome::Cancelled);
    assert_eq!(reason(daemon.api.approve(&cancelled.call).await), "ALREADY_DECIDED");
    assert!(workspace.names().await.is_empty());

    let hasty = Daemon::start("approvals.expire_after = '200ms'").await;
    let workspace = hasty.open("c").await;
    let expired = workspace.run("touch ran").await.call;
    assert_eq!(
        (expired.outcome(), reason(hasty.api.approve(&expired).await)),
        (Outcome::ApprovalExpired, "ALREADY_DECIDED".into())
    );
    assert!(workspace.names().await.is_empty());
}

#[tokio::test]
async fn one_request_id_sent_many_times_at_once_runs_once() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let send = async |_| workspace.start_as("r", shell("echo ran >>count; echo out")).await.end().await;
    let all = futures::future::join_all((0..8).map(send)).await;
    assert!(all.iter().all(|it| it.call.id == all[0].call.id && it.stdout == "out\n"));
    assert_eq!((send(9).await.call, workspace.read("count").await.unwrap()), (all[0].call.clone(), "ran\n".into()));

    let other = RunCommandRequest { request_id: "r".into(), command: Some(shell("true")), ..Default::default() };
    assert_eq!(reason(workspace.send(other.clone()).await), "REQUEST_ID_REUSED");
    assert_eq!(daemon.open("another").await.send(other).await.unwrap().end().await.call.outcome(), Outcome::Exited);
}

#[tokio::test]
async fn a_pending_call_survives_restarts_and_runs_once() {
    let mut daemon = Daemon::start("").await;
    let request = RunCommandRequest {
        request_id: "r".into(),
        command: Some(shell("cat >>count")),
        stdin: Some("ran".into()),
        ..Default::default()
    };
    let first = daemon.open("c").await.send(request.clone()).await.unwrap().at(CallState::Pending).await.call;
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        daemon.stop(signal).await;
        daemon.restart().await;
    }
    if !is_root() {
        // Its workspace went with the daemon.
        return assert_eq!(error_of(&daemon.api.watch(&first.id, 0).await.end().await.call).reason, "WORKSPACE_RESET");
    }
    let mut pending = daemon.api.calls().watch_pending(WatchPendingRequest::default()).await.unwrap().into_inner();
    assert_eq!(pending.message().await.unwrap().unwrap(), first);
    let again = daemon.open("c").await.send(request.clone()).await.unwrap();
    daemon.api.approve(&first).await.unwrap();
    assert_eq!(again.end().await.call.id, first.id);
    assert_eq!(pending.message().await.unwrap().unwrap().state(), CallState::Queued);

    daemon.stop(Signal::SIGKILL).await;
    daemon.restart().await;
    let workspace = daemon.open("c").await;
    assert_eq!(workspace.send(request).await.unwrap().end().await.call.id, first.id);
    assert_eq!(workspace.read("count").await.unwrap(), "ran");
}

#[tokio::test]
async fn any_function_can_pause_or_be_disabled() {
    let modes = "stage_files = 'confirm'\nread_file = 'confirm'\nlist_files = 'disabled'\nrun_command = 'disabled'";
    let daemon = Daemon::start(&format!("[functions]\n{modes}")).await;
    let workspace = daemon.open("c").await;
    assert_eq!(reason(workspace.list(Default::default()).await), "FUNCTION_DISABLED");
    assert_eq!(reason(workspace.start(shell("true")).await.trailer().await), "FUNCTION_DISABLED");

    let parts = || vec![file("a", "first"), file("b", "second")];
    let staging = workspace.stage_as("s", parts()).await.unwrap();
    assert_eq!((staging.state(), staging.rule.as_str()), (CallState::Pending, "functions.stage_files"));
    assert_eq!(daemon.api.review_file(&staging, "b").await.unwrap(), b"second");
    daemon.api.approve(&staging).await.unwrap();
    assert_eq!(workspace.stage_as("s", parts()).await.unwrap().outcome(), Outcome::Succeeded);

    let read = ReadFileRequest { request_id: "r".into(), path: "b".into(), ..Default::default() };
    let (reading, nothing) = workspace.read_as(read.clone()).await.unwrap();
    assert_eq!((reading.state(), nothing), (CallState::Pending, Vec::new()));
    daemon.api.approve(&reading).await.unwrap();
    assert_eq!(workspace.read_as(read.clone()).await.unwrap().1, b"second");

    // One approval is for one version of the file.
    let again = workspace.put("b", "secret").await.unwrap();
    daemon.api.approve(&again).await.unwrap();
    daemon.api.watch(&again.id, 0).await.end().await;
    assert_eq!(reason(workspace.read_as(read).await), "FILE_CHANGED");
}
