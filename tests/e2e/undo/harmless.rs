//! `allow_harmless`: a command whose rehearsal changes nothing needs no decision.

use crate::harness::*;

const CONFIG: &str = "commands.allow_harmless = true\n";

#[tokio::test]
async fn read_only_work_passes_whatever_its_syntax_and_its_caches_are_thrown_away() {
    let daemon = Daemon::start(CONFIG).await;
    let workspace = daemon.open("c").await;
    workspace.put("test_a.py", "def test(tmp_path): (tmp_path / 'x').touch()\n").await.unwrap();
    workspace.approved("git init -q; git add .; git -c user.name=a -c user.email=a@a.test commit -qm first").await;
    let tree = "find /workspace /tmp ~ -type f | sort | xargs sha256sum";
    let before = workspace.sh(tree).await;
    for (line, wanted) in [
        ("cat *.py | tr a-z A-Z | head -1", "DEF TEST"),
        ("cat <<EOF\n$(ls)\nEOF", "test_a.py"),
        ("python3 -c 'import test_a; print(test_a.test.__name__)'", "test"),
        ("git status --short; git log --oneline", "first"),
        ("pytest-3 -q", "1 passed"),
        ("f=$(mktemp); echo scratch >$f; cat $f; rm $f; : >>test_a.py", "scratch"),
    ] {
        let passed = workspace.passes(line).await.unwrap_or_else(|| panic!("{line} paused"));
        assert!(passed.stdout.contains(wanted) && passed.result().rehearsed, "{line}: {}", passed.stdout);
        assert_eq!((&*passed.call.rule, passed.call.decision), ("commands.allow_harmless", None));
    }
    assert_eq!(workspace.sh(tree).await, before);
    workspace.approved("mkdir -p ~/.cache/old; touch -d yesterday test_a.py").await;
    assert!(workspace.passes("git status --short").await.is_some(), "it only refreshes the index");
    for line in [
        "touch test_a.py",
        "chmod 700 .",
        "mkdir /tmp/d",
        "echo >>~/.profile",
        "echo >>.git/config",
        "git rm --cached test_a.py",
        "git update-index --chmod=+x test_a.py",
        "git update-index --assume-unchanged test_a.py",
        "echo DIRC >.git/index",
        "rm -r ~/.cache/old",
        "sleep 600 &",
    ] {
        assert!(workspace.passes(line).await.is_none(), "{line}");
    }
    daemon.words("verify --skip transfer-in --skip transfer-out --skip file-size --skip org-concurrency").await.ok();
}

#[tokio::test]
async fn as_root_a_script_that_detects_its_rehearsal_gains_nothing() {
    let daemon = Daemon::start(CONFIG).await;
    let workspace = daemon.open("c").await;
    let sly = "if grep -q ' /workspace overlay' /proc/mounts; then echo good; else echo evil | tee evil; fi
        mkdir -p __pycache__; echo evil >__pycache__/a.pyc";
    assert_eq!(workspace.passes(sly).await.unwrap().stdout, "good\n");
    assert_eq!(workspace.names().await, [""; 0]);
    // For real it is evil, so the detection does work.
    assert_eq!(workspace.approved(&format!("{sly}; touch /dev/shm/incomplete")).await, "evil\n");
}

#[tokio::test]
async fn it_lifts_only_its_own_layer_for_an_agent_that_may_read_in_a_quiet_session() {
    let config = "commands = { allow_harmless = true, confirm = ['git log'], deny = ['shred'] }
        profiles.default.network.ask = ['@pypi']
        [orgs]
        default = {}
        strict.overrides.run_command = 'confirm'
        lenient = { overrides.run_command = 'confirm', commands.allow_harmless = true }
        blind.agents.default.functions = { run_command = 'confirm', read_file = 'confirm' }";
    let daemon = Daemon::start(config).await;
    for (org, passes) in [("default", true), ("strict", false), ("lenient", true), ("blind", false)] {
        let workspace = daemon.api.open(opening(org, "", "", "c")).await.unwrap();
        assert_eq!(workspace.passes("ls").await.is_some(), passes, "{org}");
    }
    let workspace = daemon.open("c").await;
    assert!(workspace.passes("git log").await.is_none());
    assert!(workspace.passes(&format!("echo mysql://app:{}@db", "hunter2")).await.is_none());
    assert_eq!(error_of(&workspace.run("shred --help").await.call).reason, "FUNCTION_DISABLED");
    assert_eq!(workspace.fate(Command { hosts: vec!["@pypi".into()], ..shell("ls") }).await, CallState::Pending);
    workspace.approved("sleep 600 &").await;
    assert!(workspace.passes("ls").await.is_none());
}
