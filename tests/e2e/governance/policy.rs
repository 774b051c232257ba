//! Modes, assignments, teams, command rules, and `policy explain`.

use crate::harness::*;

#[tokio::test]
async fn a_rule_allows_only_a_line_that_is_literal_and_matches_in_every_part() {
    use CallState::*;
    let rules = "[commands]\nallow = ['ls', 'head', 'git status', 'cd', 'export', 'mine']\ndeny = ['shred']\nvariables = ['LC_ALL']";
    let daemon = Daemon::start(rules).await;
    let workspace = daemon.open("c").await;
    workspace.approved("mkdir -p ~/.local/bin; cp /bin/touch ls; cp ls ~/.local/bin/mine").await;
    let nested = |open: &str, close: &str, depth| format!("{}ls{}", open.repeat(depth), close.repeat(depth));
    let runs = ["ls -l | head", "ls 'a b' 2>&1; git status -s", "cd /tmp && LC_ALL=C ls >/dev/null"].map(String::from);
    let pauses = [
        "ls && touch m",
        "ls $(touch m)",
        "ls `touch m`",
        "ls \"$(touch m)\"",
        "ls >m",
        "ls <(touch m)",
        "./ls m",
        "mine m",
        "PATH=. ls m",
        "LD_PRELOAD=./x ls",
        "export PATH=.; ls m",
        "ls\ntouch m",
        "ls & touch m",
        "git push",
        "ls *",
        "ls $X",
        "ls ${x:=$(touch m)}",
        "ls() { touch m; }; ls",
        "ls '",
        "ls |",
        "ls #\rtouch m",
        "ls <<<x",
        "{ls,m}",
        "ls $'\\x6d'",
    ];
    let deep = [
        nested("$(", ")", 5000),
        nested("(", ")", 6),
        nested("{ ", "; }", 90),
        nested("\"$(", ")\"", 6),
        nested("if ", "; then :; fi", 90),
    ];
    let refused = [
        "shred x",
        "ls | /usr/bin/shred x",
        "ls $(shred x)",
        "env shred x",
        "sh -c 'shred x'",
        "timeout 5 sh -c 'shred x'",
        "bash --norc -ce -- 'shred x'",
        "if true; then shred x; fi",
    ];
    let pauses: Vec<_> = pauses.map(String::from).into_iter().chain(deep).collect();
    for (lines, want) in [(&runs[..], Running), (&pauses, Pending), (&refused.map(String::from), Finished)] {
        for line in lines {
            let fate = workspace.start(shell(line)).await.until(|it| !it.call.id.is_empty()).await.call;
            assert_eq!(
                if fate.start_time.is_some() { Running } else { fate.state() },
                want,
                "{line:.80}: {}",
                fate.rule
            );
        }
    }
    for name in ["PATH", "LD_PRELOAD", "BASH_ENV"] {
        assert_eq!(workspace.fate(Command { env: [(name.into(), ".".into())].into(), ..shell("ls") }).await, Pending);
    }
    assert_eq!(workspace.fate(Command { stdin_path: "ls".into(), ..shell("head") }).await, Pending);
    assert_eq!(workspace.names().await, ["ls"]);
}

const ORG: &str = r#"[profiles.wide.network]
allow = ["*.example.org"]
deny = ["bad.example.org"]
[orgs.closed]
connections = []
[orgs.acme]
teams = { finance = ["u1"] }
restrict.functions = { run_command = ["finance"] }
[orgs.acme.agents.reader]
functions = { list_files = "enabled" }
[orgs.acme.agents.analyst]
profile = "wide"
commands.allow = ["ls"]
"#;

#[tokio::test]
async fn callers_do_not_choose_their_policy() {
    let daemon = Daemon::start(ORG).await;
    for (org, agent) in [("other", "analyst"), ("acme", "stranger"), ("closed", "any")] {
        assert_eq!(reason(daemon.api.open(opening(org, agent, "u1", "c")).await), "AGENT_NOT_ALLOWED");
    }
    let choosy = OpenSessionRequest { profile: "wide".into(), ..opening("acme", "reader", "u1", "c") };
    assert_eq!(reason(daemon.api.open(choosy).await), "SESSION_MISMATCH");

    let reader = daemon.api.open(opening("acme", "reader", "u1", "r")).await.unwrap();
    assert!(reader.names().await.is_empty());
    assert_eq!(reason(reader.put("x", "x").await), "FUNCTION_DISABLED");
    let member = daemon.api.open(opening("acme", "analyst", "u1", "m")).await.unwrap();
    assert_eq!(member.run("ls").await.call.rule, "orgs.acme.agents.analyst.commands.allow");
    let outsider = daemon.api.open(opening("acme", "analyst", "u2", "o")).await.unwrap().run("ls").await.call;
    assert_eq!(
        (&*error_of(&outsider).reason, &*outsider.rule),
        ("FUNCTION_DISABLED", "orgs.acme.restrict.functions.run_command")
    );

    let by = async |filter| daemon.words(&format!("--json calls list {filter}")).await.json().as_array().unwrap().len();
    for (filter, count) in [
        ("--agent reader", 2),
        ("--user u2", 1),
        ("-c m", 1),
        ("--function run_command", 2),
        ("--outcome failed", 2),
        ("--since 1h", 4),
        ("--until 1h", 0),
        ("--limit 3", 3),
    ] {
        assert_eq!(by(filter).await, count, "{filter}");
    }
}

