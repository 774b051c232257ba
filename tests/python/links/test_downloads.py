"""Download links: what they serve, what ends them, and what they cost."""

import hashlib
import http.client
import re
import subprocess
import sys
import uuid

import pytest

from console import CONSOLE, Organization, button
from harness import PATIENCE, until
from links import LINKS, fetch, opened
from sandboxd import Client, errors

CONFIG = """
    functions = {run_command = "enabled", publish_files = "enabled"}
    profiles.tight.limits.transfer_out = "2500B"
"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CONFIG, *LINKS, *CONSOLE)


@pytest.fixture
def session(client):
    return client.open(uuid.uuid4().hex)


def publish(session, content=b"0123456789", name="report.html"):
    session.stage({name: content})
    return session.publish(name)[0].id


def has_open(daemon, name):
    return name in subprocess.run(["ls", "-l", f"/proc/{daemon.pid}/fd"], capture_output=True, text=True).stdout


def test_an_artifact_is_a_named_attachment_on_a_host_of_its_own(daemon, session):
    artifact = publish(session, b"<script>", 'out/zpráva "1";?#.html')
    url = daemon.cli(f"artifacts link -c {session.info.conversation} {artifact} --for 2h").stdout.strip()
    assert re.match(r"http://localhost:\d+/download/[0-9a-f]{40}/", url)
    answer = fetch(url)
    assert (answer.body, answer.headers["content-type"]) == (b"<script>", "application/octet-stream")
    assert answer.headers["content-disposition"] == "attachment; filename*=UTF-8''zpr%C3%A1va%20%221%22%3B%3F%23%2Ehtml"
    assert "sandbox" in answer.headers["content-security-policy"]
    assert fetch(url, method="HEAD").headers["content-length"] == "8"
    secret = url.split("/")[4]
    for other in (
        url.replace("localhost", "127.0.0.1"),
        url.replace("localhost", f"{secret}.localhost"),
        url.replace(secret, "0" * 40),
    ):
        assert fetch(other).status == 404
    assert fetch(f"http://localhost:{daemon.port('console')}/").status == 403
    stored = b"".join(path.read_bytes() for path in (daemon.directory / "state/database").glob("sandboxd*"))
    assert secret.encode() not in stored and secret not in daemon.log()


@pytest.mark.parametrize(
    ("asked", "status", "body", "stated"),
    [
        ("bytes=2-4", 206, b"234", "bytes 2-4/10"),
        ("bytes=7-", 206, b"789", "bytes 7-9/10"),
        ("bytes=-2", 206, b"89", "bytes 8-9/10"),
        ("bytes=8-99", 206, b"89", "bytes 8-9/10"),
        ("bytes=10-", 416, b"", "bytes */10"),
        ("bytes=-99", 200, b"0123456789", None),
        ("bytes=0-1,4-5", 200, b"0123456789", None),
        ("bytes=0-99999999999999999999999", 200, b"0123456789", None),
        ("lines=1", 200, b"0123456789", None),
    ],
)
def test_ranges(session, asked, status, body, stated):
    url = session.download_link(publish(session)).url
    answer = fetch(url, {"Range": asked, "If-Range": fetch(url).headers["etag"]})
    assert (answer.status, answer.body, answer.headers["content-range"]) == (status, body, stated)
    assert fetch(url, {"Range": asked, "If-Range": '"other"'}).status == 200


def test_a_repeat_does_not_undo_a_revocation(client, session):
    artifact = publish(session)
    first, second = (session.download_link(artifact, request_id="link") for _ in range(2))
    assert fetch(second.url).status == 200
    client.revoke_link(first.id)
    assert fetch(second.url).status == 404
    with pytest.raises(errors.Cancelled, match="revoked"):
        session.download_link(artifact, request_id="link")


def test_an_empty_artifact_with_an_invisible_name_is_served_whole(session):
    answer = fetch(session.download_link(publish(session, b"", "\t")).url, {"Range": "bytes=0-"})
    assert (answer.status, answer.body) == (200, b"")


@pytest.mark.parametrize("end", ["expiry", "revocation", "its maker's token", "deletion"])
def test_what_ends_a_link_also_cuts_its_download_off(daemon, end):
    name = uuid.uuid4().hex
    token = daemon.json(f"tokens create {name} --role runtime --org default")
    with Client(daemon.addr, token=token["secret"]) as client:
        session = client.open(name)
        session.run("truncate -s 64M large")
        link = session.download_link(session.publish("large")[0].id, duration=3 if end == "expiry" else None)
        with opened(link.url) as download:
            if end == "revocation":
                daemon.cli(f"links revoke {link.id}")
            elif end == "its maker's token":
                daemon.cli(f"tokens revoke {token['token']['id']}")
            elif end == "deletion":
                session.delete()
            until("it has ended", lambda: fetch(link.url, method="HEAD").status == 404)
            until("it has let go of the file", lambda: not has_open(daemon, link.artifact_id))
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                download.read()
    assert daemon.json(f"links list -c {name}") == []


def test_downloads_count_toward_the_limit_and_are_recorded(daemon, client):
    session = client.open("tight", profile="tight")
    link = session.download_link(publish(session, b"x" * 1000))
    assert [fetch(link.url).status, fetch(link.url, {"Range": "bytes=0-99"}).status] == [200, 206]
    refused = fetch(link.url)
    assert refused.status == 429 and int(refused.headers["retry-after"]) > 3000
    client.revoke_link(link.id)
    entries = [
        (it["action"], it["details"].get("length")) for it in daemon.json("audit list") if it["subject"] == link.id
    ]
    assert sorted(entries, key=str) == [
        ("link.created", None),
        ("link.revoked", None),
        ("link.used", "100"),
        ("link.used", "1000"),
    ]
    assert client.get_call(link.call_id).function == "read_artifact"


def test_a_link_needs_policy_approval_and_its_own_organization(start_daemon, background):
    daemon = start_daemon('functions = {publish_files = "enabled", read_artifact = "confirm"}', *LINKS)
    with Client(daemon.addr) as client, Client(daemon.addr, token=daemon.token("them", "runtime", "other")) as them:
        session = client.open("test")
        artifact = publish(session)
        asked = background.submit(session.download_link, artifact)
        client.approve(next(client.watch_pending()))
        link = asked.result()
        assert list(them.links()) == []
        with pytest.raises(errors.NotFound):
            them.revoke_link(link.id)
        with pytest.raises(errors.InvalidArgument, match="7 days"):
            session.download_link(artifact, duration=8 * 86400)
        daemon.stop()
        daemon.start()
        assert fetch(link.url, port=daemon.port("links")).status == 200
        (daemon.directory / "config.toml").write_text('functions.read_artifact = "disabled"')
        daemon.cli("config reload")
        assert fetch(link.url, port=daemon.port("links")).status == 404


def test_a_damaged_artifact_never_arrives_whole(daemon, session):
    artifact = publish(session)
    (daemon.directory / "state/artifacts" / artifact).write_bytes(b"tampered!!")
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        fetch(session.download_link(artifact).url)


def test_an_operator_sees_and_revokes_a_link(daemon, browser):
    with Organization(daemon, browser) as org:
        session = org.open()
        link = session.download_link(publish(session))
        page = org.page("operator", f"/session?org={org.name}&conversation=chat")
        assert link.url not in page.content()
        button(page, "Revoke").click()
        until("it has ended", lambda: fetch(link.url).status == 404)


@pytest.mark.parametrize(
    ("server", "problem"),
    [
        ('links_url = "http://127.0.0.1:8082"', "needs a host's name"),
        ('links = "0.0.0.0:8082"', "needs tls_cert"),
        ('links = "127.0.0.1:0", console_url = "http://localhost:8080"', "must not be under localhost"),
        (
            'links_url = "https://example.org", console_url = "https://admin.example.org"',
            "must not be under example.org",
        ),
    ],
)
def test_links_never_share_a_name_with_the_console(daemon, tmp_path, server, problem):
    (tmp_path / "bad.toml").write_text(f"server = {{{server}}}")
    checked = daemon.cli(f"config check {tmp_path}/bad.toml", check=False)
    assert checked.returncode != 0 and problem in checked.stderr


def test_links_are_off_by_default(start_daemon):
    with Client(start_daemon().addr) as client, pytest.raises(errors.InvalidArgument, match="--links"):
        client.open("test").preview_link(8000)


PEAK = 'int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])'
IN_PYTHON = f"""
import hashlib, sys, time, sandboxd
session, digest = sandboxd.Client().session("large"), hashlib.sha256()
before = {PEAK}
for at, data in enumerate(session.stream_artifact(sys.argv[1])):
    time.sleep(at == 0)
    digest.update(data)
