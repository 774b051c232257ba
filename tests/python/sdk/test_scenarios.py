"""One table of scenarios, each of which runs against every SDK."""

import hashlib
import os
import signal
import socket
import uuid
from contextlib import ExitStack, nullcontext

import pytest

from harness import until
from links import LINKS, fetch
from relay import Relay
from sandboxd import Client, errors
from sandboxd.v1 import call_pb2 as pb
from sdks import asyncio_sdk, typescript_sdk

CONFIG = """
    commands.confirm = ["tr"]
    profiles.default.network.ask = ["@pypi"]
    profiles.terse.limits.output = "4KiB"
    [functions]
    run_command = "enabled"
    run_interactive = "enabled"
    forward_port = "enabled"
    publish_files = "enabled"
"""
ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read().upper())
"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CONFIG, *LINKS)


@pytest.fixture(scope="module", params=["blocking", "asyncio", "typescript"])
def sdk(request, node_project):
    kinds = {
        "blocking": lambda: nullcontext(Client),
        "asyncio": asyncio_sdk,
        "typescript": lambda: typescript_sdk(node_project),
    }
    with kinds[request.param]() as connect:
        yield connect


@pytest.fixture
def connect(sdk):
    """It takes the arguments of `Client`, and closes the client after the test."""
    with ExitStack() as stack:

        def connect(*given, **named):
            client = sdk(*given, **named)
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def client(daemon, connect):
    return connect(daemon.addr)


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def session(client, name):
    session = client.open(name, user=name)
    yield session
    session.delete()


def read_until(output, text):
    seen = b""
    while text not in seen:
        seen += next(output).data
    return seen


def test_a_broken_connection_loses_and_repeats_nothing(daemon, connect, name, tmp_path):
    data = os.urandom(12 << 20)
    (tmp_path / "data").write_bytes(data)
    with Relay(daemon) as relay:
        session = connect(relay.addr).open(name)
        relay.cut_after(3 << 20, "up")
        session.stage({"data": tmp_path / "data"})
        relay.cut_after(3 << 20, "down")
        assert b"".join(session.stream("data")) == data
        relay.cut_after(3 << 20, "down")
        session.fetch("data", str(tmp_path / "back"))
        assert (tmp_path / "back").read_bytes() == data and len(list(tmp_path.iterdir())) == 2
        relay.cut_after(2 << 20, "down")
        result = session.run("echo once >>log; head -c 1M data >&2; head -c 3M data")
        assert (result.stderr, result.stdout) == (data[: 1 << 20], data[: 3 << 20])
        relay.cut_after(100, "down")
        command = session.start("echo twice >>log; sha256sum", open_stdin=True)
        relay.cut_after(2 << 20, "up")
        command.write(data[: 4 << 20])
        command.close_stdin()
        assert command.wait().stdout.split()[0].decode() == hashlib.sha256(data[: 4 << 20]).hexdigest()
        assert (session.read("log"), relay.cuts) == (b"once\ntwice\n", 6)
    (daemon.directory / "relay").unlink()


def test_a_killed_daemon_interrupts_what_runs_and_keeps_what_waits(start_daemon, connect, background):
    daemon = start_daemon(CONFIG)
    client = connect(daemon.addr)
    session = client.open("test")
    line = "echo once >>log; echo started; sleep 1000"
    running = session.start(line, request_id="first")
    read_until(running.output(), b"started")
    waiting = session.start("tr a-z A-Z <log")
    cards = client.watch_pending(settled=True)
    assert next(cards).id == waiting.id
    ended = background.submit(waiting.wait)

    daemon.restart(signal.SIGKILL)
    for attempt in (running.wait, lambda: session.run(line, request_id="first")):
        with pytest.raises(errors.Interrupted) as raised:
            attempt()
        assert (raised.value.started, raised.value.retry, raised.value.result.stdout) == (True, "new_id", b"started\n")
    client.approve(client.get_call(waiting.id))
    assert ended.result().stdout == b"ONCE\n"
    assert next(card for card in cards if card.state != pb.CALL_STATE_PENDING).decision.approved


def test_a_daemon_that_is_not_there_is_reported(connect, tmp_path):
    with pytest.raises(errors.Unavailable) as raised:
        connect(f"unix:{tmp_path}/none").open("test")
    assert raised.value.retry == "same_id"
    with pytest.raises(ValueError, match="in the clear"):
        connect("http://example.invalid:7443")


