//! Images that were made for Docker: their own folders, their users, and archives of several.

use super::imported::{SMALL_ROOT, import};
use crate::harness::*;

/// As SWE-bench's are: a project that root owns, and tools in root's closed home. `as-app` has another user.
const MAKE: &str = r#"mkdir -p root/{testbed/bin,root/.cargo/bin,workspace/sub,home/sandbox,home/app,srv/app}
    echo old >root/testbed/code; ln -s code root/testbed/link; cp root/bin/ls root/testbed/bin; echo seed >root/workspace/sub/seed
    echo rc >root/home/sandbox/.rc; echo tool >root/root/.cargo/bin/tool; chmod 600 root/workspace/sub/seed; chmod 700 root/root
    printf 'root:x:0:0::/root:/bin/sh\napp:x:1234:1235::/home/app:/bin/sh\n' >root/etc/passwd
    chown 1234 root/home/app root/srv/app; touch -d @1000000000 root/testbed/code; tar -C root -cf root.tar .
    umoci init --layout layout; umoci new --image layout:v1; umoci raw add-layer --image layout:v1 root.tar
    umoci config --image layout:v1 --tag as-app --config.user app --config.workingdir /srv/app
    umoci config --image layout:v1 --config.workingdir /testbed --config.env PATH=/testbed/bin:/bin --config.env CARGO_HOME=/root/.cargo"#;

const PROFILES: &str = r#"
    [profiles]
    default = { image = "bench" }
    copy = { image = "bench", working_dir = "image" }
    root = { image = "bench", working_dir = "image", user = "image", root = "writable" }
    app = { image = "app", working_dir = "image", user = "image", root = "writable" }
"#;

async fn start(config: &str) -> Daemon {
    let daemon = Daemon::start(&format!("{PROFILES}{config}")).await;
    host_shell(daemon.dir.path(), &format!("{SMALL_ROOT}; {MAKE}")).await;
    for words in ["bench layout --tag v1", "app layout --tag as-app"] {
        let digest = import(&daemon, words).await;
        daemon.words(&format!("images approve {digest}")).await.ok();
    }
    daemon
}

async fn open(daemon: &Daemon, profile: &str) -> Workspace {
    daemon.api.open(OpenSessionRequest { profile: profile.into(), ..opening("", "", "", profile) }).await.unwrap()
}

#[tokio::test]
async fn as_root_a_workspace_starts_with_the_image_s_files_and_the_image_says_what_else_it_needs() {
    let daemon = start(ENABLED).await;
    let workspace = open(&daemon, "default").await;
    let look = "cat sub/seed ~/.rc; stat -c '%a %u' sub/seed; echo mine >sub/seed; echo 1 >/run/pid";
    assert_eq!(workspace.sh(look).await, "seed\nrc\n600 1000\n");
    daemon.words("sessions reset default").await.ok();
    assert_eq!(open(&daemon, "default").await.read("sub/seed").await.unwrap(), "seed\n");

    let imported = daemon.words("images import bench layout --tag v1").await.ok().stderr;
    for said in [imported, daemon.words("images show bench").await.ok().stdout] {
        for need in ["WorkingDir is /testbed", "/root is closed", "CARGO_HOME is /root/.cargo"] {
            assert!(said.contains(need), "{said}");
        }
    }
    assert!(daemon.words("images show app").await.stdout.contains("User is app"));
    daemon.reconfigure("profiles.p = { image = 'app', user = 'image' }").await.fails_with("writable");
}

