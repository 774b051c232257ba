"""No tenant takes the state disk's floor or another's room, and a full disk never keeps the daemon from recovering."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness import BINARY, PATIENCE, until
from host import Host, MiB, works
from sandboxd import Client, Result, Session, errors

FLOOR = 100 * MiB
#: What the database and the overdrafts may take of the floor.
SLACK = 8 * MiB
CONFIG = f"""
functions = {{run_command = "enabled", publish_files = "enabled", reset_workspace = "enabled"}}
storage.min_free = {FLOOR}
profiles.default.limits = {{transfer_in = "100GiB", transfer_out = "100GiB"}}
[orgs]
default = {{}}
greedy = {{}}
other = {{}}
third = {{}}
reviewed.overrides.publish_files = "confirm"
limited.storage.size_per_org = "64MiB"
small.storage.size_per_org = "8MiB"
"""


@pytest.fixture
def client(host: Host) -> Client:
    host.mount_disk("state", 400 * MiB)
    return host.start(base=CONFIG)


@pytest.fixture
def floor_is_kept(host: Host, client: Client) -> Iterator[None]:
    """Watches the free space throughout the test, and once more when every workspace has been written out."""
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(host.free())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
        host.inside(host.daemon.restart)
    finally:
        done.set()
        watcher.join()
    assert min(*readings, host.free()) > FLOOR - SLACK
    assert "could not be written out" not in host.daemon.log()


def limit_of(host: Host, action: Callable[[], object]) -> str | None:
    """The limit of the state disk that the action runs into, if it does."""
    try:
        result = action()
    except errors.ApprovalPending:
        return None
    except errors.PartialPublish:
        return "storage"
    except errors.SandboxError as error:
        assert str(host.directory) not in str(error) and "No space" not in str(error)
        assert error.metadata.get("limit") in ("min_free", "size_per_org"), f"{error.reason}: {error}"
        return error.metadata["limit"]
    return "storage" if isinstance(result, Result) and "storage" in result.limits_hit else None


def publish_again(session: Session) -> None:
    session.run("[ -e file ] || head -c 20M /dev/zero >file")
    session.publish("file", wait=False)


GREED: dict[str, Callable[[Session], object]] = {
    "output": lambda session: session.run("head -c 16M /dev/zero; head -c 16M /dev/zero >&2"),
    "dd": lambda session: session.run("dd if=/dev/zero of=$RANDOM bs=1M count=2000"),
    "fallocate": lambda session: session.run(
        "fallocate -l 30M $$ && dd if=/dev/zero of=$$ bs=1M count=30 conv=notrunc"
    ),
    "uploads": lambda session: session.stage({os.urandom(8).hex(): bytes(20 * MiB)}),
    "publishes": publish_again,
}


@pytest.mark.usefixtures("floor_is_kept")
@pytest.mark.parametrize(("greed", "org"), [*((it, "greedy") for it in GREED), ("publishes", "reviewed")])
def test_a_greedy_session_is_stopped_and_its_neighbours_are_spared(host: Host, client: Client, greed: str, org: str):
    greedy = client.open("greedy", org=org)
    neighbour = client.open("neighbour", org="other")
    assert any(limit_of(host, partial(GREED[greed], greedy)) for _ in range(40))
    for _ in range(3):
        limit_of(host, partial(GREED[greed], greedy))

    works(neighbour)
    works(client.open("newcomer", org="third"))
    for session in (neighbour, client.open("colleague", org=org)):
        assert session.run("head -c 2M /dev/urandom >kept; sync -f kept").ok
    kept = neighbour.read("kept")
    assert greedy.run("echo it can still look").stdout == b"it can still look\n"

    host.inside(host.daemon.restart)
    assert (neighbour.read("kept"), neighbour.generation) == (kept, 1)
    greedy.reset()
    greedy.delete(purge=True)
    assert neighbour.run("head -c 150M /dev/zero >large").ok


@pytest.mark.usefixtures("floor_is_kept")
def test_writers_that_race_and_never_give_up_are_stopped_by_name(client: Client, background: ThreadPoolExecutor):
    neighbour = client.open("neighbour", org="other")
    sessions = [client.open(f"greedy-{number}", org="greedy") for number in range(3)]
    endless = "while :; do cat /dev/zero >>file; sleep 0.02; done 2>/dev/null"
    for run in [background.submit(session.run, endless) for session in sessions]:
        with pytest.raises(errors.DiskLimit) as stopped:
            run.result()
        assert stopped.value.metadata["limit"] == "min_free" and "storage" in stopped.value.result.limits_hit
    works(neighbour)
    assert all(session.run("rm file").ok for session in sessions)
    works(sessions[0])


def test_a_job_that_no_longer_grows_outlives_the_loss_of_its_room(host: Host, client: Client):
    large = client.open("large", org="other")
    server = "until [ -s go ]; do sleep 0.05; done; seq 99999; exec sleep 600"
    started = large.run(f"head -c 150M /dev/zero >file; sync -f .; echo >ready; ({server}) &")
    # Time is what is tested here: a disk counts as growing for three seconds.
    time.sleep(3.5)
    host.path("state/ballast").write_bytes(bytes(host.free() - FLOOR))
    waited = large.run("mv ready go; until pgrep -fx 'sleep 600'; do sleep 0.05; done", timeout=10)
    assert waited.ok and "storage" in waited.limits_hit
    client.cancel(started.call)
    [job] = large.run("true").call.result.ended_jobs
    assert "the end of its output was not kept" in job.cause


@pytest.mark.usefixtures("floor_is_kept")
def test_two_hundred_publishes_at_once_share_the_room(host: Host, client: Client):
    greedy, neighbour = client.open("greedy", org="reviewed"), client.open("neighbour", org="other")
    assert greedy.run("head -c 50M /dev/zero >file").ok
    with ThreadPoolExecutor(200) as threads:
        attempts = [threads.submit(limit_of, host, partial(greedy.publish, "file", wait=False)) for _ in range(200)]
        works(neighbour)
        limits = [attempt.result() for attempt in attempts]
    assert set(limits) == {None, "min_free"} and limits.count(None) <= 4
    works(neighbour)


def test_an_organizations_limit_covers_all_that_it_holds_and_outlasts_a_restart(host: Host, client: Client):
    first, second = (client.open(name, org="limited") for name in ("first", "second"))
    assert first.run("head -c 15M /dev/zero >file; head -c 10M /dev/zero").ok
    first.publish("file")
    upload = partial(second.stage, {"file": bytes(15 * MiB)})
    assert limit_of(host, upload) == "size_per_org"
    assert limit_of(host, partial(second.run, "head -c 30M /dev/zero >file"))
    assert second.run("rm file").ok
    assert client.open("free", org="other").run("head -c 100M /dev/zero >file").ok

    host.inside(host.daemon.restart)
    until("what is on the disk has been counted", lambda: limit_of(host, partial(second.stage, {"f": bytes(13 * MiB)})))
    first.delete(purge=True)
    upload()


def test_records_count_toward_the_limit_too(host: Host, client: Client):
    greedy = client.open("greedy", org="small")
    large = partial(greedy.run, "true", env={f"V{number}": "x " * 60_000 for number in range(10)})
    assert any(limit_of(host, large) == "size_per_org" for _ in range(20))
    works(client.open("neighbour", org="other"))


def test_starting_resetting_and_deleting_work_on_a_disk_that_something_else_has_filled(host: Host, client: Client):
    sessions = [client.open(name) for name in ("reset", "deleted", "purged")]
    for session in sessions:
        works(session)
        session.run("sync -f .; sleep 600 &")
    host.daemon.kill()
    host.until_no_disk_is_attached()
    ballast = host.fill()
    host.inside(host.daemon.start)

    for recover in (sessions[0].reset, sessions[1].delete, partial(sessions[2].delete, purge=True)):
        host.fill()
        recover()
    host.fill()
    assert limit_of(host, partial(client.open, "new")) == "min_free"
    ballast.unlink()
    until("the room is free", lambda: host.free() > 2 * FLOOR)
    works(sessions[0])
    until("the reserve is whole", lambda: host.path("state/database/reserve").stat().st_size == 16 * MiB)
    host.daemon.cli("audit verify")


def test_a_start_that_has_no_room_at_all_fails_at_once(host: Host, client: Client, background: ThreadPoolExecutor):
    said = bytearray()
    background.submit(client.open("c").run, "echo on; sleep 600", on_output=lambda _, data: said.extend(data))
    until("it runs", lambda: said)
    host.daemon.stop(signal.SIGKILL)
    host.until_no_disk_is_attached()
    host.path("state/database/reserve").unlink()
    for folder in ("spares", "spool"):
        for file in host.path(f"state/{folder}").iterdir():
            file.unlink()
    ballast = host.fill()

    serve = [BINARY, "serve", "--config", "config.toml", "--state-dir", "state", "--socket", "socket"]
    failed = host.inside(partial(subprocess.run, serve, cwd=host.directory, capture_output=True, timeout=PATIENCE))
    assert failed.returncode == 1 and (b"No space" in failed.stderr or b"disk" in failed.stderr), failed.stderr
    ballast.unlink()
    until("the room is free", lambda: host.free() > 2 * FLOOR)
