//! Importing, approving, using and retiring images.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use tar::EntryType;

use crate::harness::*;

/// A root with a shell and a few tools, taken from the host.
pub const SMALL_ROOT: &str = r#"mkdir -p root/{etc,opt/old,var/lib/dpkg}
    for tool in /bin/{sh,cat,ls,stat}; do cp -L --parents $tool $(ldd $tool | grep -o '/[^ ]*') root; done
    printf 'Package: dash\nStatus: install ok installed\nVersion: 0.5\n' >root/var/lib/dpkg/status
    echo one >root/etc/version; touch root/etc/doomed root/opt/old/file; ln root/etc/version root/etc/linked"#;

pub async fn import(daemon: &Daemon, words: &str) -> String {
    daemon.words(&format!("--json images import {words}")).await.ok().json()["digest"].as_str().unwrap().into()
}

async fn stored_images(daemon: &Daemon) -> String {
    host_shell(daemon.dir.path(), "find state/images state/spool -mindepth 1 -maxdepth 1 ! -name host").await
}

/// Entries are written raw, since the tar crate refuses the names that an attacker would use.
fn write_tar(path: &Path, entries: &[(EntryType, &str, &str)]) {
    let mut archive = tar::Builder::new(fs::File::create(path).unwrap());
    for (kind, name, text) in [(EntryType::Directory, "usr", "")].iter().chain(entries) {
        let mut header = tar::Header::new_gnu();
        let data = if kind.is_file() { *text } else { "" };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(if kind.is_file() { "" } else { text }).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o6755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        archive.append(&header, data.as_bytes()).unwrap();
    }
}

#[tokio::test]
async fn every_source_gives_the_same_root_with_whiteouts_links_and_env_honoured() {
    leave_the_network();
    let daemon = Daemon::start(ENABLED).await;
    let dir = daemon.dir.path();
    let make = format!(
        r#"{SMALL_ROOT}; chmod u+s root/bin/cat; tar -C root -cf first.tar .
        mkdir -p next/{{etc,opt}}; touch next/etc/.wh.doomed next/opt/{{-new,.wh..wh..opq}}; tar -C next --sort=name -cf next.tar .
        umoci init --layout layout; umoci new --image layout:v1; umoci new --image layout:empty
        for layer in first next; do umoci raw add-layer --image layout:v1 $layer.tar; done
        umoci config --image layout:v1 --config.env GREETING=hello
        copy() {{ skopeo --insecure-policy copy -q "$@"; }}
        copy oci:layout:v1 docker-archive:saved.tar:small:v1; gzip -k saved.tar
        copy --dest-compress-format zstd oci:layout:v1 oci-archive:oci.tar
        htpasswd -Bbc users me 'pass word' 2>&1
        echo '{{version: 0.1, storage: {{filesystem: {{rootdirectory: blobs}}}}, http: {{addr: "127.0.0.1:5000"}},
            auth: {{htpasswd: {{realm: r, path: users}}}}}}' >registry.yml"#
    );
    host_shell(dir, &make).await;
    let mut registry = tokio::process::Command::new("docker-registry");
    let registry =
        registry.args(["serve", "registry.yml"]).current_dir(dir).stdout(Stdio::null()).stderr(Stdio::null());
    let _registry = registry.kill_on_drop(true).spawn().unwrap();
    until("the registry listens", async || tokio::net::TcpStream::connect("127.0.0.1:5000").await.is_ok()).await;
    let push = "skopeo --insecure-policy copy -q -f v2s2 --dest-tls-verify=false --dest-creds 'me:pass word' oci:layout:v1 docker://127.0.0.1:5000/small:v1";
    host_shell(dir, push).await;

    let pull = || {
        daemon.command(&[
            "--json",
            "images",
            "import",
            "small",
            "127.0.0.1:5000/small:v1",
            "--plain-http",
            "--username",
            "me",
        ])
    };
    run_program(pull(), "wrong\n").await.fails_with("the password from stdin is wrong");
    let pull_with_saved = async |login: &str| {
        let auths = r#"{"auths": {"127.0.0.1:5000": {"auth": "%s"}}}"#;
        host_shell(dir, &format!("mkdir -p docker; printf '{auths}' $(printf '{login}' | base64) >docker/config.json"))
            .await;
        let mut command = daemon.command(&["images", "import", "small", "127.0.0.1:5000/small:v1", "--plain-http"]);
        command.env("DOCKER_CONFIG", dir.join("docker"));
        run_program(command, "").await
    };
    pull_with_saved("me:stale").await.fails_with("config.json is wrong");
    pull_with_saved("me:pass word").await.ok();
    let mut digests =
        vec![run_program(pull(), "pass word\r\n").await.ok().json()["digest"].as_str().unwrap().to_owned()];
    daemon.words("images import small layout").await.fails_with("--tag");
    for source in ["layout --tag v1", "saved.tar", "saved.tar.gz", "oci.tar"] {
        digests.push(import(&daemon, &format!("small {source}")).await);
    }
    assert!(host_shell(dir, "cat layout/index.json").await.contains(&digests[1]));
    for (number, digest) in digests.iter().enumerate() {
        daemon.words(&format!("images approve {digest}")).await.ok();
        daemon.reconfigure(&format!("profiles.default.image = '{digest}'\n{ENABLED}")).await.ok();
        let look = "echo $GREETING; ls -A /opt; test ! -e /etc/doomed; stat -c %h /etc/linked; stat -c %a /bin/cat";
        assert_eq!(
            daemon.open(&number.to_string()).await.sh(&format!("set -e; {look}")).await,
            "hello\n-new\n2\n755\n"
        );
    }

    let before = stored_images(&daemon).await;
    host_shell(dir, "cp -r layout bad; cd bad/blobs/sha256; gzip <../../../next.tar >$(ls -S | head -n1)").await;
    daemon.words("images import bad bad --tag v1").await.fails_with("has the digest");
    assert_eq!(stored_images(&daemon).await, before);
}

