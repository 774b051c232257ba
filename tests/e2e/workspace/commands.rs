//! Commands, their output and their records.

use crate::harness::*;

#[tokio::test]
async fn a_command_gets_what_it_was_given_and_reports_how_it_ended() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.put("sub/in", "from a file").await.unwrap();
    let argv =
        ["sh", "-c", "echo \"$0 $A $PWD\"; cat /dev/stdin; echo err >&2; exit 3", "a b; c"].map(String::from).to_vec();
    let command = Command { argv, cwd: "sub".into(), env: [("A".into(), "$B".into())].into(), ..Default::default() };
    let ran = workspace.start(Command { stdin_path: "sub/in".into(), ..command.clone() }).await.end().await;
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("a b; c $B /workspace/sub\nfrom a file", "err\n"));
    assert_eq!((ran.call.outcome(), ran.result().exit_code), (Outcome::Exited, Some(3)));
    let request = RunCommandRequest { command: Some(command), stdin: Some("bytes".into()), ..Default::default() };
    assert!(workspace.send(request).await.unwrap().end().await.stdout.ends_with("\nbytes"));

    let killed = workspace.run("kill -SEGV $$").await;
    assert_eq!((killed.call.outcome(), killed.result().signal), (Outcome::Signaled, Some(11)));
}

#[tokio::test]
async fn a_command_that_cannot_start_says_why() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("mkfifo pipe").await;
    for (command, want) in [
        (Command { argv: vec!["no-such-program".into()], ..Default::default() }, "COMMAND_NOT_FOUND"),
        (Command { cwd: "nowhere".into(), ..shell("true") }, "FILE_NOT_FOUND"),
        (Command { stdin_path: "pipe".into(), ..shell("true") }, "NOT_A_REGULAR_FILE"),
        (Command::default(), "INVALID_ARGUMENT"),
        (Command { argv: vec!["true".into()], ..shell("true") }, "INVALID_ARGUMENT"),
        (Command { env: [("A=B".into(), String::new())].into(), ..shell("true") }, "INVALID_ARGUMENT"),
        (shell("echo \0"), "INVALID_ARGUMENT"),
        (shell(&"x".repeat(200_000)), "INVALID_ARGUMENT"),
        (within(-0.0, "true"), "INVALID_ARGUMENT"),
    ] {
        let sent = workspace.send(RunCommandRequest { command: Some(command), ..Default::default() }).await;
        let refused = refusal(async { sent?.trailer().await }.await);
        assert_eq!([&refused.reason, &refused.metadata["started"]], [want, "false"]);
        assert!(!refused.metadata["advice"].is_empty());
    }
}

#[tokio::test]
async fn a_server_started_in_one_command_answers_the_next() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let ready = workspace.run("sleep 600 & echo ready").await;
    assert_eq!((ready.stdout.as_str(), ready.result().left_running.len()), ("ready\n", 1));
    assert!(ready.result().left_running[0].deadline.is_some());

    // It logs each request, after its command has finished.
    let server = workspace.run("echo hi >f; python3 -m http.server 8000 &").await;
    assert_eq!(workspace.sh("curl -s --retry 60 --retry-connrefused --retry-delay 1 localhost:8000/f").await, "hi\n");
    assert_eq!(daemon.api.cancel(&server.call).await.outcome(), Outcome::Exited);
    assert_eq!(workspace.sh("pgrep -c python3; pgrep -c sleep").await, "0\n1\n");
}

#[tokio::test]
async fn a_command_outlives_its_connection_and_its_output_resumes() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("mkfifo gate").await;
    let id = workspace.start(shell("echo one; cat gate; echo three")).await.printed("one").await.call.id;
    let resumed = daemon.api.watch(&id, 4).await;
    workspace.sh("echo two >gate").await;
    assert_eq!(resumed.end().await.stdout, "two\nthree\n");
    assert_eq!(daemon.api.watch(&id, 0).await.end().await.stdout, "one\ntwo\nthree\n");
}