def test_a_pending_call_is_handed_back_reviewed_and_decided(client, session, name):
    session.stage({"input": "abc"})
    with pytest.raises(errors.ApprovalPending) as raised:
        session.run("tr a-z A-Z <input | tee out", wait=False)
    pending = raised.value
    cards = client.watch_pending(conversation=name, settled=True)
    stale = next(cards)
    assert (stale.id, client.read_review_file(stale, "input")) == (pending.call.id, b"abc")
    session.stage({"input": "xyz"})
    with pytest.raises(errors.ReviewChanged):
        client.approve(stale)
    rehearsed = client.rehearse(next(cards))
    assert client.read_rehearsal(rehearsed, "stdout") == b"XYZ"
    client.approve(rehearsed, grants="commands", duration=60)
    assert next(card for card in cards if card.state != pb.CALL_STATE_PENDING).decision.approved
    assert session.run("tr a-z A-Z <input | tee out", request_id=pending.request_id).stdout == b"XYZ"
    [grant] = client.grants(conversation=name)
    assert grant.expire_time.seconds - grant.create_time.seconds == 60
    client.revoke_grant(grant.id)

    command = session.start("tr a b")
    client.reject(command.call, "Not now")
    with pytest.raises(errors.Rejected, match="Not now"):
        command.wait()


def test_calls_that_are_settled_during_an_outage_are_each_reported(daemon, connect, session, name):
    first, second = session.start("tr a b"), session.start("tr b c")
    with Relay(daemon) as relay:
        cards = connect(relay.addr).watch_pending(conversation=name, settled=True)
        assert [next(cards).id, next(cards).id] == [first.id, second.id]
        relay.cut_after(0, "down")
        for command in (first, second):
            command.cancel()
            card = next(cards)
            assert (card.id, card.outcome, relay.cuts) == (command.id, pb.OUTCOME_CANCELLED, 1)
    (daemon.directory / "relay").unlink()


def test_a_backend_attaches_to_what_it_started_before_a_restart(daemon, connect, client, session, name):
    first = connect(daemon.addr)
    started = first.session(name).start("tr a-z A-Z; echo end >&2", open_stdin=True)
    call_id = started.id
    assert started.state() == "pending"
    first.close()

    command = client.attach(call_id)
    with pytest.raises(TimeoutError):
        command.wait(timeout=0.1)
    events = command.events()
    client.approve(next(events))
    command.write("one ")
    client.attach(call_id).write(b"two")
    command.close_stdin()
    *_, last = events
    assert (last.outcome, command.state()) == (pb.OUTCOME_EXITED, "finished")
    rest = [(it.stream, it.offset, it.data) for it in command.output(stdout_offset=4)]
    assert rest == [("stdout", 4, b"TWO"), ("stderr", 0, b"end\n")]
    assert command.wait().stdout == b"ONE TWO"


def test_a_command_is_signalled_cancelled_or_refused(session):
    trapping = session.start("trap 'exit 7' USR1; echo ready; while :; do sleep 0.05; done 2>/dev/null")
    read_until(trapping.output(), b"ready")
    trapping.signal(signal.SIGUSR1.value)
    assert trapping.wait().exit_code == 7
    with pytest.raises(errors.CommandEnded):
        trapping.signal(15)

    sleeping = session.start(["sleep", "1000"])
    sleeping.cancel()
    with pytest.raises(errors.Cancelled):
        sleeping.wait()
    with pytest.raises(errors.InvalidArgument):
        session.start("true", timeout=1e6)


def test_a_terminal_has_a_size_and_takes_keys(client, session):
    shell = session.start(["sh"], terminal=(24, 80))
    client.approve(shell.call)
    screen = shell.output()
    shell.write("stty size\n")
    read_until(screen, b"24 80")
    shell.resize(50, 132)
    shell.write("stty size; exit 3\n")
    read_until(screen, b"50 132")
    assert shell.wait().exit_code == 3


