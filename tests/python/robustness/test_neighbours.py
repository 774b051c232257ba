"""What one tenant holds of the daemon's memory, threads and locks is bounded, and keeps nobody else waiting."""

import fcntl
import os
import socket
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import urlopen

import pytest

from harness import until
from host import CONFIG, Host, MiB, works
from http2 import Http2
from sandboxd import Client, Session, errors
from sandboxd.v1.call_pb2 import Command
from sandboxd.v1.sandbox_pb2 import PublishFilesRequest, ReadArtifactRequest, ReadFileRequest, RunCommandRequest
from sandboxd.v1.session_pb2 import SessionRef
from sandboxd.v1.tool_calls_pb2 import GetToolCallRequest, WatchToolCallRequest

ROOMY = """
server.metrics = "127.0.0.1:0"
profiles.roomy.limits.transfer_out = "100GiB"
"""
GREEDY = SessionRef(org="greedy", conversation="c")


def gauge(host: Host, name: str) -> int:
    page = host.inside(lambda: urlopen(f"http://127.0.0.1:{host.daemon.port('metrics')}/metrics").read().decode())
    return int(page.partition(f"\nsandboxd_{name} ")[2].split()[0])


def connect(host: Host, stack: ExitStack, token: str, window: int = 65535) -> Http2:
    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
    connection.connect(str(host.directory / "socket"))
    return Http2(connection, token, window)


def large_record(session: Session) -> GetToolCallRequest:
    return GetToolCallRequest(id=session.run("true", env={f"V{n}": "x " * 60_000 for n in range(8)}).call.id)


def repeat_of_a_command(session: Session) -> RunCommandRequest:
    session.run("cat file", request_id="r")
    return RunCommandRequest(session=GREEDY, request_id="r", command=Command(shell="cat file"))


LARGE_ANSWERS: dict[str, Callable[[Session], object]] = {
    "Sandbox/ReadFile": lambda _: ReadFileRequest(session=GREEDY, path="file"),
    "Sandbox/ReadArtifact": lambda session: ReadArtifactRequest(session=GREEDY, id=session.publish("file")[0].id),
    "Sandbox/RunCommand": repeat_of_a_command,
    "ToolCalls/WatchToolCall": lambda session: WatchToolCallRequest(id=session.run("cat file").call.id),
    "ToolCalls/GetToolCall": large_record,
}


@pytest.mark.parametrize(
    ("method", "window"), [*((it, 65535) for it in LARGE_ANSWERS), ("Sandbox/ReadFile", 1 << 30)], ids=str
)
def test_six_hundred_unread_answers_take_bounded_memory_which_comes_back(host: Host, method: str, window: int):
    """With a large window the answers wait for the socket, and with a small one for the window."""
    neighbour = host.start(ROOMY).open("c", org="other", profile="roomy")
    token = host.daemon.token("greedy", "runtime", "greedy")
    with Client(host.daemon.addr, token=token) as client:
        greedy = client.open("c", profile="roomy")
        for session in (greedy, neighbour):
            assert session.run("head -c 8M /dev/zero >file").ok
        request = LARGE_ANSWERS[method](greedy).SerializeToString()
    before = host.daemon.memory()

    with ExitStack() as stack:
        reader = connect(host, stack, token, window)
        for _ in range(600):
            reader.ask(f"/sandboxd.v1.{method}", request)
        until("every request has been answered", lambda: gauge(host, "open_requests") >= 20 and is_at_rest(host))
        assert gauge(host, "unsent_bytes") > 8 * MiB
        works(neighbour)
        with Client(host.daemon.addr, token=token) as client:
            assert client.open("c", profile="roomy").run("echo not stuck").stdout == b"not stuck\n"
        assert neighbour.read("file") == bytes(8 * MiB)
        assert host.daemon.memory() - before < 96 * MiB
    until("the answers are dropped", lambda: gauge(host, "unsent_bytes") == gauge(host, "open_requests") == 0)
    until("the memory is back", lambda: host.daemon.memory() - before < 16 * MiB)


