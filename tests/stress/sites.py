"""Where the daemons under test run: one on this host, three as a cluster, or one in a guest that can crash."""

import asyncio
import os
import shlex
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random

from services import ObjectStore, Postgres, free_ports, running

from footprint import Footprint, Watched
from harness import BINARY, REPOSITORY

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Site(ExitStack):
    """One daemon, with SQLite."""

    nodes = 1
    #: How a sandbox's daemon reaches this program's loopback.
    loopback = "127.0.0.1"
    #: Commands get this many times as long.
    slowness = 1

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.daemons: list[Watched] = []
        #: The port of each daemon's links.
        self.links: list[int] = []

    def start(self, config: str) -> None:
        for number, port in enumerate(free_ports(self.nodes)):
            (folder := self.directory / str(number)).mkdir()
            self.daemons.append(daemon := self.new_daemon(folder, config, f"--links=127.0.0.1:{port}"))
            self.links.append(port)
            daemon.start()

    def new_daemon(self, folder: Path, config: str, *flags: str) -> Watched:
        return Watched(folder, config, *flags)

    def stop(self) -> None:
        for daemon in self.daemons:
            if daemon.exit_code is not None:
                daemon.kill()
            daemon.close()

    async def connect(self, random: Random) -> Connection:
        return await asyncio.open_unix_connection(random.choice(self.daemons).directory / "socket")

    def log(self) -> str:
        return "".join(daemon.log() for daemon in self.daemons)

    def footprint(self) -> Footprint:
        """Every daemon's list has the processes of all."""
        first, *others = (daemon.footprint(os.getpid()) for daemon in self.daemons)
        return sum((Counter({it: n for it, n in other.items() if it[0] != "processes"}) for other in others), first)


class Node(Watched):
    variables: dict[str, str]

    def env(self, token: str | None = None) -> dict[str, str]:
        return super().env(token) | self.variables


class Cluster(Site):
    """A node that is killed is back within its lease."""

    nodes = 3

    def start(self, config: str) -> None:
        postgres = self.enter_context(running(Postgres("fsync=off")))
        self._variables = self.enter_context(running(ObjectStore())).env | {"PGPASSWORD": postgres.password}
        super().start(f"""
            database = "{postgres.url(postgres.new_database())}"
            storage.artifacts = "s3://artifacts"
            cluster = {{listen = "127.0.0.1:0", lease = "10m"}}
            {config}
        """)

    def new_daemon(self, folder: Path, config: str, *flags: str) -> Watched:
        node = Node(folder, config, *flags)
        node.variables = self._variables
        return node

    def footprint(self) -> Footprint:
        """Without the services, and without sockets, since pools of connections grow and shrink."""
        found = super().footprint()
        for it in (("processes", "postgres"), ("processes", "weed"), ("descriptors", "socket:[*]")):
            del found[it]
        return found


class Guest(Site):
    """An emulated machine. Killing its emulator loses all that its kernel had not written to the disk."""

    loopback = "10.0.2.2"
    slowness = 20

    def start(self, config: str) -> None:
        [self._port] = free_ports(1)
        self._line = ["scripts/guest/serve", str(BINARY), config, str(self._port)]
        self._boot()

    def crash(self) -> None:
        self.stop()
        self._boot()

    def stop(self) -> None:
        if self._script.poll() is None:
            os.kill(int((self.directory / "pid").read_text()), signal.SIGKILL)
        self._script.wait()

    async def connect(self, random: Random) -> Connection:
        return await asyncio.open_connection("127.0.0.1", self._port)

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def _boot(self) -> None:
        options = ["--keep", self.directory, "--ports", str(self._port), "--exec", shlex.join(["exec", *self._line])]
        with (self.directory / "log").open("ab") as log:
            self._script = subprocess.Popen([REPOSITORY / "scripts/test-guest", *options], stdout=log, stderr=log)
