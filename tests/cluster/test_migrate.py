"""Moving a daemon's state into a cluster, and starting on the wrong one."""

import sqlite3
from contextlib import closing

import pytest
from nodes import raised

from console import hand_back
from harness import PATIENCE, until
from sandboxd import Client, errors

CONFIG = '[functions]\npublish_files = "enabled"\n'
FILES = "--config config.toml --state-dir state"


def refusal(node, line):
    done = node.cli(line, check=False)
    assert done.returncode == 1
    return done.stderr


def refusal_to_serve(node):
    return refusal(node, f"serve {FILES} --socket socket")


def alone(cluster):
    """A daemon on SQLite."""
    node = cluster.add()
    node.configure(CONFIG)
    node.start()
    return node


def test_a_used_state_moves_whole(new_cluster):
    cluster = new_cluster(CONFIG)
    first = alone(cluster)
    session = first.client.open("moved \0 whole")
    session.stage({"job.sh": "cat data", "data": "from before"})
    [artifact] = session.publish("data")
    first.client.approve(earlier := hand_back(session.run, "echo earlier"))
    session.run("echo earlier", request_id=earlier.request_id)
    pending = hand_back(session.run, "sh job.sh")
    first.client.open("gone").delete()
    token, head = first.token("desk", "approver"), first.json("audit verify")["head"]
    first.configure(cluster.config())
    assert "another" in refusal(first, f"migrate {FILES}")
    first.stop()

    assert "sandboxd migrate" in refusal_to_serve(first)
    counts = first.json(f"migrate {FILES}")
    [kept] = (first.directory / "state/database").glob("*.migrated")
    with closing(sqlite3.connect(kept)) as source:
        tables = {name for (name,) in source.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}
        tables = {name for name in tables if not name.startswith("command_text")}
        assert set(counts) == tables - {"_sqlx_migrations", "nodes", "locks"}
        for table, count in counts.items():
            query = f"SELECT COUNT(*) FROM {table}"
            assert count == source.execute(query).fetchone()[0] == int(cluster.sql(query)), table
    assert cluster.objects.names(cluster.database) == {artifact.id}
    assert "no SQLite state" in refusal(first, f"migrate {FILES}")

    first.start()
    [second] = cluster.start(1)
    moved = second.join(session)
    assert (moved.info.node, moved.info.generation) == (first.id, 1)
    with Client(second.addr, token=token) as approver:
        approver.approve(pending)
    assert moved.run("sh job.sh", request_id=pending.request_id).stdout == b"from before"
    repeated = moved.run("echo earlier", request_id=earlier.request_id)
    assert (repeated.call.id, repeated.stdout) == (earlier.id, b"earlier\n")
    assert moved.read_artifact(artifact.id) == b"from before"
    raised(errors.ConversationDeleted, second.client.open, "gone")
    second.cli(f"audit verify --head {head}")

    first.stop()
    first.configure(CONFIG)
    try:
        assert "no database" in refusal_to_serve(first)
    finally:
        first.configure(cluster.config())
    first.start()
    assert session.read("data") == b"from before"


def test_a_used_database_is_refused_and_the_state_stays_usable(new_cluster):
    cluster = new_cluster(CONFIG)
    cluster.start(1)
    late = alone(cluster)
    session = late.client.open("stays")
    session.stage({"data": "still here"})
    [artifact] = session.publish("data")
    late.stop()
    late.configure(cluster.config())
    try:
        assert "has been used" in refusal(late, f"migrate {FILES}")
    finally:
        late.configure(CONFIG)
    late.start()
    assert session.read("data") == session.read_artifact(artifact.id) == b"still here"


@pytest.mark.parametrize(
    ("variable", "complaint"), [("PGPASSWORD", "password authentication failed"), ("AWS_SECRET_ACCESS_KEY", "403")]
)
def test_a_new_node_with_a_wrong_secret_fails_at_once(new_cluster, variable, complaint):
    node = new_cluster().add()
    node.variables[variable] = "a-wrong-secret"
    said = refusal_to_serve(node)
    assert complaint in said and "a-wrong-secret" not in said


def test_a_node_does_not_erase_its_workspaces_for_an_empty_database(new_cluster, background):
    cluster = new_cluster()
    [node] = cluster.start(1)
    session = node.client.open("kept")
    session.stage({"data": "still here"})
    node.stop()
    node.configure(cluster.config().replace(f'/{cluster.database}"', f'/{cluster.postgres.new_database()}"', 1))
    starting = background.submit(node.start)
    until("it complains or starts", lambda: starting.done() or "the database is empty" in node.log())
    node.stop()
    node.configure(cluster.config())
    assert starting.exception(PATIENCE)
    node.start()
    assert session.read("data") == b"still here"