#[tokio::test]
async fn an_image_is_unusable_until_approved_and_a_session_keeps_its_digest() {
    let mut daemon = Daemon::start(&format!("profiles.default.image = 'small'\n{ENABLED}")).await;
    let make =
        format!("{SMALL_ROOT}; tar -C root -czf one.tgz .; echo two >root/etc/version; tar -C root -cf two.tar .");
    host_shell(daemon.dir.path(), &make).await;
    let one = import(&daemon, "small one.tgz").await;
    assert_eq!(reason(daemon.api.open(opening("", "", "", "old")).await), "IMAGE_NOT_APPROVED");
    daemon.words("images approve small").await.fails_with("no image has the digest");
    daemon.words(&format!("images approve {}", &one[7..19])).await.ok();
    assert!(daemon.words("images show small").await.stdout.contains("dash  0.5"));
    daemon.open("old").await.sh("true").await;

    let two = import(&daemon, "small two.tar").await;
    daemon.words(&format!("images approve {two}")).await.ok();
    daemon.words(&format!("images retire {one}")).await.ok();
    daemon.restart_if_root(nix::sys::signal::SIGTERM).await;
    let old = daemon.open("old").await;
    let new = daemon.open("new").await;
    assert_eq!([old.sh("cat /etc/version").await, new.sh("cat /etc/version").await], ["one\n", "two\n"]);

    daemon.words(&format!("images retire {two}")).await.ok();
    assert_eq!(reason(daemon.api.open(opening("", "", "", "late")).await), "IMAGE_NOT_APPROVED");
    assert!(old.delete(false).await && new.delete(false).await);
    until("their space is free", async || stored_images(&daemon).await.is_empty()).await;
}

