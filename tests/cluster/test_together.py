"""Three healthy nodes behave as one daemon."""

import hashlib
import http.client
import io
import itertools
import json
import random
import socket
import ssl
import subprocess
import tarfile
import threading
from contextlib import closing
from functools import partial

import grpc
import pytest
from nodes import Cluster, Sleeper, at_once, conversation, outcome_of, raised
from playwright.sync_api import expect
from services import ask

from console import Organization, Visitor, button, chromium, hand_back, opened, review
from documents import workbook
from harness import BINARY, PATIENCE, until
from links import fetch, serve, switched
from mcp_client import connect
from sandboxd import Client, errors
from sandboxd.v1 import call_pb2, tool_calls_pb2, tool_calls_pb2_grpc
from sandboxd.v1.session_pb2 import AgentReport

CONFIG = """
[server]
console = "127.0.0.1:0"
links = "127.0.0.1:0"
e2b = "127.0.0.1:0"
mcp = "127.0.0.1:0"
metrics = "127.0.0.1:0"

[functions]
run_command = "enabled"
run_interactive = "enabled"
publish_files = "enabled"
forward_port = "enabled"

[concurrency]
sessions_per_user = 200
queue_timeout = "2m"

[profiles.default.network]
ask = ["@pypi"]

[profiles.tiny]
image = "tiny"

[orgs.default]
[orgs.other]
[orgs.drifting]
[orgs.careful]
overrides = { run_command = "confirm" }
[orgs.granting]
self_approval = ["run_command", "request_host"]
agents.default.functions = { run_command = "confirm", request_host = "confirm" }
[orgs.four]
concurrency = { commands_per_org = 4 }
[orgs.two-each]
concurrency = { commands_per_user = 2 }
[orgs.few-sessions]
concurrency = { sessions_per_org = 4 }
[orgs.few-pending]
overrides = { run_command = "confirm" }

[approvals]
pending_per_user = 4
"""


@pytest.fixture(scope="module")
def cluster(postgres, objects):
    with Cluster(postgres, objects, CONFIG) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def nodes(cluster):
    return cluster.nodes


def stub(node):
    return grpc.insecure_channel(node.addr, [("grpc.default_authority", "localhost")])


def test_open_on_one_run_through_a_second_approve_on_a_third(cluster, background):
    owner, second, third = cluster.nodes
    runtime, approver = owner.token("backend", "runtime", "careful"), owner.token("desk", "approver", "careful")
    session = cluster.open_on(owner, org="careful")
    session.stage({"job.sh": "echo done"})
    with Client(second.addr, token=runtime) as asking, Client(third.addr, token=approver) as deciding:
        running = background.submit(second.join(session, asking).run, "sh job.sh")
        call = next(deciding.watch_pending())
        assert deciding.read_review_file(call, "/workspace/job.sh") == b"echo done"
        deciding.approve(call)
        result = running.result(PATIENCE)
    assert result.stdout == b"done\n"
    assert (result.call.principal, result.call.decision.principal) == ("backend", "desk")
    assert [result.call.id in node.log() for node in cluster.nodes] == [True, False, False]


def test_a_forwarded_caller_has_only_its_own_rights(cluster):
    owner, second, _ = cluster.nodes
    session = cluster.open_on(owner, org="careful")
    call = hand_back(session.run, "true")
    with Client(second.addr, token=owner.token("stranger", "approver", "other")) as stranger:
        raised(errors.CallNotFound, stranger.approve, call)
    with Client(second.addr, token=owner.token("agent", "runtime", "careful")) as runtime:
        raised(errors.PermissionDenied, runtime.approve, call)
    assert second.client.cancel(call).outcome == call_pb2.OUTCOME_CANCELLED


