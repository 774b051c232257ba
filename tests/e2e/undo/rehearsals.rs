//! Rehearsals that an approver asks for: what they show, and what approving one does.

use crate::harness::*;

fn changes(running: &Running) -> Vec<String> {
    let line = |it: &FileChange| format!("{:?} {} {}", it.kind(), it.path.replace("/workspace/", ""), it.detail);
    running.rehearsal().changes.iter().map(|it| line(it).trim_end().into()).collect()
}

#[tokio::test]
async fn the_number_that_the_approver_saw_is_the_one_that_is_kept() {
    let daemon = Daemon::start("").await;
    let runtime = daemon.api.with(&daemon.token("agent --role runtime").await);
    let approver = daemon.api.with(&daemon.token("kim --role approver").await);
    let workspace = runtime.open(opening("", "", "", "c")).await.unwrap();
    let line = "od -An -N8 -tu8 /dev/urandom | tr -d ' ' | tee number; echo oops >&2; exit 3";
    let mut running = workspace.start(Command { list_changes: true, ..shell(line) }).await.at(CallState::Pending).await;
    let unrehearsed = running.call.clone();
    running.call = approver.rehearse(&running.call).await.unwrap();
    let seen = approver.rehearsal_part(&running.call, RehearsalPart::Stdout).await.unwrap();
    let diff = approver.rehearsal_part(&running.call, RehearsalPart::Diff).await.unwrap();
    assert!(diff.ends_with(&format!("+{seen}")), "{diff}");
    assert_eq!(approver.rehearse(&running.call).await.unwrap().review, running.call.review);

    assert_eq!(runtime.call(&running.call.id).await.rehearsal, None);
    assert_eq!(reason(runtime.rehearsal_part(&running.call, RehearsalPart::Stdout).await), "PERMISSION_DENIED");
    assert_eq!(reason(workspace.read("number").await), "FILE_NOT_FOUND");
    assert_eq!(reason(approver.approve(&unrehearsed).await), "REVIEW_CHANGED");

    let kept = running.approve(&approver).await;
    assert_eq!((&kept.stdout, &*kept.stderr, kept.result().exit_code), (&seen, "oops\n", Some(3)));
    assert_eq!(kept.result().changes.clone().unwrap().created, ["/workspace/number"]);
    assert_eq!(workspace.read("number").await.unwrap(), seen);
    assert!(daemon.words("audit list").await.stdout.contains("call.rehearsed"));
}

#[tokio::test]
async fn the_review_lists_each_kind_of_change_and_sums_up_many() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.approved("mkdir dir; for f in same edit gone old mode dir/in; do seq 3 >$f; done").await;
    let line = ": >>same; sed -i s/2/two/ edit; rm gone; mv old new; mv dir moved; chmod +x mode; ln -s /etc link";
    let few = workspace.rehearsed(line).await;
    let expected = [
        "Changed edit 8 B, was 6 B",
        "Removed gone 6 B",
        "Created link link to /etc",
        "Mode mode mode 755, was 644",
        "Renamed moved from /workspace/dir",
        "Renamed new from /workspace/old",
    ];
    assert_eq!(changes(&few), expected);
    assert!(daemon.api.rehearsal_part(&few.call, RehearsalPart::Diff).await.unwrap().contains(" 1\n-2\n+two\n 3\n"));

    let many = workspace.rehearsed("mkdir -p deps/{a,b}; touch deps/{a,b}/{1..500}; echo evil >>edit").await;
    let expected =
        ["Changed edit 11 B, was 6 B", "Created deps folder", "Many deps/a 501 created", "Many deps/b 501 created"];
    assert_eq!((changes(&many), many.rehearsal().change_count), (expected.map(String::from).into(), 1004));

    workspace.approved("cp -p old twin; ln mode second").await;
    let links =
        workspace.rehearsed(r"ln -f old twin; cp -p mode t; mv t mode; printf 'a\r' >$'\377'; touch $'\376'").await;
    let expected = [
        "Changed mode other hard links (1, was 2)",
        "Changed old other hard links (2, was 1)",
        "Changed second other hard links (1, was 2)",
        "Changed twin other hard links (2, was 1)",
        r"Created \xfe 0 B",
        r"Created \xff 2 B",
    ];
    assert_eq!(changes(&links), expected);
    assert!(daemon.api.rehearsal_part(&links.call, RehearsalPart::Diff).await.unwrap().ends_with("\r\n"));

    workspace.approved("n=$(printf %0200d 0); for _ in {1..30}; do mkdir $n; cd $n; done").await;
    assert!(changes(&workspace.rehearsed("rm -r 000*").await)[0].contains("UNKNOWN"));
}

