"""Preview links: what passes through them, and what keeps each apart from every other page."""

import json
import uuid
from urllib.parse import urlencode

import pytest

from console import hand_back
from harness import until
from links import LINKS, fetch, serve, switched
from sandboxd import Client, errors

CONFIG = """
    functions = {run_command = "enabled", forward_port = "enabled"}
    profiles.tight.limits.transfer_in = "100KiB"
"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CONFIG, *LINKS)


@pytest.fixture
def session(client):
    session = client.open(uuid.uuid4().hex)
    serve(session)
    yield session
    session.delete()


@pytest.fixture
def url(session):
    return session.preview_link(8000).url


def test_a_server_is_told_that_it_was_reached_at_localhost(url):
    sent = {"Origin": url[:-1], "Referer": f"{url}page", "Cookie": "a=1", "X-Forwarded-For": "visitor"}
    answer = fetch(f"{url}a%20b?", sent | {"Connection": "x-hop", "X-Hop": "1"}, method="POST", body=b"x" * (2 << 20))
    assert json.loads(answer.body) == {
        "path": "/a%20b?",
        "size": 2 << 20,
        "headers": {
            "host": "localhost:8000",
            "origin": "http://localhost:8000",
            "referer": "http://localhost:8000/page",
            "cookie": "a=1",
            "accept-encoding": "identity",
            "content-length": str(2 << 20),
        },
    }


def test_a_server_reaches_no_further_than_its_own_origin(url):
    told = [
        ("Set-Cookie", "a=1; Domain=localhost; HttpOnly"),
        ("Set-Cookie", "b=2; dOmAiN = .localhost"),
        ("Set-Cookie", "domain=3; Priority=High; SameSite=None"),
        ("Cache-Control", "Public, max-age=60, s-maxage=600"),
        ("Referrer-Policy", "unsafe-url"),
        ("Clear-Site-Data", '"cookies"'),
        ("X-Accel-Redirect", "/internal"),
    ]
    headers = fetch(f"{url}?{urlencode(told)}").headers
    assert headers.get_all("set-cookie") == ["a=1; HttpOnly", "b=2", "domain=3; Priority=High; SameSite=None"]
    assert (headers["cache-control"], headers.get_all("referrer-policy")) == ("private, max-age=60", ["same-origin"])
    assert not {"clear-site-data", "x-accel-redirect"} & set(map(str.lower, headers))


def test_a_redirect_to_the_server_s_own_address_leads_to_the_link(url):
    def redirected(location):
        return fetch(f"{url}?{urlencode({'Location': location})}").headers["location"]

    for own in ("http://localhost:8000", "http://127.0.0.1:8000", "//localhost:8000"):
        assert redirected(f"{own}/next") == f"{url}next"
    for other in ("http://localhost:80001/", "http://localhost:8000@other.invalid/", "/next"):
        assert redirected(other) == other


def test_another_site_can_only_lead_to_a_preview(url):
    assert fetch(url, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).status == 200
    for headers in (
        {"Origin": "http://other.localhost"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"},
    ):
        assert fetch(url, headers).status == 403


def test_a_server_that_is_absent_or_speaks_no_http_is_named_as_the_cause(session, url):
    for address, cause in {
        session.preview_link(8001).url: b"nothing listens on port 8001",
        f"{url}garbage": b"no HTTP answer",
        f"{url}switch": b"not asked for",
    }.items():
        answer = fetch(address)
        assert answer.status == 502 and cause in answer.body


def test_a_page_can_ask_for_hundreds_of_files(url, background):
    assert set(background.map(lambda n: fetch(f"{url}{n}").status, range(300))) == {200}


@pytest.mark.parametrize("end", ["expiry", "revocation", "its call"])
def test_what_ends_a_link_also_closes_its_websocket(daemon, client, session, end):
    link = session.preview_link(8000, duration=3 if end == "expiry" else None)
    with switched(link.url) as connection:
        if end == "revocation":
            client.revoke_link(link.id)
        elif end == "its call":
            daemon.cli(f"calls cancel {link.call_id}")
        assert connection.recv(1) == b""
    until("it has ended", lambda: fetch(link.url).status == 404)
    assert list(client.links(conversation=session.info.conversation)) == []
    assert [it["action"] for it in daemon.json("audit list") if it["subject"] == link.id].count("link.used") == 1


def test_a_preview_counts_toward_the_limits(client):
    session = client.open("tight", profile="tight")
    serve(session)
    url = session.preview_link(8000).url
    assert [fetch(url, method="POST", body=b"x" * 40_000).status for _ in range(3)] == [200, 200, 429]


def test_an_approver_is_told_of_the_link_and_the_command_line_leaves_it_running(start_daemon, background):
    daemon = start_daemon('functions.run_command = "enabled"', *LINKS)
    with Client(daemon.addr) as client:
        session = client.open("test")
        serve(session)
        plain = hand_back(session.forward, 8000)
        client.approve(plain)
        with pytest.raises(errors.RequestIdReused):
            session.preview_link(8000, request_id=plain.request_id)

        asked = background.submit(daemon.cli, "forward -c test 8000 --link")
        pending = next(client.watch_pending())
        assert "whoever has it reaches the port" in pending.arguments["link"]
        client.approve(pending)
        assert fetch(asked.result().stdout.strip()).status == 200
