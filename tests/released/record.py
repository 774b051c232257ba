"""Fills a folder `format-N` from a released binary. Run it with scripts/record-release."""

import gzip
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from nodes import Cluster
from services import ObjectStore, Postgres, running

from harness import REPOSITORY, Daemon
from released import observe, surface
from released.api import PENDING, Api, Request, call_id, connect
from released.formats import FORMATS, TOKEN_PREFIX, Answers, Exchange, Format, ask_bucket, run_on_database
from released.observe import APPROVER, ORG, RUNTIME
from released.scenario import CONFIG, Scenario

CENTURY_IN_MICROSECONDS = 36525 * 24 * 3600 * 10**6
#: The daemon makes these anew at each start. The first has copies of the host's /etc.
NOT_KEPT = ["images/host", "cgroups", "lock", "mnt", "spares", "spool"]

#: Runs one statement, and returns the first column of its rows.
Sql = Callable[[str], list[str]]


def main(folder: Path) -> None:
    kept = Format(folder)
    for database in ("sqlite", "postgres"):
        (folder / database).mkdir(parents=True, exist_ok=True)
    (folder / "config.toml").write_text(CONFIG)
    record_keys(kept)
    write_json(folder / "flags.json", surface.flags())
    with new_daemon(surface.TOUR_CONFIG) as daemon, started(daemon):
        record_protos(kept, daemon)
        write_json(folder / "json-fields.json", surface.json_fields(daemon))
    record_sqlite(kept)
    with running(Postgres("fsync=off")) as postgres, running(ObjectStore()) as objects:
        record_postgres(kept, lambda: Cluster(postgres, objects, CONFIG))
        with Cluster(postgres, objects) as cluster:
            write_json(folder / "postgres/json-fields.json", surface.cluster_json_fields(cluster.add()))
    check_anonymous(folder)


def record_keys(kept: Format) -> None:
    """Starts from the last format's file, and stops until every new key has been added to it."""
    path = kept.folder / "every-key.toml"
    if not path.exists():
        shutil.copy([it for it in FORMATS if it != kept][-1].folder / path.name, path)
    with tempfile.TemporaryDirectory() as directory:
        checked = surface.check_config(path.read_text(), Path(directory))
        assert checked.returncode == 0, checked.stderr
        if unused := surface.unused_keys(path.read_text(), Path(directory)):
            sys.exit(f"Add these keys to {path}, and run this again: {', '.join(sorted(unused))}")


