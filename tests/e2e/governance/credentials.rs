//! The credential guard.

use crate::harness::*;

#[tokio::test]
async fn a_credential_in_any_part_of_a_command_is_refused_by_kind_and_place() {
    let daemon = Daemon::start(ENABLED).await;
    let token = fake_token();
    let workspace = daemon.open("c").await;
    let own = daemon.token("r --role runtime").await;
    for (command, stdin, kind, place) in [
        (shell(&format!("true\ncurl -H 'X: {token}'")), None, "GitHub token", "line 2 of the command"),
        (
            shell(&format!("git clone https://me:{}@h.org/r", "hunter2")),
            None,
            "password in a URL",
            "line 1 of the command",
        ),
        (
            Command { env: [("T".into(), own.clone())].into(), ..shell("true") },
            None,
            "sandboxd token",
            "the variable T",
        ),
        (Command { reason: token.clone(), ..shell("true") }, None, "GitHub token", "line 1 of the reason"),
        (shell("cat"), Some(token.clone().into()), "GitHub token", "line 1 of stdin"),
    ] {
        let request = RunCommandRequest { command: Some(command), stdin, ..Default::default() };
        let call = workspace.send(request).await.unwrap().end().await.call;
        let info = error_of(&call);
        let whole = format!("{call:?}");
        assert_eq!(
            (&*info.reason, &*info.metadata["kind"], &*info.metadata["place"]),
            ("CREDENTIAL_DETECTED", kind, place)
        );
        assert!(call.start_time.is_none() && [&*token, &own, "hunter2"].iter().all(|secret| !whole.contains(secret)));
    }
    assert_eq!(daemon.cli(&["run", "-c", "c", "--", &token]).await.code, 126);
}

#[tokio::test]
async fn a_credential_split_between_chunks_pauses_staging_and_is_masked_for_the_approver() {
    let daemon = Daemon::start("").await;
    let token = fake_token();
    let workspace = daemon.open("c").await;
    let parts = vec![file("run.sh", format!("\n\nT={}", &token[..20])), file("", token[20..].to_owned())];
    let call = workspace.stage_as("", parts).await.unwrap();
    assert_eq!((call.state(), &*call.credentials[0].place), (CallState::Pending, "line 3 of /workspace/run.sh"));
    let shown = run_program(daemon.command(&["calls", "approve", &call.id]), "v run.sh\ny\n").await.ok().stderr;
    assert!(shown.contains("T=****") && !shown.contains(&token), "{shown}");
    daemon.api.watch(&call.id, 0).await.end().await;
    assert!(workspace.read("run.sh").await.unwrap().contains(&token));
    assert!(workspace.ask("sh run.sh").await.call.files[0].marks().any(|mark| mark == FileMark::Credential));
}

#[tokio::test]
async fn an_organization_can_change_either_response_and_the_exact_command_runs_after_a_restart() {
    let config =
        format!("orgs.default.credentials = {{ in_requests = 'confirm', in_staged_files = 'refuse' }}\n{ENABLED}");
    let mut daemon = Daemon::start(&config).await;
    let token = fake_token();
    let workspace = daemon.open("c").await;
    assert_eq!(reason(workspace.put("x", token.clone()).await), "CREDENTIAL_DETECTED");
    let call = workspace.ask(&format!("echo {token}")).await.call;
    assert_eq!(call.command.as_ref().unwrap().shell, "echo [masked GitHub token]");
    daemon.stop(nix::sys::signal::SIGKILL).await;
    daemon.restart().await;
    daemon.api.approve(&call).await.unwrap();
    assert_eq!(daemon.api.watch(&call.id, 0).await.end().await.stdout.trim(), token);
    until("the exact request is gone", async || std::fs::read_dir(daemon.path("state/inputs")).unwrap().count() == 0)
        .await;
}
