//! Nothing leaves except to allowed hosts. Each test has a network of its own, so a broken guard reaches nothing.

use crate::harness::*;

/// HTTP, HTTPS, an echo that greets first, and a second echo that no rule allows. Prints their ports.
const SERVERS: &str = r#"
import http.server as h, socketserver as s, ssl, sys, threading
class Web(h.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\nConnection: upgrade\r\n\r\n")
            self.wfile.write(self.rfile.read(4))
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or b"hello\n"
        print(self.headers["Host"], file=open("hosts-seen", "a"), flush=True)
        self.send_response(200); self.send_header("Content-Length", len(body)); self.end_headers(); self.wfile.write(body)
    do_POST = do_GET
    def log_message(self, *_): pass
class Echo(s.BaseRequestHandler):
    def handle(self):
        print(file=open("echoes", "a"), flush=True)
        self.request.sendall(b"greeting\n")
        while data := self.request.recv(65536): self.request.sendall(data)
s.ThreadingTCPServer.handle_error = lambda *_: None
all = [s.ThreadingTCPServer(("127.0.0.1", 0), kind) for kind in (Web, Web, Echo, Echo)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.load_cert_chain("cert.pem", "key.pem")
all[1].socket = tls.wrap_socket(all[1].socket, server_side=True, do_handshake_on_connect=False)
for one in all: threading.Thread(target=one.serve_forever).start()
print(*[one.server_address[1] for one in all], flush=True)
"#;

struct Network {
    _servers: tokio::process::Child,
    dir: tempfile::TempDir,
    daemon: Daemon,
    workspace: Workspace,
    /// As `$HTTP`, `$HTTPS`, `$ECHO` and `$OTHER` in commands.
    ports: Vec<u32>,
}

impl Network {
    async fn start(limits: &str) -> Self {
        leave_the_network();
        let dir = tempfile::tempdir().unwrap();
        let certificate = make_certificate(dir.path(), "api.test").await;
        let (servers, ports) = python_servers(dir.path(), SERVERS).await;
        let [http, https, echo, _] = ports[..] else { panic!("{ports:?}") };
        let config = format!(
            r#"[profiles.default]
            limits = {{ {limits} }}
            network.allow = ["api.test:{http}", "api.test:{https}", "api.test:{echo}", "*.wild.test:{http}", "inner.test:{http}", "api.test:9"]
            network.deny = ["bad.wild.test"]
            network.allow_private = ["127.0.0.1/32"]
            [network.hosts]
            "api.test" = "127.0.0.1"
            "a.b.wild.test" = "127.0.0.1"
            "bad.wild.test" = "127.0.0.1"
            "other.test" = "127.0.0.1"
            "inner.test" = "127.0.0.2"
            {ENABLED}"#
        );
        let daemon = Daemon::start(&config).await;
        let workspace = daemon.open("c").await;
        workspace.put("cert.pem", certificate).await.unwrap();
        Self { _servers: servers, dir, daemon, workspace, ports }
    }

    async fn run(&self, line: &str) -> Running {
        let env =
            ["HTTP", "HTTPS", "ECHO", "OTHER"].map(String::from).into_iter().zip(self.ports.iter().map(u32::to_string));
        self.workspace.start(Command { env: env.collect(), ..shell(line) }).await.end().await
    }

    fn hosts_seen(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("hosts-seen")).unwrap_or_default()
    }
}

#[tokio::test]
async fn ordinary_clients_reach_an_allowed_host_with_no_proxy_variables() {
    let network = Network::start("").await;
    let upgrade = r"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";
    for (line, want) in [
        ("env | grep -ci proxy", "0\n"),
        ("curl -sS http://api.test:$HTTP/ http://API.test.:$HTTP/again", "hello\nhello\n"),
        ("curl -sS --cacert cert.pem https://api.test:$HTTPS/", "hello\n"),
        ("curl -sS http://a.b.wild.test:$HTTP/", "hello\n"),
        (
            "head -c 3M /dev/urandom >big; curl -sS --data-binary @big http://api.test:$HTTP/ | cmp - big && echo same",
            "same\n",
        ),
        (
            r#"python3 -c "import urllib.request as u; print(u.urlopen('http://api.test:$HTTP/').read())""#,
            "b'hello\\n'\n",
        ),
        (
            r#"NODE_EXTRA_CA_CERTS=cert.pem node -e "fetch('https://api.test:$HTTPS/').then(r => r.text()).then(console.log)""#,
            "hello\n\n",
        ),
        ("exec 3<>/dev/tcp/api.test/$ECHO; read -u3 a; echo raw >&3; read -u3 b; echo $a $b", "greeting raw\n"),
        ("exec 3<>/dev/tcp/api.test/$ECHO; read -u3 a; printf PING >&3; head -c 4 <&3", "PING"),
        (
            &format!(
                "exec 3<>/dev/tcp/api.test/$HTTP; printf '{upgrade}' >&3; for _ in 1 2 3 4; do read -u3; done; printf ping >&3; cat <&3"
            ),
            "ping",
        ),
    ] {
        let ran = network.run(line).await;
        assert_eq!((ran.stdout.as_str(), &ran.result().denials[..]), (want, &[][..]), "{line}\n{}", ran.stderr);
    }
    assert!(network.daemon.log().contains("network allowed"));
}

#[tokio::test]
async fn everything_else_is_denied_and_is_in_the_result() {
    use DenialReason::*;
    let network = Network::start("").await;
    let [http, https, _, other] = network.ports[..] else { unreachable!() };
    let raw = |request: &str| format!("exec 3<>/dev/tcp/api.test/$HTTP; printf '{request}' >&3; cat <&3");
    let slowly = r"exec 3<>/dev/tcp/api.test/$ECHO; read -u3; printf GE >&3; read -u3 -n2; printf 'T / HTTP/1.1\r\nHost: other.test\r\n\r\n' >&3; cat <&3";
    for (line, host, port, reason) in [
        ("curl http://other.test:$HTTP/", "other.test", 0, NotAllowed),
        ("curl http://wild.test:$HTTP/", "wild.test", 0, NotAllowed),
        ("curl http://bad.wild.test:$HTTP/", "bad.wild.test", 0, Denied),
        ("cat </dev/tcp/api.test/$OTHER", "api.test", other, NotAllowed),
        ("curl http://198.18.7.7:$HTTP/", "198.18.7.7", http, NotAllowed),
        ("curl http://inner.test:$HTTP/", "inner.test", http, PrivateAddress),
        ("curl -k --connect-to ::api.test: https://other.test:$HTTPS/", "other.test", https, SniMismatch),
        ("curl -H 'Host: other.test' http://api.test:$HTTP/", "other.test", http, HostMismatch),
        ("curl --request-target http://other.test/ http://api.test:$HTTP/", "other.test", http, HostMismatch),
        (&raw(r"GET  /  HTTP/1.1\r\nHost: other.test\r\n\r\n"), "api.test", http, Malformed),
        (slowly, "api.test", network.ports[2], Malformed),
    ] {
        let ran = network.run(&format!("({line}); true")).await;
        let denials: Vec<_> = ran.result().denials.iter().map(|it| (it.host.as_str(), it.port, it.reason())).collect();
        assert_eq!((ran.result().exit_code, denials), (Some(0), vec![(host, port, reason)]), "{line}");
        assert!(!ran.stdout.contains("hello") && !ran.stdout.contains("greeting"), "{line}");
    }
    assert_eq!(network.hosts_seen(), "");

    let second =
        raw(r"GET / HTTP/1.1\r\nHost: api.test\r\n\r\nGET / HTTP/1.1\r\nHost: other.test\r\nConnection: close\r\n\r\n");
    let ran = network.run(&second).await;
    assert!(ran.stdout.contains("hello") && ran.stdout.contains("403 Forbidden"), "{}", ran.stdout);
    assert_eq!(network.hosts_seen(), "api.test\n");
    // The sandbox's loopback is its own.
    assert_eq!(network.run("curl -s http://127.0.0.1:$HTTP/").await.result().exit_code, Some(7));
}

#[tokio::test]
async fn connections_are_limited() {
    let network = Network::start("connections = 2").await;
    let line = "for fd in 3 4 5; do eval \"exec $fd<>/dev/tcp/api.test/$ECHO\" && head -n1 <&$fd; done";
    let ran = network.run(line).await;
    assert_eq!((ran.stdout.as_str(), ran.limits_hit()), ("greeting\ngreeting\n", vec![Limit::Connections]));
    until("they are free again", async || {
        network.run("head -n1 </dev/tcp/api.test/$ECHO").await.stdout == "greeting\n"
    })
    .await;
}

#[tokio::test]
async fn a_client_whose_port_is_in_use_toward_another_server_is_connected_once() {
    let network = Network::start("").await;
    let program = r#"
import os, socket
def connect(port):
    client = socket.socket(); client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1); client.bind(("", 40000))
    client.connect(("api.test", int(os.environ[port])))
    return client
first, second = connect("HTTP"), connect("ECHO")
print(second.recv(8).decode())"#;
    assert_eq!(network.run(&format!("python3 -c '{program}'")).await.stdout, "greeting\n");
    assert_eq!(std::fs::read_to_string(network.dir.path().join("echoes")).unwrap(), "\n");
}

#[tokio::test]
async fn a_connection_that_is_denied_or_that_nothing_accepts_is_refused() {
    let network = Network::start("").await;
    let program = r#"
import os, socket
def try_port(host, port):
    try: socket.create_connection((host, int(os.environ.get(port, port))), 60).close()
    except ConnectionRefusedError: return "refused"
    return "open"
places = [("api.test", "ECHO"), ("api.test", "9"), ("api.test", "OTHER"), ("198.18.7.7", "80"), ("inner.test", "HTTP")]
print(*[try_port(*place) for place in places], *{try_port("api.test", "ECHO") for _ in range(50)})"#;
    let ran = network.run(&format!("python3 -c '{program}'")).await;
    assert_eq!(ran.stdout, "open refused refused refused refused open\n", "{}", ran.stderr);
    assert_eq!(ran.result().denials.iter().map(|denial| denial.count).collect::<Vec<_>>(), [1, 1, 1]);
}