def record_protos(kept: Format, daemon: Daemon) -> None:
    """From the daemon's reflection service, without their comments."""
    grpcurl = shutil.which("grpcurl") or REPOSITORY / "target/tools/bin/grpcurl"
    command = [grpcurl, "-plaintext", "-protoset-out", kept.protos, daemon.addr, "describe"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    files = FileDescriptorSet.FromString(kept.protos.read_bytes()).file
    for file in files:
        file.ClearField("source_code_info")
    own = FileDescriptorSet(file=[file for file in files if not file.package.startswith("grpc.")])
    kept.protos.write_bytes(own.SerializeToString())


def record_sqlite(kept: Format) -> None:
    with new_daemon(CONFIG) as daemon:
        scenario = play(kept, daemon)
        with closing(sqlite3.connect(daemon.directory / "state/database/sandboxd.sqlite")) as database, database:
            postpone_expiry(lambda statement: [row[0] for row in database.execute(statement)])
        pack(daemon, kept.folder / "sqlite/state.tar.gz")

    @contextmanager
    def reopen() -> Iterator[Api]:
        with new_daemon(CONFIG) as daemon:
            kept.unpack("sqlite", daemon.directory)
            with started(daemon), connect(kept.protos, daemon.addr, scenario.api.secrets) as api:
                yield api

    write_answers(kept.folder / "sqlite", question(scenario, reopen))


def record_postgres(kept: Format, new_cluster: Callable[[], Cluster]) -> None:
    with new_cluster() as cluster:
        node = cluster.add()
        scenario = play(kept, node)
        postpone_expiry(lambda statement: cluster.sql(statement).splitlines())
        pack(node, kept.folder / "postgres/state.tar.gz")
        dump = run_on_database(cluster, "pg_dump", "--no-owner", "--no-privileges")
        (kept.folder / "postgres/database.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
        with tarfile.open(kept.folder / "postgres/bucket.tar.gz", "w:gz") as bucket:
            for name in sorted(cluster.objects.names(cluster.database)):
                status, content = ask_bucket(cluster, "GET", name)
                assert status == 200
                member = tarfile.TarInfo(name)
                member.size = len(content)
                bucket.addfile(member, io.BytesIO(content))

    @contextmanager
    def reopen() -> Iterator[Api]:
        with new_cluster() as cluster:
            node = cluster.add()
            kept.fill(cluster)
            kept.unpack("postgres", node.directory)
            node.start()
            with connect(kept.protos, node.addr, scenario.api.secrets) as api:
                yield api

    write_answers(kept.folder / "postgres", question(scenario, reopen))


def play(kept: Format, daemon: Daemon) -> Scenario:
    (daemon.directory / "git-token").write_text("made-up")
    with started(daemon), connect(kept.protos, daemon.addr, {}) as api:
        scenario = Scenario(daemon, api)
        scenario.play()
    return scenario


def postpone_expiry(sql: Sql) -> None:
    """The only edit to what the release wrote: pending calls and live tokens expire a century from now.

    No setting lets an approval last over a year, or a token over ten. No digest or hash covers these times.
    """
    expiry = time.time_ns() // 1000 + CENTURY_IN_MICROSECONDS

    def postpone(table: str, body: str, old: int, also: str = "") -> None:
        before, after = f'"expires_at":{old}', f'"expires_at":{expiry}'
        assert body.count(before) == 1
        edit = f"body = replace(body, '{before}', '{after}'){also}"
        sql(f"UPDATE {table} SET {edit} WHERE id = '{json.loads(body)['id']}'")

    for body in sql("SELECT body FROM tool_calls WHERE state = 'pending'"):
        postpone("tool_calls", body, json.loads(body)["review"]["expires_at"])
    for body in sql("SELECT body FROM tokens"):
        token = json.loads(body)
        # So that the revoked one is refused for that reason alone.
        postpone("tokens", body, token["expires_at"], "" if token["revoked_at"] else f", ends_at = {expiry}")


def pack(daemon: Daemon, archive: Path) -> None:
    options = ["--sparse", "--numeric-owner", "--sort=name", *(f"--exclude=state/{path}" for path in NOT_KEPT)]
    subprocess.run(["tar", "-czf", archive, *options, "-C", daemon.directory, "state", "git-token"], check=True)


def question(scenario: Scenario, reopen: Callable[[], AbstractContextManager[Api]]) -> Answers:
    """Asks the release about copies of the kept state, as the tests will ask its successors."""

    def exchanges(api: Api, requests: list[Request]) -> list[Exchange]:
        return [{"request": request, "answer": observe.stored(api.send(request))} for request in requests]

    secrets = {principal: secret.removeprefix(TOKEN_PREFIX) for principal, secret in scenario.api.secrets.items()}
    with reopen() as api:
        records = exchanges(api, list(record_requests(api)))
        files = {conversation: observe.files(api, conversation) for conversation in scenario.conversations}
    with reopen() as api:
        repeats = exchanges(api, scenario.requests)
    answers: Answers = {
        "secrets": secrets,
        "records": records,
        "audit": scenario.audit,
        "files": files,
        "repeats": repeats,
        "pending": {},
        "reviews": {},
    }
    with reopen() as api:
        for conversation, request in scenario.pending.items():
            answer = api.send(request)
            call, digest = call_id(answer), answer["call"]["review"]["digest"]
            outcome = observe.outcome_of_approving(api, request, call, digest)
            assert outcome["outcome"] == "OUTCOME_SUCCEEDED" or outcome["exit_code"] == 0, outcome
            after = observe.files(api, conversation)
            assert after != files[conversation], f"{conversation}: nothing shows that the call has run"
            answers["pending"][conversation] = {
                "request": request,
                "id": call,
                "digest": digest,
                "outcome": outcome,
                "files": after,
            }
        for conversation in ["main", "reset", *scenario.pending]:
            answers["reviews"][conversation] = observe.new_review(api, conversation)
            assert answers["reviews"][conversation]
    return answers


def record_requests(api: Api) -> Iterator[Request]:
    """Requests that read every record, and change nothing."""
    yield {"rpc": "Sandbox.ListSessions", "message": {}}
    yield {"rpc": "Sandbox.OpenSession", "message": {"conversation": "deleted", "agent": "analyst"}, "caller": RUNTIME}
    yield {"rpc": "Admin.ListImages", "message": {}}
    for image in ("tiny", "unapproved"):
        yield {"rpc": "Admin.GetImage", "message": {"image": image}}
    for rpc in ("ListTokens", "ListAgents", "ListConnections"):
        yield {"rpc": f"Admin.{rpc}", "message": {"org": "" if rpc == "ListTokens" else ORG}}
    for principal in api.secrets:
        yield {"rpc": "Admin.GetIdentity", "message": {}, "caller": principal}
    # Each filter reads a column of its own.
    for wanted in [
        {},
        {"conversation": "main", "user": "user-17", "agent": "analyst", "function": "run_command"},
        {"state": PENDING},
        {"outcome": "OUTCOME_FAILED"},
    ]:
        yield {"rpc": "ToolCalls.ListToolCalls", "message": {"page_size": 1000, **wanted}}
    for call in observe.call_ids(api):
        # The approver sees output masked, and the runtime as it was written.
        yield {"rpc": "ToolCalls.GetToolCall", "message": {"id": call}, "caller": APPROVER}
        yield {"rpc": "ToolCalls.WatchToolCall", "message": {"id": call}, "caller": APPROVER}
    for call in api.ask("ToolCalls.ListToolCalls", state=PENDING)["calls"]:
        files = api.ask("ToolCalls.GetToolCall", id=call["id"])["files"]
        paths = [file["path"] for file in files if file["kind"] == "FILE_KIND_FILE"]
        stdin = [""] if call.get("command", {}).get("stdin_sha256") else []
        for path in paths + stdin:
            yield {"rpc": "ToolCalls.ReadReviewFile", "message": {"id": call["id"], "path": path}, "caller": APPROVER}


def check_anonymous(folder: Path) -> None:
    """Nothing that is kept may name this machine's folders."""
    for path in filter(Path.is_file, folder.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for own in (f"{tempfile.gettempdir()}/tmp", str(REPOSITORY)):
            assert own.encode() not in content, f"{path} holds {own}"


@contextmanager
def new_daemon(config: str) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as directory:
        yield Daemon(Path(directory), config)


@contextmanager
def started(daemon: Daemon) -> Iterator[None]:
    daemon.start()
    try:
        yield
    finally:
        daemon.close()


def write_json(path: Path, value: Any) -> None:
    """With a line for each command."""
    lines = [f"  {json.dumps(command)}: {json.dumps(has)}" for command, has in sorted(value.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_answers(folder: Path, answers: Answers) -> None:
    (folder / "answers.json.gz").write_bytes(gzip.compress(json.dumps(answers, indent=1).encode(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
