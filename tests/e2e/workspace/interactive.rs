//! Open stdin, terminals, signals, and `sandboxd shell`.

use futures::FutureExt;
use tonic::Status;

use crate::harness::*;

const INTERACTIVE: &str = "functions = { run_command = 'enabled', run_interactive = 'enabled' }";

async fn start(workspace: &Workspace, command: Command) -> Running {
    workspace.start(command).await.until(|it| !it.call.id.is_empty()).await
}

fn piped(line: &str) -> Command {
    Command { open_stdin: true, ..shell(line) }
}

fn on_terminal(line: &str) -> Command {
    Command { terminal: Some(TerminalSize { rows: 30, columns: 100 }), ..shell(line) }
}

async fn write(
    api: &Api,
    id: &str,
    offset: Option<u64>,
    data: impl Into<bytes::Bytes>,
    eof: bool,
) -> Result<u64, Status> {
    let request = WriteStdinRequest { id: id.into(), offset, data: data.into(), eof };
    Ok(api.sandbox().write_stdin(request).await?.into_inner().offset)
}

#[tokio::test]
async fn stdin_arrives_once_and_in_order_and_a_command_that_does_not_read_holds_the_writer_back() {
    let daemon = Daemon::start(INTERACTIVE).await;
    let workspace = daemon.open("c").await;
    let api = &daemon.api;
    let line = "after() { until [ -e $1 ]; do sleep 0.02; done; }; head -c 5; after go; wc -c; after end";
    let running = start(&workspace, piped(line)).await;
    let id = running.call.id.clone();
    assert_eq!(write(api, &id, Some(0), "abc", false).await.unwrap(), 3);
    assert_eq!(write(api, &id, Some(1), "bcde", false).await.unwrap(), 5);
    assert_eq!(reason(write(api, &id, Some(9), "x", false).await), "INVALID_ARGUMENT");
    assert_eq!(reason(write(api, &id, None, fake_token(), false).await), "CREDENTIAL_DETECTED");
    let running = running.printed("abcde").await;

    let mut large = Box::pin(write(api, &id, Some(5), vec![b'x'; 2 << 20], true));
    tokio::select! {
        early = &mut large => panic!("nothing has read it: {early:?}"),
        _ = workspace.sh("sleep 0.2") => assert!((&mut large).now_or_never().is_none()),
    }
    // The writer hangs up half way, and sends it all again.
    drop(large);
    workspace.put("go", "").await.unwrap();
    write(api, &id, Some(5), vec![b'x'; 2 << 20], true).await.unwrap();
    workspace.put("end", "").await.unwrap();
    assert_eq!(running.end().await.stdout, format!("abcde{}\n", 2 << 20));
    assert_eq!(reason(write(api, &id, None, "late", false).await), "COMMAND_ENDED");
    let plain = workspace.occupy().await;
    assert_eq!(reason(write(api, &plain.call.id, None, "x", false).await), "INVALID_ARGUMENT");
}

#[tokio::test]
async fn a_terminal_has_a_size_takes_ctrl_c_and_streams_past_the_output_limit() {
    let daemon = Daemon::start(&format!("{INTERACTIVE}\nprofiles.default.limits.output = '4KiB'")).await;
    let workspace = daemon.open("c").await;
    let api = &daemon.api;
    let line = "stty -echo; tty; stty size; read; stty size >/dev/tty; read; seq 5000; echo live; read; echo sleeping; exec sleep 600";
    let running = start(&workspace, on_terminal(line)).await.printed("/dev/pts/0\r\n30 100\r\n").await;
    let id = running.call.id.clone();
    let size = Some(TerminalSize { rows: 50, columns: 132 });
    api.sandbox().resize_terminal(ResizeTerminalRequest { id: id.clone(), size }).await.unwrap();
    drop(running);

    let mut reattached = api.watch(&id, 0).await;
    for awaited in ["50 132", "5000\r\nlive", "sleeping"] {
        write(api, &id, None, "\r", false).await.unwrap();
        reattached = reattached.printed(awaited).await;
    }
    write(api, &id, None, "\x03", false).await.unwrap();
    assert_eq!(reattached.end().await.result().signal, Some(libc::SIGINT));
    daemon.reconfigure(INTERACTIVE).await.ok();
    assert!(start(&workspace, on_terminal("seq 20000")).await.end().await.stdout.ends_with("19999\r\n20000\r\n"));
}

