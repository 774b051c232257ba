"""Addresses, broken streams, and a daemon that dies."""

import os
import signal
import subprocess

import pytest

from harness import ENABLED, until
from relay import Relay
from sandboxd import Client, errors


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_run_is_interrupted_by_the_daemons_end_and_the_files_stay(daemon, session, how):
    session.stage({"input": "staged\n"})
    line = "echo once >>log; echo started; sleep 1000"
    with pytest.raises(errors.Interrupted) as raised:
        session.run(line, on_output=lambda *_: daemon.restart(how))
    error = raised.value
    assert (error.started, error.retry) == (True, "new_id")
    assert (error.result.outcome, error.result.stdout) == ("interrupted", b"started\n")
    assert "[stdout]\nstarted\nNext: " in error.render()
    with pytest.raises(errors.Interrupted):
        session.run(line, request_id=error.request_id)
    assert session.run("cat input log").stdout == b"staged\nonce\n" and session.generation == 1


def test_a_daemon_that_stays_away_leaves_an_id_to_come_back_with(daemon):
    with Client(daemon.addr, reconnect_timeout=0.2) as client, pytest.raises(errors.Unavailable) as raised:
        client.open("test").run("echo; sleep 1000", on_output=lambda *_: daemon.kill())
    daemon.start()
    with Client(daemon.addr) as client, pytest.raises(errors.Interrupted):
        client.open("test").run("echo; sleep 1000", request_id=raised.value.request_id)


def test_broken_streams_lose_and_repeat_nothing(daemon):
    data = os.urandom(24 << 20)
    with Relay(daemon) as relay, Client(relay.addr) as client:
        session = client.open("test")
        relay.cut_after(5 << 20, "up")
        session.stage({"data": data})
        relay.cut_after(5 << 20, "down")
        assert session.read("data") == data
        relay.cut_after(3 << 20, "down")
        result = session.run("echo once >>log; head -c 2M data >&2; head -c 4M data")
        assert (result.stderr, result.stdout) == (data[: 2 << 20], data[: 4 << 20])
        relay.cut_after(100, "down")
        session.move("log", "moved")
        relay.cut_after(100, "down")
        assert session.run("echo twice >>moved; cat moved").stdout == b"once\ntwice\n"
        assert relay.cuts == 5


def test_closing_a_client_ends_its_waits(daemon, background):
    client = Client(daemon.addr, reconnect_timeout=1e9)
    session = client.open("test")
    run = background.submit(session.run, "sleep 1000")
    until("it runs", lambda: daemon.json("calls list"))
    client.close()
    assert isinstance(run.exception(), errors.Unavailable)


def test_no_daemon_is_reported_without_waiting_for_one(tmp_path):
    with Client(f"unix:{tmp_path}/none", reconnect_timeout=1e9) as client, pytest.raises(errors.Unavailable):
        client.open("test")


@pytest.mark.parametrize("addr", ["http://sandboxd.invalid:1", "localhost:1", "/a/path"])
def test_an_unsafe_or_unclear_address_is_refused(addr):
    with pytest.raises(ValueError, match="https://"):
        Client(addr)


def test_loopback_tcp_needs_a_token(start_daemon):
    daemon = start_daemon(f'{ENABLED}[server]\nlisten = "127.0.0.1:0"')
    addr = f"http://127.0.0.1:{daemon.port('grpc')}"
    with Client(addr) as client, pytest.raises(errors.Unauthenticated):
        client.open("test")
    with Client(addr, token=daemon.token("bot", "runtime")) as client:
        assert client.open("test").run("true").call.principal == "bot"


def test_tls_is_set_up_from_the_environment_and_verified(start_daemon, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=DNS:localhost"], cwd=tmp_path, check=True)
    tls = f'tls_cert = "{tmp_path}/cert"\ntls_key = "{tmp_path}/key"'
    daemon = start_daemon(f'{ENABLED}[server]\nlisten = "127.0.0.1:0"\n{tls}')
    monkeypatch.setenv("SANDBOXD_ADDR", f"https://localhost:{daemon.port('grpc')}")
    monkeypatch.setenv("SANDBOXD_TOKEN", daemon.token("bot", "runtime"))
    with Client() as client, pytest.raises(errors.Unavailable):
        client.open("test")
    monkeypatch.setenv("SANDBOXD_CA", str(tmp_path / "cert"))
    with Client() as client:
        assert client.open("test").run("true").ok
