//! Users who approve their own agents, the delegator that lets them, and runtimes that watch their own calls.

use crate::harness::*;

const CONFIG: &str = "server.console = '127.0.0.1:0'\norgs.acme.self_approval = ['run_command']";

fn for_user(user: &str) -> CreateTokenRequest {
    CreateTokenRequest { principal: user.into(), role: Role::Approver.into(), user: user.into(), ..Default::default() }
}

async fn pending_ids(api: &Api, conversation: &str, count: usize) -> Vec<String> {
    let request = WatchPendingRequest { conversation: conversation.into(), ..Default::default() };
    let mut calls = api.calls().watch_pending(request).await.unwrap().into_inner();
    let mut ids = Vec::new();
    while ids.len() < count {
        ids.push(calls.message().await.unwrap().unwrap().id);
    }
    ids
}

#[tokio::test]
async fn a_user_sees_and_decides_only_their_own_calls_of_the_listed_functions() {
    let daemon = Daemon::start(CONFIG).await;
    let open = async |user, conversation| daemon.api.open(opening("acme", "", user, conversation)).await.unwrap();
    let (theirs, mine, second) = (open("bo", "theirs").await, open("ada", "mine").await, open("ada", "second").await);
    theirs.granted(&daemon.api, &["prefix:ls"]).await;
    theirs.ask("true").await;
    mine.put("a", "1").await.unwrap();
    let publish = mine.publish("", &["a"]).await.unwrap();
    let (own, other_own) = (mine.ask("cat a").await, second.ask("true").await);

    let ada = daemon.api.with(&daemon.token("ada-at-chat --role approver --org acme --user ada").await);
    let narrow = daemon.api.with(&daemon.token("ada-at-chat --role approver --org acme --user ada -c second").await);
    assert_eq!(pending_ids(&ada, "", 2).await, [&*own.call.id, &other_own.call.id]);
    assert_eq!(pending_ids(&narrow, "", 1).await, [&*other_own.call.id]);
    assert_eq!((ada.records(Default::default()).await.len(), narrow.records(Default::default()).await.len()), (2, 1));
    assert_eq!(ada.records(ListToolCallsRequest { user: "bo".into(), ..Default::default() }).await, []);
    assert_eq!(reason(ada.approve(&publish).await), "CALL_NOT_FOUND");
    assert_eq!(reason(narrow.approve(&own.call).await), "CALL_NOT_FOUND");

    assert_eq!(ada.review_file(&own.call, "/workspace/a").await.unwrap(), b"1");
    let decision = ada.grant(&own.call, &["commands"]).await.unwrap().decision.unwrap();
    assert_eq!((&*decision.principal, &*decision.user), ("ada-at-chat", "ada"));
    assert_eq!(mine.run("true").await.call.grants[0].giver_user, "ada");
    assert_eq!((ada.grants().await, narrow.grants().await), (decision.grants, vec![]));

    daemon.reconfigure("server.console = '127.0.0.1:0'\n[orgs.acme]").await.ok();
    assert_eq!(ada.records(Default::default()).await, []);
    assert_eq!(reason(ada.approve(&other_own.call).await), "CALL_NOT_FOUND");
    assert!(mine.pauses("true").await);
}

