//! Moving and removing files, and the list of what a command changed.

use crate::harness::*;

#[tokio::test]
async fn files_and_folders_move_and_go_and_each_error_has_its_reason() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh(r"mkdir -p d/e shut; echo x >d/e/f; chmod 750 d/e/f; ln -s /etc d/link; touch a b shut/f d/$'\xff'; chmod 555 shut").await;
    for (path, destination, want) in [
        ("absent", "x", "FILE_NOT_FOUND"),
        ("a", "b", "FILE_EXISTS"),
        ("a", "/etc/a", "FILE_ACCESS_DENIED"),
        ("/etc/passwd", "x", "FILE_ACCESS_DENIED"),
        ("a", "b/c", "NOT_A_DIRECTORY"),
        ("d", "d/e/d", "INVALID_ARGUMENT"),
        ("", "x", "INVALID_ARGUMENT"),
    ] {
        assert_eq!(reason(workspace.rename(path, destination, false).await), want, "{path} to {destination}");
    }
    for (path, recursive, want) in [
        ("absent", true, "FILE_NOT_FOUND"),
        ("d", false, "IS_A_DIRECTORY"),
        ("shut/f", false, "FILE_ACCESS_DENIED"),
        ("/workspace", true, "FILE_ACCESS_DENIED"),
        ("d/link/passwd", false, "FILE_ACCESS_DENIED"),
    ] {
        assert_eq!(reason(workspace.remove(path, recursive).await), want, "{path}");
    }
    workspace.rename("a", "b", true).await.unwrap();
    workspace.rename("b", "/tmp/new/b", false).await.unwrap();
    daemon.words("files mv -c c d /tmp/").await.ok();
    assert_eq!(
        workspace.sh("ls; cd /tmp; ls new; stat -c %a d/e/f; readlink d/link; ls d | wc -l").await,
        "shut\nb\n750\n/etc\n3\n"
    );
    daemon.words("files rm -c c -r /tmp/d").await.ok();
    assert_eq!(workspace.sh("ls -A /tmp").await, "new\n");
}

#[tokio::test]
async fn no_move_or_removal_slips_past_a_review() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("staged/data", "1").await.unwrap();
    workspace.approved("echo echo good >run.sh; echo echo evil >other.sh").await;
    let pending = workspace.ask("sh run.sh").await;
    let id = pending.call.id.clone();
    let first = pending.call.clone();
    workspace.rename("other.sh", "run.sh", true).await.unwrap();
    workspace.rename("staged", "moved", false).await.unwrap();
    let _ = daemon.api.approve(&first).await;
    let bound = async || {
        let files = daemon
            .api
            .call(&id)
            .await
            .files
            .into_iter()
            .filter(|file| file.marks().any(|mark| mark == FileMark::Binding));
        files.map(|file| file.path.replace("/workspace/", "")).collect::<std::collections::BTreeSet<_>>()
    };
    until("the review follows", async || bound().await == ["moved", "moved/data", "run.sh"].map(String::from).into())
        .await;
    workspace.remove("moved", true).await.unwrap();
    until("the review follows", async || bound().await == ["run.sh".to_owned()].into()).await;
    assert_eq!(daemon.api.call(&id).await.state(), CallState::Pending);
}

#[tokio::test]
async fn a_result_lists_what_the_command_created_changed_and_removed_within_a_bound() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let changes = async |line| {
        workspace
            .start(Command { list_changes: true, ..shell(line) })
            .await
            .end()
            .await
            .result()
            .changes
            .clone()
            .unwrap()
    };
    assert_eq!(workspace.run("echo a | tee same edited >gone").await.result().changes, None);
    let Changes { created, changed, removed, incomplete } =
        changes("echo b >edited; rm gone; mkdir d; cat same >d/new; touch /tmp/x").await;
    assert_eq!(
        ([created, changed, removed], incomplete),
        (["d/new", "edited", "gone"].map(|name| vec![format!("/workspace/{name}")]), false)
    );
    let many = changes("seq 1500 | xargs touch; echo c >edited").await;
    assert_eq!((many.changed.len(), many.created.len(), many.incomplete), (1, 999, true));
}
