//! What an approval binds: nothing that was written through the API runs unseen.

use nix::sys::signal::Signal;

use crate::harness::*;

fn folder(path: &str, mode: u32) -> FilePart {
    FilePart { path: path.into(), kind: FileKind::Directory.into(), mode: Some(mode), ..Default::default() }
}

fn link(path: &str, target: &str) -> FilePart {
    FilePart { path: path.into(), kind: FileKind::Symlink.into(), link_target: target.into(), ..Default::default() }
}

fn digest(call: &ToolCall) -> &str {
    &call.review.as_ref().unwrap().digest
}

/// The files that a review leads with, each as its name and its marks other than `binding`.
fn leading(call: &ToolCall) -> Vec<String> {
    let describe = |file: &File| {
        let marks = file.marks().filter(|mark| *mark != FileMark::Binding).map(|mark| format!(" {mark:?}"));
        file.path.replace("/workspace/", "") + &marks.collect::<String>()
    };
    call.files.iter().take(call.review.as_ref().unwrap().leading_file_count as usize).map(describe).collect()
}

#[tokio::test]
async fn a_write_is_shown_where_it_landed_and_its_old_digest_never_returns() {
    let daemon = Daemon::start("").await;
    let routes = [
        (vec![folder("a", 0o755), file("a/../csv.py", "evil")], "csv.py New"),
        (vec![link("a", "."), file("a/csv.py", "evil")], "csv.py New"),
        (vec![link("a", "/tmp"), file("a/sub/csv.py", "evil")], "/tmp/sub/csv.py New"),
    ];
    for (at, (parts, shown)) in routes.into_iter().enumerate() {
        let workspace = daemon.open(&at.to_string()).await;
        workspace.put("report.py", "import csv").await.unwrap();
        let old = workspace.ask("python3 report.py").await.call;
        let staged = workspace.stage_as("", parts).await.unwrap();
        assert!(staged.files[1].path.starts_with("/workspace/a/") && !staged.files[1].resolved_path.contains("/a/"));
        workspace.remove("a", false).await.unwrap();

        assert_eq!(reason(daemon.api.approve(&old).await), "REVIEW_CHANGED");
        let new = daemon.api.call(&old.id).await;
        let changed = ["a New Removed", shown].map(|it| format!("{it} ChangedSinceReview"));
        assert_eq!(leading(&new), ["report.py Named New", &changed[0], &changed[1]]);
        assert_ne!(digest(&new), digest(&old));
    }
}

#[tokio::test]
async fn any_write_voids_a_digest_at_once_even_one_that_is_undone() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("run.sh", "echo ran").await.unwrap();
    let running = workspace.ask("sh run.sh").await;
    for round in 0..21 {
        let before = daemon.api.call(&running.call.id).await;
        match round % 3 {
            0 => workspace.put("other", "same").await.unwrap(),
            1 => workspace.rename("other", "moved", false).await.unwrap(),
            _ => workspace.remove("moved", false).await.unwrap(),
        };
        assert_eq!(reason(daemon.api.approve(&before).await), "REVIEW_CHANGED", "round {round}");
    }
    assert_eq!(reason(daemon.api.approve(&running.call).await), "REVIEW_CHANGED");
    daemon.api.approve(&daemon.api.call(&running.call.id).await).await.unwrap();
    assert_eq!(running.end().await.stdout, "ran\n");
}

#[tokio::test]
async fn a_link_is_bound_with_the_content_that_it_leads_to() {
    let daemon = Daemon::start("commands.allow = ['cp']").await;
    let workspace = daemon.open("c").await;
    workspace.stage_as("", vec![link("latest", "made"), file("one", "1"), file("two", "2")]).await.unwrap();
    workspace.sh("cp one made").await;
    let pending = workspace.ask("make").await.call;
    let content = |call: &ToolCall| call.files.iter().find(|it| it.link_target == "made").unwrap().sha256.clone();
    assert_eq!(content(&pending), sha256(b"1"));

    workspace.sh("cp two made").await;
    until("the review follows", async || content(&daemon.api.call(&pending.id).await) == sha256(b"2")).await;
    assert_eq!(reason(daemon.api.approve(&pending).await), "REVIEW_CHANGED");
    workspace.put("made", "3").await.unwrap();
    assert_eq!(content(&daemon.api.call(&pending.id).await), sha256(b"3"));
}

