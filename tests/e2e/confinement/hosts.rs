//! Hosts on request, and whose denial is whose. Each test has a network of its own, so a broken guard reaches nothing.

use crate::harness::*;

/// Answers HTTP on port 80, and on port 7000 greets and then keeps the connection open.
const SERVERS: &str = r#"
import http.server as h, socketserver as s, threading
class Web(h.BaseHTTPRequestHandler):
    def do_GET(self): self.send_response(200); self.end_headers(); self.wfile.write(b"hello\n")
    def log_message(self, *_): pass
class Patient(s.BaseRequestHandler):
    def handle(self): self.request.sendall(b"greeting\n"); self.request.recv(1)
s.ThreadingTCPServer.handle_error = lambda *_: None
s.ThreadingTCPServer.allow_reuse_address = True
for port, kind in ((80, Web), (7000, Patient)):
    threading.Thread(target=s.ThreadingTCPServer(("127.0.0.1", port), kind).serve_forever).start()
print(80, flush=True)
"#;

const CONFIG: &str = r#"
    [profiles.default.network]
    allow = ["always.test"]
    ask = ["*", "stream.test:7000"]
    deny = ["bad.test"]
    allow_private = ["127.0.0.1/32"]
    [network.hosts]
    "always.test" = "127.0.0.1"
    "index.test" = "127.0.0.1"
    "stream.test" = "127.0.0.1"
    "inner.test" = "127.0.0.2"
    [functions]
    run_command = "enabled"
    request_host = "enabled"
"#;

/// Ends once its connection does.
const STAY_CONNECTED: &str = "exec 3<>/dev/tcp/stream.test/7000; cat <&3; echo closed";

async fn start() -> (Daemon, tokio::process::Child) {
    leave_the_network();
    let daemon = Daemon::start(CONFIG).await;
    let (servers, _) = python_servers(daemon.dir.path(), SERVERS).await;
    (daemon, servers)
}

fn naming(host: &str, line: &str) -> Command {
    Command { hosts: vec![host.into()], ..shell(line) }
}

async fn approved(workspace: &Workspace, command: Command) -> Running {
    let running = workspace.start(command).await.at(CallState::Pending).await;
    workspace.api.approve(&running.call).await.unwrap();
    running
}

fn denials(call: &ToolCall) -> Vec<(&str, u32, bool)> {
    call.result.as_ref().unwrap().denials.iter().map(|it| (&*it.host, it.count, it.uncertain)).collect()
}

#[tokio::test]
async fn a_command_that_names_a_host_pauses_and_opens_it_to_its_session_while_it_lives() {
    let (daemon, _servers) = start().await;
    let workspace = daemon.open("c").await;
    let denied = daemon.cli(&["run", "-c", "c", "--", "curl -s index.test; curl -s bad.test"]).await;
    assert!(denied.stderr.ends_with("run it again with --host index.test\n"), "{denied:?}");

    let asking = workspace.start(naming("INDEX.test.", "curl -sS index.test")).await.at(CallState::Pending).await;
    let review = daemon.words(&format!("calls show {}", asking.call.id)).await.stdout;
    assert!(review.lines().nth(1).unwrap().contains("the whole session can reach index.test"), "{review}");
    assert_eq!(workspace.run("curl -s index.test").await.stdout, "");
    daemon.api.approve(&asking.call).await.unwrap();
    assert_eq!(asking.end().await.stdout, "hello\n");
    assert_eq!(workspace.run("curl -s index.test").await.stdout, "");

    let job = approved(&workspace, naming("stream.test:7000", "sleep 600 &")).await.end().await;
    let neighbour = workspace.start(shell(STAY_CONNECTED)).await.printed("greeting").await;
    assert_eq!(daemon.open("other").await.run(STAY_CONNECTED).await.result().denials[0].ask, "stream.test");
    let later = workspace.start(naming("index.test", "true")).await.at(CallState::Pending).await;
    assert_eq!(later.call.review.unwrap().open_hosts, ["stream.test:7000"]);
    daemon.api.cancel(&job.call).await;
    assert_eq!(neighbour.end().await.stdout, "greeting\nclosed\n");
}