def test_a_reset_is_noticed_once(daemon, client, session, name):
    session.stage({"lost": ""})
    before = session.generation
    daemon.cli(f"sessions reset {name} --yes")
    for attempt in (lambda: session.run("true"), lambda: client.open(name, user=name, generation=before).start("true")):
        with pytest.raises(errors.WorkspaceReset) as raised:
            attempt()
        assert "Lost: /workspace/lost\nNext: " in raised.value.render()
    assert session.generation == before + 1 and session.run("true").ok


RENDERED = {
    "silence": ("true", {}),
    "both streams": ("seq 3000; echo oops >&2; exit 3", {}),
    "noise and broken text": (r"for n in $(seq 150); do printf '\e[31m\xffžluť😀\a\xf0\x9f'; done", {}),
    "a dropped middle": ("seq 9000", {}),
    "a signal": ("kill -9 $$", {}),
    "a timeout": ("echo begun; sleep 100", {"timeout": 0.2}),
    "a denial": ("getent hosts pypi.org; getent hosts other.invalid", {}),
    "changes and a job": ("touch žluť😀; sleep 100 &", {"list_changes": True}),
}


@pytest.mark.parametrize(("line", "options"), RENDERED.values(), ids=RENDERED)
def test_a_rendering_is_the_same_to_the_byte(daemon, client, name, line, options):
    session = client.open(name, profile="terse")
    result = session.run(line, request_id="shown", **options)
    with Client(daemon.addr) as reference:
        expected = reference.open(name).run(line, request_id="shown", **options)
    for field in ("ok", "outcome", "exit_code", "signal", "stdout", "truncated", "limits_hit", "hosts_to_ask_for"):
        assert getattr(result, field) == getattr(expected, field), field
    for budget in (*range(0, 200, 3), 500, 1001, 8000):
        assert result.render(budget) == expected.render(budget) and len(result.render(budget).encode()) <= budget
    session.delete()


def test_output_is_given_as_it_comes_and_large_input_arrives(session):
    seen = []
    result = session.run("wc -c; ls -A /tmp >&2", stdin=b"x" * (3 << 20), on_output=lambda *chunk: seen.append(chunk))
    assert ("stdout", b"3145728\n") in seen and result.stderr.startswith(b".stdin-")
    assert session.run("ls -A /tmp").stdout == b""


