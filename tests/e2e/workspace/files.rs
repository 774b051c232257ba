//! Staging, reading and listing.

use std::fs;

use crate::harness::*;

#[tokio::test]
async fn a_tree_is_staged_with_its_modes_links_and_digests() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let parts = vec![
        FilePart { kind: FileKind::Directory.into(), mode: Some(0o555), ..file("fixed", "") },
        FilePart { mode: Some(0o755), ..file("fixed/run", "#!/bin/sh\n") },
        FilePart { sha256: sha256(b"#!/bin/sh\necho ran"), ..file("", "echo ran") },
        FilePart { kind: FileKind::Symlink.into(), link_target: "fixed/run".into(), ..file("link", "") },
        file("a/b/it's é", ""),
    ];
    let call = workspace.stage_as("", parts).await.unwrap();
    assert_eq!((call.file_count, call.files[1].size, &call.files[1].sha256), (4, 18, &sha256(b"#!/bin/sh\necho ran")));
    let seen = workspace.sh("./link; stat -c '%a %U' fixed fixed/run a a/b/*").await;
    assert_eq!(seen, "ran\n555 sandbox\n755 sandbox\n755 sandbox\n644 sandbox\n");

    let damaged = FilePart { sha256: sha256(b"other"), ..file("x", "data") };
    assert_eq!(reason(workspace.stage_as("", vec![damaged]).await), "INVALID_ARGUMENT");
    assert_eq!(reason(workspace.read(&"x/".repeat(1998)).await), "INVALID_ARGUMENT", "too long with /workspace/");
    let range = ReadFileRequest { path: "link".into(), offset: 10, length: Some(4), ..Default::default() };
    assert_eq!(workspace.read_as(range).await.unwrap().1, b"echo");
}

#[tokio::test]
async fn the_repeat_of_a_refused_upload_gets_that_refusal_when_its_cause_has_passed() {
    let daemon = Daemon::start("functions.stage_files = 'disabled'").await;
    let workspace = daemon.open("c").await;
    let first = refusal(workspace.stage_as("id", vec![file("f", "data")]).await);
    daemon.reconfigure("").await.ok();
    let repeat = refusal(workspace.stage_as("id", vec![file("f", "data")]).await);
    assert_eq!((&*repeat.reason, &repeat.metadata["call_id"]), ("FUNCTION_DISABLED", &first.metadata["call_id"]));
    workspace.stage_as("new", vec![file("f", "data")]).await.unwrap();
}

#[tokio::test]
async fn two_hundred_mebibytes_go_in_and_out_unchanged() {
    let daemon = Daemon::start(ENABLED).await;
    let digest = host_shell(daemon.dir.path(), "head -c 200M /dev/urandom >big; sha256sum <big | head -c 64").await;
    let before = daemon.peak_memory();
    assert_eq!(daemon.cli(&["files", "put", "-c", "c", "big", "--json"]).await.json()[0]["sha256"], digest);
    assert_eq!(daemon.cli(&["files", "get", "-c", "c", "big", "back", "--json"]).await.json()[0]["sha256"], digest);
    host_shell(daemon.dir.path(), "cmp big back").await;
    assert!(daemon.peak_memory() - before < 32 << 20, "from {before} to {}", daemon.peak_memory());
}

#[tokio::test]
async fn an_upload_that_does_not_complete_leaves_the_old_file_and_nothing_else() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.put("f", "old").await.unwrap();
    let spooled = || fs::read_dir(daemon.path("state/spool")).unwrap().count();
    let message = StageFilesRequest {
        session: workspace.session(),
        parts: vec![file("f", "new"), file("g", "new")],
        ..Default::default()
    };

    let ended_early = daemon.api.sandbox().stage_files(futures::stream::iter([message.clone()])).await;
    assert_eq!(reason(ended_early), "INVALID_ARGUMENT");
    let (sender, receiver) = tokio::sync::mpsc::channel(1);
    sender.send(message).await.unwrap();
    let mut sandbox = daemon.api.sandbox();
    tokio::select! {
        answer = sandbox.stage_files(tokio_stream::wrappers::ReceiverStream::new(receiver)) => panic!("{answer:?}"),
        () = until("it is being received", async || spooled() == 1) => drop(sender),
    }
    until("the spool is empty", async || spooled() == 0).await;
    assert_eq!((workspace.read("f").await.unwrap(), workspace.names().await), ("old".into(), vec!["f".into()]));
}

