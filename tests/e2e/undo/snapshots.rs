//! Snapshots and forks: the gate, the limits, and what the next review shows.

use nix::sys::signal::{SIGKILL, SIGTERM};

use super::FREE;
use crate::harness::*;

#[tokio::test]
async fn an_approvers_snapshot_undoes_a_command_and_the_restore_shows_as_a_write() {
    let mut daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("run.sh", "echo first").await.unwrap();
    workspace.granted(&daemon.api, &["prefix:ls"]).await;
    let removal = workspace.ask("rm -rf *").await;
    let approved = daemon.words(&format!("--json calls approve {} --yes --snapshot", removal.call.id)).await.json();
    let name = approved["decision"]["snapshot"].as_str().unwrap();
    let id = removal.end().await.call.id;
    assert_eq!(workspace.names().await, [""; 0]);

    daemon.restart_if_root(SIGKILL).await;
    let listed = daemon.words("--json snapshots list -c c").await.json();
    assert_eq!([&listed[0]["name"], &listed[0]["before_call_id"]], [name, &id]);
    let waiting = daemon.open("c").await.ask("true").await;
    assert!(daemon.words(&format!("snapshots restore -c c {name} --yes")).await.ok().stdout.starts_with("restored"));
    assert_eq!(waiting.end().await.call.outcome(), Outcome::Cancelled);

    for (conversation, mark) in [("c", "restore_snapshot"), ("fork", "fork_session")] {
        let next = daemon.open(conversation).await.ask("ls").await;
        let leading = &next.call.files[..next.call.review.as_ref().unwrap().leading_file_count as usize];
        let leading: Vec<_> =
            leading.iter().map(|it| (&*it.path, it.marks().any(|it| it == FileMark::Restored))).collect();
        assert_eq!(leading, [("/workspace", true), ("/workspace/run.sh", false)], "after {mark}");
        daemon.api.grant(&next.call, &["commands"]).await.unwrap();
        assert_eq!(next.end().await.stdout, "probe\nrun.sh\n");
        if conversation == "c" {
            daemon.words("sessions fork c fork").await.ok();
        }
    }
    daemon.words(&format!("snapshots delete -c c {name} --yes")).await.ok();
    daemon.words(&format!("snapshots restore -c c {name} --yes")).await.fails_with("no snapshot");
}