#[tokio::test]
async fn as_root_commands_and_file_calls_agree_on_the_image_s_folder_and_user() {
    let mut daemon = start(ENABLED).await;
    for (profile, folder, owner, home) in [
        ("copy", "/testbed", "1000:1000", "/home/sandbox"),
        ("root", "/testbed", "0:0", "/root"),
        ("app", "/srv/app", "1234:1235", "/home/app"),
    ] {
        let workspace = open(&daemon, profile).await;
        assert_eq!(workspace.put("code", "new\n").await.unwrap().files[0].path, format!("{folder}/code"));
        workspace.put("~/note", "note\n").await.unwrap();
        let look = "pwd; echo ~; cat code ~/note; echo more >>code; echo >made; stat -c %u:%g code made";
        let ran = workspace.start(Command { list_changes: true, ..shell(look) }).await.end().await;
        assert_eq!(ran.stdout, format!("{folder}\n{home}\nnew\nnote\n{owner}\n{owner}\n"), "{}", ran.stderr);
        assert_eq!(ran.result().changes.as_ref().unwrap().created, [format!("{folder}/made")]);
    }
    assert_eq!(open(&daemon, "root").await.read("~/.cargo/bin/tool").await.unwrap(), "tool\n");
    assert_eq!(reason(open(&daemon, "app").await.read("/root/.cargo/bin/tool").await), "FILE_ACCESS_DENIED");

    daemon.stop(nix::sys::signal::SIGTERM).await;
    daemon.restart().await;
    for profile in ["copy", "root"] {
        assert_eq!(open(&daemon, profile).await.read("link").await.unwrap(), "new\nmore\n");
    }
    daemon.words("sessions reset copy").await.ok();
    assert_eq!(open(&daemon, "copy").await.sh("cat code; stat -c %Y code").await, "old\n1000000000\n");

    daemon.reconfigure(&format!("{}{ENABLED}", PROFILES.replace(r#"user = "image", "#, ""))).await.ok();
    assert_eq!(reason(open(&daemon, "app").await.read("code").await), "IMAGE_NOT_APPROVED");
    daemon.words("sessions reset app").await.ok();
    assert_eq!(open(&daemon, "app").await.sh("echo >code; stat -c %u code").await, "1000\n");
}

#[tokio::test]
async fn as_root_what_an_agent_can_edit_of_an_image_never_runs_without_approval() {
    let rules = "[commands]\nallow = ['ls']\n[connections.tool]\ncommand = ['/testbed/bin/ls']\n";
    let daemon = start(&format!("{rules}[orgs.default]\nconnections = ['sandbox', 'tool']")).await;
    assert_eq!(open(&daemon, "default").await.fate(shell("ls")).await, CallState::Running);
    for profile in ["copy", "root"] {
        let workspace = open(&daemon, profile).await;
        let call = workspace.ask("ls code").await.call;
        assert_eq!(call.files[0].path, "/testbed/code");
        let shown = call.review.unwrap().profile.unwrap();
        assert_eq!((&*shown.working_dir, shown.user == "root"), ("/testbed", profile == "root"));
        let request = ListFunctionsRequest { conversation: profile.into(), ..Default::default() };
        let errors = daemon.api.sandbox().list_functions(request).await.unwrap().into_inner().errors;
        assert!(errors[0].message.contains("does not start"), "{errors:?}");
    }
}

#[tokio::test]
async fn as_root_an_image_with_no_authorities_gets_the_host_s() {
    let daemon = start(ENABLED).await;
    let bundle = open(&daemon, "default").await.read("/dev/trust.pem").await.unwrap();
    assert!(bundle.matches("BEGIN CERTIFICATE").count() > 1);
}

#[tokio::test]
async fn as_root_an_archive_of_docker_25_gives_each_of_its_images_by_name() {
    let daemon = start(ENABLED).await;
    let name = r#"def named($name): .annotations = {"io.containerd.image.name": "docker.io/library/\($name):3.12", "org.opencontainers.image.ref.name": "3.12"};
        def tagged($tag): .manifests[] | select(.annotations[] == $tag);"#;
    let save = |entries: &str, archive: &str| {
        format!(
            "cp -r layout {archive}.d; jq '{name} .manifests = [{entries}]' layout/index.json >{archive}.d/index.json; tar -C {archive}.d -cf {archive} .\n"
        )
    };
    let two_images = save(r#"(tagged("v1") | named("python")), (tagged("as-app") | named("node"))"#, "two.tar");
    let two_names = save(r#"tagged("v1") | named("python"), named("alias")"#, "aliases.tar");
    host_shell(daemon.dir.path(), &(two_images + &two_names)).await;

    let bench = import(&daemon, "bench layout --tag v1").await;
    for words in ["two.tar --tag python:3.12", "two.tar --tag docker.io/library/python:3.12", "aliases.tar"] {
        assert_eq!(import(&daemon, &format!("bench {words}")).await, bench);
    }
    assert_ne!(import(&daemon, "app two.tar --tag node:3.12").await, bench);
    daemon.words("images import x two.tar --tag 3.12").await.fails_with("docker.io/library/node:3.12");
}
