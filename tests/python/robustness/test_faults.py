"""When the host fails, or a session takes all that it can, errors are recoverable and service goes on. Needs root."""

import os
import resource
import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import pytest

from harness import HELPERS, until
from host import Host, MiB, works
from sandboxd import Result, Session, errors
from sandboxd.v1 import call_pb2


def failure_of(action: Callable[[], object]) -> errors.SandboxError | None:
    """The action succeeds, or the daemon says that it may yet."""
    try:
        action()
    except errors.SandboxError as error:
        assert error.recoverable and not isinstance(error, errors.Unavailable), f"{error.reason}: {error}"
        return error
    return None


def test_a_full_state_disk(host: Host) -> None:
    host.mount("state", "size=64M")
    client = host.start()
    session = client.open("old")
    works(session)
    session.run("sync")

    ballast = host.fill()
    refused = [
        lambda: client.open("new"),
        lambda: session.stage({"late": "data"}, request_id="stage"),
        lambda: session.publish("proof", request_id="publish"),
    ]
    assert all(failure_of(action) for action in refused)
    # The database may have room left in its log.
    runs = (partial(session.run, f"echo {n} >>/dev/shm/ran", request_id=f"run-{n}") for n in range(1000))
    last, error = next((run, error) for run in runs if (error := failure_of(run)))
    assert (error.reason, error.retry) == ("PROVIDER_ERROR", "same_id")

    ballast.unlink()
    for action in [*refused, last]:
        action()
    ran = session.read("/dev/shm/ran").split()
    assert ran == [str(n).encode() for n in range(len(ran))]
    works(session)
    works(client.open("new"))
    host.daemon.cli("audit verify")


def test_files_that_a_full_state_disk_could_not_take_are_not_lost_in_silence(host: Host) -> None:
    host.mount("state", "size=64M")
    session = host.start().open("c")
    data = os.urandom(MiB).hex().encode()
    session.stage({"kept": data})
    ballast = host.fill()
    # Its disk is written out as its sandbox ends.
    for init in host.daemon.inits():
        os.kill(init.pid, signal.SIGKILL)
    failure_of(lambda: session.run("true"))

    ballast.unlink()
    if session.generation == 1:
        with suppress(errors.WorkspaceReset):
            assert session.read("kept") == data
    works(session)


def test_descriptors_run_out_at_each_step_in_turn(host: Host) -> None:
    client = host.start()
    works(session := client.open("old"))
    pid = host.daemon.pid
    assert pid
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)

    def leave(room: int) -> None:
        taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        [limit] = islice((number for number in count() if number not in taken), room, room + 1)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))

    def open_another() -> None:
        try:
            client.open(name := f"new-{next(names)}").run("true")
        finally:
            client_delete(name)

    def client_delete(name: str) -> None:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
        host.daemon.cli(f"sessions delete {name}")

    names = count()
    for action in [
        lambda: session.run("cat", stdin=b"input", list_changes=True),
        lambda: session.stage({"a/b": "data"}),
        lambda: session.read("proof"),
        lambda: session.list_files(),
        lambda: session.publish("proof"),
        open_another,
    ]:
        for room in range(100):
            leave(room)
            error = failure_of(action)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
            if not error:
                break
        assert 0 < room < 99

    leave(0)
    with socket.socket(socket.AF_UNIX) as waiting:
        waiting.connect(str(host.daemon.directory / "socket"))
        assert failure_of(lambda: session.run("true"))
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
        waiting.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert waiting.recv(1)
    works(session)
    assert session.generation == 1
    session.delete(purge=True)
    host.until_no_disk_is_attached()
    assert not list(host.path("state/sessions").iterdir()) + list(host.path("state/spool").iterdir())


def overwrite(disk: Path, start: int, end: int) -> None:
    with disk.open("r+b") as file:
        file.seek(start)
        file.write(b"\xa5" * (end - start))


