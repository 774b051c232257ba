//! Every limit is enforced, is reported by name, and leaves the session usable.

use crate::harness::*;

async fn limited(limits: &str) -> (Daemon, Workspace) {
    let daemon = Daemon::start(&format!("[profiles.default.limits]\n{limits}\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    (daemon, workspace)
}

async fn open_for(daemon: &Daemon, org: &str, user: &str, conversation: &str) -> Result<Workspace, tonic::Status> {
    let [org, user, conversation] = [org, user, conversation].map(String::from);
    daemon.api.open(OpenSessionRequest { org, user, conversation, ..Default::default() }).await
}

#[tokio::test]
async fn timeout_kills_children_that_left_the_process_group() {
    let (_daemon, workspace) = limited("").await;
    let late = workspace.start(within(1.0, "setsid sh -c 'trap \"\" TERM; sleep 600' & sleep 600")).await.end().await;
    assert_eq!((late.call.outcome(), late.limits_hit()), (Outcome::TimedOut, vec![Limit::Timeout]));
    assert_eq!(workspace.sh("pgrep -c sleep || true").await, "0\n");

    let too_long = workspace.start(within(3601.0, "true")).await.trailer().await;
    assert_eq!(refusal(too_long).metadata["limit"], "max_command_timeout");
}

#[tokio::test]
async fn timeout_ends_the_background_jobs_of_a_command_that_has_finished() {
    let (_daemon, workspace) = limited("command_timeout = '3s'").await;
    let done = workspace.run("setsid sleep 600 &").await;
    assert_eq!((done.call.outcome(), done.result().left_running.is_empty()), (Outcome::Exited, false));
    until("the job is gone", async || workspace.run("pgrep -c sleep").await.stdout == "0\n").await;
}

#[tokio::test]
async fn memory() {
    let (_daemon, workspace) = limited("memory = '96MiB'").await;
    let take = |mebibytes: u32| format!("dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1");
    let fits = workspace.run(&take(32)).await;
    assert!(fits.limits_hit().is_empty() && fits.result().max_rss_bytes > 32 << 20, "{:?}", fits.result());
    let killed = workspace.run(&take(256)).await;
    assert_eq!((killed.call.outcome(), killed.limits_hit()), (Outcome::OutOfMemory, vec![Limit::Memory]));
    let survived = workspace.run(&format!("{}; true", take(256))).await;
    assert_eq!((survived.result().exit_code, survived.limits_hit()), (Some(0), vec![Limit::Memory]));
    assert!(workspace.run("true").await.limits_hit().is_empty());
}

#[tokio::test]
async fn cpu() {
    let (_daemon, workspace) = limited("cpus = 0.05").await;
    let spun = workspace.start(within(3.0, "while :; do :; done")).await.end().await;
    let seconds =
        |span: Option<prost_types::Duration>| std::time::Duration::try_from(span.unwrap()).unwrap().as_secs_f64();
    let result = spun.result();
    assert!(result.limits_hit().any(|limit| limit == Limit::Cpu), "{result:?}");
    assert!(
        seconds(result.cpu_time) > 0.0 && seconds(result.cpu_time) < 0.15 * seconds(result.wall_time),
        "{result:?}"
    );
    workspace.sh("true").await;
}

#[tokio::test]
async fn processes() {
    let (_daemon, workspace) = limited("processes = 16").await;
    let script = "import subprocess\nall = []\ntry:\n  while len(all) < 99: all.append(subprocess.Popen(['sleep', '600']))\n\
                  except OSError: print(len(all))\nfor one in all: one.kill(); one.wait()";
    let forked = workspace.run(&format!("exec python3 -c \"{script}\"")).await;
    assert_eq!((forked.stdout.as_str(), forked.limits_hit()), ("15\n", vec![Limit::Processes]));
    assert!(workspace.run("true | true").await.limits_hit().is_empty());
}

#[tokio::test]
async fn disk_is_shared_by_every_scratch_directory() {
    let (_daemon, workspace) = limited("disk = '16MiB'").await;
    workspace.put("kept", "old").await.unwrap();
    workspace.sh("head -c 6M /dev/zero >/tmp/a && head -c 6M /dev/zero >~/b").await;
    let full = workspace.run("head -c 6M /dev/zero >c").await;
    assert!(full.stderr.contains("No space left") && full.limits_hit() == [Limit::Disk], "{:?}", full.result());

    assert_eq!(reason(workspace.put("kept", vec![1; 2 << 20]).await), "DISK_LIMIT");
    assert_eq!(
        (workspace.read("kept").await.unwrap(), workspace.names().await),
        ("old".into(), vec!["c".into(), "kept".into()])
    );
    assert!(workspace.run("rm /tmp/a ~/b c").await.limits_hit().is_empty());
    workspace.put("kept", vec![1; 2 << 20]).await.unwrap();
}

#[tokio::test]
async fn a_full_workspace_is_not_taken_for_a_damaged_one() {
    let config = format!("profiles.default.limits.disk = '16MiB'\nlifecycle.suspend_after = '1ms'\n{ENABLED}");
    let daemon = Daemon::start(&config).await;
    let workspace = daemon.open("c").await;
    let fill = "echo old >kept; for n in $(seq 8); do dd if=/dev/zero of=$n bs=5k & done; wait";
    assert_eq!(workspace.run(fill).await.limits_hit(), [Limit::Disk]);
    until("it is suspended", async || workspace.get().await.unwrap().state() == SessionState::Suspended).await;
    assert_eq!(workspace.read("kept").await.unwrap(), "old\n");
}

#[tokio::test]
async fn output_keeps_its_head_and_its_tail() {
    let (_daemon, workspace) = limited("output = 1000").await;
    let all: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let long = workspace.run("seq 100000; echo short >&2").await;
    assert_eq!(long.stdout, format!("{}{}", &all[..500], &all[all.len() - 500..]));
    assert_eq!((long.skipped, long.result().stdout_bytes), (all.len() as u64 - 1000, all.len() as u64));
    assert_eq!(
        (long.stderr.as_str(), long.result().truncated, long.limits_hit()),
        ("short\n", true, vec![Limit::Output])
    );
    let exact = workspace.run("seq 100000 | head -c 1000").await;
    assert_eq!((exact.stdout.as_str(), exact.result().truncated), (&all[..1000], false));
}

#[tokio::test]
async fn file_size_and_file_count() {
    let (daemon, workspace) = limited("file_size = 100\nfiles_per_transfer = 2").await;
    workspace.put("f", vec![b'a'; 100]).await.unwrap();
    let in_two_parts = vec![file("f", vec![b'b'; 100]), file("", "b")];
    assert_eq!(refusal(workspace.stage_as("", in_two_parts).await).metadata["limit"], "file_size");
    let three = ["x", "y", "z"].map(|name| file(name, "")).to_vec();
    assert_eq!(refusal(workspace.stage_as("", three).await).metadata["limit"], "files_per_transfer");
    assert_eq!((workspace.read("f").await.unwrap(), workspace.names().await), ("a".repeat(100), vec!["f".into()]));
    assert_eq!(std::fs::read_dir(daemon.path("state/spool")).unwrap().count(), 0);

    workspace.sh("echo >>f").await;
    assert_eq!(refusal(workspace.read("f").await).metadata["limit"], "file_size");
    let refused =
        daemon.api.records(ListToolCallsRequest { outcome: Outcome::Failed.into(), ..Default::default() }).await;
    assert_eq!(refused.iter().map(|call| error_of(call).reason).collect::<Vec<_>>(), ["TRANSFER_LIMIT"; 3]);
}

#[tokio::test]
async fn transfer_in_and_out() {
    let (_daemon, workspace) = limited("transfer_in = 250\ntransfer_out = 150").await;
    let hundred = || vec![file("f", vec![b'a'; 100])];
    for request_id in ["first", "second", "first"] {
        workspace.stage_as(request_id, hundred()).await.unwrap();
    }
    let over = refusal(workspace.stage_as("third", hundred()).await);
    assert_eq!(
        [&over.reason, &over.metadata["limit"], &over.metadata["retry"]],
        ["TRANSFER_LIMIT", "transfer_in", "same_id"]
    );
    workspace.put("small", vec![b'a'; 50]).await.unwrap();

    workspace.read("f").await.unwrap();
    assert_eq!(refusal(workspace.read("f").await).metadata["limit"], "transfer_out");
    workspace.read("small").await.unwrap();
}

#[tokio::test]
async fn running_commands_per_user_organization_and_host() {
    let limits = "commands_per_user = 1\ncommands_per_org = 2\ncommands_per_host = 3\nqueue_timeout = '200ms'";
    let daemon = Daemon::start(&format!("[concurrency]\n{limits}\n{ENABLED}")).await;
    let mut running = Vec::new();
    for ((org, user), (next_org, next_user), limit) in [
        (("a", "1"), ("a", "1"), "commands_per_user"),
        (("a", "2"), ("a", "3"), "commands_per_org"),
        (("b", "1"), ("b", "2"), "commands_per_host"),
    ] {
        running.push(open_for(&daemon, org, user, user).await.unwrap().occupy().await);
        let next = open_for(&daemon, next_org, next_user, next_user).await.unwrap();
        let refused = refusal(next.start_as("r", shell("true")).await.at(CallState::Queued).await.trailer().await);
        assert_eq!(
            [&refused.reason, &refused.metadata["limit"], &refused.metadata["recoverable"]],
            ["CONCURRENCY_LIMIT", limit, "true"]
        );
    }
    // The refusal did not use the request id up.
    daemon.api.cancel(&running[0].call).await;
    let again = open_for(&daemon, "b", "2", "2").await.unwrap().start_as("r", shell("true")).await.end().await;
    assert_eq!(again.call.outcome(), Outcome::Exited);
}

#[tokio::test]
async fn the_queue_is_bounded_and_takes_users_in_turn() {
    let limits = "commands_per_host = 1\nqueued_per_user = 3\nqueue_timeout = '10m'";
    let daemon = Daemon::start(&format!("[concurrency]\n{limits}\n{ENABLED}")).await;
    let greedy = open_for(&daemon, "", "greedy", "g").await.unwrap();
    let modest = open_for(&daemon, "", "modest", "m").await.unwrap();
    let blocker = greedy.occupy().await;
    let mut queued = Vec::new();
    for workspace in [&greedy, &greedy, &greedy, &modest] {
        queued.push(workspace.start(shell("true")).await.at(CallState::Queued).await);
    }
    assert_eq!(refusal(greedy.start(shell("true")).await.trailer().await).metadata["limit"], "queued_per_user");

    daemon.api.cancel(&blocker.call).await;
    let mut done: Vec<_> = futures::future::join_all(queued.into_iter().map(Running::end)).await;
    done.sort_by_key(|it| it.call.start_time.map(|at| (at.seconds, at.nanos)));
    assert_eq!(
        done.iter().map(|it| it.call.user.as_str()).collect::<Vec<_>>(),
        ["greedy", "modest", "greedy", "greedy"]
    );
}

#[tokio::test]
async fn live_sessions_per_user_organization_and_host() {
    let daemon =
        Daemon::start("[concurrency]\nsessions_per_user = 1\nsessions_per_org = 2\nsessions_per_host = 3").await;
    let mut open = Vec::new();
    for ((org, user), (next_org, next_user), limit) in [
        (("a", "1"), ("a", "1"), "sessions_per_user"),
        (("a", "2"), ("a", "3"), "sessions_per_org"),
        (("b", "1"), ("b", "2"), "sessions_per_host"),
    ] {
        open.push(open_for(&daemon, org, user, user).await.unwrap());
        assert_eq!(refusal(open_for(&daemon, next_org, next_user, "next").await).metadata["limit"], limit);
    }
    open[0].delete(false).await;
    open_for(&daemon, "b", "2", "next").await.unwrap();
}

#[tokio::test]
async fn pending_approvals_are_bounded_and_hold_no_slot() {
    let daemon = Daemon::start("approvals.pending_per_user = 2\nconcurrency.commands_per_user = 1").await;
    let workspace = daemon.open("c").await;
    let _first = workspace.ask("true").await;
    assert_eq!(workspace.approved("echo ran").await, "ran\n");
    let _second = workspace.ask("true").await;
    assert_eq!(refusal(workspace.start(shell("true")).await.trailer().await).metadata["limit"], "pending_per_user");
}

#[tokio::test]
async fn a_host_that_is_short_of_space_takes_no_new_session() {
    let daemon = Daemon::start("storage.min_free = '1000PiB'").await;
    let refused = refusal(open_for(&daemon, "", "", "c").await);
    assert_eq!([&refused.reason, &refused.metadata["limit"]], ["PROVIDER_ERROR", "min_free"]);
}