def test_unread_streams_of_pending_calls_keep_no_connection_to_the_database(host: Host):
    client = host.start(ROOMY + 'orgs = {greedy.overrides.run_command = "confirm", other = {}}')
    greedy, neighbour = client.open("c", org="greedy"), client.open("c", org="other")
    for number in range(20):
        with pytest.raises(errors.ApprovalPending):
            greedy.run(f"echo {number}", wait=False)
    with ExitStack() as stack:
        reader = connect(host, stack, host.daemon.token("greedy", "approver", "greedy"), window=1)
        for _ in range(50):
            reader.ask("/sandboxd.v1.ToolCalls/WatchPending", b"")
        until("every stream waits", lambda: gauge(host, "open_requests") >= 50 and is_at_rest(host))
        works(neighbour)
        assert host.daemon.json("calls list --org other")


def is_at_rest(host: Host) -> bool:
    """Whether the daemon uses next to no processor time for half a second."""

    def ticks() -> int:
        return sum(map(int, Path(f"/proc/{host.daemon.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    before = ticks()
    time.sleep(0.5)
    return ticks() - before < 5


def test_a_token_whose_messages_never_finish_arriving_leaves_room_for_others(host: Host):
    neighbour = host.start(ROOMY).open("c", org="other", profile="roomy")
    token = host.daemon.token("greedy", "runtime", "greedy")
    with ExitStack() as stack:
        senders = [connect(host, stack, token) for _ in range(40)]
        with ThreadPoolExecutor(len(senders)) as threads:
            list(threads.map(lambda sender: sender.begin("/sandboxd.v1.Sandbox/RunCommand", 4 * MiB), senders))
        assert sum(sender.has_been_refused() for sender in senders) == 32
        neighbour.stage({"large": bytes(8 * MiB)})
        assert host.daemon.memory() < 128 * MiB


def test_file_work_takes_a_few_threads_however_much_is_asked(host: Host):
    client = host.start(ROOMY, CONFIG.replace('publish_files = "enabled"', 'publish_files = "confirm"'))
    greedy = client.open("c", org="greedy", profile="roomy")
    assert greedy.run("head -c 4M /dev/zero >file").ok
    request = PublishFilesRequest(session=GREEDY, paths=["file"]).SerializeToString()
    threads = []

    def all_are_pending() -> bool:
        threads.append(len(os.listdir(f"/proc/{host.daemon.pid}/task")))
        return gauge(host, "pending_approvals") == 60

    with ExitStack() as stack:
        sender = connect(host, stack, host.daemon.token("greedy", "runtime", "greedy"))
        before = len(os.listdir(f"/proc/{host.daemon.pid}/task"))
        for _ in range(60):
            sender.ask("/sandboxd.v1.Sandbox/PublishFiles", request)
        until("all are copied", all_are_pending)
    assert max(threads) - before < 16


def test_a_session_whose_disk_is_stuck_delays_no_others_expiry(host: Host, background: ThreadPoolExecutor):
    client = host.start('lifecycle = {suspend_after = "1ms", expire_after = "5s"}')
    stuck = client.open("stuck")
    [disk] = host.path("state/sessions").glob("*/disk")
    host.until_no_disk_is_attached()
    with disk.open() as image:
        # The daemon takes this for a sandbox that has not let go of the disk yet, and waits a minute for it.
        fcntl.flock(image, fcntl.LOCK_EX)
        waiting = background.submit(stuck.run, "true")
        client.open("idle")
        until("the other is erased", lambda: host.daemon.json("sessions show idle")["generation"] == 2)
        assert not waiting.done()
    assert waiting.result().ok


def test_a_slow_commit_for_one_conversation_holds_up_no_others_loading(host: Host, background: ThreadPoolExecutor):
    client = host.start(ROOMY)
    client.open("old")
    host.inside(host.daemon.restart)
    with closing(sqlite3.connect(host.directory / "state/database/sandboxd.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")
        opening = background.submit(client.open, "new")
        until("it waits for the database", lambda: gauge(host, "live_sessions") == 1)
        assert host.daemon.json("sessions show old")["state"] == "suspended"
        assert not opening.done()
    assert opening.result().run("true").ok
