"""A sandbox's ports, by the names that `get_host` gives."""

import json
import socket

from e2b import Sandbox

from harness import HELPERS, PATIENCE, until


def serve(sandbox):
    sandbox.files.write("web_server.py", (HELPERS / "web_server.py").read_text())
    server = sandbox.commands.run("python3 web_server.py 2>/dev/null", background=True)
    assert next(iter(server))[0] == "ready\n"
    server.disconnect()
    return {"Host": sandbox.get_host(8000)}


def test_a_port_is_public_to_whoever_knows_its_name_until_the_sandbox_ends(door, sandbox, background):
    host = serve(sandbox)
    assert host["Host"] == f"8000-{sandbox.sandbox_id}.localhost:8083"
    answers = list(background.map(lambda n: door.ask(f"/{n}", host, b"x" * 100_000), range(16)))
    assert [json.loads(text)["path"] for _, text in answers] == [f"/{n}" for n in range(16)]
    assert len(door.calls(sandbox.sandbox_id, "--function forward_port")) == 1
    with socket.create_connection(("127.0.0.1", 8083), PATIENCE) as connection:
        asking = f"GET /switch HTTP/1.1\r\nHost: {host['Host']}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        connection.sendall(asking.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 101")
        connection.sendall(b"ping")
        assert connection.recv(4) == b"PING"
    status, text = door.ask("/", {"Host": sandbox.get_host(8001)})
    assert status == 502 and "port is not open" in text
    assert "does not offer the code interpreter" in door.ask("/execute", {"Host": sandbox.get_host(49999)})[1]

    sandbox.pause()
    assert door.ask("/", host)[0] == 502
    assert door.ask("/", serve(sandbox.connect()))[0] == 200
    sandbox.kill()
    assert door.ask("/", host)[0] == 502


def test_a_private_port_needs_the_traffic_token_which_does_nothing_else(door, sandbox):
    with Sandbox.create(network={"allow_public_traffic": False}) as private:
        host, token = serve(private), {"e2b-traffic-access-token": private.traffic_access_token}
        assert door.ask("/", host)[0] == 502
        by_headers = {"E2b-Sandbox-Id": private.sandbox_id, "E2b-Sandbox-Port": "8000"}
        for address in (host, by_headers):
            received = json.loads(door.ask("/", address | token | {"Origin": "https://app.invalid"})[1])["headers"]
            assert received["origin"] == "https://app.invalid" and not [name for name in received if "e2b" in name]
        assert door.ask("/", {"Host": sandbox.get_host(8000)} | token)[0] == 403
        as_access = {"E2b-Sandbox-Id": private.sandbox_id, "X-Access-Token": private.traffic_access_token}
        assert door.ask("/files?path=web_server.py", as_access)[0] == 403


def test_a_port_waits_for_approval_and_a_rejected_one_is_not_asked_for_again(door, watched, background):
    with door.approver(lambda _: None):
        host = serve(watched)
    visit = background.submit(door.ask, "/", host)
    call = door.pending(watched.sandbox_id)
    assert (call["principal"], call["arguments"]["port"]) == ("visitor:", "8000") and "link" in call["arguments"]
    door.approve(call)
    assert visit.result()[0] == 200

    other = {"Host": watched.get_host(8001)}
    visit = background.submit(door.ask, "/", other)
    door.reject(door.pending(watched.sandbox_id), "Not that port")
    for status, text in (visit.result(), door.ask("/", other)):
        assert status == 403 and "Not that port" not in text
    assert len(door.calls(watched.sandbox_id, "--function forward_port")) == 2


def test_visitors_cannot_flood_approvers_or_the_record(door, watched, background):
    visits = [background.submit(door.ask, "/", {"Host": watched.get_host(9000 + n)}) for n in range(16)]
    until("each is pending", lambda: len(door.calls(watched.sandbox_id, "--pending")) == len(visits))
    assert door.ask("/", {"Host": watched.get_host(8000)})[0] == 429
    with Sandbox.create(api_key=door.key("watched"), metadata={"sandboxd_agent": "strict"}) as closed:
        status, text = door.ask("/", {"Host": closed.get_host(8000)})
        assert status == 403 and "strict" not in text and door.calls(closed.sandbox_id) == []


def test_a_public_port_outlasts_the_change_of_a_key(door):
    old = door.json("tokens create program --role runtime --org free --e2b")
    with Sandbox.connect(Sandbox.create(api_key=old["secret"]).sandbox_id) as sandbox:
        door.cli(f"tokens revoke {old['token']['id']}")
        assert door.ask("/", serve(sandbox))[0] == 200
