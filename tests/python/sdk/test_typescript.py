"""What the TypeScript SDK has of its own, and that it lacks nothing of the Python one's."""

import inspect
import json
import re
import subprocess

import pytest

from harness import PATIENCE
from sandboxd import Client, Command, Session, errors

NAMES = """
import * as sdk from "sandboxd";
const client = new sdk.Client();
const session = await client.open("names");
const membersOf = (it) =>
    it === Object.prototype ? [] : [...Object.getOwnPropertyNames(it), ...membersOf(Object.getPrototypeOf(it))];
const members = [client, session, await session.start("true")].map(membersOf);
const kinds = Object.values(sdk).filter((it) => it.prototype instanceof sdk.SandboxError);
const reasons = kinds.map((it) => new it("").reason);
console.log(JSON.stringify([members, reasons]));
"""


@pytest.fixture
def node(daemon, node_project):
    def node(*arguments):
        done = subprocess.run(
            ["node", *arguments], cwd=node_project, env=daemon.env(), capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return node


@pytest.fixture
def daemon(start_daemon):
    return start_daemon('functions = {run_command = "enabled", forward_port = "enabled"}')


def test_its_idioms(node):
    assert re.search(r"pass 3$", node("idioms.js"), re.M)


def test_it_has_every_method_and_every_reason(node):
    members, reasons = json.loads(node("--input-type=module", "-e", NAMES))
    # An iterator stands for each of these lists.
    as_lists = {"listfiles", "listgrants"}
    for kind, theirs in zip((Client, Session, Command), members, strict=True):
        ours = {name.replace("_", "") for name, _ in inspect.getmembers(kind) if not name.startswith("_")}
        assert ours - as_lists <= {name.lower() for name in theirs}
    assert set(reasons) == {kind.reason for kind in errors.SandboxError.__subclasses__()}
