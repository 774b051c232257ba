//! The host's shared folders.

use super::FREE;
use crate::harness::*;

#[tokio::test]
async fn as_root_only_what_everyone_may_read_is_shared_and_it_takes_no_disk() {
    leave_the_mounts();
    let dir = tempfile::TempDir::new().unwrap();
    let make =
        "mkdir -p data/nested; cd data; head -c 32M /dev/zero >large; echo open >open; echo shut >shut; chmod 640 shut
        chown 4321:4321 open; mknod -m 666 zero c 1 5; mount -t tmpfs none nested; echo canary >nested/canary";
    host_shell(dir.path(), make).await;
    let config = format!("profiles.default = {{ limits.disk = '16MiB', mounts.'/data' = 'data' }}\n{FREE}");
    let daemon = Daemon::start_in(dir, &config).await;
    let workspace = daemon.open("c").await;
    let look = "cd /data; cat open shut nested/canary; head -c 1 zero; cat large | wc -c";
    assert_eq!(workspace.sh(look).await, "open\n33554432\n");
    assert!(workspace.snapshot("").await.unwrap().size < 8 << 20);
    assert_eq!(workspace.fork("fork", "").await.unwrap().sh("cat /data/open").await, "open\n");
    host_shell(daemon.dir.path(), "umount data/nested").await;
}

#[tokio::test]
async fn a_mount_that_cannot_work_is_refused_with_its_cause() {
    let daemon = Daemon::start("").await;
    host_shell(daemon.dir.path(), "mkdir open; mkdir -m 700 shut; touch file; chmod 755 .").await;
    for (mounts, problem) in [
        ("'/data' = 'absent'", "No such file"),
        ("'/data' = 'file'", "must name a folder"),
        ("'/data' = 'shut'", "chmod o+rx"),
        ("'/data' = '/proc/sys'", "neither / nor"),
        ("'data' = 'open'", "absolute path"),
        ("'/data/../etc' = 'open'", "absolute path"),
        ("'/workspace/data' = 'open'", "/workspace"),
        ("'/usr/share' = 'open'", "/usr"),
        ("'/a' = 'open', '/a/b' = 'open'", "must neither hold"),
    ] {
        std::fs::write(daemon.path("other.toml"), format!("profiles.default.mounts = {{ {mounts} }}")).unwrap();
        daemon.words("config check other.toml").await.fails_with(problem);
    }
    daemon.reconfigure("profiles.default.mounts = { '/data' = '.' }").await.fails_with("state directory");
}