#[tokio::test]
async fn a_link_to_a_host_file_yields_nothing_read_or_written() {
    let daemon = Daemon::start(ENABLED).await;
    let dir = daemon.dir.path().display();
    let canary = daemon.path("canary");
    host_shell(daemon.dir.path(), "echo -n canary >canary; chmod 666 canary").await;
    let workspace = daemon.open("c").await;
    let links =
        format!("ln -s {dir}/canary file; ln -s {dir} dir; ln -s /proc/self/root magic; ln -s /proc/self/exe exe");
    workspace.sh(&links).await;

    for path in [
        "file",
        "dir/canary",
        &format!("../../..{dir}/canary"),
        &format!("magic{dir}/canary"),
        "exe",
        "/proc/self/maps",
    ] {
        assert!(
            ["FILE_NOT_FOUND", "FILE_ACCESS_DENIED"].contains(&reason(workspace.read(path).await).as_str()),
            "{path}"
        );
    }
    for path in ["dir/canary", "file", "/proc/self/fd/3/x", &format!("magic{dir}/canary")] {
        let _ = workspace.put(path, "overwritten").await;
    }
    assert_eq!(fs::read_to_string(canary).unwrap(), "canary");
    assert_eq!(workspace.read("file").await.unwrap(), "overwritten", "the link itself is replaced");
}

#[tokio::test]
async fn errors_tell_the_causes_apart() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh("mkdir dir; mkfifo pipe; touch closed fixed; chmod 0 closed; chmod 444 fixed").await;
    for (path, want) in [
        ("missing", "FILE_NOT_FOUND"),
        ("closed", "FILE_ACCESS_DENIED"),
        ("dir", "IS_A_DIRECTORY"),
        ("pipe", "NOT_A_REGULAR_FILE"),
        ("/dev/zero", "NOT_A_REGULAR_FILE"),
        ("fixed/below", "NOT_A_DIRECTORY"),
    ] {
        assert_eq!(reason(workspace.read(path).await), want, "{path}");
    }
    for (path, want) in [
        ("dir", "IS_A_DIRECTORY"),
        ("fixed", "FILE_ACCESS_DENIED"),
        ("/usr/x", "FILE_ACCESS_DENIED"),
        ("fixed/x", "NOT_A_DIRECTORY"),
    ] {
        assert_eq!(reason(workspace.put(path, "x").await), want, "{path}");
    }
    assert_eq!(workspace.names().await, ["closed", "dir", "fixed", "pipe"]);
}

#[tokio::test]
async fn a_listing_comes_in_pages_that_miss_nothing() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.sh(r"mkdir -p a/b a.b c; touch a/b/f a/g a.b/h $'z\xff'; ln -s /usr link").await;
    let all = ["a", "a/b", "a/b/f", "a/g", "a.b", "a.b/h", "c", "link", "z\u{fffd}"];
    for (recursive, page_size) in [(true, 1), (true, 2), (true, 9), (false, 1), (false, 3)] {
        let mut request = ListFilesRequest { recursive, page_size, ..Default::default() };
        let mut found = Vec::new();
        while found.is_empty() || !request.page_token.is_empty() {
            let page = workspace.list(request.clone()).await.unwrap();
            found.extend(page.files);
            request.page_token = page.next_page_token;
        }
        let want: Vec<_> = all
            .iter()
            .filter(|name| recursive || !name.contains('/'))
            .map(|name| format!("/workspace/{name}"))
            .collect();
        assert_eq!(found.iter().map(|file| file.path.clone()).collect::<Vec<_>>(), want);
        assert_eq!(found.iter().position(|file| file.lossy_path), Some(found.len() - 1));
    }
}

#[tokio::test]
async fn a_review_of_more_files_than_a_message_holds_is_paged() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let name = |number| format!("{0}/{0}/{0}/{0}/{number}", "d".repeat(250));
    let staged = workspace.stage_as("", (0..5000).map(|number| file(&name(number), "x")).collect()).await.unwrap();
    assert!(staged.file_count == 5000 && staged.files.len() < 5000);
    let call = workspace.ask(&format!("cat {}", name(4999))).await.call;
    assert!(call.files[0].path.ends_with("/4999"), "the file that the command names comes first");
    assert_eq!(
        daemon.cli(&["calls", "show", &call.id, "--json"]).await.json()["files"].as_array().unwrap().len(),
        5000
    );
}

/// As on a writable root before Linux 6.10.
#[tokio::test]
async fn files_are_staged_whole_or_not_at_all_where_none_can_be_made_without_a_name() {
    use seccompiler::{SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq, SeccompCondition, SeccompRule};
    let flag = libc::O_TMPFILE as u64;
    let has_no_name = SeccompCondition::new(2, Dword, MaskedEq(flag), flag).unwrap();
    refuse_system_call(libc::SYS_openat, vec![SeccompRule::new(vec![has_no_name]).unwrap()], libc::EOPNOTSUPP);
    let daemon = Daemon::start(&format!("profiles.default.limits.disk = '16MiB'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;

    workspace.put("script", "first").await.unwrap();
    workspace.sh("chmod 750 script").await;
    workspace.put("script", "second").await.unwrap();
    workspace.run("cat /dev/zero >/tmp/filler; truncate -s -1M /tmp/filler").await;
    assert_eq!(reason(workspace.put("script", vec![1; 2 << 20]).await), "DISK_LIMIT");
    assert_eq!(workspace.sh("stat -c %a script; ls -A; cat script").await, "750\nscript\nsecond");
}
