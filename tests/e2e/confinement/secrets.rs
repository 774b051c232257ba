//! Secrets that the workspace never holds, and the upstream proxy. Each test has a network of its own.

use std::fs;

use crate::harness::*;

const SECRET: &str = "canary-Zq7-value";

struct World {
    _servers: tokio::process::Child,
    daemon: Daemon,
    workspace: Workspace,
}

impl World {
    /// `network` is given the proxy's port. The servers' certificate is not for `impostor.test`.
    async fn start(network: impl Fn(u32) -> String) -> Self {
        leave_the_network();
        let dir = tempfile::tempdir().unwrap();
        make_certificate(dir.path(), "git.test,other.test").await;
        fs::write(dir.path().join("secret"), format!("\u{feff}{SECRET}\r\n")).unwrap();
        host_shell(dir.path(), "mkdir site; echo private >site/page; echo me:pw >login").await;
        let (servers, ports) = python_servers(dir.path(), include_str!("../harness/servers.py")).await;
        let config = format!(
            r#"{ENABLED}forward_port = "enabled"
            [profiles.default]
            network = {{ allow = ["*.test"], allow_private = ["127.0.0.1/32"] }}
            secrets.TOKEN = {{ file = "secret", hosts = ["git.test", "impostor.test"], header = "Authorization" }}
            [network]
            ca_file = "cert.pem"
            {}"#,
            network(ports[0])
        );
        let daemon = Daemon::start_in(dir, &config).await;
        Self { _servers: servers, workspace: daemon.open("c").await, daemon }
    }

    async fn direct() -> Self {
        Self::start(|_| {
            ["git", "other", "impostor"].map(|name| format!("hosts.'{name}.test' = '127.0.0.1'\n")).concat()
        })
        .await
    }

    fn seen(&self) -> String {
        fs::read_to_string(self.daemon.path("seen")).unwrap_or_default()
    }
}

#[tokio::test]
async fn the_value_goes_only_to_its_host_in_its_header_over_verified_tls() {
    let world = World::direct().await;
    let World { workspace, daemon, .. } = &world;
    let curl = r#"curl -s -H "Authorization: Bearer $TOKEN""#;
    for (rest, denial) in [
        ("http://git.test/page", None),
        ("-k https://other.test/page", None),
        ("-k --connect-to ::other.test: https://git.test/page", None),
        ("-k --connect-to ::git.test: https://other.test/page", None),
        ("-H 'Host: other.test' https://git.test/page", Some(DenialReason::HostMismatch)),
        ("https://impostor.test/page", Some(DenialReason::UntrustedServer)),
    ] {
        let ran = workspace.run(&format!("{curl} {rest}")).await;
        assert_eq!(ran.result().denials.first().map(Denial::reason), denial, "{rest}");
    }
    workspace.run(r#"curl -s -H "X-Other: $TOKEN" https://git.test/page"#).await;
    assert!(
        world.seen().matches("sandboxd-placeholder-TOKEN").count() == 5 && !world.seen().contains(SECRET),
        "{}",
        world.seen()
    );

    for line in [
        &format!("{curl} https://git.test/page"),
        "curl -s -u x:$TOKEN https://git.test/page",
        r#"node -e "fetch('https://git.test/page', {headers: {authorization: 'Bearer $TOKEN'}}).then(r => r.text()).then(t => process.stdout.write(t))""#,
    ] {
        assert_eq!(workspace.sh(line).await, "private\n");
    }
    let mut shown = workspace.sh("env; cat /dev/trust.pem /proc/*/environ 2>/dev/null; true").await + &daemon.log();
    for listing in ["sessions show c", "calls list", "audit export"] {
        shown += &daemon.words(&format!("--json {listing}")).await.ok().stdout;
    }
    shown += &host_shell(daemon.dir.path(), "cat state/database/*").await;
    assert!(!shown.contains(SECRET) && !shown.contains("PRIVATE KEY"));

    fs::write(daemon.path("secret"), "rotated").unwrap();
    daemon.words("config reload").await.ok();
    workspace.run(&format!("{curl} https://git.test/page")).await;
    assert!(world.seen().ends_with("git.test Bearer rotated None\n"));
    fs::remove_file(daemon.path("secret")).unwrap();
    daemon.words("config reload").await.fails_with("secrets.TOKEN.file cannot be read");
}

#[tokio::test]
async fn java_wget_and_apt_trust_a_host_that_has_a_secret() {
    let World { workspace, .. } = &World::direct().await;
    let java = r#"class Get { public static void main(String[] none) throws Exception {
        var page = new java.net.URL("https://git.test/page").openConnection();
        page.setRequestProperty("Authorization", "Bearer " + System.getenv("TOKEN"));
        page.getInputStream().transferTo(System.out);
    } }"#;
    workspace.put("Get.java", java).await.unwrap();
    for line in [
        "java Get.java",
        r#"wget -qO- --header "Authorization: Bearer $TOKEN" https://git.test/page"#,
        "/usr/lib/apt/apt-helper -qq download-file https://x:$TOKEN@git.test/page got >&2 && cat got",
    ] {
        assert_eq!(workspace.sh(line).await, "private\n");
    }
}