#[tokio::test]
async fn an_incomplete_rehearsal_says_why_and_approving_it_runs_the_command() {
    leave_the_network();
    let config = "commands.rehearsal_timeout = '3s'\nnetwork.hosts.'allowed.test' = '127.0.0.1'\n\
        profiles.default = { limits.disk = '16MiB', network.allow = ['allowed.test'] }";
    let daemon = Daemon::start(config).await;
    for (at, (line, gap)) in [
        ("getent hosts allowed.test", "tried the network"),
        ("echo >/dev/tcp/127.0.0.1/9", "tried the network"),
        ("echo >/dev/udp/::1/9", "tried the network"),
        ("sleep 600 &", "left processes running"),
        ("sleep 4", "did not end within 3s"),
        ("touch /dev/shm/x", "/dev/shm"),
        ("head -c 20M /dev/zero >large", "disk filled up"),
    ]
    .into_iter()
    .enumerate()
    {
        let workspace = daemon.open(&at.to_string()).await;
        let running = workspace.rehearsed(&format!("echo $RANDOM$RANDOM | tee -a ran; {line}")).await;
        let Rehearsal { notice, result, .. } = running.rehearsal().clone();
        assert!(notice.starts_with("Approving runs it FOR REAL") && notice.contains(gap), "{line}: {notice}");
        assert_eq!(result.unwrap().denials.iter().any(|it| it.host == "allowed.test"), at == 0);
        let seen = daemon.api.rehearsal_part(&running.call, RehearsalPart::Stdout).await.unwrap();
        let real = running.approve(&daemon.api).await;
        assert!(!real.result().rehearsed && !real.stdout.starts_with(&seen), "{line}");
        assert_eq!(workspace.read("ran").await.unwrap().lines().count(), 1);
        workspace.delete(false).await;
    }

    let workspace = daemon.open("c").await;
    workspace.approved("sleep 600 &").await;
    assert!(workspace.rehearsed("true").await.rehearsal().notice.contains("other processes"));
}

#[tokio::test]
async fn any_change_to_the_workspace_voids_a_rehearsal() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    workspace.put("input", "1").await.unwrap();
    for change in ["a write", "a command", "another rehearsal that is kept"] {
        let stale = workspace.rehearsed("cat input >>output").await.call;
        match change {
            "a write" => drop(workspace.put("other", "").await.unwrap()),
            "a command" => drop(workspace.approved("touch made").await),
            _ => drop(workspace.rehearsed("touch kept").await.approve(&daemon.api).await),
        }
        let _ = daemon.api.approve(&stale).await;
        let is_void =
            |it: ToolCall| it.state() == CallState::Pending && it.rehearsal.unwrap().state() == RehearsalState::Void;
        until(change, async || is_void(daemon.api.call(&stale.id).await)).await;
        assert_eq!(reason(workspace.read("output").await), "FILE_NOT_FOUND");
        daemon.api.cancel(&stale).await;
    }
}