#[tokio::test]
async fn deny_the_private_address_guard_and_ask_bound_what_an_approver_can_open() {
    let (daemon, _servers) = start().await;
    let workspace = daemon.open("c").await;
    for (host, rule) in
        [("bad.test", "deny"), ("index.test:7000", "ask"), ("127.0.0.1:80", "ask"), ("localhost", "ask")]
    {
        let refused = error_of(&workspace.start(naming(host, "true")).await.end().await.call);
        assert_eq!(refused.metadata["rule"], format!("profiles.default.network.{rule}"), "{host}");
        assert_eq!(reason(workspace.request_host(host).await), "FUNCTION_DISABLED");
    }
    assert_eq!(reason(workspace.request_host("*.test").await), "INVALID_ARGUMENT");
    assert_eq!(reason(workspace.request_host(&format!("{}.test", fake_token())).await), "CREDENTIAL_DETECTED");
    let private = approved(&workspace, naming("inner.test", "curl -s inner.test")).await.end().await;
    assert_eq!(
        (private.result().denials[0].reason(), &*private.result().denials[0].ask),
        (DenialReason::PrivateAddress, "")
    );
    let fronted =
        approved(&workspace, naming("index.test", "curl -s -H Host:index.test always.test")).await.end().await;
    assert_eq!(fronted.result().denials[0].reason(), DenialReason::HostMismatch);
}

#[tokio::test]
async fn a_requested_host_is_a_grant_whose_end_closes_its_connections() {
    let (daemon, _servers) = start().await;
    let workspace = daemon.open("c").await;
    let made = daemon.words("--json tokens create kim --role approver").await.json();
    let approver = daemon.api.with(made["secret"].as_str().unwrap());
    for end in ["revoke", "expire", "revoke the token"] {
        let call = workspace.request_host("stream.test:7000").await.unwrap();
        let digest = call.review.unwrap().digest;
        let grant_duration = (end == "expire").then_some(prost_types::Duration { seconds: 5, nanos: 0 });
        let request = ApproveToolCallRequest { id: call.id, digest, grant_duration, ..Default::default() };
        let grant =
            approver.calls().approve_tool_call(request).await.unwrap().into_inner().decision.unwrap().grants.remove(0);
        assert_eq!(grant.scope, "host:stream.test:7000");
        let connected = workspace.start(shell(STAY_CONNECTED)).await.printed("greeting").await;
        if end != "expire" {
            let explained = daemon.words("--json policy explain -c c --host stream.test:7000").await.json();
            assert_eq!(explained[0]["rule"], "grant");
            let token = made["token"]["id"].as_str().unwrap();
            daemon
                .cli(&if end == "revoke" { ["grants", "revoke", &grant.id] } else { ["tokens", "revoke", token] })
                .await
                .ok();
        }
        assert_eq!(connected.end().await.stdout, "greeting\nclosed\n", "{end}");
        assert_eq!(workspace.run(STAY_CONNECTED).await.result().denials.len(), 1, "{end}");
    }
}

#[tokio::test]
async fn a_denial_is_counted_once_for_the_call_whose_process_caused_it() {
    let (daemon, _servers) = start().await;
    let workspace = daemon.open("c").await;
    let bystander =
        workspace.start(shell("echo ready; until [ -e done ]; do sleep 0.1; done")).await.printed("ready").await;
    let job = workspace.run("(until [ -e go ]; do sleep 0.1; done; curl -s later.test; sleep 600) &").await.call;
    let guilty =
        workspace.run("curl -s nowhere.test; curl -s always.test:81; curl -s -H Host:x.test always.test").await;
    assert_eq!(denials(&guilty.call), [("nowhere.test", 1, false), ("always.test", 1, false), ("x.test", 1, false)]);

    workspace.put("go", "").await.unwrap();
    until("the job's denial is recorded", async || !denials(&daemon.api.call(&job.id).await).is_empty()).await;
    workspace.put("done", "").await.unwrap();
    assert_eq!(denials(&bystander.end().await.call), []);
    assert_eq!(denials(&daemon.api.cancel(&job).await), [("later.test", 1, false)]);
    assert_eq!(denials(&daemon.api.call(&job.id).await), [("later.test", 1, false)]);
}

#[tokio::test]
async fn a_denial_whose_socket_two_commands_hold_is_marked_in_both() {
    let (daemon, _servers) = start().await;
    let workspace = daemon.open("c").await;
    let receive = r#"python3 -c 'import socket as s; l = s.socket(s.AF_UNIX); l.bind("door"); l.listen(); print("ready", flush=True)
peer = l.accept()[0]; s.recv_fds(peer, 1, 1); peer.send(b"."); peer.recv(1)'"#;
    let share = r#"python3 -c 'import socket as s; peer = s.socket(s.AF_UNIX); peer.connect("door")
udp = s.socket(type=s.SOCK_DGRAM); s.send_fds(peer, [b"."], [udp.fileno()]); peer.recv(1)
server = open("/etc/resolv.conf").read().split()[1]
udp.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0\6shared\4test\0\0\1\0\1", (server, 53)); udp.recv(512)'"#;
    let receiver = workspace.start(shell(receive)).await.printed("ready").await;
    let sender = workspace.run(share).await;
    for call in [sender.call, receiver.end().await.call] {
        assert_eq!(denials(&call), [("shared.test", 1, true)]);
    }
}
