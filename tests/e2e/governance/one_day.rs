//! One organization's day, over TLS, with a token for each role.

use crate::harness::*;

const CONFIG: &str = r#"
[orgs.acme]
overrides = { publish_files = "confirm" }
[orgs.acme.agents.analyst]
functions = { run_command = "enabled", stage_files = "enabled", publish_files = "enabled", read_artifact = "enabled" }
"#;

fn analyst(prompt_digest: &str) -> OpenSessionRequest {
    let report = AgentReport { owner: "data".into(), purpose: "reports".into(), prompt_digest: prompt_digest.into() };
    OpenSessionRequest { agent_report: Some(report), ..opening("", "analyst", "u1", "c") }
}

#[tokio::test]
async fn an_organization_governs_its_agent_and_a_planted_token_is_kept_nowhere() {
    let daemon = Daemon::start_with_tls(CONFIG).await;
    let mut apis = Vec::new();
    let mut secrets = vec![fake_token()];
    for words in ["bot --role runtime", "first --role approver", "second --role approver", "ops --role operator"] {
        secrets.push(daemon.token(&format!("{words} --org acme")).await);
        apis.push(daemon.over_tls().with(secrets.last().unwrap()));
    }
    let [runtime, first, second, operator] = &apis[..] else { unreachable!() };
    let workspace = runtime.open(analyst("v1")).await.unwrap();
    workspace.sh("echo as reviewed >report.txt").await;

    // The owner has enabled it, and the override pauses it all the same.
    let call = workspace.publish("p", &["report.txt"]).await.unwrap();
    assert_eq!((call.state(), &*call.rule), (CallState::Pending, "orgs.acme.overrides.publish_files"));
    assert_eq!(reason(runtime.approve(&call).await), "PERMISSION_DENIED");
    workspace.sh("echo swapped >report.txt").await;

    let (a, b) = tokio::join!(first.approve(&call), second.approve(&call));
    let (won, lost) = if a.is_ok() { (a, b) } else { (b, a) };
    assert_eq!(reason(lost), "ALREADY_DECIDED");
    let published = runtime.watch(&call.id, 0).await.end().await.call;
    assert_eq!(published.decision.unwrap().principal, won.unwrap().decision.unwrap().principal);
    let artifact = published.published[0].artifact.clone().unwrap();
    assert_eq!((artifact.sha256, &*artifact.media_type), (sha256(b"as reviewed\n"), "text/plain"));
    assert_eq!(
        daemon.words(&format!("artifacts get -c c --org acme {} -", artifact.id)).await.ok().stdout,
        "as reviewed\n"
    );

    runtime.open(analyst("v2")).await.unwrap();
    let paused = workspace.ask("true").await;
    assert_eq!(paused.call.rule, "drift");
    first.reject(&paused.call, &format!("not with {}", fake_token())).await.unwrap();
    let agent = operator.admin().list_agents(ListAgentsRequest::default()).await.unwrap().into_inner().agents.remove(0);
    let review = |digest| ReviewAgentRequest { org: String::new(), name: "analyst".into(), digest };
    assert_eq!(reason(operator.admin().review_agent(review("0".repeat(64))).await), "REVIEW_CHANGED");
    assert!(agent.drifted && !operator.admin().review_agent(review(agent.digest)).await.unwrap().into_inner().drifted);

    let token = fake_token();
    let (head, tail) = token.split_at(10);
    assert_eq!(error_of(&workspace.run(&format!("echo {token}")).await.call).reason, "CREDENTIAL_DETECTED");
    assert_eq!(reason(workspace.put(&token, "x").await), "CREDENTIAL_DETECTED");
    assert_eq!(reason(runtime.open(opening("", "analyst", "u1", &token)).await), "CREDENTIAL_DETECTED");
    let staged = workspace.put("env.sh", format!("T={token}")).await.unwrap();
    first.approve(&staged).await.unwrap();
    runtime.watch(&staged.id, 0).await.end().await;
    let line = format!(
        "T={head}; T+={tail}; cat env.sh; getent hosts $T.example; touch $T; (exec -a $T sleep 60) & sleep 0.1"
    );
    assert!(workspace.sh(&line).await.contains(&token), "the caller's own output is exact");
    assert_eq!(reason(workspace.publish("", &["env.sh"]).await), "CREDENTIAL_DETECTED");
    assert_eq!(reason(workspace.publish("", &["."]).await), "CREDENTIAL_DETECTED");

    let mut shown = daemon.log();
    for listing in ["calls list", "sessions list", "tokens list", "agents list", "audit list", "audit export"] {
        shown += &daemon.words(&format!("--json {listing}")).await.ok().stdout;
    }
    for call in operator.records(Default::default()).await {
        shown +=
            &format!("{:?} {}", operator.call(&call.id).await, operator.watch(&call.id, 0).await.end().await.stdout);
    }
    for file in std::fs::read_dir(daemon.path("state/database")).unwrap() {
        shown += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    assert!(shown.contains("[masked GitHub token]") && shown.contains("T=****"));
    for secret in secrets {
        assert!(!shown.to_lowercase().contains(&secret.to_lowercase()), "{secret} is kept");
    }
    daemon.words("audit verify").await.ok();
}