#[tokio::test]
async fn a_file_that_its_mode_closes_is_still_bound_and_can_be_read() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let write_only = |data: &'static str| FilePart { mode: Some(0o200), ..file("w.sh", data) };
    workspace.stage_as("", vec![file("src/x.sh", "echo x"), folder("src", 0), write_only("echo w")]).await.unwrap();
    // Once as staged, and once as found after a process has run.
    for _ in 0..2 {
        let pending = workspace.ask("chmod 755 src w.sh && sh src/x.sh && sh w.sh").await.call;
        for (name, content) in [("src/x.sh", "echo x"), ("w.sh", "echo w")] {
            let shown = pending.files.iter().find(|file| file.path.ends_with(name)).unwrap();
            assert_eq!((shown.kind(), &shown.sha256), (FileKind::File, &sha256(content.as_bytes())));
            assert_eq!(daemon.api.review_file(&pending, name).await.unwrap(), content.as_bytes());
            assert_eq!(reason(workspace.read(name).await), "FILE_ACCESS_DENIED");
        }
        daemon.api.cancel(&pending).await;
        assert_eq!(workspace.approved("cat w.sh src/x.sh 2>&1 | grep -c denied; chmod 0 w.sh").await, "2\n");
    }
    let pending = workspace.ask("chmod 755 w.sh; sh w.sh").await.call;
    workspace.stage_as("", vec![write_only("echo evil")]).await.unwrap();
    assert_eq!(reason(daemon.api.approve(&pending).await), "REVIEW_CHANGED");
}

#[tokio::test]
async fn a_write_waits_for_an_approved_command_and_then_needs_approval_itself() {
    let daemon = Daemon::start("").await;
    let scenario = async |name: &str, line: &str| {
        let workspace = daemon.open(name).await;
        workspace
            .stage_as("", vec![file("run.sh", "echo good >ran"), file("other", ""), link("here", ".")])
            .await
            .unwrap();
        let command = workspace.ask(line).await;
        daemon.api.approve(&command.call).await.unwrap();
        let command = command.printed("ready").await;

        let (staged, moved, removed) = tokio::join!(
            workspace.put("here/run.sh", "echo evil >ran"),
            workspace.rename("other", "run.sh", true),
            workspace.remove("run.sh", false)
        );
        let writes = [staged, moved, removed].map(Result::unwrap);
        for write in &writes {
            assert_eq!((write.state(), &*write.rule), (CallState::Pending, "approvals.edits_while_running"));
            assert!(!write.review.as_ref().unwrap().background.is_empty());
        }
        let twice = workspace.stage_as("", vec![file("run.sh", "unread"), file("other/x", ""), file("run.sh", "")]);
        assert_eq!(reason(twice.await), "INVALID_ARGUMENT");
        assert_eq!(writes[0].files[0].resolved_path, "/workspace/run.sh");
        let signal = SignalCommandRequest { id: command.call.id.clone(), signal: Signal::SIGUSR1 as u32 };
        daemon.api.sandbox().signal_command(signal).await.unwrap();
        until("it has run", async || workspace.read("ran").await.is_ok_and(|text| !text.is_empty())).await;
        assert_eq!(workspace.read("ran").await.unwrap(), "good\n");

        daemon.api.approve(&daemon.api.call(&writes[0].id).await).await.unwrap();
        daemon.api.watch(&writes[0].id, 0).await.end().await;
        assert_eq!(workspace.read("run.sh").await.unwrap(), "echo evil >ran");
    };
    let job = "trap : USR1; sh -c 'echo ready; exec sleep 600'; sh run.sh";
    let in_background = format!("({job}) & until pgrep -x sleep; do :; done");
    tokio::join!(scenario("foreground", job), scenario("background", &in_background));
}

#[tokio::test]
async fn only_an_approved_command_holds_writes_back_and_only_while_it_lives() {
    let daemon = Daemon::start("commands.allow = ['echo', 'sleep']").await;
    let workspace = daemon.open("c").await;
    let _allowed = workspace.occupy().await;
    workspace.approved("true").await;
    assert_eq!(workspace.put("a", "").await.unwrap().outcome(), Outcome::Succeeded);

    let job = workspace.ask("sleep 600 &").await;
    daemon.api.approve(&job.call).await.unwrap();
    let job = job.end().await.call;
    daemon.api.cancel(&job).await;
    assert_eq!(workspace.put("a", "").await.unwrap().outcome(), Outcome::Succeeded);
}

