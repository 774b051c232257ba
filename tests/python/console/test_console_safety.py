"""Who the console lets in, and which requests it refuses."""

import re
import ssl
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

from console import CONSOLE, Organization, Visitor, hand_back
from harness import BINARY, PATIENCE, REPOSITORY
from sandboxd.v1.session_pb2 import AgentReport

PUBLIC = {"/sign-in", "/console.css", "/console.js", "/forms.js", "/keys.js", "/live.js", "/icon.svg"}
#: The roles that each route serves.
PAGES = {
    "/": "approver operator",
    "/inbox": "approver operator",
    "/inbox/events": "approver operator",
    "/calls": "approver operator",
    "/calls/{id}": "approver operator",
    "/calls/{id}/status": "approver operator",
    "/calls/{id}/events": "approver operator",
    "/calls/{id}/output": "approver operator",
    "/calls/{id}/preview": "approver",
    "/calls/{id}/file": "approver",
    "/calls/{id}/rehearsal": "approver",
    "/grants": "approver operator",
    "/sessions": "operator",
    "/session/artifact": "operator",
    "/session": "operator",
    "/network": "operator",
    "/images": "operator admin",
    "/agents": "operator admin",
    "/policy": "operator admin",
    "/audit": "operator admin",
}
FORMS = {
    "/calls/{id}/approve": "approver",
    "/calls/{id}/reject": "approver",
    "/calls/{id}/rehearse": "approver",
    "/calls/{id}/cancel": "operator",
    "/grants/revoke": "approver operator",
    "/links/revoke": "operator",
    "/session/restore": "operator",
    "/session/delete-snapshot": "operator",
    "/session/reset": "operator",
    "/session/delete": "operator",
    "/agents/review": "operator",
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("", *CONSOLE)


@pytest.fixture
def org(daemon):
    with Organization(daemon) as org:
        yield org


class Scene:
    """Something for every route to show or change, with `private` in each name."""

    def __init__(self, org):
        self.org = org
        who = {"conversation": "private-chat", "agent": "private-agent"}
        self.session = org.open(**who, agent_report=AgentReport(purpose="old"))
        self.session.stage({"script": "getent hosts private.invalid"})
        self.ended = hand_back(self.session.run, "sh script", request_id="ended")
        [self.grant] = org.client.approve(self.ended, grants=["prefix:private"]).decision.grants
        self.session.run("sh script", request_id="ended")
        org.client.approve(publish := hand_back(self.session.publish, "script"))
        [self.artifact] = self.session.publish("script", request_id=publish.request_id)
        org.open(**who, agent_report=AgentReport(purpose="new"))
        self.call = org.client.rehearse(hand_back(self.session.run, "sh script private"))
        self.agent_digest = org.visitor("operator").field("digest", "/agents")

    def path(self, route):
        call = self.ended if route.endswith("output") else self.call
        query = f"?org={self.org.name}&conversation=private-chat" if re.match("/session(/|$)", route) else ""
        others = {"preview": "?path=script", "file": "?path=script", "rehearsal": "?part=stdout"}
        others["artifact"] = f"{query}&id={self.artifact.id}"
        return route.format(id=call.id) + others.get(route.rpartition("/")[2], query)

    def post(self, visitor, route, csrf, headers=None):
        digest = self.agent_digest if route == "/agents/review" else self.call.review.digest
        fields = {"digest": digest, "org": self.org.name, "name": "private-agent", "id": self.grant.id}
        fields |= {"csrf": csrf} if csrf else {}
        return visitor.post(self.path(route), headers, **fields)

    def is_untouched(self):
        operator = self.org.visitor("operator")
        is_waiting = operator.get("/inbox").text.count("<li>") == 1 and self.call.id in operator.get("/inbox").text
        return (
            is_waiting
            and self.grant.id in operator.get("/grants").text
            and "awaits review" in operator.get("/agents").text
        )


@pytest.fixture(scope="module")
def scene(daemon):
    with Organization(daemon) as org:
        scene = Scene(org)
        yield scene
        assert scene.is_untouched()


def code_of(link):
    return parse_qs(urlsplit(link).query)["code"][0]


def test_these_tests_know_every_route():
    routes = re.findall(r'\.route\("([^"]+)"', (REPOSITORY / "src/console/mod.rs").read_text())
    assert set(routes) == {*PUBLIC, *PAGES, *FORMS, "/sign-out"}


def test_a_stranger_is_sent_to_sign_in(scene):
    stranger = Visitor(scene.org.url)
    for stranger.cookie in ("", "sandboxd=made-up"):
        answers = [stranger.get(scene.path(it)) for it in PAGES] + [scene.post(stranger, it, "") for it in FORMS]
        assert all(it.status == 303 and it.headers["location"].startswith("/sign-in") for it in answers)


@pytest.mark.parametrize("role", ["approver", "operator", "admin"])
def test_a_role_has_only_its_routes(scene, role):
    visitor = scene.org.visitor(role)
    expected = {route: 200 if role in roles else 403 for route, roles in PAGES.items()}
    expected["/"] = 303 if role == "admin" else 200
    assert {route: visitor.get(scene.path(route)).status for route in PAGES} == expected
    for route in (route for route, allowed in FORMS.items() if role not in allowed):
        assert scene.post(visitor, route, visitor.csrf()).status == 403, route


@pytest.mark.parametrize("role", ["approver", "operator"])
def test_another_organization_sees_and_changes_nothing(scene, org, role):
    visitor = org.visitor(role)
    for route in PAGES:
        answer = visitor.get(scene.path(route))
        if "{id}" in route or route in ("/session", "/session/artifact"):
            assert answer.status in (403, 404), route
        else:
            assert "private" not in answer.text, route
    for route in ("/calls", "/sessions"):
        assert "private" not in visitor.get(f"{route}?org={scene.org.name}").text
    for route in FORMS:
        assert scene.post(visitor, route, visitor.csrf()).status in (403, 404), route
    assert scene.is_untouched()


def test_an_approver_of_other_agents_sees_nothing(scene):
    token = scene.org.daemon.cli(f"tokens create desk --role approver --org {scene.org.name} --agent other").stdout
    visitor = Visitor(scene.org.url)
    visitor.post("/sign-in", token=token)
    assert all("private" not in visitor.get(route).text for route in ("/", "/inbox", "/calls"))
    assert {visitor.get(scene.path(route)).status for route in PAGES if "{id}" in route} == {404}
    assert scene.post(visitor, "/calls/{id}/approve", visitor.csrf()).status == 404


def test_a_form_needs_its_own_csrf_token_and_origin(scene):
    visitors = {role: scene.org.visitor(role) for role in ("approver", "operator")}
    foreign = scene.org.visitor("approver").csrf()
    for route, role in (FORMS | {"/sign-out": "approver"}).items():
        visitor = visitors[role.split()[0]]
        assert scene.post(visitor, route, "").status == 400
        assert scene.post(visitor, route, foreign).status == 403
        for origin in (None, "null", "http://127.0.0.1:1", "http://other.invalid"):
            assert scene.post(visitor, route, visitor.csrf(), {"Origin": origin}).status == 403
        assert visitor.get(scene.path(route)).status == 405
    sign_in = Visitor(scene.org.url).post("/sign-in", {"Origin": "null"}, token=scene.org.token("approver"))
    assert sign_in.status == 403 and scene.is_untouched()


def test_only_its_own_host_names_are_answered(org):
    visitor, port = org.visitor("approver"), org.daemon.port("console")
    assert visitor.get("/", {"Host": f"localhost:{port}"}).status == 200
    for host in (f"other.invalid:{port}", "127.0.0.1:1", f"localhost.other.invalid:{port}", f"x@127.0.0.1:{port}"):
        assert {visitor.get(path, {"Host": host}).status for path in ("/", "/sign-in", "/console.js")} == {403}


def test_every_answer_has_the_protective_headers(scene):
    visitor = scene.org.visitor("approver")
    answers = [visitor.get(scene.path(route)) for route in [*PUBLIC, *PAGES, "/none", "/calls/bad"]]
    for headers in (it.headers for it in [*answers, visitor.get("/", {"Host": "other.invalid"})]):
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert headers["x-frame-options"] == "DENY" and headers["x-content-type-options"] == "nosniff"
        is_stream = headers["content-type"] == "text/event-stream"
        assert headers["cache-control"] == ("no-cache" if is_stream else "no-store")


def test_bad_input_is_the_clients_fault(scene):
    operator, approver = scene.org.visitor("operator"), scene.org.visitor("approver")
    queries = ["status=x", "function=x", "before=x", "period=x", "user=%00", "text=ab", "text=%00%00%00"]
    for path in [*(f"/calls?{it}" for it in queries), "/calls/x", "/session", "/sessions?state=x", "/audit?before=x"]:
        answer = operator.get(path)
        assert answer.status == 400 and 'role="alert"' in answer.text and "<nav" in answer.text, path
    assert 'name="function" value="run_comand"' in operator.get("/calls?function=run_comand").text
    most = 2**64 - 1
    for path in (
        "/calls?period=500000000years",
        f"/agents?from={most}",
        f"/network?from={most}&host=%00",
        "/calls?host=%00",
        f"/calls/{scene.call.id}?files={most}",
    ):
        assert operator.get(path).status in (200, 400), path
    for path in ("/etc/passwd", "../../etc/passwd", "unlisted"):
        assert approver.get(f"/calls/{scene.call.id}/file?path={path}").status in (400, 403, 404), path


def test_a_link_works_once_and_is_no_cookie(org):
    link = org.link("approver")
    first, second = Visitor(org.url), Visitor(org.url)
    assert first.get(link.removeprefix(org.url)).status == 200 and not first.cookie
    assert first.get("/", {"Cookie": f"sandboxd={code_of(link)}"}).status == 303
    flags = first.post("/sign-in", code=code_of(link)).headers["set-cookie"].split("; ")[1:]
    assert set(flags) == {"HttpOnly", "SameSite=Lax", "Path=/"}
    assert "approver-1" in first.get("/").text
    for code in (code_of(link), first.cookie.partition("=")[2]):
        assert second.post("/sign-in", code=code).status == 401 and not second.cookie


def test_the_daemons_own_user_gets_every_role(org):
    visitor, call = Visitor(org.url), hand_back(org.open().run, "true")
    visitor.post("/sign-in", code=code_of(org.daemon.cli("console").stdout.strip()))
    assert {visitor.get(route).status for route in PAGES if not re.search("{id}|/session(/|$)", route)} == {200}
    assert visitor.post(f"/calls/{call.id}/approve", csrf=visitor.csrf(), digest=call.review.digest).status == 303


def test_a_runtime_cannot_sign_in(org):
    token = org.token("runtime")
    assert {Visitor(org.url).post("/sign-in", token=it).status for it in (token, "made-up", "")} == {401}
    assert org.daemon.cli("console", token=token, check=False).returncode == 1


@pytest.mark.parametrize("wanted", ["//other.invalid", "/\\other.invalid", "http://other.invalid", "/\t/other.invalid"])
def test_signing_in_leads_to_no_other_site(org, wanted):
    assert Visitor(org.url).post("/sign-in", token=org.token("approver"), next=wanted).headers["location"] == "/"


@pytest.mark.parametrize("how", ["revoke", "sign out"])
def test_a_sign_in_ends_with_its_streams(org, how):
    visitor = org.visitor("approver")
    cookie = visitor.cookie
    with visitor.stream("/inbox/events") as events:
        assert events.readline() == b"data: changed\n"
        if how == "revoke":
            (token,) = [it for it in org.daemon.json("tokens list") if it["org"] == org.name]
            org.daemon.cli(f"tokens revoke {token['id']}")
        else:
            visitor.post("/sign-out", csrf=visitor.csrf())
        events.read()
    assert visitor.get("/", {"Cookie": cookie}).status == 303


def test_it_is_off_until_configured(start_daemon):
    daemon = start_daemon()
    assert "the console is off" in daemon.cli("console", check=False).stderr
    assert 'service="console"' not in daemon.log()


@pytest.mark.parametrize(
    ("config", "flags"), [('[server]\nconsole = "192.0.2.1:8080"', []), ("", ["--console", "192.0.2.1:8080"])]
)
def test_it_does_not_start_off_loopback_without_tls(tmp_path, config, flags):
    # An address for documentation, which no interface has.
    (tmp_path / "config.toml").write_text(config)
    serve = [BINARY, "serve", "--config", "config.toml", "--state-dir", "state", "--socket", "socket", *flags]
    done = subprocess.run(serve, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "needs tls_cert and tls_key" in done.stderr


def test_under_tls_the_cookie_is_secure(start_daemon, browser, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = f'tls_cert = "{tmp_path}/cert"\ntls_key = "{tmp_path}/key"'
    with Organization(start_daemon(f'[server]\nconsole = "127.0.0.1:0"\n{tls}'), browser) as org:
        org.url = org.url.replace("http:", "https:")
        assert Visitor(org.url, ssl.create_default_context(cafile=tmp_path / "cert")).get("/sign-in").status == 200
        page = org.blank_page(ignore_https_errors=True)
        page.goto(org.link("approver"))
        page.get_by_role("button", name="Sign in").click()
        page.get_by_text("live", exact=True).wait_for()
        (cookie,) = page.context.cookies()
        assert (cookie["name"], cookie["secure"], cookie["httpOnly"]) == ("__Host-sandboxd", True, True)


def test_console_url_names_the_console_and_a_sign_in_outlives_a_restart(start_daemon):
    name = "https://console.invalid"
    daemon = start_daemon(f'[server]\nconsole_url = "{name}"', *CONSOLE)
    proxied = {"Host": "console.invalid", "Origin": name}
    link = daemon.cli("console").stdout.strip()
    assert link.startswith(f"{name}/sign-in?code=")
    visitor = Visitor(f"http://127.0.0.1:{daemon.port('console')}")
    assert "Secure" in visitor.post("/sign-in", proxied, code=code_of(link)).headers["set-cookie"]
    daemon.restart()
    visitor.url = f"http://127.0.0.1:{daemon.port('console')}"
    assert visitor.get("/", proxied).status == 200