#[tokio::test]
async fn five_gibibytes_of_output_leave_the_daemons_memory_flat() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("head -c 20M /dev/zero").await;
    let before = daemon.peak_memory();
    let flood = workspace.start(within(1800.0, "head -c 5G /dev/zero; printf end")).await.end().await;
    assert_eq!((flood.result().stdout_bytes, flood.stdout.len()), ((5 << 30) + 3, 16 << 20));
    assert!(flood.stdout.ends_with("\0end"));
    assert!(daemon.peak_memory() - before < 16 << 20, "from {before} to {}", daemon.peak_memory());
}

#[tokio::test]
async fn a_stalled_reader_delays_neither_another_reader_nor_the_timeout() {
    let daemon = Daemon::start(ENABLED).await;
    // On a connection of its own, as another client's would be.
    let stalled = Workspace { api: Api::at(&daemon.addr()), ..daemon.open("c").await };
    for (command, outcome) in
        [(within(100.0, "yes | head -c 32M"), Outcome::Exited), (within(1.0, "yes"), Outcome::TimedOut)]
    {
        let unread = stalled.start(command).await.at(CallState::Running).await;
        let other = daemon.api.watch(&unread.call.id, 0).await.end().await;
        assert_eq!(other.call.outcome(), outcome);
        assert!(outcome == Outcome::TimedOut || other.stdout.len() == 16 << 20);
        assert!(unread.end().await.stdout == other.stdout);
    }
}

#[tokio::test]
async fn every_call_has_a_record_before_it_acts_and_the_log_holds_none_of_its_data() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.put("f", "content-canary").await.unwrap();
    assert_eq!(reason(workspace.read("missing").await), "FILE_NOT_FOUND");
    let command = Command { env: [("A".into(), "value-canary".into())].into(), ..shell("cat f; echo $A; sleep 600") };
    let running = workspace.start(command).await.printed("value-canary").await;

    let listed = daemon.api.records(Default::default()).await;
    let listed: Vec<_> = listed.iter().map(|call| (call.function.as_str(), call.state(), call.outcome())).collect();
    let over = CallState::Finished;
    let live = ("run_command", CallState::Running, Outcome::Unspecified);
    assert_eq!(listed, [live, ("read_file", over, Outcome::Failed), ("stage_files", over, Outcome::Succeeded)]);
    daemon.api.cancel(&running.call).await;
    assert!(daemon.log().contains(&running.call.id) && !daemon.log().contains("canary"), "{}", daemon.log());
}

#[tokio::test]
async fn records_are_listed_by_filter_in_pages() {
    let daemon = Daemon::start(ENABLED).await;
    let opening =
        OpenSessionRequest { conversation: "b\0'".into(), user: "u".into(), agent: "x".into(), ..Default::default() };
    let a = daemon.open("a").await;
    let b = daemon.api.open(opening).await.unwrap();
    let mut made = Vec::new();
    for workspace in [&a, &b, &a, &b, &a] {
        made.push(workspace.run("true").await.call);
    }
    made.push(b.put("f", "").await.unwrap());
    let all = ListToolCallsRequest::default;
    for (mut filter, want) in [
        (all(), vec![5, 4, 3, 2, 1, 0]),
        (ListToolCallsRequest { conversation: "b\0'".into(), ..all() }, vec![5, 3, 1]),
        (ListToolCallsRequest { user: "u".into(), function: "run_command".into(), ..all() }, vec![3, 1]),
        (ListToolCallsRequest { agent: "x".into(), outcome: Outcome::Succeeded.into(), ..all() }, vec![5]),
        (ListToolCallsRequest { since: made[1].create_time, until: made[4].create_time, ..all() }, vec![3, 2, 1]),
        (ListToolCallsRequest { org: "other".into(), ..all() }, vec![]),
    ] {
        let mut found = Vec::new();
        while {
            let page =
                daemon.api.calls().list_tool_calls(ListToolCallsRequest { page_size: 2, ..filter.clone() }).await;
            let page = page.unwrap().into_inner();
            found.extend(page.calls.iter().map(|call| made.iter().position(|own| own.id == call.id).unwrap()));
            filter.page_token = page.next_page_token;
            !filter.page_token.is_empty()
        } {}
        assert_eq!(found, want, "{filter:?}");
    }
}
