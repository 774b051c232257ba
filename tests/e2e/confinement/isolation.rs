//! Nothing runs unconfined. Each test probes one layer with something that no other layer stops.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::harness::*;

/// Makes each probe a test of the built-in image, and `every_probe` runs them all against any other daemon.
macro_rules! probes {
    ($($probe:ident),+ $(,)?) => {
        mod read_only {
            $(#[tokio::test]
            async fn $probe() {
                super::$probe(&super::Daemon::start(super::ENABLED).await).await;
            })+
        }

        pub async fn every_probe(daemon: &Daemon) {
            $($probe(daemon).await;)+
        }
    };
}

probes!(
    seccomp_refuses_calls_that_need_no_privilege,
    each_session_has_seven_namespaces_of_its_own,
    the_files_of_the_host_and_of_other_sessions_are_out_of_sight,
    a_command_starts_with_no_capability_and_nothing_of_the_hosts,
    commands_reach_each_other_but_not_init,
    seen_from_the_host_a_command_is_an_unprivileged_user_in_a_cgroup_beneath_the_daemons,
    landlock_is_the_first_to_refuse_a_device,
);

async fn each_session_has_seven_namespaces_of_its_own(daemon: &Daemon) {
    let a = daemon.open("a").await;
    let b = daemon.open("b").await;
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let line = format!("readlink /proc/self/ns/{kind}");
        let host = format!("{}\n", fs::read_link(format!("/proc/thread-self/ns/{kind}")).unwrap().display());
        let of_a = a.sh(&line).await;
        let of_b = b.sh(&line).await;
        assert!(of_a != host && of_b != host && of_a != of_b, "{kind}");
        assert_eq!(a.sh(&line).await, of_a, "a session keeps its {kind} namespace");
    }
    assert_eq!(a.sh("set -- /proc/[0-9]*; echo $#; hostname").await, "2\nsandbox\n", "init and the shell");
    assert_eq!(a.sh("grep -c '\\.\\.' /proc/self/cgroup; ip -o link show up | wc -l").await, "0\n1\n");
}

async fn the_files_of_the_host_and_of_other_sessions_are_out_of_sight(daemon: &Daemon) {
    let canary = daemon.path("canary");
    fs::write(&canary, "canary").unwrap();
    fs::set_permissions(daemon.dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let a = daemon.open("a").await;
    let b = daemon.open("b").await;
    a.sh("for dir in /workspace ~ /tmp /var/tmp /dev/shm; do echo a >$dir/mine; done").await;

    assert_eq!(b.sh("find /workspace ~ /tmp /var/tmp /dev/shm -mindepth 1").await, "");
    for path in [canary.display().to_string(), format!("/proc/1/root{}", canary.display()), "/etc/shadow".into()] {
        assert_ne!(a.run(&format!("cat {path}")).await.result().exit_code, Some(0), "{path}");
    }
    assert_eq!(
        a.sh("find /dev -type b; ls -A /usr/local/etc /usr/local/src 2>/dev/null | grep -vc '^/\\|^$' || true").await,
        "0\n"
    );
}

#[tokio::test]
async fn the_image_and_the_cgroups_are_mounted_read_only() {
    let daemon = Daemon::start(ENABLED).await;
    let writable = "awk '$6 ~ /^rw/ { print $5 }' /proc/self/mountinfo | grep -v '^/proc/' | sort | xargs";
    assert_eq!(
        daemon.open("c").await.sh(writable).await,
        "/dev/pts /dev/shm /home/sandbox /proc /run /tmp /var/tmp /workspace\n"
    );
}

#[tokio::test]
async fn landlock_refuses_what_the_mounts_and_modes_allow() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("cp /bin/true /tmp && /tmp/true && cp /bin/true /dev/shm && test -x /dev/shm/true").await;
    let refused = workspace.run("/dev/shm/true").await;
    assert!(refused.stderr.contains("Permission denied"), "{:?}", refused.result());
    let layers = workspace.get().await.unwrap().isolation;
    assert!(layers.iter().any(|layer| layer.name == "landlock" && layer.level.starts_with("ABI ")));
}

/// Without Landlock it would be the missing capability that refuses, with EPERM.
async fn landlock_is_the_first_to_refuse_a_device(daemon: &Daemon) {
    assert!(daemon.open("c").await.run("mknod /tmp/null c 1 3").await.stderr.contains("Permission denied"));
}