#[tokio::test]
async fn a_layer_writes_nothing_outside_its_folder_and_is_bounded() {
    use EntryType::*;
    let daemon = Daemon::start("[storage]\nimage_size = 100\nimage_files = 20").await;
    fs::create_dir(daemon.path("out")).unwrap();
    fs::write(daemon.path("out/canary"), "alive").unwrap();
    let (out, canary, large) =
        (daemon.path("out").display().to_string(), daemon.path("out/canary").display().to_string(), "x".repeat(101));
    let many = vec![(Regular, "a", ""); 20];
    let cases: [(&[_], _); 9] = [
        (&[(Regular, "../../../out/canary", "x")], Some("holds `..`")),
        (&[(Symlink, "l", &*out), (Regular, "l/canary", "x")], Some("unpack")),
        (&[(Symlink, "l", "../../../out"), (Regular, "l/.wh.canary", "")], Some("unpack")),
        (&[(Link, "l", &canary)], Some("unpack")),
        (&[(Regular, "large", &large)], Some("image_size")),
        (&many, Some("image_files")),
        (&[(Symlink, "l", &canary), (Regular, "l", "x")], None),
        (&[(Symlink, "etc", &out), (Symlink, "dev", &out), (Regular, &canary, "x")], None),
        (&[(Char, "null", ""), (Block, "disk", ""), (Regular, "setuid", "x")], None),
    ];
    for (entries, refusal) in cases {
        write_tar(&daemon.path("root.tar"), entries);
        let printed = daemon.words("images import evil root.tar").await;
        refusal.map_or_else(
            || assert_eq!(printed.code, 0, "{entries:?}: {printed:?}"),
            |text| assert!(printed.stderr.contains(text), "{entries:?}: {printed:?}"),
        );
        assert_eq!(host_shell(daemon.dir.path(), "ls -A out; cat out/canary").await, "canary\nalive", "{entries:?}");
    }
    assert_eq!(host_shell(daemon.dir.path(), r"find state/images -type b -o -type c -o -type f -perm /6000").await, "");
    daemon.words("images import evil config.toml").await.fails_with("not a tar archive");
    daemon.words("images import evil missing.tar").await.fails_with("No such file");
}

#[tokio::test]
async fn a_build_that_is_killed_leaves_no_tarball() {
    let daemon = Daemon::start("").await;
    let temporary = tempfile::tempdir().unwrap();
    fs::write(daemon.path("mmdebstrap"), "#!/bin/sh\necho half; echo packing >&2; kill -KILL $PPID").unwrap();
    fs::set_permissions(daemon.path("mmdebstrap"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut build = daemon.command(&["images", "build", "minimal"]);
    build.env("PATH", daemon.path("")).env("TMPDIR", temporary.path());
    run_program(build, "").await.fails_with("packing");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[tokio::test]
async fn an_interrupted_import_leaves_nothing() {
    let mut daemon = Daemon::start("").await;
    write_tar(&daemon.path("root.tar"), &[(EntryType::Regular, "arrived", "x")]);
    for is_crash in [false, true] {
        let (sender, messages) = tokio::sync::mpsc::channel(1);
        let data = fs::read(daemon.path("root.tar")).unwrap().into();
        sender.send(ImportImageRequest { name: "half".into(), data, ..Default::default() }).await.unwrap();
        let mut admin = daemon.api.admin();
        let import =
            tokio::spawn(
                async move { admin.import_image(tokio_stream::wrappers::ReceiverStream::new(messages)).await },
            );
        until("it is being unpacked", async || !stored_images(&daemon).await.is_empty()).await;
        if is_crash {
            daemon.stop(nix::sys::signal::SIGKILL).await;
            daemon.restart().await;
        }
        drop(sender);
        assert!(import.await.unwrap().is_err());
        until("it is gone", async || stored_images(&daemon).await.is_empty()).await;
    }
    assert_eq!(daemon.words("--json images list").await.json().as_array().unwrap().len(), 1);
}
