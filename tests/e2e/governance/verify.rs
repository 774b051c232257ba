//! `sandboxd verify`. Each check fails against a daemon that claims one configuration and acts on another.

use std::collections::BTreeMap;

use tokio::net::UnixListener;
use tonic::{body::Body, codegen::Service, transport::Endpoint};

use crate::harness::*;

const STRICT: &str = "[profiles.default]
limits = { file_size = '4KiB', transfer_in = '10KiB', transfer_out = '10KiB' }
network.deny = ['*.tracker.test']
[concurrency]
commands_per_user = 2
commands_per_org = 3
";

async fn results(command: std::process::Command) -> (i32, BTreeMap<String, String>) {
    let printed = run_program(command, "").await;
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let each = printed.json().as_array().unwrap_or_else(|| panic!("{printed:?}")).clone();
    eprintln!("{}", printed.stdout);
    (printed.code, each.iter().map(|it| (text(&it["check"]), text(&it["result"]))).collect())
}

fn with_result(results: &BTreeMap<String, String>, wanted: &str) -> String {
    results
        .iter()
        .filter(|(_, result)| *result == wanted)
        .map(|(check, _)| check.as_str())
        .collect::<Vec<_>>()
        .join(" ")
}

#[tokio::test]
async fn a_sound_daemon_passes_and_what_cannot_be_tried_is_said() {
    let daemon = Daemon::start(STRICT).await;
    let verify = || daemon.command(&["verify", "--json"]);
    let (code, found) = results(verify()).await;
    assert_eq!((code, &*with_result(&found, "warn"), with_result(&found, "pass").split(' ').count()), (0, "image", 12));
    assert_eq!(daemon.words("--json sessions list").await.json(), serde_json::json!([]));

    let runtime = daemon.token("r --role runtime").await;
    let approver = daemon.token("p --role approver").await;
    let mut alone = verify();
    alone.env("SANDBOXD_TOKEN", &runtime);
    let (code, partly) = results(alone).await;
    assert_eq!(
        (code, &*with_result(&partly, "pass"), &*partly["approval"]),
        (0, "hosts policy transfer-in", "not_tried")
    );
    let mut together = verify();
    together.env("SANDBOXD_TOKEN", runtime).env("SANDBOXD_APPROVER_TOKEN", approver);
    assert_eq!(results(together).await, (0, found));

    daemon.reconfigure("profiles.default.image = 'missing'").await.ok();
    let (code, found) = results(verify()).await;
    assert_eq!((code, &*with_result(&found, "fail"), &*with_result(&found, "pass")), (1, "image", ""));
}

#[tokio::test]
async fn each_preset_passes_and_what_it_permits_is_reported() {
    let daemon = Daemon::start("").await;
    let only_policy = "timeout file-size transfer-in transfer-out user-concurrency org-concurrency teardown";
    let verify = format!("--json verify --skip {}", only_policy.replace(' ', " --skip "));
    for (preset, claims) in [
        ("strict", ["run_command paused", "grants are off", "an approver can open @pypi"]),
        ("coding", ["one that named a host paused", "commands need no approval", "@github; pypi.org was open only"]),
        ("self-service", ["run_command paused", "every command run for up to 2h", "a user may decide their own"]),
    ] {
        daemon.reconfigure(&daemon.words(&format!("config init --preset {preset}")).await.ok().stdout).await.ok();
        let report = daemon.words(&verify).await.ok().stdout;
        assert!(claims.iter().all(|claim| report.contains(claim)), "{preset}: {report}");
    }
    daemon
        .reconfigure("profiles.default.network.ask = ['*']\norgs.default.overrides.run_command = 'confirm'")
        .await
        .ok();
    let report = daemon.words(&verify).await.ok().stdout;
    assert!(report.contains("any public name") && report.contains("lifts no command, by orgs.default"), "{report}");
}

#[tokio::test]
async fn every_check_fails_where_the_daemon_does_not_do_what_it_claims() {
    let lax = format!(
        "profiles.default.network = {{ allow = ['*.tracker.test'], ask = ['verify.invalid:1'] }}\n\
         profiles.default.limits.max_command_timeout = '2h'\n{ENABLED}"
    );
    let strict = Daemon::start(STRICT).await;
    let lax = Daemon::start(&lax).await;
    let channel = |daemon: &Daemon| Endpoint::from_shared(daemon.addr()).unwrap().connect_lazy();
    let claims = channel(&strict);
    let acts = channel(&lax);
    let proxy = axum::Router::new().fallback(async move |request: axum::extract::Request| {
        let is_misrouted =
            ["ExplainPolicy", "DeleteConversation"].iter().any(|rpc| request.uri().path().ends_with(rpc));
        let mut daemon = if is_misrouted { claims } else { acts };
        std::future::poll_fn(|context| daemon.poll_ready(context)).await.unwrap();
        daemon.call(request.map(Body::new)).await.unwrap()
    });
    let listener = UnixListener::bind(lax.path("proxy")).unwrap();
    let connections = tokio_stream::wrappers::UnixListenerStream::new(listener);
    tokio::spawn(tonic::transport::Server::builder().add_routes(proxy.into()).serve_with_incoming(connections));

    // Sessions that are never deleted keep their commands, so each check has a user of its own.
    let checks = "approval file-size grants hosts network org-concurrency policy teardown timeout transfer-in transfer-out user-concurrency";
    for check in checks.split(' ') {
        let mut verify = lax.command(&["verify", "--json", "--addr", "unix:proxy", "--user", check]);
        verify.args(checks.split(' ').filter(|other| *other != check).map(|other| format!("--skip={other}")));
        let (code, found) = results(verify).await;
        assert_eq!((code, &*with_result(&found, "fail")), (1, check));
    }
}
