//! The audit log.

use crate::harness::*;

async fn tamper(daemon: &Daemon, script: &str) {
    let mut python = std::process::Command::new("python3");
    python.args(["-c", "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=60).executescript(sys.argv[2])"]);
    python.arg(daemon.path("state/database/sandboxd.sqlite")).arg(script);
    run_program(python, "").await.ok();
}

#[tokio::test]
async fn the_log_says_who_changed_what_and_verify_finds_every_kind_of_tampering() {
    let daemon = Daemon::start("").await;
    let approver = daemon.api.with(&daemon.token("kim --role approver").await);
    let workspace = daemon.open("c").await;
    approver.reject(&workspace.ask("true").await.call, "not today").await.unwrap();
    daemon.reconfigure("orgs.default.agents.default.profile = 'default'\nfunctions.read_file = 'confirm'").await.ok();
    workspace.delete(false).await;
    daemon.words("images retire host").await.ok();

    let exported = daemon.words("audit export").await.ok().stdout;
    let entries: Vec<serde_json::Value> = exported.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let actions: Vec<_> = entries.iter().map(|entry| entry["action"].as_str().unwrap()).collect();
    let want = "token.created session.opened call.rejected config.changed assignment.changed conversation.deleted image.retired";
    assert_eq!(actions.join(" "), want);
    assert_eq!((&entries[2]["principal"], &entries[2]["details"]["reason"]), (&"kim".into(), &"not today".into()));
    assert_eq!(
        (&entries[3]["subject"], &entries[3]["details"]["to"]),
        (&"functions.read_file".into(), &"\"confirm\"".into())
    );

    let head = daemon.words("--json audit verify").await.json()["head"].clone();
    tamper(&daemon, "CREATE TABLE intact AS SELECT * FROM audit").await;
    for (script, complaint) in [
        ("UPDATE audit SET principal = 'lee' WHERE sequence = 3", "entry 3 has been edited"),
        ("UPDATE audit SET details = '{}' WHERE sequence = 3", "entry 3 has been edited"),
        ("DELETE FROM audit WHERE sequence = 3", "before 4 has been removed"),
        ("DELETE FROM audit WHERE sequence = 1", "oldest entries have been removed"),
        (
            "UPDATE audit SET sequence = -sequence WHERE sequence IN (2, 3); UPDATE audit SET sequence = 5 + sequence WHERE sequence < 0",
            "moved",
        ),
        ("DELETE FROM audit WHERE sequence > 5", "cut off"),
    ] {
        tamper(&daemon, script).await;
        daemon.words(&format!("audit verify --head {head}")).await.fails_with(complaint);
        tamper(&daemon, "DELETE FROM audit; INSERT INTO audit SELECT * FROM intact").await;
        daemon.words(&format!("audit verify --head {head}")).await.ok();
    }
}

#[tokio::test]
async fn a_change_whose_entry_cannot_be_written_does_not_happen() {
    let daemon = Daemon::start("").await;
    let call = daemon.open("c").await.ask("true").await.call;
    tamper(&daemon, "CREATE TRIGGER jam BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'jammed'); END").await;
    assert_eq!(reason(daemon.api.approve(&call).await), "PROVIDER_ERROR");
    for change in ["tokens create r --role runtime", "images retire host", "sessions delete c", "files ls -c new"] {
        daemon.words(change).await.fails_with("jammed");
    }
    daemon.reconfigure(ENABLED).await.fails_with("jammed");

    assert_eq!(daemon.words("--json tokens list").await.json(), serde_json::json!([]));
    assert_eq!(daemon.words("--json images show host").await.json()["state"], "approved");
    assert_eq!(daemon.words("--json sessions list").await.json().as_array().unwrap().len(), 1);
    assert_eq!(daemon.words("--json policy explain --function run_command").await.json()[0]["mode"], "confirm");
    assert_eq!(daemon.api.call(&call.id).await.state(), CallState::Pending);
}
