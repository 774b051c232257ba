"""What a cluster stands on, on loopback: PostgreSQL, an S3 server, and a network that can fail."""

import http.client
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import PATIENCE, REPOSITORY, until

#: Where scripts/test-cluster installs conda-forge's programs.
TOOLS = REPOSITORY / "target/cluster/bin"


def free_ports(count: int) -> list[int]:
    """From below the range that the system gives out, so that none is taken while its server is down."""
    ports: set[int] = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(12000))) as probe:
            ports.add(probe.getsockname()[1])
    return list(ports)


def ask(port: int, path: str, headers: dict[str, str] | None = None) -> tuple[int, bytes]:
    """The status and body of a GET. The status is 0 if nothing answers."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        try:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        except OSError:
            return 0, b""


class Service(ExitStack):
    """Has a directory, and programs that end with it."""

    def __init__(self) -> None:
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def spawn(self, *command: Any, **options: Any) -> subprocess.Popen[bytes]:
        options.setdefault("env", {"HOME": str(self.directory)})
        with (self.directory / "log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def await_ready(self, process: subprocess.Popen[bytes], is_ready: Any) -> None:
        def is_up() -> bool:
            assert process.poll() is None, (self.directory / "log").read_text(errors="replace")[-4000:]
            return is_ready()

        until(f"{process.args} is ready", is_up)


class Postgres(Service):
    def __init__(self, *settings: str) -> None:
        super().__init__()
        [self.port], self.password = free_ports(1), secrets.token_hex()
        self._settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", *settings]
        self._programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
        self._names = (f"cluster_{number}" for number in itertools.count())
        # It refuses to run as root.
        self._account = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}

    def create(self) -> None:
        (self.directory / "password").write_text(self.password)
        if self._account:
            for path in (self.directory, self.directory / "password"):
                shutil.chown(path, "nobody")
        flags = ["--username=postgres", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--no-sync"]
        assert self.spawn(self._programs / "initdb", *flags, "data", **self._account).wait() == 0
        self.start()

    def start(self) -> None:
        flags = [f"--{setting}" for setting in self._settings]
        self._process = self.spawn(self._programs / "postgres", "-D", "data", *flags, **self._account)
        self.callback(self.stop)
        self.await_ready(self._process, lambda: self._psql("SELECT 1", "postgres").returncode == 0)

    def stop(self) -> None:
        """Ends every connection, as `pg_ctl stop` does."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait(PATIENCE)

    @contextmanager
    def down(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_database(self) -> str:
        self.sql(f"CREATE DATABASE {(name := next(self._names))}")
        return name

    def url(self, database: str, port: int | None = None) -> str:
        return f"postgres://postgres@127.0.0.1:{port or self.port}/{database}"

    def sql(self, statement: str, database: str = "postgres") -> str:
        done = self._psql(statement, database)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _psql(self, statement: str, database: str) -> subprocess.CompletedProcess[str]:
        command = [self._programs / "psql", "-XAtqc", statement, self.url(database)]
        return subprocess.run(command, env={"PGPASSWORD": self.password}, capture_output=True, text=True)


class ObjectStore(Service):
    """SeaweedFS, with the bucket `artifacts`."""

    def create(self) -> None:
        key = {"accessKey": "tests", "secretKey": secrets.token_hex()}
        identity = {"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        flags = [
            *(f"-{name}={port}" for name, port in ports.items()),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-dir=.", "-s3", "-s3.config=s3.json", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.peers=none"),
        ]
        self.port, self.filer_port = ports["s3.port"], ports["filer.port"]
        # It has no flag for these sockets' place, and leaves them when it is killed.
        for part in ("master", "volume", "filer", "s3"):
            self.callback(Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink, missing_ok=True)
        process = self.spawn(TOOLS / "weed", "server", *flags)
        self.await_ready(process, lambda: ask(self.port, "/status")[0] == 200)
        with closing(http.client.HTTPConnection("127.0.0.1", self.filer_port, timeout=PATIENCE)) as filer:
            filer.request("POST", "/buckets/artifacts/")
            assert filer.getresponse().status == 201
        self.env = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": key["accessKey"],
            "AWS_SECRET_ACCESS_KEY": key["secretKey"],
        }

    def names(self, prefix: str) -> set[str]:
        status, body = ask(self.filer_port, f"/buckets/artifacts/{prefix}/", {"Accept": "application/json"})
        entries = json.loads(body)["Entries"] if status == 200 else None
        return {Path(entry["FullPath"]).name for entry in entries or []}


@contextmanager
def running(service: Any) -> Iterator[Any]:
    with service:
        service.create()
        yield service


class Cable:
    """Leads to a port. While it is unplugged nothing passes and nothing is closed, as in a partition."""

    def __init__(self, target: int = 0) -> None:
        self.target, self._plugged, self._is_cut = target, threading.Event(), False
        self._plugged.set()
        self._clients: set[socket.socket] = set()
        #: Given what a server answers, this says whether to end its connection in place of passing that on.
        self.loses: Callable[[bytes], bool] = lambda _: False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def unplug(self) -> None:
        self._plugged.clear()

    def cut(self) -> None:
        """Ends every connection, and each new one, so that nobody has to wait for a timeout."""
        self._is_cut = True
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def plug(self) -> None:
        self._is_cut = False
        self._plugged.set()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        self._clients.add(client)
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            if not self._is_cut:
                up = threading.Thread(target=self._copy, args=(client, server), daemon=True)
                up.start()
                self._copy(server, client, are_answers=True)
                up.join()
        self._clients.discard(client)

    def _copy(self, source: socket.socket, sink: socket.socket, *, are_answers: bool = False) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and not (are_answers and self.loses(data)):
                self._plugged.wait()
                sink.sendall(data)
        self._plugged.wait()
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
