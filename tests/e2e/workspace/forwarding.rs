//! ForwardPort.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::*;

#[tokio::test]
async fn one_approval_carries_many_connections_within_the_transfer_limit_until_it_is_cancelled() {
    let daemon = Daemon::start(&format!("profiles.default.limits.transfer_out = '3MiB'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    let neighbour = daemon.open("other").await;
    let (call, _) = exchange(&workspace, "f", 7000, b"").await.unwrap();
    assert_eq!((call.state(), &*call.arguments["port"]), (CallState::Pending, "7000"));
    daemon.api.approve(&call).await.unwrap();
    let echo = "node -e \"net.createServer({allowHalfOpen: true}, c => c.on('error', () => {}).pipe(c)).listen(7000, 'localhost', () => console.log('ready'))\"";
    neighbour.start(shell(echo)).await.printed("ready").await;
    assert_eq!(reason(exchange(&workspace, "f", 7000, b"").await), "PORT_CLOSED");

    workspace.start(shell(echo)).await.printed("ready").await;
    let data: Vec<_> = (0..1 << 20).map(|at: u32| at.to_le_bytes()[at as usize % 3]).collect();
    let (a, b) = tokio::join!(exchange(&workspace, "f", 7000, &data), exchange(&workspace, "f", 7000, &data));
    assert!(a.unwrap().1 == data && b.unwrap().1 == data);
    assert_eq!(reason(exchange(&workspace, "f", 7001, b"").await), "REQUEST_ID_REUSED");
    assert_eq!(refusal(exchange(&workspace, "f", 7000, &data.repeat(2)).await).metadata["limit"], "transfer_out");
    daemon.api.cancel(&call).await;
    assert_eq!(reason(exchange(&workspace, "f", 7000, b"").await), "CANCELLED");
}

#[tokio::test]
async fn a_person_opens_a_dev_server_with_the_command_line() {
    let daemon = Daemon::start(&format!("{ENABLED}forward_port = 'enabled'")).await;
    let workspace = daemon.open("c").await;
    workspace.start(shell("echo hello >index.html; python3 -um http.server 8000")).await.printed("Serving").await;
    let mut forward =
        tokio::process::Command::from(daemon.command(&["forward", "-c", "c", "8000", "--listen", "127.0.0.1:0"]));
    let mut forward = forward.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line = BufReader::new(forward.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let url = line.split(' ').next().unwrap();
    assert_eq!(host_shell(daemon.dir.path(), &format!("curl -sS --noproxy '*' {url} {url}")).await, "hello\nhello\n");

    nix::sys::signal::kill(nix::unistd::Pid::from_raw(forward.id().unwrap() as i32), nix::sys::signal::SIGINT).unwrap();
    assert!(forward.wait().await.unwrap().success());
    daemon.words("forward -c c 8000 --listen 127.0.0.1:0 --duration 50ms").await.ok();
    let calls =
        daemon.api.records(ListToolCallsRequest { function: "forward_port".into(), ..Default::default() }).await;
    assert_eq!(calls.iter().map(ToolCall::outcome).collect::<Vec<_>>(), [Outcome::Succeeded, Outcome::Cancelled]);
}
