//! The command line, and the documented flows.

use std::{fs, path::Path};

use serde_json::json;

use crate::harness::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The README's first command, in a copy of the examples.
async fn main_job(dir: &Path, answers: &str) -> Printed {
    let readme = fs::read_to_string(format!("{ROOT}/README.md")).unwrap().replace("\\\n", "");
    let arguments = readme.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    host_shell(dir, &format!("mkdir -p tmp; cp -r {ROOT}/examples .")).await;
    let mut command = daemon_command();
    command.args(arguments.split_whitespace()).current_dir(dir).env("TMPDIR", dir.join("tmp"));
    run_program(command, answers).await
}

#[tokio::test]
async fn the_readmes_first_command_does_the_main_job_and_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    for (answers, code) in [("n not today\n", 126), ("", 125)] {
        assert_eq!(main_job(dir.path(), answers).await.code, code);
        assert!(!dir.path().join("report.md").exists());
    }
    let printed = main_job(dir.path(), "v report.py\ny\n").await.ok();
    let script = fs::read(format!("{ROOT}/examples/report.py")).unwrap();
    assert!(printed.stderr.contains(&sha256(&script)) && printed.stderr.contains("│ import csv"), "{printed:?}");
    assert!(fs::read_to_string(dir.path().join("report.md")).unwrap().starts_with('#'));
    assert_eq!(fs::read_dir(dir.path().join("tmp")).unwrap().count(), 0);
}

#[tokio::test]
async fn the_health_service_reports_the_api_as_serving() {
    let daemon = Daemon::start("").await;
    let health = tonic_health::pb::HealthCheckRequest { service: "sandboxd.v1.Sandbox".into() };
    let answer = tonic_health::pb::health_client::HealthClient::new(daemon.api.channel()).check(health).await.unwrap();
    assert_eq!(answer.into_inner().status(), tonic_health::pb::health_check_response::ServingStatus::Serving);
}

#[tokio::test]
async fn run_exits_and_prints_as_documented() {
    let daemon = Daemon::start(ENABLED).await;
    for (arguments, code) in [
        (&["--", "exit 7"][..], 7),
        (&["--", "kill -TERM $$"], 143),
        (&["--timeout", "100ms", "--", "sleep 600"], 124),
        (&["--", "no-such", "program"], 127),
        (&["--user", "other", "--", "true"], 125),
        (&["--fetch", "missing", "--", "true"], 125),
    ] {
        assert_eq!(daemon.cli(&[&["run", "-c", "c"], arguments].concat()).await.code, code, "{arguments:?}");
    }
    let printed = daemon
        .cli(&["run", "-c", "c", "--json", "-e", "A=b", "--", "echo $A; getent hosts x.test; echo e >&2"])
        .await
        .json();
    let fields =
        ["outcome", "exit_code", "signal", "stdout", "stderr", "truncated", "left_running"].map(|name| &printed[name]);
    assert_eq!(json!(fields), json!(["exited", 0, null, "b\n", "e\n", false, []]));
    assert_eq!([&printed["denials"][0]["host"], &printed["denials"][0]["reason"]], ["x.test", "not_allowed"]);
    let output = daemon.cli(&["calls", "output", printed["id"].as_str().unwrap()]).await;
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("b\n", "e\n"));

    let refused = daemon.cli(&["run", "-c", "c", "--user", "other", "--json", "--", "true"]).await.json();
    assert_eq!(
        json!([refused["error"]["reason"], refused["error"]["recoverable"]]),
        json!(["SESSION_MISMATCH", false])
    );
}

#[tokio::test]
async fn an_approver_sees_hidden_characters_and_decides_from_the_terminal() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c\x1b[2J").await;
    workspace.put("a\u{202e}b\nShell", "").await.unwrap();
    let first = workspace.ask("echo safe\r\x1b[2K\nDigest      fake").await;
    let second = workspace.ask("echo second").await;
    for arguments in [&["calls", "show", &first.call.id][..], &["calls", "list", "--pending"], &["sessions", "list"]] {
        let shown = daemon.cli(arguments).await.ok().stdout;
        assert!(shown.contains(r"\u{1b}") && !shown.contains(['\x1b', '\r', '\u{202e}']), "{shown}");
        assert!(!shown.contains("\nDigest      fake"), "{shown}");
    }
    assert_eq!(daemon.cli(&["calls", "approve", &first.call.id]).await.code, 1, "nobody answered");
    assert_eq!(daemon.cli(&["calls", "approve", &first.call.id, "--digest", &"0".repeat(64)]).await.code, 1);

    let third = workspace.ask("echo third").await;
    run_program(daemon.command(&["review"]), "n too odd\ny\n").await.ok();
    assert_eq!(first.end().await.call.decision.unwrap().reason, "too odd");
    assert_eq!(second.end().await.stdout, "second\n");
    daemon.cli(&["calls", "approve", &third.call.id, "--yes"]).await.ok();
    assert_eq!(third.end().await.stdout, "third\n");
}