#[tokio::test]
async fn a_rehearsal_is_confined_limited_masked_and_leaves_nothing() {
    let daemon = Daemon::start("profiles.default.limits.memory = '64MiB'\nlifecycle.spare_sandboxes = 0").await;
    let workspace = daemon.open("c").await;
    let look = "id; grep -E 'Cap|Seccomp|NoNewPrivs' /proc/self/status; ulimit -a; touch /usr/x /x 2>&1; ls / /dev; env | sort";
    let plain = workspace.approved(look).await;
    let footprint = async || (daemon.descendants().len(), host_shell(daemon.dir.path(), "ls -A state/spool").await);
    until("the file server has ended", async || daemon.descendants().len() == 2).await;
    let before = footprint().await;

    let same = workspace.rehearsed(look).await;
    assert_eq!(daemon.api.rehearsal_part(&same.call, RehearsalPart::Stdout).await.unwrap(), plain);
    let greedy = workspace.rehearsed("exec dd if=/dev/zero of=/dev/null bs=100M count=1").await;
    assert_eq!(greedy.rehearsal().outcome(), Outcome::OutOfMemory);
    let token = fake_token();
    let (start, rest) = token.split_at(2);
    let hostile = workspace.rehearsed(&format!("printf '%s%s\\n\\33[2J' {start} {rest} | tee $'\\33[H'")).await;
    let shown = daemon.words(&format!("calls rehearse {}", hostile.call.id)).await.ok().stdout;
    assert!(shown.contains("[2J") && !shown.contains(['\x1b']) && !shown.contains(&token), "{shown}");

    for running in [same, greedy, hostile] {
        daemon.api.reject(&running.call, "no").await.unwrap();
    }
    until("nothing is left", async || footprint().await == before).await;
}

#[tokio::test]
async fn a_rehearsal_takes_a_slot_and_is_recorded_before_it_starts() {
    let daemon = Daemon::start(
        "concurrency = { commands_per_user = 1, queue_timeout = '1s' }\ncommands.rehearsal_timeout = '4m'",
    )
    .await;
    let slow = daemon.open("slow").await.ask("sleep 600").await.call;
    let other = daemon.open("other").await.ask("true").await.call;
    let has_begun =
        async || daemon.api.call(&slow.id).await.rehearsal.is_some_and(|it| it.state() == RehearsalState::Running);
    let meanwhile = async {
        until("it has begun", has_begun).await;
        assert_eq!(reason(daemon.api.rehearse(&other).await), "CONCURRENCY_LIMIT");
        daemon.api.reject(&slow, "no").await.unwrap();
    };
    assert_eq!(reason(tokio::join!(daemon.api.rehearse(&slow), meanwhile).0), "ALREADY_DECIDED");
    until("the slot is free", async || daemon.api.rehearse(&other).await.is_ok()).await;
}

#[tokio::test]
async fn policy_says_when_commands_are_rehearsed() {
    let daemon =
        Daemon::start("commands.rehearse = 'always'\norgs = { default = {}, shy.commands.rehearse = 'never' }").await;
    let always = daemon.open("c").await;
    let call = always.ask("echo 1").await.call;
    assert_eq!(daemon.api.call(&call.id).await.rehearsal.unwrap().state(), RehearsalState::Complete);
    let terminal = always.start(Command { open_stdin: true, ..shell("cat") }).await.at(CallState::Pending).await;
    assert_eq!(reason(daemon.api.rehearse(&terminal.call).await), "INVALID_ARGUMENT");
    let never = daemon.api.open(opening("shy", "", "", "c")).await.unwrap().ask("echo 1").await.call;
    assert_eq!(reason(daemon.api.rehearse(&never).await), "FUNCTION_DISABLED");
}

#[tokio::test]
async fn the_person_at_the_terminal_rehearses_and_asks_for_a_snapshot() {
    let daemon = Daemon::start("").await;
    let workspace = daemon.open("c").await;
    let running = workspace.ask("seq 30 | tee list").await;
    let printed = run_program(daemon.command(&["calls", "approve", &running.call.id]), "r\nd\np\ny\n").await.ok();
    for wanted in ["Approving keeps exactly this", "created  /workspace/list", "more are not shown", "│ +30", "│ 30"]
    {
        assert!(printed.stderr.contains(wanted), "{wanted}\n{}", printed.stderr);
    }
    assert!(running.end().await.result().rehearsed);
    daemon.words(&format!("snapshots restore -c c {} --yes", workspace.snapshots().await[0])).await.ok();
    assert_eq!(daemon.open("c").await.names().await, [""; 0]);
}