#[tokio::test]
async fn an_agent_clones_installs_tests_and_serves_a_project() {
    let World { workspace, daemon, .. } = &World::direct().await;
    let publish = r#"
        mkdir -p project wheel/greet-1.0.dist-info package site/simple/greet
        cat >project/test_greet.py <<<$'import greet\ndef test_greet(): assert greet.WORD == "hello"'
        cat >project/server.js <<<"require('http').createServer((_, r) => r.end(require('shout'))).listen(3000, () => console.log('ready'))"
        (cd project; git init -q; git add .; git -c user.name=t -c user.email=t@t.test commit -qm first)
        git clone -q --bare project site/project.git; git -C site/project.git update-server-info
        (cd wheel; echo 'WORD = "hello"' >greet.py; cd greet-1.0.dist-info; touch RECORD
         printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n' >METADATA; printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >WHEEL
         cd ..; python3 -m zipfile -c ../site/simple/greet/greet-1.0-py3-none-any.whl *)
        echo '{"name": "shout", "version": "1.0.0"}' >package/package.json; echo 'module.exports = "HELLO"' >package/index.js
        tar -czf site/shout.tgz package
        echo '{"name": "shout", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
            {"name": "shout", "version": "1.0.0", "dist": {"tarball": "https://git.test/shout.tgz"}}}}' >site/shout"#;
    host_shell(daemon.dir.path(), publish).await;

    workspace.sh("git clone -q https://x:$TOKEN@git.test/project.git .").await;
    workspace.sh("/usr/bin/python3 -m venv --system-site-packages v && v/bin/pip install -qi https://x:$TOKEN@git.test/simple greet").await;
    workspace.sh("npm install --no-audit --registry https://git.test/ --//git.test/:_authToken=$TOKEN shout").await;
    assert!(workspace.sh("v/bin/python -m pytest -q test_greet.py").await.contains("1 passed"));
    workspace.start(shell("node server.js")).await.printed("ready").await;
    let (_, page) = exchange(workspace, "", 3000, b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    assert!(page.ends_with(b"\r\n\r\nHELLO"), "{}", page.escape_ascii());
}

#[tokio::test]
async fn egress_goes_through_the_operators_proxy_with_its_credentials_and_every_check() {
    let world = World::start(|port| {
        format!(
            "proxy = {{ address = '127.0.0.1:{port}', credentials_file = 'login', bypass = ['other.test'] }}
            hosts = {{ 'other.test' = '127.0.0.1', 'inner.test' = '127.0.0.2' }}"
        )
    })
    .await;
    let line =
        "curl -s -u x:$TOKEN https://git.test/page; curl -s http://plain.test/page; curl -s http://other.test/page";
    assert_eq!(world.workspace.sh(line).await, "private\nprivate\n");
    let line = "curl -k https://inner.test; curl -H 'Host: a.example' http://plain.test; curl -px plain.test:80 http://plain.test:22";
    let denials: Vec<_> = world.workspace.run(line).await.result().denials.iter().map(Denial::reason).collect();
    assert_eq!(denials, [DenialReason::PrivateAddress, DenialReason::HostMismatch, DenialReason::Malformed]);
    let seen = world.seen();
    let proxied: Vec<_> = seen.lines().filter_map(|line| line.strip_prefix("proxy ")).collect();
    assert_eq!(proxied, ["CONNECT git.test:443 Basic bWU6cHc=", "GET http://plain.test:80/page Basic bWU6cHc="]);
    assert!(seen.ends_with("other.test None None\n"));
}
