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
            shell(&format!("git clone https://me:{}@h.org/r", "Zq7Zq7Zq7Zq7")),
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
        assert!(
            call.start_time.is_none() && [&*token, &own, "Zq7Zq7Zq7Zq7"].iter().all(|secret| !whole.contains(secret))
        );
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
    daemon.restart_if_root(nix::sys::signal::SIGKILL).await;
    daemon.api.approve(&call).await.unwrap();
    assert_eq!(daemon.api.watch(&call.id, 0).await.end().await.stdout.trim(), token);
    until("the exact request is gone", async || std::fs::read_dir(daemon.path("state/inputs")).unwrap().count() == 0)
        .await;
}

fn doubtful_url(password: &str) -> String {
    format!("https://me:{password}@db.example.org/app")
}

#[tokio::test]
async fn examples_pass_and_a_doubtful_value_asks_once_in_each_conversation() {
    let mut daemon = Daemon::start(&format!("{ENABLED}publish_files = 'enabled'")).await;
    let workspace = daemon.open("c").await;
    let examples = "postgres://postgres:postgres@db:5432/app AKIAIOSFODNN7EXAMPLE http://user:pass@complex.url.com";
    assert_eq!(workspace.sh(&format!("echo {examples} | wc -w")).await, "3\n");

    let fixture = doubtful_url("hunter2");
    let call = workspace.put("app.py", fixture.clone()).await.unwrap();
    assert!(call.state() == CallState::Pending && call.credentials[0].doubtful, "{call:?}");
    daemon.api.reject(&call, "").await.unwrap();
    let call = workspace.put("app.py", fixture.clone()).await.unwrap();
    daemon.api.approve(&call).await.unwrap();
    daemon.api.watch(&call.id, 0).await.end().await;
    daemon.restart_if_root(nix::sys::signal::SIGTERM).await;

    let workspace = daemon.open("c").await;
    let patch = workspace.put("fix.patch", format!(" {fixture}\n+x = 1\n")).await.unwrap();
    assert!(patch.outcome() == Outcome::Succeeded && patch.credentials[0].waived, "{patch:?}");
    assert_eq!(workspace.publish("", &["fix.patch"]).await.unwrap().outcome(), Outcome::Succeeded);
    assert_eq!(workspace.sh(&format!("grep -c {fixture} fix.patch")).await, "1\n");

    let with_another = workspace.put("app.py", format!("{fixture}\n{}", doubtful_url("hunter3"))).await.unwrap();
    assert_eq!(
        (with_another.state(), &*with_another.credentials[0].place),
        (CallState::Pending, "line 2 of /workspace/app.py")
    );
    let elsewhere = daemon.open("other").await.ask(&format!("echo {fixture}")).await.call;
    assert_eq!(elsewhere.rule, "credentials.doubtful");
    assert!(!host_shell(daemon.dir.path(), "cat state/database/*").await.contains("hunter"));
}

#[tokio::test]
async fn a_real_token_that_was_approved_for_staging_still_cannot_leave() {
    let daemon = Daemon::start(&format!("{ENABLED}publish_files = 'enabled'")).await;
    let workspace = daemon.open("c").await;
    let call = workspace.put("tests/.env", fake_token()).await.unwrap();
    daemon.api.approve(&call).await.unwrap();
    daemon.api.watch(&call.id, 0).await.end().await;
    assert_eq!(workspace.put("tests/.env", fake_token() + "\nA=1").await.unwrap().outcome(), Outcome::Succeeded);
    assert_eq!(reason(workspace.publish("", &["tests/.env"]).await), "CREDENTIAL_DETECTED");
    assert_eq!(error_of(&workspace.run(&format!("echo {}", fake_token())).await.call).reason, "CREDENTIAL_DETECTED");

    let flood: String = (0..1100).map(|number| doubtful_url(&format!("hunter{number}")) + "\n").collect();
    let line = "python3 -c \"[print(f'https://me:hunter{n}@h') for n in range(1100)]\" >flood";
    workspace.sh(line).await;
    assert_eq!(reason(workspace.publish("", &["flood"]).await), "CREDENTIAL_DETECTED");
    assert!(!workspace.put("flood", flood).await.unwrap().credentials[0].doubtful);
}

#[tokio::test]
async fn an_operator_exempts_kinds_and_paths_or_refuses_what_is_doubtful() {
    let settings = "in_staged_files = 'refuse', doubtful = 'refuse', exempt_paths = ['fixtures/', '*.snap']";
    let daemon =
        Daemon::start(&format!("credentials = {{ {settings}, exempt_kinds = ['Slack token'] }}\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    for path in ["a/fixtures/b/x", "ui.snap"] {
        assert_eq!(workspace.put(path, fake_token()).await.unwrap().outcome(), Outcome::Succeeded, "{path}");
    }
    for (path, content) in [("a/fixtures/../x", fake_token()), ("x", fake_token()), ("x", doubtful_url("hunter2"))] {
        assert_eq!(reason(workspace.put(path, content).await), "CREDENTIAL_DETECTED", "{path}");
    }
    let both = vec![file("fixtures/x", fake_token()), file("x", fake_token())];
    assert_eq!(reason(workspace.stage_as("", both).await), "CREDENTIAL_DETECTED");
    assert_eq!(workspace.sh(&format!("echo xoxb-1-{} | wc -w", "Zq7".repeat(8))).await, "1\n");
    daemon.reconfigure("credentials.exempt_kinds = ['JWT']").await.fails_with("JSON web token");
}