#[tokio::test]
async fn folders_go_both_ways_and_no_link_leads_out_of_one() {
    let daemon = Daemon::start(ENABLED).await;
    host_shell(daemon.dir.path(), "mkdir -p src/a/empty; echo x >src/a/f; chmod 755 src/a/f; ln -s a/f src/link").await;
    daemon.cli(&["files", "put", "-c", "c", "src", "in/"]).await.ok();
    daemon
        .cli(&["run", "-c", "c", "--fetch", "in/src:back", "--", "ln -s /etc in/src/abs; ln -s ../.. in/src/up"])
        .await
        .ok();
    host_shell(daemon.dir.path(), "diff -r --no-dereference src back; test -x back/a/f").await;
    assert_eq!(daemon.cli(&["files", "get", "-c", "c", "in/src/link", "-"]).await.stdout, "x\n");
    assert_eq!(daemon.cli(&["files", "ls", "-c", "c", "--json"]).await.json()[0]["kind"], "directory");
}

#[tokio::test]
async fn a_live_list_means_the_same_however_it_was_saved() {
    let daemon = Daemon::start("").await;
    for conversation in ["one", "two words", "gone"] {
        daemon.open(conversation).await;
    }
    let reconcile = async |list: &[u8], flags: &[&str]| {
        fs::write(daemon.path("live"), list).unwrap();
        daemon.cli(&[&["sessions", "reconcile", "--live", "live", "--json"], flags].concat()).await.json()
    };
    for list in ["one\ntwo words\n", "one\r\ntwo words\r\n", "\u{feff}one\ntwo words", "\n\none \n \ntwo words\n\n"] {
        assert_eq!(reconcile(list.as_bytes(), &["--dry-run"]).await["retired"], json!(["gone"]), "{list:?}");
    }
    for (list, cause) in
        [(&b"\xff\xfeo\0n\0e\0"[..], "UTF-8"), (b"o\0n\0e\0", "UTF-16"), (b"\xef\xbb\xbf\r\n", "--allow-empty")]
    {
        assert!(reconcile(list, &[]).await["error"]["message"].as_str().unwrap().contains(cause));
    }
    assert_eq!(reconcile("\u{feff}one\r\n\r\ntwo words\r\n".as_bytes(), &[]).await["retired"], json!(["gone"]));
    assert_eq!(
        daemon.cli(&["sessions", "list", "--state", "retired", "--json"]).await.json()[0]["conversation"],
        "gone"
    );
}

#[tokio::test]
async fn sessions_are_reset_and_deleted() {
    let daemon = Daemon::start("").await;
    daemon.open("c").await;
    assert_eq!(daemon.cli(&["sessions", "reset", "c", "--yes", "--json"]).await.json()["generation"], 2);
    assert!(daemon.cli(&["sessions", "show", "c"]).await.ok().stdout.contains("(requested)"));
    assert_eq!(daemon.cli(&["sessions", "delete", "c", "--json"]).await.json()["existed"], true);
}

#[tokio::test]
async fn a_mistyped_configuration_key_names_its_line() {
    let daemon = Daemon::start("").await;
    daemon.cli(&["config", "init", "new.toml"]).await.ok();
    daemon.cli(&["config", "check", "new.toml"]).await.ok();
    assert_eq!(daemon.cli(&["config", "init", "new.toml"]).await.code, 1, "it overwrites nothing");

    fs::write(daemon.path("bad.toml"), "\u{feff}[profiles.default.limits]\r\n\r\nmemroy = '1GiB'\r\n").unwrap();
    for arguments in
        [&["config", "check", "bad.toml"][..], &["serve", "--config", "bad.toml", "--state-dir", "s", "--socket", "x"]]
    {
        let printed = daemon.cli(arguments).await;
        assert!(
            printed.code == 1 && printed.stderr.contains("line 3") && printed.stderr.contains("memroy"),
            "{printed:?}"
        );
    }
}
