"""What webhooks are sent, and that they are sent it in the end."""

import base64
import json
import os
import signal
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from console import CONSOLE, CREDENTIAL, hand_back
from harness import BINARY, ENABLED, until
from sandboxd import Client, errors


def new_secret():
    return "whsec_" + base64.b64encode(os.urandom(32)).decode()


@dataclass
class Delivery:
    path: str
    headers: dict[str, str]
    body: bytes
    status: int | None
    at: float = field(default_factory=time.time)

    @property
    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.answer(self.path)
        self.server.deliveries.append(Delivery(self.path, dict(self.headers), body, status))
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("retry-after", self.server.retry_after())
        self.send_header("location", "/elsewhere")
        self.send_header("content-length", "0")
        self.end_headers()


class Receiver(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.secret = f"http://127.0.0.1:{self.server_port}", new_secret()
        self.deliveries, self.closing = [], threading.Event()
        #: Gives the status for a path, or None to give no answer.
        self.answer = lambda path: 204
        self.tls = None
        self.retry_after = None
        self.secret_file = directory / "secret"
        self.secret_file.write_text(self.secret + "\n")

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def config(self, name="hook", more=""):
        return f'[webhooks.{name}]\nurl = "{self.url}/{name}"\nsecret_file = "{self.secret_file}"\n{more}\n'

    def taken(self, count, name="hook"):
        def enough():
            found = [it for it in self.deliveries if it.path == f"/{name}" and it.status == 204]
            return found if len(found) >= count else None

        return until(f"{name} has taken {count}", enough)

    def verify(self, delivery):
        return Webhook(self.secret).verify(delivery.body, delivery.headers)


@pytest.fixture
def receiver(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Receiver(tmp_path) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield receiver
        receiver.closing.set()
        receiver.shutdown()


def test_pending_and_finished_calls_are_signed_and_link_to_the_review(start_daemon, receiver):
    daemon = start_daemon(receiver.config(), *CONSOLE)
    with Client(daemon.addr) as client:
        call = hand_back(client.open("chat", user="user-17", agent="analyst").run, "echo é | tr é x")
        (first,) = receiver.taken(1)
        daemon.cli(f"calls approve {call.id} --yes", token=daemon.token("desk", "approver"))
        _, second = receiver.taken(2)
    pending, finished = receiver.verify(first), receiver.verify(second)
    assert (pending["type"], finished["type"]) == ("tool_call.pending", "tool_call.finished")
    assert pending["data"].pop("expire_time")
    assert pending["data"] == {
        "id": call.id,
        "org": "default",
        "conversation": "chat",
        "user": "user-17",
        "agent": "analyst",
        "function": "run_command",
        "summary": "echo é | tr é x",
        "rule": "default",
        "outcome": None,
        "status": "pending",
        "decided_by": None,
        "hosts": [],
        "url": f"http://127.0.0.1:{daemon.port('console')}/calls/{call.id}",
    }
    assert [finished["data"][it] for it in ("outcome", "status", "decided_by")] == ["exited", "exited 0", "desk"]
    assert first.headers["webhook-id"] != second.headers["webhook-id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(new_secret()).verify(first.body, first.headers)


def test_a_failure_is_retried_under_the_same_id_and_no_redirect_is_followed(start_daemon, receiver):
    statuses = iter([500, 307])
    receiver.answer = lambda path: next(statuses, 204)
    start_daemon(ENABLED + receiver.config()).cli("run -c chat -- true")
    receiver.taken(1)
    assert [(it.path, it.status) for it in receiver.deliveries] == [("/hook", 500), ("/hook", 307), ("/hook", 204)]
    assert len({(it.headers["webhook-id"], it.body) for it in receiver.deliveries}) == 1
    assert all(receiver.verify(it)["data"]["url"] is None for it in receiver.deliveries)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_outbox_survives_a_restart(start_daemon, receiver, how):
    receiver.answer = lambda path: 503
    daemon = start_daemon(ENABLED + receiver.config())
    daemon.cli("run -c chat -- true")
    until("an attempt has failed", lambda: "a webhook failed" in daemon.log())
    daemon.stop(how)
    receiver.answer = lambda path: 204
    daemon.start()
    (taken,) = receiver.taken(1)
    assert receiver.verify(taken) and taken.headers["webhook-id"] == receiver.deliveries[0].headers["webhook-id"]


def test_a_call_that_a_crash_interrupted_is_told_of(start_daemon, receiver, background):
    daemon = start_daemon(ENABLED + receiver.config())
    with Client(daemon.addr, reconnect_timeout=0) as client:
        started = threading.Event()
        background.submit(client.open("chat").run, "echo on; sleep 100", on_output=lambda *_: started.set())
        until("it runs", started.is_set)
        daemon.restart(signal.SIGKILL)
    assert receiver.taken(1)[0].json["data"]["outcome"] == "interrupted"


@pytest.mark.parametrize("response", ["confirm", "refuse"])
def test_credentials_are_masked(start_daemon, receiver, response):
    hooks = receiver.config() + receiver.config("slack", 'format = "slack"')
    daemon = start_daemon(f'[credentials]\nin_requests = "{response}"\n{hooks}')
    with Client(daemon.addr) as client, pytest.raises(errors.SandboxError):
        client.open("chat").run(f"echo {CREDENTIAL}", wait=False)
    for (delivery,) in (receiver.taken(1), receiver.taken(1, "slack")):
        assert b"echo [masked" in delivery.body and CREDENTIAL.encode() not in delivery.body


def test_the_slack_form_lets_an_agent_make_no_link_or_mention(start_daemon, receiver, tmp_path):
    (tmp_path / "url").write_text(f"{receiver.url}/hook\n")
    daemon = start_daemon(f'[webhooks.slack]\nurl_file = "{tmp_path}/url"\nformat = "slack"', *CONSOLE)
    with Client(daemon.addr) as client:
        call = hand_back(client.open("chat").run, "echo <!channel> <http://other.invalid|Review>")
        message = receiver.taken(1)[0].json
    headline, command = (block["text"] for block in message["blocks"][:2])
    assert message["text"] == "run_command waits for approval"
    assert headline["text"].endswith(f"/calls/{call.id}|Review>")
    assert command["type"] == "plain_text" and command["text"].startswith("echo &lt;!channel&gt; &lt;http")


def test_slack_gets_one_message_a_second(start_daemon, receiver):
    daemon = start_daemon(f'{ENABLED}[webhooks.hook]\nurl = "{receiver.url}/hook"\nformat = "slack"')
    for _ in range(3):
        daemon.cli("run -c c true")
    first, second, third = (it.at for it in receiver.taken(3))
    assert min(second - first, third - second) >= 0.99


@pytest.mark.parametrize("retry_after", [lambda: "3", lambda: formatdate(time.time() + 4, usegmt=True)])
def test_a_receiver_that_asks_for_a_pause_gets_nothing_until_it_is_over(start_daemon, receiver, retry_after):
    receiver.answer, receiver.retry_after = lambda path: 204 if receiver.deliveries else 429, retry_after
    daemon = start_daemon(ENABLED + receiver.config())
    daemon.cli("run -c c true")
    [refused] = until("it has asked", lambda: receiver.deliveries[:1])
    daemon.cli("run -c c true")
    assert all(it.at - refused.at >= 2.9 for it in receiver.taken(2))


def test_a_receiver_that_is_gone_gets_nothing_until_a_reload(start_daemon, receiver):
    receiver.answer = lambda path: 410 if path == "/gone" else 204
    daemon = start_daemon(ENABLED + receiver.config("gone") + receiver.config())
    daemon.cli("run -c c true")
    until("it is reported", lambda: "410 Gone" in daemon.log())
    for count in range(2, 5):
        daemon.cli("run -c c true")
        receiver.taken(count)
    assert len([it for it in receiver.deliveries if it.path == "/gone"]) == 1
    receiver.answer = lambda path: 204
    daemon.cli("config reload")
    receiver.taken(4, "gone")


def test_each_webhook_gets_what_it_asks_for(start_daemon, receiver):
    filters = {"all": "", "pending": 'events = ["pending"]', "reviewed": "only_reviewed = true", "acme": 'org = "acme"'}
    daemon = start_daemon("".join(receiver.config(*it) for it in filters.items()))
    with Client(daemon.addr) as client:
        client.open("chat").list_files()
        client.open("chat", org="acme").list_files()
        client.reject(hand_back(client.open("chat").run, "true"), "no")
    expected = {
        "all": ["pending", "rejected", "succeeded", "succeeded"],
        "pending": ["pending"],
        "reviewed": ["pending", "rejected"],
        "acme": ["succeeded"],
    }
    for name, statuses in expected.items():
        receiver.taken(len(statuses), name)
    for name, statuses in expected.items():
        assert sorted(it.json["data"]["status"] for it in receiver.taken(1, name)) == statuses


def test_a_receiver_that_never_answers_holds_up_no_call_and_no_other_webhook(start_daemon, receiver):
    receiver.answer = lambda path: None if path == "/dead" else 204
    daemon = start_daemon(ENABLED + receiver.config("dead") + receiver.config())
    with Client(daemon.addr) as client:
        session = client.open("chat")
        session.run("true")
        until("a request hangs", lambda: any(it.path == "/dead" for it in receiver.deliveries))
        # Were each to wait for the request's timeout, together they would outlast the test's.
        assert all(session.run("true").ok for _ in range(25))
    receiver.taken(26)


def test_the_environments_proxy_is_used(start_daemon, receiver, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", receiver.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    target = f"http://localhost:{receiver.server_port}"
    daemon = start_daemon(ENABLED + receiver.config("far").replace(receiver.url, target) + receiver.config())
    daemon.cli("run -c chat -- true")
    until("both have come", lambda: len(receiver.deliveries) == 2)
    assert {it.path for it in receiver.deliveries} == {f"{target}/far", "/hook"}


def test_a_receivers_certificate_is_verified(start_daemon, receiver, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*make.split(), *extensions], cwd=tmp_path, check=True)
    receiver.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    receiver.tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    config = ENABLED + receiver.config().replace("http:", "https:")
    daemon = start_daemon(config)
    daemon.cli("run -c chat -- true")
    until("an attempt has failed", lambda: "a webhook failed" in daemon.log())
    assert not receiver.deliveries and "/hook" not in daemon.log()
    (daemon.directory / "config.toml").write_text(f'{config}[network]\nca_file = "{tmp_path}/cert"')
    daemon.cli("config reload")
    receiver.taken(1)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ('url = "http://127.0.0.1:1"', "secret_file"),
        ('url = "http://127.0.0.1:1"\nsecret_file = "bad.toml"', "secret_file"),
        ('url = "ftp://127.0.0.1"\nformat = "slack"', "must start with https://"),
        ('url = "http://127.0.0.1:1"\nformat = "slack"\nevents = ["running"]', "can list only"),
        ('format = "slack"', "url_file in its place"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, problem):
    (tmp_path / "bad.toml").write_text(f"[webhooks.hook]\n{settings}")
    done = subprocess.run([BINARY, "config", "check", "bad.toml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and problem in done.stderr
