//! A whole coding task on the source of the requests library, under the default policy, with its decisions counted.

use std::path::{Path, PathBuf};

use crate::harness::*;

/// Fetches the project's source, and lays out an index with what its tests need. It is kept for later runs.
const FETCH: &str = r#"[ ! -e done ] || exit 0
    rm -rf pip wheels simple requests; python3 -m venv pip
    pip/bin/pip download -q --no-deps --no-binary requests requests==2.34.2
    pip/bin/pip download -q -d wheels pytest==9.2.0 urllib3==2.8.1 idna certifi charset-normalizer
    mkdir requests; tar -xf requests-*.tar.gz -C requests --strip-components 1
    for wheel in wheels/*; do name=$(basename "${wheel%%-*}" | tr A-Z_ a-z-); mkdir -p simple/$name; mv $wheel simple/$name; done
    touch done"#;

/// The timeouts are long enough for a busy or emulated machine.
const CONFIG: &str = r#"
    commands.rehearsal_timeout = "4m"
    profiles.default.limits.command_timeout = "4m"
    profiles.default.network = { ask = ["index.test"], allow_private = ["127.0.0.1/32"] }
    network.hosts."index.test" = "127.0.0.1"
    orgs.default = {}
    orgs.careful.overrides.run_command = "confirm"
"#;

const INSTALL: &str = "cd requests && .venv/bin/pip install -q --retries 0 --index-url http://index.test/simple \
    --trusted-host index.test pytest urllib3 idna certifi charset-normalizer";

/// Each command, with something that it prints.
const BEFORE_INSTALL: [(&str, &str); 9] = [
    ("ls -la requests", "pyproject.toml"),
    (
        "cd requests && git init -q && git add -A && \
         git -c user.name=a -c user.email=a@a.test -c maintenance.auto=false commit -qm base && echo ok",
        "ok",
    ),
    ("cd requests && head -20 README.md", "Requests"),
    ("cd requests && find src -name '*.py' | xargs wc -l | sort -n | tail -3", "total"),
    ("cd requests && grep -rn 'class CaseInsensitiveDict' --include=*.py .", "structures.py"),
    ("cd requests && sed -n '1,110p' src/requests/structures.py", "def lower_items"),
    ("cd requests && for f in tests/test_s*.py; do echo \"$f: $(grep -c 'def test' $f)\"; done", "test_structures.py"),
    (
        "cd requests && printf '.venv/\\n*.log\\n__pycache__/\\n.pytest_cache/\\n' >>.git/info/exclude; python3 --version",
        "Python 3",
    ),
    ("cd requests && python3 -m venv .venv && ls .venv/bin", "pip"),
];

const AFTER_INSTALL: [(&str, &str); 17] = [
    ("cd requests && source .venv/bin/activate && pip list 2>/dev/null | grep -i pytest", "pytest"),
    (
        "cd requests && echo $PWD/src >$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/src.pth",
        "",
    ),
    ("cd requests && .venv/bin/pytest -q tests/test_structures.py 2>&1 | tail -3", "passed"),
    (
        "cd requests && cat >tests/test_lower_keys.py <<'EOF'
from requests.structures import CaseInsensitiveDict


def test_lower_keys():
    assert CaseInsensitiveDict({'Accept': 'x'}).lower_keys() == ['accept']
EOF",
        "",
    ),
    ("cd requests && .venv/bin/pytest -q tests/test_lower_keys.py | tail -3", "1 failed"),
    (
        "cd requests && python3 - <<'EOF'
from pathlib import Path
path = Path('src/requests/structures.py')
new = '    def lower_keys(self):\\n        return sorted(self._store)\\n\\n    def lower_items'
path.write_text(path.read_text().replace('    def lower_items', new, 1))
EOF",
        "",
    ),
    ("cd requests && sed -i 's/sorted(self._store)/list(self._store)/' src/requests/structures.py", ""),
    ("cd requests && git diff --stat", "1 file changed"),
    (
        "cd requests && PYTHONDONTWRITEBYTECODE=1 timeout 100 .venv/bin/python -m pytest -q tests/test_lower_keys.py",
        "1 passed",
    ),
    ("cd requests && nohup python3 -m http.server 8000 >server.log 2>&1 & echo $! >/tmp/server.pid", ""),
    ("until curl -sf localhost:8000/LICENSE >/dev/null; do sleep 0.1; done; echo up", "up"),
    (
        "cd requests && .venv/bin/python -c \"import requests; print(requests.get('http://localhost:8000/').headers.lower_keys())\"",
        "content-type",
    ),
    ("tail -1 requests/server.log", "GET /"),
    ("pkill -f 'http.server 800[0]'; rm /tmp/server.pid", ""),
    ("cd requests && .venv/bin/pytest -q tests/test_{structures,lower_keys,hooks}.py | tail -1", "passed"),
    ("cd requests && git add -A && git status --short", "test_lower_keys.py"),
    ("cd requests && git diff --cached >../lower-keys.patch && wc -l <../lower-keys.patch", ""),
];

async fn fetch_project() -> PathBuf {
    static FETCHING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _alone = FETCHING.lock().await;
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("coding-task");
    std::fs::create_dir_all(&cache).unwrap();
    host_shell(&cache, FETCH).await;
    cache
}

/// Approves all that pauses, and adds the grants to the first command of each conversation.
async fn approve_everything(approver: Api, grants: &[&str]) {
    let mut pending = approver.calls().watch_pending(WatchPendingRequest::default()).await.unwrap().into_inner();
    let mut has_granted = std::collections::HashSet::new();
    while let Some(call) = pending.message().await.unwrap() {
        if call.state() == CallState::Pending {
            let is_first = call.command.is_some() && has_granted.insert(call.conversation.clone());
            // If the server in the background has written meanwhile, the call comes again with a new review.
            if let refused @ Err(_) = approver.grant(&call, if is_first { grants } else { &[] }).await {
                assert_eq!(reason(refused), "REVIEW_CHANGED");
            }
        }
    }
}

async fn play(workspace: &Workspace, steps: &[(&str, &str)]) {
    for (line, wanted) in steps {
        let printed = workspace.sh(line).await;
        assert!(printed.contains(wanted), "{line}\n{printed}");
    }
}

/// A process takes a moment to end after its signal, and until then no command counts as harmless.
async fn wait_until_no_job_runs(api: &Api) {
    let has_job = |call: &ToolCall| call.result.as_ref().is_some_and(|result| !result.left_running.is_empty());
    until("no job runs", async || !api.records(ListToolCallsRequest::default()).await.iter().any(has_job)).await;
}

/// Plays the whole task in the conversation `task`, and returns its calls, oldest first.
async fn play_task(config: &str, grants: &'static [&str]) -> (Daemon, Vec<ToolCall>) {
    let cache = fetch_project().await;
    leave_the_network();
    let serve = "import http.server as h; s = h.ThreadingHTTPServer(('127.0.0.1', 80), h.SimpleHTTPRequestHandler); \
                 h.SimpleHTTPRequestHandler.log_message = lambda *_: None; print(80, flush=True); s.serve_forever()";
    let _index = python_servers(&cache, serve).await;
    let daemon = Daemon::start(config).await;
    let approver =
        tokio::spawn(approve_everything(daemon.api.with(&daemon.token("kim --role approver").await), grants));

    daemon.cli(&["files", "put", "-c", "task", cache.join("requests").to_str().unwrap()]).await.ok();
    let workspace = daemon.open("task").await;
    play(&workspace, &BEFORE_INSTALL).await;
    let denied = workspace.run(INSTALL).await;
    let hosts = vec![denied.result().denials[0].ask.clone()];
    let installed = workspace.start(Command { hosts, ..shell(INSTALL) }).await.end().await;
    assert_eq!(installed.result().exit_code, Some(0), "{}", installed.stderr);
    play(&workspace, &AFTER_INSTALL[..11]).await;
    let write = workspace.put("requests/NOTES.md", "Written while the server runs.\n").await.unwrap();
    // It may be pending, and would then change the review of the next command.
    assert_eq!(daemon.api.watch(&write.id, 0).await.end().await.call.outcome(), Outcome::Succeeded);
    play(&workspace, &AFTER_INSTALL[11..14]).await;
    wait_until_no_job_runs(&daemon.api).await;
    play(&workspace, &AFTER_INSTALL[14..]).await;
    let artifact = daemon.words("--json publish -c task lower-keys.patch").await.json()[0]["id"].clone();
    let patch = daemon.cli(&["artifacts", "get", "-c", "task", artifact.as_str().unwrap(), "-"]).await.ok().stdout;
    assert!(patch.contains("+        return list(self._store)"), "{patch}");
    approver.abort();

    let mut calls =
        daemon.api.records(ListToolCallsRequest { conversation: "task".into(), ..Default::default() }).await;
    calls.reverse();
    (daemon, calls)
}

#[tokio::test]
async fn with_allow_harmless_and_no_grant_only_commands_that_change_something_pause() {
    let (_daemon, calls) = play_task(&format!("commands.allow_harmless = true\n{CONFIG}"), &[]).await;
    let paused = calls.iter().filter(|call| call.decision.is_some());
    let paused = paused.filter_map(|call| Some((&*call.command.as_ref()?.shell, &call.rehearsal)));
    let changing = [
        "git init",
        "info/exclude",
        "-m venv",
        "pip install",
        "src.pth",
        "cat >",
        "write_text",
        "sed -i",
        "git add",
        ".patch",
    ];
    let beside_the_server = &AFTER_INSTALL[9..14];
    let is_expected = |line: &str| {
        changing.iter().any(|words| line.contains(words)) || beside_the_server.iter().any(|(own, _)| *own == line)
    };
    assert_eq!(paused.filter(|(line, _)| !is_expected(line)).collect::<Vec<_>>(), []);
    assert_eq!(calls.iter().filter(|call| call.rule == "commands.allow_harmless").count(), 12);
}

#[tokio::test]
async fn a_coding_task_costs_four_decisions() {
    let (daemon, calls) = play_task(CONFIG, &["commands"]).await;
    let (decided, others): (Vec<_>, Vec<_>) = calls.iter().partition(|call| call.decision.is_some());
    // The project's tests hold private keys, so the credential guard asks about staging it.
    let functions: Vec<_> = decided.iter().map(|call| &*call.function).collect();
    assert_eq!(functions, ["stage_files", "run_command", "run_command", "publish_files"]);
    let grants = &decided[1].decision.as_ref().unwrap().grants;
    let commands: Vec<_> = others.iter().filter(|call| call.command.is_some()).collect();
    assert!(commands.len() >= 25 && commands.iter().all(|call| call.grants == *grants && call.rule == "grant"));
    assert_eq!((&*grants[0].scope, &*grants[0].giver), ("commands", "kim"));

    let second = daemon.open("second").await;
    assert!(second.pauses(BEFORE_INSTALL[0].0).await);
    assert_eq!(second.approved("curl -s index.test || echo closed").await, "closed\n");
    let careful = daemon.api.open(opening("careful", "", "", "task")).await.unwrap();
    careful.granted(&daemon.api, &["commands", "prefix:ls", "prefix:cd"]).await;
    for (line, _) in BEFORE_INSTALL.iter().chain(&AFTER_INSTALL) {
        assert!(careful.pauses(line).await, "{line}");
    }
}