#[tokio::test]
async fn explain_names_the_line_that_decides() {
    let daemon = Daemon::start(ORG).await;
    for (question, mode, line) in [
        ("--agent analyst --user u1 --command 'ls -l'", "enabled", 13),
        ("--agent analyst --user u1 --command 'ls -l' -e PATH=.", "confirm", 0),
        ("--agent analyst --user u2 --function run_command", "disabled", 8),
        ("--agent reader --function read_file", "disabled", 10),
        ("--agent analyst --host a.example.org", "enabled", 2),
        ("--agent analyst --host a.example.org:22", "disabled", 2),
        ("--agent analyst --host bad.example.org", "disabled", 3),
    ] {
        let ruling = daemon.words(&format!("--json policy explain --org acme {question}")).await.json()[0].clone();
        assert_eq!(
            (ruling["mode"].as_str(), ruling["line"].as_u64()),
            (Some(mode), Some(line)),
            "{question}: {ruling}"
        );
    }
    assert!(daemon.api.records(Default::default()).await.is_empty());
}

#[tokio::test]
async fn config_check_warns_of_rules_that_run_other_code_or_can_never_match() {
    let daemon = Daemon::start("").await;
    let rules = "[commands]\nallow = ['ls', 'git diff', 'python3.12']\ndeny = ['git push', 'X=1 rm']\n\
                 [orgs.acme.agents.a]\ncommands.allow = ['.venv/bin/pytest', 'export']";
    std::fs::write(daemon.path("rules.toml"), rules).unwrap();
    let printed = daemon.words("config check rules.toml").await.ok();
    let expected = [
        "line 2: commands.allow has \"git diff\", which may let unreviewed code run: git runs what a staged .git/config",
        "line 2: commands.allow has \"python3.12\", which may let unreviewed code run",
        "line 3: commands.deny has \"X=1 rm\", which can never match",
        "line 5: orgs.acme.agents.a.commands.allow has \".venv/bin/pytest\", which can never match",
        "line 5: orgs.acme.agents.a.commands.allow has \"export\", which can never match",
    ];
    assert_eq!(printed.stderr.lines().count(), expected.len(), "{}", printed.stderr);
    assert!(printed.stderr.lines().zip(expected).all(|(line, start)| line.contains(start)), "{}", printed.stderr);
    let as_json = daemon.words("--json config check rules.toml").await.json();
    assert_eq!((&as_json["valid"], as_json["warnings"].as_array().unwrap().len()), (&true.into(), expected.len()));
    assert_eq!(daemon.words("config check config.toml").await.ok().stderr, "");
}

#[tokio::test]
async fn a_deny_rule_that_is_added_while_a_call_waits_stops_it() {
    let daemon = Daemon::start("").await;
    let waiting = daemon.open("c").await.ask("cat <<EOF\ntext\nEOF\ntouch m").await;
    daemon.reconfigure("commands.deny = ['touch']").await.ok();
    let _ = daemon.api.approve(&waiting.call).await;
    assert_eq!(error_of(&waiting.end().await.call).reason, "FUNCTION_DISABLED");
}

#[tokio::test]
async fn drift_outlasts_a_restart_and_a_change_back_until_it_is_reviewed() {
    let mut daemon = Daemon::start(ENABLED).await;
    for owner in ["one", "two", "one"] {
        let agent_report = Some(AgentReport { owner: owner.into(), ..Default::default() });
        daemon.api.open(OpenSessionRequest { agent_report, ..opening("", "", "", "c") }).await.unwrap();
    }
    daemon.stop(nix::sys::signal::SIGTERM).await;
    daemon.restart().await;
    let workspace = daemon.open("c").await;
    assert_eq!(workspace.fate(shell("true")).await, CallState::Pending);
    assert_eq!(workspace.put("x", "x").await.unwrap().state(), CallState::Pending);
    assert!(workspace.names().await.is_empty(), "reads go on");
    assert!(daemon.words("agents list").await.stdout.contains("drifted"));
    run_program(daemon.command(&["agents", "review", "default"]), "n\n").await.fails_with("stays as it was");
    run_program(daemon.command(&["agents", "review", "default"]), "y\n").await.ok();
    workspace.sh("true").await;
}