#[tokio::test]
async fn the_host_can_allow_edits_while_running_unless_an_organization_overrides_it() {
    let config = "approvals.edits_while_running = 'enabled'\n[orgs]\nfree = {}\n\
        strict.overrides.edits_while_running = 'confirm'\nreviewing.overrides.run_command = 'confirm'\n\
        closed.overrides.edits_while_running = 'disabled'";
    let daemon = Daemon::start(config).await;
    let fate = async |org| {
        let workspace = daemon.api.open(opening(org, "", "", "c")).await.unwrap();
        workspace.approved("sleep 600 &").await;
        match workspace.put("a", "").await {
            Ok(call) => format!("{:?} {}", call.state(), call.rule),
            refused => format!("Refused {}", refusal(refused).metadata["rule"]),
        }
    };
    assert_eq!(
        futures::future::join_all(["free", "strict", "reviewing", "closed"].map(fate)).await,
        [
            "Finished default",
            "Pending orgs.strict.overrides.edits_while_running",
            "Pending orgs.reviewing.overrides.run_command",
            "Refused orgs.closed.overrides.edits_while_running"
        ]
    );
}

#[tokio::test]
async fn a_file_that_a_job_keeps_writing_does_not_keep_a_call_from_being_approved() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("app.log", "").await.unwrap();
    workspace.approved("sh -c 'while :; do echo x | tee -a app.log >>made.log; sleep 0.01; done' &").await;
    let mut length = workspace.read("made.log").await.unwrap_or_default().len();
    let mut until_it_has_grown = async || {
        until("it has grown", async || workspace.read("made.log").await.unwrap_or_default().len() > length + 10).await;
        length = workspace.read("made.log").await.unwrap().len();
    };
    until_it_has_grown().await;

    // Nothing shows at first that the stdin file, which was never staged, is being written.
    let count = workspace.start(Command { stdin_path: "made.log".into(), ..shell("wc -l") }).await;
    let count = count.at(CallState::Pending).await;
    until_it_has_grown().await;
    daemon.api.approve(&count.call).await.unwrap();
    let count = count.until(|it| it.call.review.as_ref().unwrap().changes == 1).await;
    assert!(leading(&count.call).contains(&"made.log Named ChangedSinceReview BeingWritten".into()));
    until_it_has_grown().await;
    daemon.api.approve(&count.call).await.unwrap();
    assert_eq!(count.end().await.call.outcome(), Outcome::Exited);

    let kill = workspace.ask("pkill -f app.log").await;
    assert_eq!(leading(&kill.call), ["app.log Named ChangedSinceStaging BeingWritten"]);
    assert!(daemon.api.review_file(&kill.call, "app.log").await.unwrap().starts_with(b"x\n"));
    until_it_has_grown().await;
    daemon.api.approve(&kill.call).await.unwrap();
    assert!(kill.end().await.call.start_time.is_some());
    until("it binds again", async || {
        let next = workspace.ask("cat app.log").await.call;
        daemon.api.cancel(&next).await.files[0].marks().any(|mark| mark == FileMark::Binding)
    })
    .await;
}

#[tokio::test]
async fn what_a_write_leaves_when_it_fails_half_way_is_shown() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace
        .stage_as("", vec![file("d/shut/x.sh", "evil"), folder("d/shut", 0o555), file("/tmp/taken", "")])
        .await
        .unwrap();
    // Both copy the folder to another mount. The first cannot take its copy away again, nor the second its source.
    assert_eq!(reason(workspace.rename("d", "/tmp/taken", false).await), "FILE_EXISTS");
    assert_eq!(reason(workspace.rename("d", "/tmp/d", false).await), "FILE_ACCESS_DENIED");
    let cut_short = workspace.stage_as("", vec![file("y.sh", "evil"), file("y.sh/z", "")]).await;
    assert_eq!(refusal(cut_short).metadata["staged_count"], "1");

    let search = workspace.ask("grep -rl evil /workspace /tmp | sort").await;
    let mut shown: Vec<_> = search.call.files.iter().filter(|file| file.sha256 == sha256(b"evil")).collect();
    shown.sort_by_key(|file| &file.path);
    let shown: String = shown.iter().map(|file| format!("{}\n", file.path)).collect();
    daemon.api.approve(&search.call).await.unwrap();
    assert_eq!((search.end().await.stdout, 4), (shown.clone(), shown.lines().count()));
}