#[tokio::test]
async fn a_signal_reaches_a_command_and_what_it_left_running() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    let running =
        workspace.start(shell("trap 'exit 7' USR1; echo ready; sleep 600 & wait")).await.printed("ready").await;
    daemon.cli(&["calls", "signal", &running.call.id, "usr1"]).await.ok();
    assert_eq!(running.end().await.result().exit_code, Some(7));

    let parent = workspace.run("sleep 600 &").await.call.id;
    daemon.cli(&["calls", "signal", &parent, "99"]).await.fails_with("1 to 31");
    until("it is killed", async || {
        daemon.cli(&["calls", "signal", &parent, "KILL"]).await.stderr.contains("COMMAND_ENDED")
    })
    .await;
}

#[tokio::test]
async fn open_stdin_is_a_function_of_its_own_and_no_way_round_run_commands_policy() {
    let daemon = Daemon::start(&format!("commands.allow = ['cat']\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    let pending = start(&workspace, piped("cat")).await;
    assert_eq!((&*pending.call.function, pending.call.state()), ("run_interactive", CallState::Pending));
    let (written, _) =
        tokio::join!(write(&daemon.api, &pending.call.id, None, "early", true), daemon.api.approve(&pending.call));
    assert_eq!((written.unwrap(), &*pending.end().await.stdout), (5, "early"));

    daemon.reconfigure(&format!("{INTERACTIVE}\norgs.default.overrides.run_command = 'confirm'")).await.ok();
    assert_eq!(workspace.fate(piped("cat")).await, CallState::Pending);
    daemon.reconfigure("functions.run_command = 'disabled'").await.ok();
    assert_eq!(workspace.fate(piped("cat")).await, CallState::Finished);
}

#[tokio::test]
async fn the_shell_under_tmux_has_job_control_and_an_editor_and_can_be_left_and_rejoined() {
    let daemon = Daemon::start(INTERACTIVE).await;
    let tmux = async |words: &str| {
        host_shell(daemon.dir.path(), &format!("SANDBOXD_ADDR=unix:socket tmux -S tmux -f /dev/null {words}")).await
    };
    let expect = async |keys: &str, shown: &str| {
        tmux(&format!("send-keys {keys}")).await;
        until(shown, async || tmux("capture-pane -pJ").await.contains(shown)).await;
    };
    // The pane ends by itself if the test fails.
    tmux("new-session -d -x 120 -y 50 'PS1=host: TMOUT=300 bash --norc' >/dev/null 2>&1").await;
    expect(&format!("'{} shell -c c' Enter", *BINARY), "$ ").await;
    expect("'PS1=\"$((6 * 7))> \"; stty size' Enter", "50 120").await;
    expect("'sh -c \"echo first $((1)); exec sleep 600\"' Enter", "first 1").await;
    expect("C-z", "Stopped").await;
    expect("'bg; jobs' Enter", "Running").await;
    expect("'kill %1; sh -c \"echo second $((2)); exec sleep 600\"' Enter", "second 2").await;
    expect("C-c", "^C").await;
    expect("'vi note.txt; wc -c note.txt' Enter", "[New]").await;
    expect("i 'from vi' Escape ':wq' Enter", "8 note.txt").await;

    expect("Enter '~.'", "detached").await;
    let id = daemon.api.records(Default::default()).await.remove(0).id;
    expect(&format!("'clear; {} shell --attach {id}; echo code $?' Enter", *BINARY), "42>").await;
    tmux("resize-window -x 90 -y 40").await;
    expect("'until stty size | grep 90; do sleep 0.1; done' Enter", "40 90").await;
    expect("'exit 3' Enter", "code 3").await;
    tmux("kill-server").await;

    let piped = run_program(daemon.command(&["shell", "-c", "c", "--", "cat note.txt -"]), "and a pipe").await;
    assert_eq!(piped.ok().stdout, "from vi\nand a pipe");
}