def test_grants_are_given_listed_and_revoked_on_any_node(cluster, background):
    owner, second, third = cluster.nodes
    session = cluster.open_on(owner, org="granting")
    look_up = "getent ahostsv4 pypi.org"
    with Client(second.addr, token=third.client.user_token("default", org="granting")) as user:
        [commands] = user.approve(hand_back(session.run, "true"), grants="commands").decision.grants
        [host] = user.approve(hand_back(session.request_host, "@pypi")).decision.grants
        assert user.list_grants() == third.client.list_grants(org="granting") == [host, commands]
    assert third.join(session).run(look_up, wait=False).ok

    started = threading.Event()
    loop = f"while {look_up}; do sleep 0.1; done"
    watching = background.submit(session.run, loop, on_output=lambda *_: started.set())
    assert started.wait(PATIENCE)
    third.client.revoke_grant(host.id)
    assert watching.result(PATIENCE).denials[0].ask == "@pypi"
    third.client.revoke_grant(commands.id)
    second.client.cancel(hand_back(session.run, "true"))


def test_a_rehearsal_and_a_fork_are_made_on_the_sessions_node_through_any(cluster):
    owner, second, third = cluster.nodes
    session = cluster.open_on(owner, org="careful")
    rehearsed = second.client.rehearse(hand_back(session.run, "echo $RANDOM | tee number"))
    seen = third.client.read_rehearsal(rehearsed, "stdout")
    name = third.client.approve(rehearsed, snapshot_first=True).decision.snapshot
    assert session.run("echo $RANDOM | tee number", request_id=rehearsed.request_id).stdout == seen

    now = second.join(session).fork(f"{session.info.conversation}.now")
    earlier = third.join(session).fork(f"{session.info.conversation}.earlier", snapshot=name)
    assert now.info.node == earlier.info.node == session.info.node
    assert (third.join(now).read("number"), second.join(earlier).list_files()) == (seen, [])


def test_sessions_spread_and_a_race_to_open_makes_one(cluster, nodes):
    owners = set()
    while len(owners) < 3:
        name = conversation()
        sessions = at_once(partial(node.client.open, name) for node in nodes)
        [(owner, _)] = {(it.info.node, it.info.create_time.ToNanoseconds()) for it in sessions}
        owners.add(owner)
        sessions[0].delete()
        for node in nodes:
            raised(errors.ConversationDeleted, node.client.open, name)
    assert owners == {node.id for node in nodes}


@pytest.mark.parametrize(("org", "users", "limit"), [("four", 3, 4), ("two-each", 1, 2)])
def test_a_limit_on_commands_holds_under_load_from_all_nodes(cluster, nodes, org, users, limit):
    sessions = [cluster.open_on(node, org=org, user=f"user-{at % users}") for at, node in enumerate(nodes)]
    doors = [node.join(session) for node in nodes for session in sessions] * 2
    # By the commands' own account, and not the daemons'.
    line = "date +%s%N; sleep 0.1; date +%s%N"
    batches = at_once(lambda door=door: [door.run(line) for _ in range(2)] for door in doors)
    spans = [tuple(map(int, result.stdout.split())) for batch in batches for result in batch]
    steps = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    assert len(spans) == 36 and max(itertools.accumulate(step for _, step in steps)) <= limit


def test_the_limit_can_be_reached_and_a_slot_passes_to_another_node(cluster, nodes, background):
    sleeper, sessions = Sleeper(), [cluster.open_on(node, org="four") for node in nodes]
    held = [background.submit(outcome_of, partial(session.run, sleeper.line)) for session in sessions[:2] * 2]
    until("four run", lambda: sleeper.count() == 4)
    fifth = background.submit(sessions[2].run, "true")
    until("the fifth is queued", lambda: [it for it in nodes[0].json("calls list --org four") if it["queued_by"]])
    assert not fifth.done()
    sessions[0].delete()
    assert fifth.result(PATIENCE).ok
    sessions[1].delete()
    assert all(isinstance(it.result(PATIENCE), errors.Cancelled) for it in held)


def test_the_limit_on_sessions_holds(nodes):
    opened = at_once(
        partial(outcome_of, partial(node.client.open, conversation(), org="few-sessions")) for node in nodes * 4
    )
    sessions = [it for it in opened if not isinstance(it, errors.ConcurrencyLimit)]
    assert len(sessions) == 4 and all(session.run("true").ok for session in sessions)
    assert [it["state"] for it in nodes[0].json("sessions list --org few-sessions")].count("live") == 4
    sessions[0].delete()
    nodes[1].client.open(conversation(), org="few-sessions")