#[tokio::test]
async fn a_delegator_makes_only_short_tokens_and_links_for_users_which_end_with_its_own() {
    let daemon = Daemon::start(CONFIG).await;
    let made = daemon.words("--json tokens create chat --role delegator --org acme --agent one").await.json();
    let secret = made["secret"].as_str().unwrap();
    let mut delegator = daemon.api.with(secret).admin();
    for refused in [
        CreateTokenRequest { user: String::new(), ..for_user("ada") },
        CreateTokenRequest { role: Role::Runtime.into(), ..for_user("ada") },
        CreateTokenRequest { role: Role::Delegator.into(), ..for_user("ada") },
        CreateTokenRequest { agents: vec!["two".into()], ..for_user("ada") },
        CreateTokenRequest { ttl: Some(prost_types::Duration { seconds: 12 * 3600 + 1, nanos: 0 }), ..for_user("ada") },
    ] {
        assert_eq!(reason(delegator.create_token(refused).await), "PERMISSION_DENIED");
    }
    assert_eq!(reason(delegator.create_sign_in_link(CreateSignInLinkRequest::default()).await), "PERMISSION_DENIED");
    let mut console = daemon.command(&["console", "--user", "bo"]);
    console.env("SANDBOXD_TOKEN", secret);
    assert!(run_program(console, "").await.ok().stdout.contains("/sign-in?code="));

    let answer = delegator.create_token(for_user("ada")).await.unwrap().into_inner();
    let token = answer.token.unwrap();
    assert_eq!(token.expire_time.unwrap().seconds - token.create_time.unwrap().seconds, 12 * 3600);
    assert_eq!((&*token.org, token.agents), ("acme", vec!["one".into()]));
    let ada = daemon.api.with(&answer.secret);
    let for_another = CreateSignInLinkRequest { user: "bo".into(), ..Default::default() };
    assert_eq!(reason(ada.admin().create_sign_in_link(for_another).await), "PERMISSION_DENIED");
    let workspace = daemon.api.open(opening("acme", "one", "ada", "c")).await.unwrap();
    workspace.granted(&ada, &["commands"]).await;

    daemon.cli(&["tokens", "revoke", made["token"]["id"].as_str().unwrap()]).await.ok();
    assert_eq!(reason(ada.admin().get_identity(GetIdentityRequest {}).await), "UNAUTHENTICATED");
    assert!(workspace.pauses("true").await);
}

#[tokio::test]
async fn a_runtime_watches_its_own_pending_calls_and_no_others() {
    let daemon = Daemon::start("").await;
    let runtime = daemon.api.with(&daemon.token("chat --role runtime").await);
    let open = async |conversation| runtime.open(opening("", "", "", conversation)).await.unwrap();
    daemon.open("b").await.ask("true").await;
    let (first, second) = (open("a").await.ask("true").await.call, open("b").await.ask("true").await.call);
    assert_eq!(pending_ids(&runtime, "", 2).await, [&*first.id, &second.id]);

    let request = WatchPendingRequest { conversation: "b".into(), ..Default::default() };
    let mut calls = runtime.calls().watch_pending(request).await.unwrap().into_inner();
    assert_eq!(calls.message().await.unwrap().unwrap().id, second.id);
    daemon.open("b").await.ask("true").await;
    for call in [&first, &second] {
        daemon.api.reject(call, "no").await.unwrap();
    }
    let next = calls.message().await.unwrap().unwrap();
    assert_eq!((next.outcome(), next.id), (Outcome::Rejected, second.id));
}

#[tokio::test]
async fn a_user_cannot_use_up_the_requests_of_their_organization_or_of_another_user() {
    let daemon = Daemon::start(CONFIG).await;
    let as_user =
        async |user| daemon.api.with(&daemon.token(&format!("u --role approver --org acme --user {user}")).await);
    let watch = async |api: &Api| api.calls().watch_pending(WatchPendingRequest::default()).await;
    let ada = as_user("ada").await;
    let mut streams = Vec::new();
    for _ in 0..32 {
        streams.push(watch(&ada).await.unwrap());
    }
    assert_eq!(reason(watch(&as_user("ada").await).await), "CONCURRENCY_LIMIT");
    assert!(watch(&as_user("bo").await).await.is_ok());
}

#[tokio::test]
async fn a_users_approval_lets_a_credential_through_only_once() {
    let daemon = Daemon::start(CONFIG).await;
    let ada = daemon.api.with(&daemon.token("ada --role approver --org acme --user ada").await);
    let workspace = daemon.api.open(opening("acme", "", "ada", "c")).await.unwrap();
    let url = format!("mysql://app:{}@db", "hunter2");
    let asked = workspace.ask(&format!("echo {url}")).await;
    ada.approve(&asked.call).await.unwrap();
    asked.end().await;
    assert_eq!(workspace.put("settings", url.clone()).await.unwrap().state(), CallState::Pending);
}
