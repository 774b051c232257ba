"""Real daemons that share a database and a bucket."""

import itertools
import os
import secrets
import signal
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import pytest
from services import Cable, ObjectStore, Postgres

from harness import Daemon, until
from sandboxd import Client, Session, errors

T = TypeVar("T")
_conversations = itertools.count()


class Node(Daemon):
    def __init__(
        self, directory: Path, config: str, variables: dict[str, str], cable: Cable | None, *flags: str
    ) -> None:
        super().__init__(directory, config, *flags)
        self.variables, self.cable, self.client = variables, cable, Client(self.addr)

    @property
    def id(self) -> str:
        return (self.directory / "state/node").read_text()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def env(self, token: str | None = None) -> dict[str, str]:
        inherited = super().env(token).items()
        is_foreign = lambda name: name.startswith(("AWS_", "PG")) or name.lower().endswith("_proxy")  # noqa: E731
        return {name: value for name, value in inherited if not is_foreign(name)} | self.variables

    def signal(self, number: signal.Signals) -> None:
        assert self._process
        self._process.send_signal(number)

    def configure(self, config: str) -> None:
        (self.directory / "config.toml").write_text(config)

    def starts(self) -> int:
        """How often it has become ready, also by starting afresh in the same process."""
        return self.log().count(" ready socket=")

    def states(self) -> dict[str, str]:
        return {node["id"]: node["state"] for node in self.json("nodes")}

    def workspaces(self) -> list[Path]:
        return list((self.directory / "state/sessions").glob("*/disk"))

    def join(self, session: Session, client: Client | None = None) -> Session:
        """The same conversation, through this node."""
        info = session.info
        whose = {"org": info.org, "user": info.user, "agent": info.agent, "generation": session.generation}
        return (client or self.client).open(info.conversation, **whose)


class Cluster(ExitStack):
    def __init__(self, postgres: Postgres, objects: ObjectStore, config: str = "", **timing: str) -> None:
        """`timing` has keys of `[cluster]`."""
        super().__init__()
        self.postgres, self.objects, self.database = postgres, objects, postgres.new_database()
        self.nodes: list[Node] = []
        self._config, self._timing = config, timing
        self._variables = objects.env | {"PGPASSWORD": postgres.password}

    def config(self, port: int | None = None) -> str:
        timing = "".join(f'{key} = "{value}"\n' for key, value in self._timing.items())
        return (
            f'database = "{self.postgres.url(self.database, port)}"\n'
            f'[storage]\nartifacts = "s3://artifacts/{self.database}"\n'
            f'[cluster]\nlisten = "127.0.0.1:0"\n{timing}{self._config}'
        )

    def cable_to(self, port: int = 0) -> Cable:
        return self.enter_context(closing(Cable(port)))

    def add(self, *flags: str, cable: bool = False) -> Node:
        """A node that has not been started. With `cable`, its way to the database can be cut."""
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        way = self.cable_to(self.postgres.port) if cable else None
        node = Node(directory, self.config(way and way.port), dict(self._variables), way, *flags)
        self.callback(_close, node)
        self.nodes.append(node)
        return node

    def bucket_cable(self) -> Cable:
        """For the nodes that start from now on."""
        cable = self.cable_to(self.objects.port)
        self._variables["AWS_ENDPOINT"] = f"http://127.0.0.1:{cable.port}"
        return cable

    def start(self, count: int = 3, *, cable: bool = False) -> list[Node]:
        """All at once. With `cable`, the first has one."""
        nodes = [self.add(cable=cable and at == 0) for at in range(count)]
        at_once(node.start for node in nodes)
        self.await_whole()
        return nodes

    def await_whole(self) -> None:
        for node in self.nodes:
            serving = lambda node=node: list(node.states().values()).count("serving")  # noqa: E731
            until("every node serves", lambda serving=serving: serving() == len(self.nodes))

    def open_on(self, owner: Node, through: Node | None = None, **whose: Any) -> Session:
        """A new session that lives on `owner`."""
        while True:
            session = (through or owner).client.open(conversation(), **whose)
            if session.info.node == owner.id:
                return session
            session.delete()

    def sql(self, statement: str) -> str:
        return self.postgres.sql(statement, self.database)


class Sleeper:
    """A command that never ends, and whose processes can be found on the host."""

    def __init__(self) -> None:
        self._seconds = f"86400.{secrets.randbelow(10**12)}"
        self.line = f"echo started >>starts; exec sleep {self._seconds}"

    def count(self) -> int:
        return len(self._pids())

    def end(self) -> None:
        for pid in self._pids():
            os.kill(pid, signal.SIGKILL)

    def _pids(self) -> list[int]:
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes() == f"sleep\0{self._seconds}\0".encode():
                    found.append(int(pid))
        return found


def conversation() -> str:
    return f"chat-{next(_conversations)}"


def at_once(works: Iterable[Callable[[], T]]) -> list[T]:
    works = list(works)
    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(lambda work: work(), works))


def outcome_of(work: Callable[[], T]) -> T | errors.SandboxError:
    try:
        return work()
    except errors.SandboxError as error:
        return error


def raised(kind: Any, work: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
    """The error of that kind with which `work` must fail."""
    with pytest.raises(kind) as caught:
        work(*arguments, **keywords)
    return caught.value


def patiently(work: Callable[[], T]) -> T:
    """Repeats a request for as long as the cluster says that it is worth repeating."""

    def attempt() -> list[T]:
        try:
            return [work()]
        except (errors.ProviderError, errors.Unavailable, errors.PartialPublish) as error:
            assert error.recoverable
            return []

    return until("the cluster answers", attempt)[0]


def _close(node: Node) -> None:
    node.client.close()
    if not (node.directory / "log").exists():
        return
    print(f"the end of a node's log:\n{node.log()[-4000:]}")
    if node.cable:
        node.cable.plug()
    if node.is_running:
        node.signal(signal.SIGCONT)
    node.close()