async fn seccomp_refuses_calls_that_need_no_privilege(daemon: &Daemon) {
    use libc::{
        AF_NETLINK, AF_PACKET, AT_FDCWD, CLONE_FILES, CLONE_FS, CLONE_NEWUSER, NETLINK_NETFILTER, NETLINK_ROUTE,
        RLIMIT_NOFILE, SOCK_RAW, SYS_bpf, SYS_clone, SYS_clone3, SYS_finit_module, SYS_getpid, SYS_io_uring_setup,
        SYS_ioctl, SYS_keyctl, SYS_open_tree, SYS_prlimit64, SYS_socket, SYS_unshare, TIOCSTI,
    };
    let cases = [
        (format!("{SYS_getpid}"), "ok"),
        (format!("{SYS_socket}, {AF_NETLINK}, {SOCK_RAW}, {NETLINK_ROUTE}"), "ok"),
        (format!("{SYS_unshare}, {CLONE_FILES}"), "ok"),
        (format!("{SYS_unshare}, {CLONE_NEWUSER}"), "EPERM"),
        (format!("{SYS_clone}, {}, 0", CLONE_NEWUSER | CLONE_FS), "EPERM"),
        (format!("{SYS_open_tree}, {AT_FDCWD}, b\"/\", 0"), "EPERM"),
        (format!("{SYS_prlimit64}, 1, {RLIMIT_NOFILE}, 0, 0"), "EPERM"),
        (format!("{SYS_ioctl}, 0, {}, 0", TIOCSTI | 1 << 32), "EPERM"),
        (format!("{SYS_clone3}, 0, 0"), "ENOSYS"),
        (format!("{SYS_io_uring_setup}, 1, 0"), "ENOSYS"),
        (format!("{SYS_bpf}, 0, 0, 0"), "ENOSYS"),
        (format!("{SYS_keyctl}, 0, -3, 1"), "ENOSYS"),
        (format!("{SYS_finit_module}, 0, 0, 0"), "ENOSYS"),
        (format!("{}, {CLONE_NEWUSER}", SYS_unshare | 0x4000_0000), "ENOSYS"),
        (format!("{SYS_socket}, {AF_NETLINK}, {SOCK_RAW}, {NETLINK_NETFILTER}"), "EAFNOSUPPORT"),
        (format!("{SYS_socket}, {AF_PACKET}, {SOCK_RAW}, 0"), "EAFNOSUPPORT"),
    ];
    let (calls, want): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    assert_eq!(daemon.open("c").await.sh(&errnos(&calls)).await.lines().collect::<Vec<_>>(), want);
}

async fn a_command_starts_with_no_capability_and_nothing_of_the_hosts(daemon: &Daemon) {
    let workspace = daemon.open("c").await;
    let argv = |words: &[&str]| Command { argv: words.iter().map(ToString::to_string).collect(), ..Default::default() };
    let status = workspace.start(argv(&["cat", "/proc/self/status"])).await.end().await.stdout;
    for field in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "SigBlk", "SigIgn"] {
        assert!(status.contains(&format!("{field}:\t0000000000000000\n")), "{field} in {status}");
    }
    assert!(status.contains("NoNewPrivs:\t1\n") && status.contains("Uid:\t1000\t1000\t1000\t1000\n"), "{status}");
    // The fourth is the listing's own.
    assert_eq!(workspace.start(argv(&["ls", "/proc/self/fd"])).await.end().await.stdout, "0\n1\n2\n3\n");
    assert!(!workspace.sh("env; cat /proc/*/environ 2>/dev/null; true").await.contains("canary-variable"));
}

async fn commands_reach_each_other_but_not_init(daemon: &Daemon) {
    let workspace = daemon.open("c").await;
    let server = workspace.sh("sleep 600 & echo $!").await;
    workspace.sh(&format!("cat /proc/{0}/environ >/dev/null && kill {0}", server.trim())).await;

    let seize = errnos(&[format!("{}, {}, 1, 0, 0", libc::SYS_ptrace, libc::PTRACE_SEIZE)]);
    assert_eq!(workspace.sh(&seize).await, "EPERM\n");
    workspace.run("kill -KILL 1; kill -STOP 1; kill -KILL -1").await;
    assert_eq!(workspace.sh("ls /proc/1/fd 2>/dev/null; echo alive").await, "alive\n");
}

async fn seen_from_the_host_a_command_is_an_unprivileged_user_in_a_cgroup_beneath_the_daemons(daemon: &Daemon) {
    let _running = [daemon.open("a").await.occupy().await, daemon.open("b").await.occupy().await];
    let sleepers = || daemon.descendants_named("sleep");
    until("both sleep", async || sleepers().len() == 2).await;

    let uids: Vec<_> = sleepers().into_iter().map(|pid| status_field(pid, "Uid")).collect();
    assert!(uids.iter().all(|uid| !uid.starts_with("0\t")), "{uids:?}");
    assert_eq!(uids[0] != uids[1], is_root(), "only a root daemon has ranges to give");

    let group_of = |pid: i32| {
        let table = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let row = table.lines().find(|row| row.contains(":memory:")).or(table.lines().last()).unwrap();
        row.rsplit(':').next().unwrap().trim_end_matches("/daemon").to_owned()
    };
    let own = group_of(daemon.pid());
    let command = group_of(sleepers()[0]);
    assert!(command.starts_with(&own) && command.contains("/work/"), "{command} is not beneath {own}");
}

#[tokio::test]
async fn a_host_that_lacks_a_layer_is_refused_with_the_fix() {
    let cases = [
        (libc::SYS_landlock_create_ruleset, "landlock: ", "lsm="),
        (libc::SYS_seccomp, "seccomp: ", "CONFIG_SECCOMP_FILTER"),
        (libc::SYS_pivot_root, "mounts: pivot_root", "Linux 5.19"),
    ];
    for (missing, cause, fix) in cases {
        let dir = tempfile::tempdir().unwrap();
        let mut serve = daemon_command();
        serve.args(["serve", "--state-dir", "state", "--socket", "socket"]).current_dir(dir.path());
        let printed = without_system_call(missing, serve);
        assert!(printed.code == 1 && printed.stderr.contains(cause) && printed.stderr.contains(fix), "{printed:?}");
        assert!(!dir.path().join("socket").exists() && !dir.path().join("state/cgroups").exists());
    }
}
