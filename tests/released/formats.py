"""The folders `format-N`, and what is in them."""

import gzip
import http.client
import json
import subprocess
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from harness import PATIENCE, until
from released.api import Json, Request

#: Starts every token. Secrets are kept without it, so that no scanner reports these tests' tokens as a leak.
TOKEN_PREFIX = "sbxd_"


class Exchange(TypedDict):
    request: Request
    answer: Json


class Pending(TypedDict):
    """A call that waits for approval, and what the release did once it had that."""

    request: Request
    id: str
    digest: str
    outcome: Json
    files: Json


class Answers(TypedDict):
    """What the release answered when it opened the kept state."""

    #: By principal.
    secrets: dict[str, str]
    #: Requests that only read records.
    records: list[Exchange]
    audit: list[Json]
    #: The files and artifacts of each conversation.
    files: dict[str, Json]
    #: Each request that made a call, sent again.
    repeats: list[Exchange]
    #: By conversation.
    pending: dict[str, Pending]
    #: By conversation: the files in a new command's review, once the pending calls have run.
    reviews: dict[str, list[Json]]


@dataclass(frozen=True)
class Format:
    folder: Path

    def __str__(self) -> str:
        return self.folder.name

    @property
    def protos(self) -> Path:
        return self.folder / "protos.binpb"

    @property
    def config(self) -> str:
        """That of the daemon which wrote the state."""
        return (self.folder / "config.toml").read_text()

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())

    def answers(self, database: str) -> Answers:
        """`database` is "sqlite" or "postgres"."""
        answers: Answers = json.loads(gzip.decompress((self.folder / database / "answers.json.gz").read_bytes()))
        answers["secrets"] = {principal: TOKEN_PREFIX + rest for principal, rest in answers["secrets"].items()}
        return answers

    def unpack(self, database: str, directory: Path) -> None:
        """Puts the state folder, and the files that the configuration names, in a daemon's directory."""
        archive = self.folder / database / "state.tar.gz"
        subprocess.run(["tar", "-xpzf", archive, "--no-same-owner", "-C", directory], check=True)

    def fill(self, cluster: Any) -> None:
        """Loads the dump into a cluster's empty database, and the artifacts into its bucket."""
        dump = gzip.decompress((self.folder / "postgres/database.sql.gz").read_bytes())
        run_on_database(cluster, "psql", "-Xq", "--set=ON_ERROR_STOP=1", stdin=dump)
        with tarfile.open(self.folder / "postgres/bucket.tar.gz") as bucket:
            for member in bucket:
                content = bucket.extractfile(member)
                assert content
                _put_object(cluster, member.name, content.read())


#: Oldest first.
FORMATS = sorted(map(Format, Path(__file__).parent.glob("format-*")), key=lambda it: int(str(it).split("-")[1]))
assert FORMATS, "no released format is kept"


def run_on_database(cluster: Any, *command: str, stdin: bytes = b"") -> bytes:
    """Runs one of PostgreSQL's clients, and returns what it prints."""
    return subprocess.run(
        [*command, cluster.postgres.url(cluster.database)],
        env={"PGPASSWORD": cluster.postgres.password, "PATH": "/usr/bin:/bin"},
        input=stdin,
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


def ask_bucket(cluster: Any, method: str, name: str, body: bytes | None = None) -> tuple[int, bytes]:
    """Through SeaweedFS's own API, which needs no signature."""
    with closing(http.client.HTTPConnection("127.0.0.1", cluster.objects.filer_port, timeout=PATIENCE)) as filer:
        filer.request(method, f"/buckets/artifacts/{cluster.database}/{name}", body)
        response = filer.getresponse()
        return response.status, response.read()


def _put_object(cluster: Any, name: str, content: bytes) -> None:
    until("the bucket takes a write", lambda: ask_bucket(cluster, "PUT", name, content)[0] == 201)
