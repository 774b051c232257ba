//! Publishing releases the bytes that were reviewed, once.

use nix::sys::signal::SIGKILL;

use crate::harness::*;

#[tokio::test]
async fn frozen_copies_outlast_a_crash_and_artifacts_outlast_the_conversation() {
    let mut daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("mkdir out; echo a,b >out/t.csv; echo '<p>' >out/p.html; ln -s /etc/passwd out/link").await;
    let call = workspace.publish("p", &["out"]).await.unwrap();
    workspace.sh("rm -r out").await;
    daemon.restart_if_root(SIGKILL).await;

    let request = ReadReviewFileRequest { id: call.id.clone(), path: "out/t.csv".into(), ..Default::default() };
    let mut preview = daemon.api.calls().read_review_file(request).await.unwrap().into_inner();
    assert_eq!(preview.message().await.unwrap().unwrap().data, "a,b\n");
    daemon.api.approve(&call).await.unwrap();
    daemon.api.watch(&call.id, 0).await.end().await;
    let workspace = daemon.open("c").await;
    workspace.delete(false).await;

    let listed = daemon.words("--json artifacts list -c c").await.json();
    let kinds: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["media_type"].as_str().unwrap(), it["size"].as_u64().unwrap()))
        .collect();
    assert_eq!(kinds, [("text/csv", 4), ("text/html", 4)]);
    daemon.words(&format!("artifacts get -c c {}", listed[0]["id"])).await.ok();
    assert_eq!(std::fs::read(daemon.path("t.csv")).unwrap(), b"a,b\n");
    workspace.delete(true).await;
    daemon.words("artifacts list -c c").await.fails_with("CONVERSATION_DELETED");
    assert_eq!(std::fs::read_dir(daemon.path("state/artifacts")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_retry_finishes_a_partial_publish_with_no_second_approval_and_no_duplicate() {
    let daemon = Daemon::start(&format!("profiles.default.limits.transfer_out = 15\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    workspace.sh("printf 0123456789 | tee a >b").await;
    let call = workspace.publish("p", &["a", "b"]).await.unwrap();
    daemon.api.approve(&call).await.unwrap();
    let partial = daemon.api.watch(&call.id, 0).await.end().await.call;
    let info = error_of(&partial);
    assert_eq!(
        (&*info.reason, &*info.metadata["recoverable"], &*info.metadata["retry"]),
        ("PARTIAL_PUBLISH", "true", "same_id")
    );
    assert!(
        partial.published[0].artifact.is_some()
            && partial.published[1].error.as_ref().unwrap().message.contains("transfer_out")
    );
    assert_eq!(reason(workspace.publish("p", &["a", "b"]).await), "PARTIAL_PUBLISH");

    workspace.sh("echo changed >b").await;
    daemon.reconfigure(ENABLED).await.ok();
    for _ in 0..2 {
        let done = workspace.publish("p", &["a", "b"]).await.unwrap();
        assert_eq!((done.outcome(), &done.id, &done.decision), (Outcome::Succeeded, &call.id, &partial.decision));
    }
    let digests: Vec<_> = workspace.artifacts().await.into_iter().map(|it| it.sha256).collect();
    assert_eq!(digests, [(); 2].map(|()| sha256(b"0123456789")));
}

#[tokio::test]
async fn each_file_has_its_own_result_and_a_rejection_releases_none() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("echo a >a; mkfifo pipe").await;
    daemon.api.reject(&workspace.publish("", &["a"]).await.unwrap(), "no").await.unwrap();
    assert!(workspace.artifacts().await.is_empty());
    assert_eq!(reason(workspace.publish("", &["missing"]).await), "FILE_NOT_FOUND");

    daemon.reconfigure("functions.publish_files = 'enabled'").await.ok();
    daemon
        .words("publish -c c a missing pipe")
        .await
        .fails_with("1 of 3")
        .fails_with("FILE_NOT_FOUND")
        .fails_with("NOT_A_REGULAR_FILE");
    assert_eq!(daemon.words("--json publish -c c a").await.json()[0]["sha256"], sha256(b"a\n"));
    until("the copies are gone", async || {
        host_shell(daemon.dir.path(), "find state -name '*.frozen'").await.is_empty()
    })
    .await;
}
