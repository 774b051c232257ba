//! Grants: what they lift, where and for how long they hold, and what the records say.

use nix::sys::signal::SIGKILL;

use crate::harness::*;

async fn audited(daemon: &Daemon, action: &str) -> Vec<AuditEntry> {
    let request = ListAuditEntriesRequest { oldest_first: true, ..Default::default() };
    let entries = daemon.api.admin().list_audit_entries(request).await.unwrap().into_inner().entries;
    entries.into_iter().filter(|entry| entry.action == action).collect()
}

fn proposed(call: &ToolCall) -> Vec<&str> {
    call.review.as_ref().unwrap().proposed_grants.iter().map(|grant| &*grant.scope).collect()
}

#[tokio::test]
async fn a_prefix_releases_and_runs_what_it_covers_in_its_own_conversation_until_it_is_revoked() {
    let mut daemon = Daemon::start("commands.allow = ['tail']").await;
    let approver = daemon.api.with(&daemon.token("kim --role approver").await);
    let workspace = daemon.open("c").await;
    let script = FilePart { mode: Some(0o755), ..file("check", "#!/bin/sh\necho checked $*") };
    workspace.stage_as("", vec![script, file("a.py", "")]).await.unwrap();

    let first = workspace.ask("./check 1 | tail -1").await;
    let covered = workspace.ask("./check *.py").await;
    let uncovered = workspace.ask("./check 2; touch m").await;
    assert_eq!(proposed(&first.call), ["prefix:./check", "edits", "commands"]);
    let grant = approver.grant(&first.call, &["prefix:./check"]).await.unwrap().decision.unwrap().grants.remove(0);
    let released = covered.end().await;
    assert_eq!((&*released.stdout, &*released.call.rule), ("checked a.py\n", "grant"));
    assert_eq!((released.call.grants, released.call.decision, &*grant.giver), (vec![grant.clone()], None, "kim"));
    assert_eq!(daemon.api.call(&uncovered.call.id).await.state(), CallState::Pending);
    assert!(daemon.open("other").await.pauses("./check").await);
    first.end().await;

    daemon.restart_if_root(SIGKILL).await;
    let workspace = daemon.open("c").await;
    assert_eq!(workspace.sh("./check again | tail -1").await, "checked again\n");
    let explained = daemon.cli(&["--json", "policy", "explain", "-c", "c", "--command", "./check"]).await.json();
    assert_eq!([&explained[0]["mode"], &explained[0]["detail"]], ["enabled", "prefix:./check from kim"]);
    assert!(daemon.words("grants list -c c").await.stdout.contains("prefix:./check"));

    daemon.words(&format!("grants revoke {}", grant.id)).await.ok();
    assert!(workspace.pauses("./check").await && daemon.api.grants().await.is_empty());
    daemon.words(&format!("grants revoke {}", grant.id)).await.fails_with("NOT_FOUND");
    for action in ["grant.created", "grant.ended"] {
        assert_eq!(audited(&daemon, action).await.iter().map(|it| &it.subject).collect::<Vec<_>>(), [&grant.id]);
    }
}

#[tokio::test]
async fn commands_lifts_no_rule_no_credential_no_terminal_and_no_other_function() {
    let daemon = Daemon::start("commands = { confirm = ['git push'], deny = ['shred'] }").await;
    let workspace = daemon.open("c").await;
    workspace.granted(&daemon.api, &["commands"]).await;
    assert_eq!(workspace.sh("cat >n <<EOF\nfree\nEOF\ncat n").await, "free\n");
    assert!(workspace.pauses("git push").await);
    assert!(workspace.pauses(&format!("echo mysql://app:{}@db", "hunter2")).await);
    assert_eq!(error_of(&workspace.run("shred n").await.call).reason, "FUNCTION_DISABLED");
    assert_eq!(workspace.fate(Command { open_stdin: true, ..shell("cat") }).await, CallState::Pending);
    assert_eq!(workspace.publish("", &["n"]).await.unwrap().state(), CallState::Pending);
}