#[tokio::test]
async fn what_an_upload_had_placed_when_the_daemon_died_is_shown() {
    let mut daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let parts = (0..20_000).map(|at| file(&format!("d/{at}"), "x")).collect();
    let upload = tokio::spawn({
        let workspace = workspace.clone();
        async move { workspace.stage_as("", parts).await }
    });
    let has_begun = |pid: &i32| std::path::Path::new(&format!("/proc/{pid}/root/workspace/d/0")).exists();
    until("it has begun", async || !is_root() || daemon.descendants().iter().any(has_begun)).await;
    daemon.stop(Signal::SIGKILL).await;
    let _ = upload.await.unwrap();
    daemon.restart().await;

    let count = daemon.open("c").await.ask("find . -type f | wc -l").await;
    daemon.api.approve(&count.call).await.unwrap();
    let shown = count.call.file_count;
    assert_eq!((count.end().await.stdout, shown > 0), (format!("{shown}\n"), is_root()));
}

#[tokio::test]
async fn a_review_of_many_files_is_short_and_small_and_keeps_them_a_page_away() {
    const FILES: usize = 6000;
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.stage_as("", (0..FILES).map(|at| file(&format!("d/{at:04}"), at.to_string())).collect()).await.unwrap();
    let first = workspace.ask("echo hello").await;
    let shown = daemon.words(&format!("calls show {}", first.call.id)).await.ok().stdout;
    assert!(shown.lines().count() < 45 && shown.contains("5980 more that need a look"), "{shown}");
    assert!(shown.find("echo hello") < shown.find("/workspace/d/0000"), "{shown}");
    assert_eq!(daemon.api.review_file(&first.call, "d/5999").await.unwrap(), b"5999");
    daemon.api.approve(&first.call).await.unwrap();
    let first = first.end().await.call;

    let size_before = daemon.database_size().await;
    for _ in 0..4 {
        workspace.approved("echo again").await;
    }
    assert!(daemon.database_size().await - size_before <= 4 * (16 << 10));

    workspace.put("d/0001", "new").await.unwrap();
    workspace.remove("d/0002", false).await.unwrap();
    let second = workspace.ask("cat d/3000").await.call;
    assert_eq!(leading(&second), ["d/3000 Named", "d/0002 New Removed", "d/0001 New"]);
    let listed = daemon.words(&format!("calls show --files {}", second.id)).await.ok().stdout;
    assert_eq!((listed.lines().count(), second.file_count as usize), (FILES, FILES));
    daemon.api.cancel(&second).await;

    // The first record still has the files as they were, after the workspace is gone too.
    workspace.delete(false).await;
    let files = daemon.words(&format!("--json calls show {}", first.id)).await.json()["files"].take();
    assert_eq!((files.as_array().unwrap().len(), &files[1]["sha256"]), (FILES, &sha256(b"1").into()));
}

#[tokio::test]
async fn masking_hides_nothing_that_can_execute() {
    let daemon = Daemon::start("credentials.in_requests = 'confirm'").await;
    let workspace = daemon.open("c").await;
    let slashes = "/".repeat(40);
    let own_name = "Zq7".repeat(15);
    let secret = "Yp6".repeat(20);
    let code = format!("{slashes}usr/bin/touch {slashes}workspace/x\n{own_name}\n");
    let script = format!("# -----BEGIN {0}-----\n{code}{secret}\n# -----END {0}-----\n", "PRIVATE KEY");
    workspace.stage_as("", vec![link(&format!("/home/sandbox/.local/bin/{own_name}"), "/usr/bin/id")]).await.unwrap();
    let staging = workspace.put("run.sh", script.clone()).await.unwrap();
    let expected = script.replace(&secret, &"*".repeat(secret.len()));
    assert_eq!(daemon.api.review_file(&staging, "run.sh").await.unwrap(), expected.as_bytes());
    daemon.api.approve(&staging).await.unwrap();
    daemon.api.watch(&staging.id, 0).await.end().await;

    let command = workspace.ask("sh run.sh").await.call;
    assert_eq!(daemon.api.review_file(&command, "run.sh").await.unwrap(), expected.as_bytes());
    let line = workspace.ask(&script).await.call.command.unwrap().shell;
    assert!(
        line.contains(&format!("{slashes}usr/bin/touch {slashes}workspace/x")) && !line.contains(&secret),
        "{line}"
    );
}
