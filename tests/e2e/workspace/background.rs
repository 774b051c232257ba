//! What a command leaves running is named, its output is kept, and its end is told once.

use nix::sys::signal::Signal;

use crate::harness::*;

async fn until_ended(daemon: &Daemon, call: &ToolCall) -> CommandResult {
    until("the job has ended", async || daemon.api.call(&call.id).await.result.unwrap().background.is_some()).await;
    daemon.api.call(&call.id).await.result.unwrap()
}

/// Checks that the job's own record, and the next result alone, say how it ended.
async fn is_told_once(daemon: &Daemon, call: &ToolCall, outcome: Outcome, cause: &str) {
    let result = until_ended(daemon, call).await;
    let job = result.background.unwrap();
    assert!(result.left_running.is_empty() && job.cause.contains(cause), "{job:?}");
    assert_eq!((job.outcome(), job.processes.len()), (outcome, 1));

    let workspace = daemon.open("c").await;
    assert!(daemon.open("another").await.run("true").await.result().ended_jobs.is_empty());
    assert_eq!(workspace.run("true").await.result().ended_jobs, [job]);
    assert!(workspace.run("true").await.result().ended_jobs.is_empty());
}

#[tokio::test]
async fn the_end_of_a_job_is_told_once_whatever_cut_it_short() {
    let mut daemon = Daemon::start(ENABLED).await;
    let timed = daemon.open("c").await.start(within(2.0, "sleep 600 &")).await.end().await;
    is_told_once(&daemon, &timed.call, Outcome::TimedOut, "timeout").await;

    let cancelled = daemon.open("c").await.run("sleep 600 &").await;
    daemon.api.cancel(&cancelled.call).await;
    is_told_once(&daemon, &cancelled.call, Outcome::Cancelled, "cancelled by").await;

    for (signal, cause) in [(Signal::SIGTERM, "the daemon is stopping"), (Signal::SIGKILL, "the daemon died")] {
        let interrupted = daemon.open("c").await.run("sleep 600 &").await;
        daemon.stop(signal).await;
        daemon.restart().await;
        is_told_once(&daemon, &interrupted.call, Outcome::Interrupted, cause).await;
    }

    daemon.stop(Signal::SIGKILL).await;
    daemon.restart().await;
    assert!(daemon.open("c").await.run("true").await.result().ended_jobs.is_empty());
}

#[tokio::test]
async fn a_job_that_ends_by_itself_changes_its_record_and_is_no_news() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let done = workspace.run("mkfifo go; cat go &").await;
    workspace.sh("echo later >go").await;
    let result = until_ended(&daemon, &done.call).await;
    let job = result.background.unwrap();
    assert_eq!((job.outcome(), job.stdout_bytes, result.stdout_bytes), (Outcome::Exited, 6, 0));
    assert!(result.left_running.is_empty() && workspace.run("true").await.result().ended_jobs.is_empty());
}

#[tokio::test]
async fn a_job_that_has_only_just_been_started_has_a_name() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    for _ in 0..20 {
        let done = workspace.run("for n in 1 2 3 4; do env env sleep 600 & done").await;
        assert!(done.result().left_running.iter().all(|it| !it.command.is_empty()), "{:?}", done.result());
        daemon.api.cancel(&done.call).await;
    }
    let blank = workspace.run("mkfifo f; (exec -a '' cat <>f) & until pgrep -x cat; do :; done").await;
    assert_eq!(blank.result().left_running[0].command, "[cat]");
}

#[tokio::test]
async fn later_output_is_kept_within_the_limit_and_outlasts_a_crash() {
    let mut daemon = Daemon::start(&format!("profiles.default.limits.output = 1000\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    let line = "mkfifo go; (cat go; echo warning >&2; cat go; sleep 600) & echo first";
    let done = workspace.start_as("r", shell(line)).await.end().await;
    let output = format!("calls output {}", done.call.id);
    workspace.sh("echo later >go").await;
    until("it has been kept", async || daemon.words(&output).await.stderr == "warning\n").await;
    assert_eq!(daemon.words(&output).await.stdout, "first\nlater\n");
    // A repeat of the request gives what the first answer did.
    assert_eq!(workspace.start_as("r", shell(line)).await.end().await.stdout, "first\n");

    workspace.sh("seq 100000 >go").await;
    until("all of it has come", async || daemon.words(&output).await.stdout.ends_with("100000\n")).await;
    let long = daemon.words(&output).await;
    assert!(
        long.stdout.len() == 1000 && long.stdout.starts_with("first\nlater\n1\n") && long.stderr.contains("not kept")
    );

    daemon.stop(Signal::SIGKILL).await;
    daemon.restart().await;
    let salvaged = daemon.words(&output).await;
    assert_eq!((salvaged.stdout.as_str(), salvaged.stderr.as_str()), (&long.stdout[..500], "warning\n"));
}

#[tokio::test]
async fn a_drain_names_the_job_that_it_waits_for_and_gives_up_in_time() {
    let daemon = Daemon::start(ENABLED).await;
    let server = daemon.open("c").await.run("sleep 600 &").await;
    let named = format!("the background job of {} in default/c, until ", server.call.id);
    let late = daemon.words("drain --timeout 300ms").await.fails_with("1 commands are still at work");
    assert!(late.stderr.contains(&named) && late.stderr.contains("at most: sleep 600 &"), "{late:?}");
    daemon.api.cancel(&server.call).await;
    daemon.words("drain --timeout 300ms").await.ok();
}

#[tokio::test]
async fn a_list_of_changes_says_when_it_could_not_see_everything() {
    let daemon = Daemon::start(ENABLED).await;
    let deep =
        "python3 -c 'import os\nfor _ in range(30): os.mkdir(\"d\" * 200); os.chdir(\"d\" * 200)\nopen(\"f\", \"w\")'";
    for (at, (line, is_incomplete)) in
        [("touch f", false), (deep, true), ("mkdir d; touch d/f; chmod 0 d", true)].into_iter().enumerate()
    {
        let workspace = daemon.open(&at.to_string()).await;
        let done = workspace.start(Command { list_changes: true, ..shell(line) }).await.end().await;
        assert_eq!(
            (done.result().exit_code, done.result().changes.as_ref().unwrap().incomplete),
            (Some(0), is_incomplete)
        );
    }
}
