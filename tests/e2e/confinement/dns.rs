//! What a sandbox's DNS server answers. The host's name server is one of the test's own, in a network of its own.

use crate::harness::*;

/// Logs each name that it is asked for. It gives two SRV records, or TXT records too long for plain UDP.
const NAME_SERVER: &str = r#"
import socket, struct
server = socket.socket(type=socket.SOCK_DGRAM); server.bind(("127.0.0.1", 53)); print(53, flush=True)
wire = lambda name: b"".join(bytes([len(it)]) + it.encode() for it in name.split(".")) + b"\0"
while True:
    query, client = server.recvfrom(512)
    end = query.index(0, 12) + 5
    print(query[12:end - 5], file=open("asked", "a"), flush=True)
    kind = query[end - 3]
    targets = [struct.pack("!HHH", 0, 0, 27017) + wire(name) for name in ("one.db.test", "elsewhere.test")]
    data = targets if kind == 33 else [bytes([200]) + bytes([65 + n]) * 200 for n in range(4)]
    records = [b"\xc0\x0c" + struct.pack("!HHIH", kind, 1, 60, len(it)) + it for it in data]
    server.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, len(data), 0, 0) + query[12:end] + b"".join(records), client)
"#;

/// Node's resolver asks over UDP, and over TCP if the answer is cut short.
const LOOK_UP: &str = r#"node -e '
const dns = require("dns/promises"), show = (it) => it.then(JSON.stringify, (error) => error.code).then(console.log);
(async () => {
  await show(dns.resolveSrv("_mongodb._tcp.db.test").then((all) => all.map((it) => it.name + ":" + it.port)));
  await show(dns.resolveTxt("db.test").then((all) => all.map(([text]) => text.length)));
  await show(dns.resolveSrv("_http._tcp.fixed.test"));
  await show(dns.resolveSrv("_smuggled._tcp.db.test"));
  await show(dns.resolve4("sandbox"));
  await show(dns.lookup("sandbox", 6));
  await show(dns.resolveTxt("secret.elsewhere.test"));
})()'"#;

#[tokio::test]
async fn as_root_srv_and_txt_are_answered_for_allowed_names_and_only_real_denials_are_recorded() {
    leave_the_network();
    let profile = "profiles.default.network.allow = ['db.test', '*.db.test:27017', 'fixed.test']";
    let mut daemon = Daemon::start(&format!("{profile}\nnetwork.hosts.'fixed.test' = '127.0.0.1'\n{ENABLED}")).await;
    let _server = python_servers(daemon.dir.path(), NAME_SERVER).await;
    std::fs::write(daemon.path("resolv.conf"), "# own\nnameserver 127.0.0.1\n").unwrap();
    let mount = format!(r#"mount --bind {} /etc/resolv.conf; exec "$@""#, daemon.path("resolv.conf").display());
    daemon.stop(nix::sys::signal::SIGTERM).await;
    daemon.restart_under(&["unshare", "--mount", "sh", "-ec", &mount, "sh"]).await;

    let ran = daemon.open("c").await.run(LOOK_UP).await;
    let want = ["[\"one.db.test:27017\"]", "[200,200,200,200]", "ENODATA", "ENODATA", "[\"127.0.1.1\"]"];
    assert_eq!(ran.stdout.lines().take(5).collect::<Vec<_>>(), want, "{}", ran.stderr);
    assert_eq!(ran.result().denials.iter().map(|denial| &*denial.host).collect::<Vec<_>>(), ["secret.elsewhere.test"]);
    let asked = std::fs::read_to_string(daemon.path("asked")).unwrap();
    assert!(["smuggled", "secret", "fixed"].iter().all(|word| !asked.contains(word)), "{asked}");
}