#[tokio::test]
async fn a_grant_ends_with_its_time_a_reset_its_givers_token_and_a_reload() {
    let daemon = Daemon::start("functions.reset_workspace = 'enabled'").await;
    let workspace = daemon.open("c").await;
    let id = workspace.ask("true").await.call.id;
    for (flags, problem) in
        [("--grant commands --for 9h", "8h"), ("--for 1h", "needs a grant"), ("--grant all", "prefix:")]
    {
        daemon.words(&format!("calls approve {id} --yes {flags}")).await.fails_with(problem);
    }
    let printed = daemon.words(&format!("calls approve {id} --yes --grant commands --for 1s")).await.ok();
    assert!(printed.stdout.contains("granted commands until"), "{printed:?}");
    until("the grant expires", async || daemon.api.grants().await.is_empty()).await;
    assert!(workspace.pauses("true").await);

    let made = daemon.words("--json tokens create kim --role approver").await.json();
    workspace.granted(&daemon.api.with(made["secret"].as_str().unwrap()), &["commands"]).await;
    workspace.sh("true").await;
    daemon.cli(&["tokens", "revoke", made["token"]["id"].as_str().unwrap()]).await.ok();
    assert!(workspace.pauses("true").await);

    workspace.granted(&daemon.api, &["commands"]).await;
    daemon.words("sessions reset c --yes").await.ok();
    let workspace = daemon.open("c").await;
    assert!(workspace.pauses("true").await && daemon.api.grants().await.is_empty());
    let causes: Vec<_> =
        audited(&daemon, "grant.ended").await.into_iter().map(|it| it.details["cause"].clone()).collect();
    assert_eq!(causes, ["its giver's token was revoked", "the workspace was reset"]);

    workspace.granted(&daemon.api, &["commands"]).await;
    daemon.reconfigure("approvals.max_grant = '0s'").await.ok();
    let pending = workspace.ask("true").await.call;
    assert!(proposed(&pending).is_empty() && daemon.api.grants().await.is_empty());
    assert_eq!(reason(daemon.api.grant(&pending, &["commands"]).await), "INVALID_ARGUMENT");
    daemon.reconfigure("").await.ok();
    assert!(workspace.pauses("true").await);
}

#[tokio::test]
async fn a_released_call_whose_grant_ends_before_it_starts_is_reviewed_again() {
    let daemon = Daemon::start("[concurrency]\ncommands_per_user = 1\nqueue_timeout = '10m'").await;
    let workspace = daemon.open("c").await;
    let waiting = workspace.ask("echo ran").await;
    let busy = workspace.ask("echo ready; sleep 600").await;
    daemon.api.approve(&busy.call).await.unwrap();
    let busy = busy.printed("ready").await;
    let granting = workspace.ask("true").await;
    let grant = daemon.api.grant(&granting.call, &["commands"]).await.unwrap().decision.unwrap().grants.remove(0);
    let waiting = waiting.until(|it| !it.call.queued_by.is_empty()).await;
    daemon.words(&format!("grants revoke {}", grant.id)).await.ok();
    daemon.api.cancel(&busy.call).await;
    let waiting = waiting.at(CallState::Pending).await;
    assert!(waiting.call.grants.is_empty() && waiting.stdout.is_empty() && waiting.call.rule == "default");
}

#[tokio::test]
async fn edits_lets_writes_through_while_its_own_command_lives() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let server = workspace.ask("sleep 600 &").await;
    daemon.api.grant(&server.call, &["edits"]).await.unwrap();
    let server = server.end().await.call;
    let written = workspace.put("a", "1").await.unwrap();
    assert_eq!((written.state(), &*written.grants[0].scope), (CallState::Finished, "edits"));
    assert!(workspace.pauses("true").await);

    workspace.approved("sleep 600 &").await;
    let (first, second) = tokio::join!(workspace.put("b", "2"), workspace.put("c", "3"));
    let [first, second] = [first, second].map(Result::unwrap);
    assert_eq!((proposed(&first), second.state()), (vec!["edits", "commands"], CallState::Pending));
    daemon.api.grant(&first, &["edits"]).await.unwrap();
    assert_eq!(daemon.api.watch(&second.id, 0).await.end().await.call.outcome(), Outcome::Succeeded);
    assert_eq!(workspace.read("c").await.unwrap(), "3");

    daemon.api.cancel(&server).await;
    until("only the second grant is left", async || daemon.api.grants().await.len() == 1).await;
}

#[tokio::test]
async fn the_person_at_the_terminal_picks_from_the_proposed_grants() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let id = workspace.ask("git status; make").await.call.id;
    let printed =
        run_program(daemon.command(&["calls", "approve", &id]), "g\ng 9\ng 2 'prefix:git log' for 2h\n").await.ok();
    for wanted in ["[1] prefix:git status  [2] prefix:make", "whatever the workspace then holds", "name the grants"] {
        assert!(printed.stderr.contains(wanted), "{}", printed.stderr);
    }
    let grants = daemon.api.grants().await;
    assert_eq!(grants.iter().map(|grant| &*grant.scope).collect::<Vec<_>>(), ["prefix:git log", "prefix:make"]);
    assert_eq!(grants[0].expire_time.unwrap().seconds - grants[0].create_time.unwrap().seconds, 7200);
}