def test_the_limit_on_pending_calls_holds(cluster, nodes):
    sessions = [cluster.open_on(node, org="few-pending") for node in nodes]
    answers = at_once(partial(outcome_of, partial(session.run, "true", wait=False)) for session in sessions * 3)
    kinds = [type(answer) for answer in answers]
    assert (kinds.count(errors.ApprovalPending), kinds.count(errors.ConcurrencyLimit)) == (4, 5)


def test_a_request_id_acts_once_through_any_node(cluster, nodes):
    session = cluster.open_on(nodes[0])
    doors = [node.join(session) for node in nodes]
    results = at_once(partial(door.run, "echo once >>log; cat log", request_id="same") for door in doors * 2)
    assert len({result.call.id for result in results}) == 1
    assert {result.stdout for result in results} == {session.read("log")} == {b"once\n"}
    raised(errors.RequestIdReused, doors[1].run, "false", request_id="same")


def test_revoking_a_token_ends_its_streams_on_every_node(cluster, nodes):
    owner, second, third = nodes
    secret = owner.token("short-lived", "approver", "careful")
    call = hand_back(cluster.open_on(owner, org="careful", user="revoked").run, "true")
    metadata = [("authorization", f"Bearer {secret}")]
    with stub(second) as channel:
        calls = tool_calls_pb2_grpc.ToolCallsStub(channel)
        streams = [
            calls.WatchPending(tool_calls_pb2.WatchPendingRequest(), metadata=metadata),
            calls.WatchToolCall(tool_calls_pb2.WatchToolCallRequest(id=call.id), metadata=metadata),
        ]
        assert all(next(stream) for stream in streams)
        [token] = [it for it in third.json("tokens list") if it["principal"] == "short-lived"]
        third.cli(f"tokens revoke {token['id']}")
        for stream in streams:
            assert raised(grpc.RpcError, list, stream).code() == grpc.StatusCode.UNAUTHENTICATED
    for node in nodes:
        with Client(node.addr, token=secret) as client:
            raised(errors.Unauthenticated, client.approve, call)
    owner.client.cancel(call)


def test_watch_pending_shows_another_nodes_call_come_and_go(cluster, nodes):
    owner, second, third = nodes
    session = cluster.open_on(owner, org="careful", user="watched")
    before = hand_back(session.run, "true")
    with stub(second) as channel:
        feed = tool_calls_pb2_grpc.ToolCallsStub(channel).WatchPending(tool_calls_pb2.WatchPendingRequest())
        next(it for it in feed if it.id == before.id)
        call = hand_back(session.run, "false")
        assert next(it for it in feed if it.id == call.id).review.digest == call.review.digest
        third.client.reject(call, "no")
        assert next(it for it in feed if it.id == call.id and it.outcome).outcome == call_pb2.OUTCOME_REJECTED
    owner.client.cancel(before)


def test_drift_seen_by_one_node_pauses_the_agent_on_another(cluster, nodes):
    first, second, third = nodes
    whose = {"org": "drifting", "agent": "analyst"}
    session = cluster.open_on(first, **whose, agent_report=AgentReport(purpose="reports"))
    assert session.run("true").ok
    drifted = lambda node: [it["drifted"] for it in node.json("agents list --org drifting")]  # noqa: E731
    until("all know the agent", lambda: all(drifted(node) == [False] for node in nodes))
    # Reported to its owner alone.
    other = cluster.open_on(second, **whose)
    second.client.open(other.info.conversation, **whose, agent_report=AgentReport(purpose="something else"))
    until("all know of the drift", lambda: all(drifted(node) == [True] for node in nodes))
    first.client.cancel(hand_back(session.run, "true"))
    third.cli("agents review analyst --org drifting --yes")
    until("the first knows of the review", lambda: drifted(first) == [False])
    assert session.run("true", wait=False).ok