def test_a_project_goes_in_and_comes_back(session, tmp_path):
    project = tmp_path / "project"
    files = {".gitignore": "*.log\r\nbuild/\n", "src/.gitignore": "!kept.log\n", "src/kept.log": "", "src/run": "x"}
    for path, text in (files | {"a.log": "", "build/out": "", "src/secret": "", ".git/logs/a.log": ""}).items():
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text(text)
    (project / "src/run").chmod(0o755)
    os.utime(project / "src/run", ns=(0, 1_700_000_000_123_456_000))
    for link, target in {
        "inside": "../.gitignore",
        "outside": "../../canary",
        "sly": "inside/../..",
        "whole": "/etc",
    }.items():
        (project / "src" / link).symlink_to(target)
    session.stage({"app": project}, gitignore=True, exclude="secret")

    back, elsewhere = tmp_path / "back", tmp_path / "elsewhere"
    back.mkdir(), elsewhere.mkdir(), (back / "src").symlink_to(elsewhere)
    session.fetch("app", str(back), recursive=True)
    found = {str(path.relative_to(back)) for path in back.rglob("*") if not path.is_dir()}
    assert found == {*files, "src/inside", ".git/logs/a.log"} and not list(elsewhere.iterdir())
    script = (back / "src/run").stat()
    assert (script.st_mode & 0o111, script.st_mtime_ns // 1000) == (0o111, 1_700_000_000_123_456)
    assert session.search("kept", path="app").endswith("src/.gitignore:1:!kept.log\n")
    session.move("app/src/run", "moved")
    assert session.read("app/.gitignore", offset=2, length=3) == b"log"
    session.remove("app", recursive=True)
    assert [file.path for file in session.files()] == ["/workspace/moved"]


def test_listings_go_through_every_page(client, session, name):
    session.run("mkdir few many; touch few/{1..101} many/{1..1001}")
    assert len({file.path for file in session.files("many")}) == 1001
    published = session.publish("few")
    assert {it.id for it in session.artifacts()} == {it.id for it in published} and len(published) == 101
    for _ in range(100):
        session.list_snapshots()
    assert len({call.id for call in client.calls(conversation=name, function="list_snapshots")}) == 100
    assert len(list(client.calls(user=name, state="finished", outcome="succeeded"))) == 105
    assert [it.conversation for it in client.sessions(user=name, state="live")] == [name]
    with pytest.raises(ValueError, match=r"(?i)nope"):
        next(client.calls(state="nope"))
    assert "run_command" in [it.ruling.subject for it in session.list_functions().functions]


def test_reconciling_keeps_a_conversation_that_starts_meanwhile(daemon, client, name):
    for it in ("kept", "gone"):
        client.open(f"{name}-{it}", scope=name)

    def list_live():
        with Client(daemon.addr) as other:
            other.open(f"{name}-new", scope=name)
        return [*(f"unknown-{n}" for n in range(10_000)), f"{name}-kept"]

    for mistaken in (f"{name}-kept", [{"id": f"{name}-kept"}]):
        with pytest.raises((TypeError, ValueError), match="each as a string"):
            client.reconcile(lambda mistaken=mistaken: mistaken, scope=name)
    assert client.reconcile(list_live, scope=name).retired == [f"{name}-gone"]


def test_snapshots_and_forks(client, session, name, background):
    session.stage({"file": "old"})
    session.snapshot("kept")
    session.stage({"file": "new"})
    fork = session.fork(f"{name}-fork", snapshot="kept")
    restored = background.submit(session.restore, "kept")
    client.approve(next(client.watch_pending(conversation=name)))
    restored.result()
    assert (session.read("file"), fork.read("file"), session.generation) == (b"old", b"old", 2)


def test_a_port_is_forwarded_until_it_is_closed(client, session, name):
    read_until(session.start(["python3", "-c", ECHO_SERVER]).output(), b"\n")
    forward = session.forward(8000, duration=60)
    for size in (1, 3 << 20):
        with socket.create_connection(tuple(forward.address)) as connection:
            connection.sendall(b"x" * size)
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile("rb").read() == b"X" * size
    forward.close()
    assert next(client.calls(conversation=name, function="forward_port")).outcome == pb.OUTCOME_CANCELLED
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(tuple(forward.address))


def test_a_forward_stops_listening_with_its_call_or_its_client(daemon, connect, client, session, name):
    def is_refused(address):
        with socket.socket() as probe:
            return probe.connect_ex(address) != 0

    expiring = tuple(session.forward(8000, duration=0.2).address)
    until("it has stopped listening", lambda: is_refused(expiring))
    other = connect(daemon.addr)
    left_open = tuple(other.session(name).forward(8000).address)
    other.close()
    assert is_refused(left_open) and next(client.calls(conversation=name)).outcome == pb.OUTCOME_CANCELLED


def test_artifacts_and_ports_get_links(client, session, name, tmp_path):
    session.stage({"index.html": "report"})
    [artifact] = session.publish("index.html")
    read_until(session.start("python3 -u -m http.server 8000 --bind 127.0.0.1").output(), b"Serving")
    links = [session.preview_link(8000, duration=60), session.download_link(artifact.id, duration=60)]
    assert [it.id for it in client.links(conversation=name)] == [it.id for it in reversed(links)]
    for link in links:
        assert fetch(link.url).body == b"report"
        client.revoke_link(link.id)
        assert fetch(link.url).status == 404

    session.delete()
    archive = client.session(name)
    archive.fetch_artifact(artifact.id, str(tmp_path / "copy"))
    assert archive.read_artifact(artifact.id) == (tmp_path / "copy").read_bytes() == b"report"


def test_a_user_decides_their_own_calls_alone(start_daemon, connect):
    daemon = start_daemon('orgs.acme.self_approval = ["run_command"]', "--console", "127.0.0.1:0")
    runtime, delegator = (connect(daemon.addr, token=daemon.token(it, it, "acme")) for it in ("runtime", "delegator"))
    own, other = (runtime.open(user, user=user).start("echo hello") for user in ("ada", "bo"))
    ada = connect(daemon.addr, token=delegator.user_token("ada", ttl=60))
    assert [call.id for call in ada.calls()] == [own.id]
    with pytest.raises(errors.CallNotFound):
        ada.approve(other.call)
    assert ada.approve(own.call).decision.user == "ada" and ada.attach(own.id).wait().stdout == b"hello\n"
    assert "/sign-in?code=" in delegator.user_link("ada")