DAMAGE: dict[str, Callable[[Path], object]] = {
    "missing": Path.unlink,
    "cut short": lambda disk: os.truncate(disk, MiB),
    "superblock, but for its magic and state": lambda disk: overwrite(disk, 1024, 1024 + 0x38),
    "all but the superblock": lambda disk: overwrite(disk, 4096, 16 * MiB),
    "all but the superblock and the groups": lambda disk: overwrite(disk, 8192, 16 * MiB),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_workspace_disk(host: Host, damage: str) -> None:
    session = host.start('lifecycle.suspend_after = "1ms"').open("c")
    session.stage({"lost": "data"})
    host.until_no_disk_is_attached()
    [disk] = host.path("state/sessions").glob("*/disk")
    DAMAGE[damage](disk)

    with pytest.raises(errors.WorkspaceReset) as reset:
        session.run("cat lost")
    assert reset.value.recoverable
    assert (reset.value.metadata["cause"], reset.value.metadata["lost_files"]) == ("damaged", '["/workspace/lost"]')
    works(session)


def test_a_failing_artifact_write(host: Host) -> None:
    session = host.start().open("c")
    files = {"large": b"x" * 2 * MiB, "small": b"y"}
    session.stage(files)
    host.mount("state/artifacts", "size=1M")
    publish = partial(session.publish, *files, request_id="p")
    error = failure_of(publish)
    assert error and (error.reason, error.retry) == ("PARTIAL_PUBLISH", "same_id")
    assert [file.stat().st_size for file in host.path("state/artifacts").iterdir()] == [1]

    session.run("echo changed >large")
    host.mount("state/artifacts", "remount,size=8M")
    assert [session.read_artifact(artifact.id) for artifact in publish()] == list(files.values())
    assert len(list(host.path("state/artifacts").iterdir())) == 2


def test_a_dead_launcher_is_replaced_and_its_sandboxes_live_on(host: Host) -> None:
    client = host.start()
    old = client.open("old")
    old.run("sleep 100 &")
    for round in range(3):
        [launcher] = until("there is a launcher", host.daemon.launchers)
        os.kill(launcher.pid, signal.SIGKILL)
        until("it is dead", lambda dead=launcher.pid: dead not in [it.pid for it in host.daemon.launchers()])
        # Spare sandboxes need no launcher.
        for number in range(16):
            assert client.open(f"{round}-{number}", user=f"user{round}").run("true").ok
            if host.daemon.launchers():
                break
    assert old.run("pgrep -c sleep").stdout == b"1\n"


def exhaust(session: Session, what: str, background: ThreadPoolExecutor) -> Future[Result]:
    """Returns once the limit has been hit. The command goes on."""
    said = bytearray()
    line = f"exec python3 greed.py {what}"
    run = background.submit(session.run, line, timeout=300, on_output=lambda _, data: said.extend(data))
    until(f"{what} is used up", lambda: b"full\n" in said or run.done())
    assert not run.done(), said[-1000:]
    return run


def test_a_neighbour_of_a_session_that_exhausts_everything(host: Host, background: ThreadPoolExecutor) -> None:
    with host.inside(lambda: socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
        client = host.start(f"""
            concurrency.commands_per_user = 10
            network.hosts = {{"server.test" = "127.0.0.1"}}
            [profiles.greedy]
            limits = {{memory = "160MiB", cpus = 1, processes = 32, disk = "16MiB", output = "64KiB", connections = 16}}
            network = {{allow = ["server.test:{port}", "*.wild.test"], allow_private = ["127.0.0.1/32"]}}
        """)
        greedy, neighbour = client.open("greedy", user="greedy", profile="greedy"), client.open("neighbour")
        greedy.stage({"greed.py": (HELPERS / "greed.py").read_bytes()})
        works(neighbour)
        memory, log, descriptors = host.daemon.memory(), len(host.daemon.log()), len(host.daemon.descriptors())

        # Processes come last, since no command can start after that.
        kinds = ["disk", "names", f"connections {port}", "output", "watches", "sockets", "memory", "processes"]
        running = [exhaust(greedy, what, background) for what in kinds]
        for _ in range(5):
            works(neighbour)
        works(client.open("newcomer"))
        assert neighbour.run("python3 -c 'import ctypes; exit(ctypes.CDLL(None).inotify_init() < 0)'").ok
        assert [run.result() for run in running if run.done()] == []
        assert host.daemon.memory() - memory < 32 * MiB
        assert len(host.daemon.log()) - log < 64 << 10
        assert len(host.daemon.descriptors()) - descriptors < 200
        assert sum(file.stat().st_size for file in host.path("state/sessions").glob("*/output/*")) < MiB

        calls = [
            client.cancel(client.get_call(it["id"])) for it in host.daemon.json("calls list -c greedy")[: len(kinds)]
        ]
    hit = {call_pb2.Limit.Name(limit) for call in calls for limit in call.result.limits_hit}
    assert hit >= {"LIMIT_DISK", "LIMIT_CONNECTIONS", "LIMIT_OUTPUT", "LIMIT_MEMORY", "LIMIT_PROCESSES"}
    assert max(len(call.result.denials) for call in calls) == 64
    assert greedy.run("rm /tmp/all").ok
    works(greedy)


def test_connections_over_the_limit_are_closed_and_the_others_are_served(host: Host) -> None:
    session = host.start().open("old")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def is_served(held: ExitStack) -> bool:
        connection = held.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(str(host.daemon.directory / "socket"))
        with suppress(ConnectionError):
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            return bool(connection.recv(1))
        return False

    with ExitStack() as held:
        assert sum(is_served(held) for _ in range(4100)) == 4095  # The session has the other one.
        works(session)
    with ExitStack() as held:
        until("there is room again", lambda: is_served(held))
    assert "refusing gRPC connections: 4096 are open" in host.daemon.log()