session.fetch_artifact(sys.argv[1], sys.argv[2])
print(digest.hexdigest(), {PEAK} - before)
"""
IN_NODE = """
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { Client } from "sandboxd";
const [session, digest] = [await new Client().session("large"), createHash("sha256")];
const peak = () => parseInt(readFileSync("/proc/self/status", "utf8").split("VmHWM:")[1]);
const before = peak();
let slowness;
for await (const data of session.streamArtifact(process.argv[1])) {
    await (slowness ??= setTimeout(1000));
    digest.update(data);
}
await session.fetchArtifact(process.argv[1], process.argv[2]);
console.log(digest.digest("hex"), peak() - before);
"""


def test_200_mebibytes_download_with_flat_memory(start_daemon, node_project, tmp_path):
    """Each reader is slow at first, so that whatever would read ahead has the time to."""
    daemon = start_daemon(CONFIG, *LINKS)
    with Client(daemon.addr) as client:
        session = client.open("large")
        session.run("yes sandboxd | head -c 200M >large")
        [artifact] = session.publish("large")
        url = session.download_link(artifact.id).url
    before = daemon.memory("VmHWM")
    with opened(url) as download:
        assert hashlib.file_digest(download, "sha256").hexdigest() == artifact.sha256
    for program in ([sys.executable, "-c", IN_PYTHON], ["node", "--input-type=module", "-e", IN_NODE]):
        command = [*program, artifact.id, tmp_path / "copy"]
        digest, kibibytes = subprocess.check_output(
            command, cwd=node_project, env=daemon.env(), text=True, timeout=PATIENCE
        ).split()
        assert digest == artifact.sha256 and (tmp_path / "copy").stat().st_size == 200 << 20
        assert int(kibibytes) < 100 << 10
        (tmp_path / "copy").unlink()
    assert daemon.memory("VmHWM") - before < 32 << 20