def test_an_image_is_approved_for_all_and_sessions_go_where_it_is(cluster, nodes):
    first, holder, third = nodes
    with tarfile.open(holder.directory / "tiny.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("usr/bin/nothing"), io.BytesIO())
    digest = holder.json("images import tiny tiny.tar")["digest"]
    state_on = lambda node: {it["digest"]: it["state"] for it in node.json("images list")}.get(digest)  # noqa: E731
    until("all know the image", lambda: all(state_on(node) == "unapproved" for node in nodes))
    raised(errors.ImageNotApproved, first.client.open, conversation(), profile="tiny")
    third.cli(f"images approve {digest}")
    until("all know of the approval", lambda: all(state_on(node) == "approved" for node in nodes))
    assert {node.client.open(conversation(), profile="tiny").info.node for node in nodes * 3} == {holder.id}

    assert first.json(f"images import tiny {holder.directory}/tiny.tar")["state"] == "approved"
    cluster.open_on(first, profile="tiny")
    first.cli("images retire tiny")
    until("all know of the retirement", lambda: all(state_on(node) == "retired" for node in nodes))
    raised(errors.ImageNotApproved, third.client.open, conversation(), profile="tiny")


def test_reconcile_retires_and_restores_on_every_node(cluster, nodes):
    kept, dropped = ([cluster.open_on(node, scope="reconciled") for node in nodes] for _ in range(2))
    names = lambda sessions: sorted(session.info.conversation for session in sessions)  # noqa: E731

    def reconcile(node, live, flags=""):
        (node.directory / "live").write_text("\n".join(names(live)))
        answer = node.json(f"sessions reconcile --scope reconciled --live live {flags}")
        return sorted(answer["retired"]), sorted(answer["restored"])

    assert reconcile(nodes[0], kept, "--dry-run") == (names(dropped), [])
    assert reconcile(nodes[1], kept) == (names(dropped), [])
    for session in dropped:
        raised(errors.SessionRetired, session.run, "true")
    assert reconcile(nodes[2], kept + dropped) == ([], names(dropped))
    assert all(session.run("true").ok for session in kept + dropped)


def test_the_audit_log_is_one_chain(nodes):
    names = [f"audited-{number}" for number in range(18)]
    at_once(partial(node.token, name, "runtime") for node, name in zip(itertools.cycle(nodes), names))
    assert len({node.json("audit verify")["head"] for node in nodes}) == 1
    exported = nodes[0].cli("audit export").stdout
    assert all(name in exported for name in names)


def test_streams_of_files_output_and_stdin_are_forwarded(cluster, nodes):
    owner, second, third = nodes
    session, data = cluster.open_on(owner), random.Random(0).randbytes(12 << 20)
    second.join(session).stage({"large": data})
    assert session.run("sha256sum large").stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()
    assert third.join(session).read("large") == data
    assert third.join(session).run("cat large").stdout == data
    shell = [BINARY, "shell", "-c", session.info.conversation, "--", "wc -c"]
    done = subprocess.run(shell, env=second.env(), input=b"x" * 300_000, capture_output=True, timeout=PATIENCE)
    assert done.stdout.strip() == b"300000", done.stderr


def test_an_artifact_is_in_the_bucket_until_it_is_purged(cluster, nodes):
    owner, second, third = nodes
    # More than one part of an upload.
    session, data = cluster.open_on(owner), random.Random(1).randbytes(11 << 20)
    session.stage({"large": data})
    [artifact] = second.join(session).publish("large")
    assert artifact.id in cluster.objects.names(cluster.database)
    assert not list((owner.directory / "state/artifacts").iterdir())
    late = third.join(session)
    session.delete()
    assert late.read_artifact(artifact.id) == data
    late.delete(purge=True)
    assert artifact.id not in cluster.objects.names(cluster.database)


def test_links_work_through_any_node_and_end_on_all(cluster, nodes):
    owner, _, third = nodes
    session = cluster.open_on(owner, user="links")
    serve(session)
    session.stage({"report": "0123456789"})
    preview, download = session.preview_link(8000), session.download_link(session.publish("report")[0].id)
    for port in (node.port("links") for node in nodes):
        assert b'"size": 300000' in fetch(preview.url, method="POST", body=b"x" * 300_000, port=port).body
        assert fetch(download.url, port=port).body == b"0123456789"
        assert fetch(download.url, {"Range": "bytes=2-4"}, port=port).body == b"234"
        assert fetch(download.url, method="HEAD", port=port).headers["content-length"] == "10"
        assert fetch(session.preview_link(8001).url, port=port).status == 502
    with switched(preview.url, third.port("links")) as connection:
        for link in (preview, download):
            nodes[1].cli(f"links revoke {link.id}")
            assert {fetch(link.url, port=node.port("links")).status for node in nodes} == {404}
        assert connection.recv(1) == b""
    session.delete()


def test_e2b_s_routes_work_through_any_node(cluster, nodes):
    doors = itertools.cycle(f"http://localhost:{node.port('e2b')}" for node in nodes)

    def post(path, headers, body):
        headers = headers | {"Content-Type": "application/json"}
        answer = fetch(next(doors) + path, headers, method="POST", body=json.dumps(body).encode())
        assert answer.status < 300, answer.body
        return json.loads(answer.body or "{}")

    key = {"X-API-KEY": nodes[0].token("program", "runtime")}
    made = post("/v2/sandboxes", key, {"templateID": "base"})
    inside = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    watcher = post("/filesystem.Filesystem/CreateWatcher", inside, {})
    for name in "abc":
        post(f"/files?path={name}", inside, name)
        assert post("/filesystem.Filesystem/GetWatcherEvents", inside, watcher)["events"][0]["name"] == name
    serve(nodes[0].client.session(made["sandboxID"]))
    for _ in nodes:
        assert post("/page", {"Host": f"8000-{made['sandboxID']}.localhost"}, {})["path"] == "/page"
    post(f"/sandboxes/{made['sandboxID']}/timeout", key, {"timeout": 0})
    until("its lease has ended it", lambda: fetch(f"{next(doors)}/health", inside).status == 502)


def test_the_console_of_another_node_reviews_and_approves(cluster, nodes):
    owner, second, third = nodes
    session = cluster.open_on(owner, org="careful", user="console")
    session.stage({"job.sh": "echo from-the-owner"})
    call = hand_back(session.run, "sh job.sh")
    first, visitor = (Visitor(f"http://127.0.0.1:{node.port('console')}") for node in (third, second))
    assert first.post("/sign-in", token=owner.token("desk", "approver", "careful")).status == 303
    # As behind a load balancer.
    visitor.cookie = first.cookie
    assert call.id in visitor.get("/").text
    assert "from-the-owner" in visitor.get(f"/calls/{call.id}/file?path=/workspace/job.sh").text
    digest = visitor.field("digest", f"/calls/{call.id}")
    assert visitor.post(f"/calls/{call.id}/approve", csrf=digest, digest=digest).status == 403
    assert visitor.post(f"/calls/{call.id}/approve", csrf=visitor.csrf(), digest=digest).status == 303
    assert session.run("sh job.sh", request_id=call.request_id).call.decision.principal == "desk"
    with visitor.stream(f"/calls/{call.id}/events") as events:
        assert any(b"from-the-owner" in line for line in events)

    assert visitor.post("/sign-in", token=owner.token("ops", "operator", "careful")).status == 303
    page = visitor.get(f"/session?org=careful&conversation={session.info.conversation}")
    assert page.status == 200 and session.info.conversation in page.text
    whose = {"org": "careful", "conversation": session.info.conversation}
    query = "&".join(f"{key}={value}" for key, value in whose.items())
    assert visitor.post(f"/session/delete?{query}", csrf=visitor.csrf(), **whose).status == 303
    raised(errors.ConversationDeleted, session.run, "true")


def test_a_browser_on_another_node_rehearses_previews_follows_and_searches(cluster, nodes):
    owner, second, _ = nodes
    session = cluster.open_on(owner, org="careful", user="browser")
    session.stage({"sales.xlsx": workbook({"Sales": {"A1": "region"}})})
    with chromium() as browser, Organization(second, browser, "careful") as org:
        page = org.page("approver")
        call = review(page, session.run, ["sh", "-c", "echo Kept-100% | tee kept; exit 3"])
        expect(opened(page, "sales.xlsx").locator("th")).to_have_text("region")
        button(page, "Rehearse").click()
        expect(page.locator("#rehearsal .added span")).to_have_text("Kept-100%")
        watching = org.page("operator", f"/calls/{call.id}")
        button(page, "Approve and keep").click()
        expect(watching.locator("#status")).to_have_text("exited 3")
        for query in ("text=-c+echo+kept-100%25", "status=went_wrong&user=browser", "status=exited_non-zero"):
            watching.goto(f"/calls?{query}")
            expect(watching.locator(".lead code").first).to_contain_text("Kept-100%")
        for query in ("host=none.invalid", "text=kept_100", "status=exited_0&user=browser"):
            assert watching.goto(f"/calls?{query}").ok and "No call matches" in watching.content()
        assert all(watching.goto(path).ok for path in ("/network?host=x", "/audit?action=CALL", "/sessions?sort=cpu"))
        assert not org.mishaps
    assert "tool_calls_by_command" in cluster.sql("SELECT indexname FROM pg_indexes")


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_mcp_through_another_node(cluster, nodes, transport):
    owner, second, _ = nodes
    session = cluster.open_on(owner)
    with connect(second, owner.token("model", "runtime"), transport, conversation=session.info.conversation) as model:
        model.resume(model.call("write_file", path="note", content="by mcp")["id"])
        done = model.resume(model.call("run_command", command="cat note")["id"]).structured_content
    assert done["stdout"] == "by mcp" and session.read("note") == b"by mcp"
    assert owner.client.get_call(done["id"]).principal == "model"


def test_a_draining_node_gets_no_sessions_and_finishes_its_commands(cluster, nodes, background):
    leaving, second, _ = nodes
    session, sleeper = cluster.open_on(leaving, second), Sleeper()
    running = background.submit(session.run, f"({sleeper.line}); echo finished", request_id="last")
    until("it runs", sleeper.count)
    draining = background.submit(leaving.cli, "drain")
    try:
        until("all know", lambda: all(node.states()[leaving.id] == "draining" for node in nodes))
        assert leaving.id not in {node.client.open(conversation()).info.node for node in nodes * 3}
        raised(errors.Draining, session.run, "true")
        assert not draining.done()
        sleeper.end()
        assert running.result(PATIENCE).stdout == b"finished\n"
        draining.result(PATIENCE)
    finally:
        leaving.cli("drain --undo")
    cluster.await_whole()
    assert session.run("true").ok


def test_readiness_needs_no_token_and_follows_draining(cluster, nodes):
    ready = lambda: ask(nodes[0].port("metrics"), "/ready")[0]  # noqa: E731
    before = ready()
    nodes[0].cli("drain --no-wait")
    meanwhile = ready()
    nodes[0].cli("drain --undo")
    cluster.await_whole()
    assert (before, meanwhile, ready()) == (200, 503, 200)


def test_a_differing_configuration_is_reported(cluster, nodes):
    first, second, odd = nodes
    differing = lambda: [it["id"] for it in first.json("nodes") if it["config_differs"]]  # noqa: E731
    assert differing() == []
    odd.configure(cluster.config().replace("pending_per_user = 4", "pending_per_user = 5"))
    odd.cli("config reload")
    until("it is reported", lambda: differing() == [odd.id])
    assert "(differs)" in first.cli("nodes").stdout
    until("it is logged", lambda: f'configuration differs node="{odd.id}"' in second.log())
    odd.configure(cluster.config())
    odd.cli("config reload")
    until("they agree again", lambda: differing() == [])


@pytest.mark.parametrize("has_certificate", [False, True])
def test_the_port_for_nodes_refuses_an_unlisted_client(nodes, tmp_path, has_certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if has_certificate:
        pem = tmp_path / "unlisted.pem"
        subject = ["-subj", "/CN=unlisted", "-addext", "basicConstraints=CA:FALSE", "-keyout", pem, "-out", pem]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run(["openssl", "req", "-x509", *key, *subject], check=True, capture_output=True)
        tls.load_cert_chain(pem)
    address = ("127.0.0.1", nodes[0].port("cluster"))
    alert = "UNKNOWN_CA" if has_certificate else "CERTIFICATE_REQUIRED"
    with pytest.raises(ssl.SSLError, match=alert), tls.wrap_socket(socket.create_connection(address, PATIENCE)) as it:
        it.recv(1)


def test_the_port_for_nodes_speaks_nothing_in_the_clear(nodes):
    with closing(http.client.HTTPConnection("127.0.0.1", nodes[0].port("cluster"), PATIENCE)) as plain:
        plain.request("GET", "/")
        raised((http.client.HTTPException, OSError), plain.getresponse)