#[tokio::test]
async fn a_fork_has_its_parents_owner_and_a_working_venv_and_needs_a_new_id() {
    let daemon = Daemon::start(&format!("concurrency.sessions_per_user = 2\n{FREE}")).await;
    let parent = daemon.api.open(opening("acme", "coder", "ada", "c")).await.unwrap();
    parent.sh("python3 -m venv .venv").await;
    daemon.api.open(opening("acme", "", "bo", "deleted")).await.unwrap().delete(false).await;
    for used in ["c", "deleted"] {
        assert_eq!(reason(parent.fork(used, "").await), "SESSION_MISMATCH");
    }
    assert_eq!(reason(parent.fork("fork", "absent").await), "NOT_FOUND");
    let fork = parent.fork("fork", "").await.unwrap();
    assert!(fork.sh(".venv/bin/pip --version").await.contains("/workspace/.venv/"));
    let Session { org, agent, user, .. } = fork.get().await.unwrap();
    assert_eq!([org, agent, user], ["acme", "coder", "ada"]);

    let _busy = (parent.occupy().await, fork.occupy().await);
    assert_eq!(reason(parent.fork("third", "").await), "CONCURRENCY_LIMIT");
    assert_eq!(daemon.words("--json sessions list").await.json().as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn as_root_snapshots_are_limited_count_as_storage_and_go_with_their_conversation() {
    let config = "profiles.default.limits.snapshots = 3\norgs.default.storage.size_per_org = '100MiB'";
    let mut daemon = Daemon::start(&format!("{config}\n{FREE}")).await;
    let small = daemon.open("small").await;
    for name in ["a", "", ""] {
        small.snapshot(name).await.unwrap();
    }
    assert_eq!(small.snapshots().await, ["a", "1", "2"]);
    assert_eq!(refusal(small.snapshot("").await).metadata["limit"], "snapshots");
    daemon.words("snapshots delete -c small 1").await.ok();
    assert_eq!(reason(small.snapshot("a").await), "INVALID_ARGUMENT");
    small.delete(false).await;

    let large = daemon.open("large").await;
    large.sh("head -c 35M /dev/urandom >data").await;
    large.snapshot("one").await.unwrap();
    for has_restarted in [false, true] {
        let mut large = daemon.open("large").await;
        assert_eq!(reason(large.snapshot("two").await), "DISK_LIMIT", "restarted: {has_restarted}");
        assert_eq!(reason(large.fork("fork", "one").await), "DISK_LIMIT");
        large.sh("touch mark").await;
        assert_eq!(reason(large.restore("one").await), "DISK_LIMIT");
        assert_eq!(large.sh("ls").await, "data\nmark\n");
        daemon.stop(SIGTERM).await;
        daemon.restart().await;
    }
    daemon.open("large").await.delete(false).await;
    assert_eq!(host_shell(daemon.dir.path(), "find state/sessions state/spool -mindepth 1").await, "");
    let next = daemon.open("next").await;
    next.sh("head -c 35M /dev/urandom >data").await;
    next.snapshot("").await.unwrap();
}

#[tokio::test]
async fn policy_governs_each_function_and_a_ban_on_resets_covers_restores() {
    let config = "functions.fork_session = 'disabled'\norgs.default.overrides.reset_workspace = 'disabled'";
    let daemon = Daemon::start(config).await;
    let mut workspace = daemon.open("c").await;
    workspace.snapshot("a").await.unwrap();
    assert_eq!(reason(workspace.fork("fork", "").await), "FUNCTION_DISABLED");
    assert_eq!(reason(workspace.restore("a").await), "FUNCTION_DISABLED");
    let request = DeleteSnapshotRequest { session: workspace.session(), name: "a".into(), ..Default::default() };
    let deletion = daemon.api.sandbox().delete_snapshot(request).await.unwrap().into_inner().call.unwrap();
    assert_eq!((deletion.state(), workspace.snapshots().await), (CallState::Pending, vec!["a".into()]));
}

#[tokio::test]
async fn as_root_a_damaged_snapshot_leaves_the_workspace_as_it_was() {
    let daemon = Daemon::start(FREE).await;
    let mut workspace = daemon.open("c").await;
    workspace.snapshot("a").await.unwrap();
    let running = workspace.occupy().await;
    workspace.put("later", "kept").await.unwrap();
    host_shell(daemon.dir.path(), "truncate -s 8k state/sessions/*/snapshots/*/disk").await;
    assert!(workspace.restore("a").await.unwrap_err().message().contains("damaged"));
    assert_eq!(workspace.read("later").await.unwrap(), "kept");
    assert_eq!(daemon.api.call(&running.call.id).await.state(), CallState::Running);
}

#[tokio::test]
async fn as_root_where_the_state_has_reflinks_a_snapshot_shares_its_blocks() {
    leave_the_mounts();
    let dir = tempfile::TempDir::new().unwrap();
    host_shell(dir.path(), "truncate -s 8G xfs; mkfs.xfs -q xfs; mkdir state; mount -o loop xfs state").await;
    let mut daemon = Daemon::start_in(dir, FREE).await;
    let mut workspace = daemon.open("c").await;
    let digest = workspace.sh("head -c 100M /dev/urandom >data; sync; sha256sum data").await;
    let used = || {
        let found = rustix::fs::statvfs(daemon.path("state")).unwrap();
        (found.f_blocks - found.f_bfree) * found.f_frsize
    };
    let before = used();
    workspace.snapshot("a").await.unwrap();
    let fork = workspace.fork("fork", "").await.unwrap();
    assert!(used().saturating_sub(before) < 50 << 20);
    workspace.sh("echo x | dd of=data conv=notrunc; sync").await;
    assert_eq!(fork.sh("sha256sum data").await, digest);
    workspace.restore("a").await.unwrap();
    assert_eq!(workspace.sh("sha256sum data").await, digest);
    daemon.stop(SIGTERM).await;
    host_shell(daemon.dir.path(), "umount -l state").await;
}

#[tokio::test]
async fn an_agents_snapshots_leave_room_for_an_approvers() {
    let daemon = Daemon::start("profiles.default.limits.snapshots = 1").await;
    let workspace = daemon.open("c").await;
    workspace.snapshot("own").await.unwrap();
    for _ in 0..2 {
        let running = workspace.ask("true").await;
        let id = running.call.id.clone();
        daemon.words(&format!("calls approve {id} --yes --snapshot")).await.ok();
        running.end().await;
        assert_eq!(workspace.snapshots().await, ["own", &format!("before-{}", &id[id.len() - 8..])]);
    }
}
