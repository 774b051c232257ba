//! A built image, read-only and writable. mmdebstrap fetches its packages from Debian's mirror, so it is built once.

use std::fs;

use nix::sys::signal::SIGTERM;

use crate::{confinement::isolation, harness::*};

const CONFIG: &str = r#"
[profiles.default]
image = "data"
root = "writable"
limits.disk = "64MiB"
network = { allow = ["apt.test"], allow_private = ["127.0.0.1/32"] }
[profiles.sealed]
image = "data"
[network.hosts]
"apt.test" = "127.0.0.1"
[functions]
run_command = "enabled"
[orgs]
default = {}
careful.overrides.run_command = "confirm"
"#;

#[tokio::test]
async fn as_root_the_data_image_draws_a_chart_and_a_writable_root_takes_packages_and_stays_isolated() {
    let dir = tempfile::tempdir().unwrap();
    let recipe =
        include_str!("../../../images/data.toml").replace("packages = [", r#"packages = ["apt", "iproute2", "#);
    fs::write(dir.path().join("data.toml"), recipe).unwrap();
    let mut daemon = Daemon::start_in(dir, CONFIG).await;
    let built = tokio::process::Command::from(daemon.command(&["--json", "images", "build", "data.toml"]))
        .output()
        .await
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let digest = serde_json::from_slice::<serde_json::Value>(&built.stdout).unwrap()["digest"].clone();
    daemon.words(&format!("images approve {digest}")).await.ok();
    leave_the_network();
    daemon.stop(SIGTERM).await;
    daemon.restart().await;

    a_csv_becomes_a_chart(&daemon).await;
    isolation::every_probe(&daemon).await;
    root_has_no_power_beyond_the_sessions_files(&daemon).await;
    a_rehearsal_shows_a_change_to_the_root_and_cannot_keep_it(&daemon).await;
    a_package_lasts_and_changes_nothing_else(&mut daemon).await;
}

async fn a_rehearsal_shows_a_change_to_the_root_and_cannot_keep_it(daemon: &Daemon) {
    let workspace = daemon.api.open(opening("careful", "", "", "rehearsed")).await.unwrap();
    let as_root = workspace.start(Command { as_root: true, ..shell("echo >/etc/new") }).await;
    let rehearsal = daemon.api.rehearse(&as_root.at(CallState::Pending).await.call).await.unwrap().rehearsal.unwrap();
    assert!(rehearsal.notice.contains("writable root") && rehearsal.changes[0].path == "/etc/new", "{rehearsal:?}");
    assert_eq!(reason(workspace.read("/etc/new").await), "FILE_NOT_FOUND");
    let kept = workspace.rehearsed("cat /etc/hostname >name").await.approve(&daemon.api).await;
    assert!(kept.result().rehearsed && workspace.read("name").await.is_ok());
    workspace.delete(false).await;
}

async fn a_csv_becomes_a_chart(daemon: &Daemon) {
    assert!(daemon.words("images show data").await.stdout.contains("python3-pandas"));
    let workspace =
        daemon.api.open(OpenSessionRequest { profile: "sealed".into(), ..opening("", "", "", "chart") }).await.unwrap();
    workspace.put("sales.csv", "month,total\nJan,3\nFeb,5\n").await.unwrap();
    workspace.sh(r#"python3 -c 'import pandas; pandas.read_csv("sales.csv").plot.bar(x="month").figure.savefig("chart.png")'"#).await;
    let (_, chart) =
        workspace.read_as(ReadFileRequest { path: "chart.png".into(), ..Default::default() }).await.unwrap();
    assert!(chart.starts_with(b"\x89PNG") && chart.len() > 2000);
    let of_the_host = "git --version >/dev/null && cat /etc/hostname /etc/resolv.conf && find /etc/apt /etc/dpkg -name '*mmdebstrap*'";
    assert_eq!(workspace.sh(of_the_host).await, "sandbox\nnameserver 198.18.0.1\n");
    assert_eq!(
        error_of(&workspace.start(Command { as_root: true, ..shell("id") }).await.end().await.call).reason,
        "INVALID_ARGUMENT"
    );
}

async fn root_has_no_power_beyond_the_sessions_files(daemon: &Daemon) {
    use libc::{CLONE_NEWUSER, PTRACE_SEIZE, SYS_chroot, SYS_ptrace, SYS_unshare};
    let workspace = daemon.open("root").await;
    assert_eq!(
        workspace.sudo("id -u; grep -E 'CapEff|CapBnd' /proc/self/status | cut -f2 | uniq").await,
        "0\n00000000000000fb\n"
    );
    let calls = [
        format!("{SYS_ptrace}, {PTRACE_SEIZE}, 1, 0, 0"),
        format!("{SYS_unshare}, {CLONE_NEWUSER}"),
        format!("{SYS_chroot}, b\"/tmp\""),
    ];
    assert_eq!(workspace.sudo(&errnos(&calls)).await, "EPERM\nEPERM\nEPERM\n");
    for attempt in [
        "mknod /disk b 7 0",
        "ls /proc/1/fd",
        "echo x >/proc/sys/kernel/hostname",
        "echo -1000 >/proc/self/oom_score_adj",
        "echo 1 | tee $(find /sys/fs/cgroup -name pids.max | head -n1)",
        "ip link set lo down",
        "touch /dev/x",
        "mv /home /h",
        "mv /var /v",
        "mv /dev /d",
        "mv /sys /s",
        "mv /tmp /t",
        "mv /proc /p",
    ] {
        workspace.sudo(&format!("! ({attempt})")).await;
    }
    workspace.sudo("kill -KILL 1; cp /bin/id /opt/id; chmod u+s /opt/id").await;
    assert_eq!(workspace.sh("/opt/id -u; touch /etc/x 2>/dev/null || echo no").await, "1000\nno\n");
}

async fn a_package_lasts_and_changes_nothing_else(daemon: &mut Daemon) {
    let publish = r"mkdir -p deb/{DEBIAN,usr/bin}; printf '#!/bin/sh\necho hello\n' >deb/usr/bin/greet; chmod +x deb/usr/bin/greet
        printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n' >deb/DEBIAN/control
        dpkg-deb -b deb greet.deb
        (cat deb/DEBIAN/control; echo Filename: ./greet.deb; echo Size: $(wc -c <greet.deb); echo SHA256: $(sha256sum <greet.deb | cut -c-64)) >Packages";
    host_shell(daemon.dir.path(), publish).await;
    let serve = "import http.server as h; s = h.ThreadingHTTPServer(('127.0.0.1', 80), h.SimpleHTTPRequestHandler); \
                 h.SimpleHTTPRequestHandler.log_message = lambda *_: None; print(80, flush=True); s.serve_forever()";
    let _repository = python_servers(daemon.dir.path(), serve).await;
    let image = async |daemon: &Daemon| {
        host_shell(
            &daemon.path("state/images"),
            "find . -path ./host -prune -o ! -name 'trust.*' -printf '%p %C@\n' | grep -v '^. ' | sha256sum",
        )
        .await
    };
    let before = image(daemon).await;

    let workspace = daemon.open("apt").await;
    workspace.sudo("echo 'deb [trusted=yes] http://apt.test/ ./' >/etc/apt/sources.list && apt-get update && apt-get install -y greet").await;
    workspace.sudo("mv /usr/share/doc /usr/share/moved && mkdir /app && cp /usr/bin/greet /app && /app/greet").await;
    let full =
        workspace.start(Command { as_root: true, ..shell("head -c 100M /dev/zero >/opt/large") }).await.end().await;
    assert_eq!(full.limits_hit(), [Limit::Disk]);
    workspace.sudo("rm /opt/large").await;

    daemon.stop(SIGTERM).await;
    daemon.restart().await;
    assert_eq!(daemon.open("apt").await.sh("greet; test -d /usr/share/moved/git").await, "hello\n");
    daemon.open("other").await.sh("! command -v greet && test -d /usr/share/doc").await;
    assert_eq!(image(daemon).await, before);

    daemon
        .reconfigure(&CONFIG.replace("[functions]\nrun_command = \"enabled\"", "[commands]\nallow = ['ls']"))
        .await
        .ok();
    assert_eq!(
        daemon.open("apt").await.fate(shell("ls")).await,
        CallState::Pending,
        "its programs may have been replaced"
    );
}
