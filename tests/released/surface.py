"""What scripts and operators rely on: the command line's flags, its `--json` fields, and the configuration's keys."""

import base64
import json
import re
import shlex
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import BINARY, PATIENCE, Daemon, until
from released.scenario import CONFIG, URL_WITH_PASSWORD, tiny_root
from sandboxd import Client
from sandboxd.v1.session_pb2 import AgentReport

#: What each command has, by the command's name.
Surface = dict[str, list[str]]

#: For the daemon that `json_fields` is given.
TOUR_CONFIG = f"""\
[server]
console = "127.0.0.1:0"
[functions]
run_command = "enabled"
forward_port = "enabled"
publish_files = "enabled"
[credentials]
in_requests = "confirm"
[profiles.default.limits]
disk = "8MiB"
{CONFIG[CONFIG.index("[connections.notes]") :]}
[orgs.default]
connections = ["sandbox", "notes"]
"""


def missing(released: Surface, present: Surface) -> Surface:
    """What the release had and is now gone. Additions do not count."""
    gone = {command: sorted(set(had) - set(present.get(command, []))) for command, had in released.items()}
    return {command: lost for command, lost in gone.items() if lost or command not in present}


def flags(*command: str) -> Surface:
    """Those of a command and all its subcommands, from `--help`. One that takes a value is like "--org VALUE"."""
    text = subprocess.run([BINARY, *command, "--help"], capture_output=True, text=True, check=True).stdout
    own = []
    for short, long, value in re.findall(r"^ {2}(?:(-\w), | {4})(--[\w-]+)( <)?", text, re.MULTILINE):
        own += [f"{name} VALUE" if value else name for name in (short, long) if name]
    found = {" ".join(["sandboxd", *command]): sorted(own)}
    subcommands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^ {2}([\w-]+)", subcommands, re.MULTILINE):
        if name != "help":
            found |= flags(*command, name)
    return found


def fields(value: Any, path: str = "") -> set[str]:
    """Each field's path as jq writes it, and again with its type unless it is null."""
    found = {path or "."}
    if isinstance(value, dict):
        return found.union(*(fields(inner, f"{path}.{name}") for name, inner in value.items()))
    if isinstance(value, list):
        return found.union(*(fields(item, f"{path}[]") for item in value))
    if value is not None:
        kind = {bool: "boolean", str: "string"}.get(type(value), "number")
        found.add(f"{path}: {kind}")
    return found


class Tour:
    """Runs commands with `--json`, and notes the fields that they print."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.found: Surface = {}

    def __call__(self, command: str, arguments: str = "", *, fails: bool = False) -> Any:
        done = self.daemon.cli(f"--json {command} {arguments}", check=not fails)
        return self.note(f"{command}, failing" if fails else command, json.loads(done.stdout))

    def note(self, command: str, printed: Any) -> Any:
        self.found[command] = sorted(fields(printed).union(self.found.get(command, [])))
        return printed

    def start(self, line: str) -> subprocess.Popen[bytes]:
        """For a command that blocks while the tour goes on."""
        command = [str(BINARY), "--json", *shlex.split(line)]
        return subprocess.Popen(command, env=self.daemon.env(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


def json_fields(daemon: Daemon) -> Surface:
    """Of each command that works on a new daemon with `TOUR_CONFIG`."""
    tour = Tour(daemon)
    _work(tour)
    _decide(tour)
    _administer(tour)
    return tour.found


def cluster_json_fields(node: Daemon) -> Surface:
    """Of the commands that need a cluster. `node` has a cluster's configuration, an empty database and no state."""
    config = node.directory / "config.toml"
    in_cluster = config.read_text()
    config.write_text("")
    node.start()
    node.stop()
    config.write_text(in_cluster)
    tour = Tour(node)
    tour("migrate", "--config config.toml --state-dir state")
    node.start()
    tour("nodes")
    return tour.found


def _work(tour: Tour) -> None:
    (tour.daemon.directory / "data").write_text("data")
    tour("files put", "-c tour data")
    ran = tour("run", "-c tour --changes --env A=1 --timeout 10m -- 'cp data copy; sleep 600 &'")
    tour("run", "-c tour -- no-such-program argument", fails=True)
    tour("calls show", ran["id"])
    tour("calls output", ran["id"])
    tour("calls signal", f"{ran['id']} TERM")
    tour("files ls", "-c tour")
    tour("files get", "-c tour copy fetched")
    tour("files get", "-c tour missing", fails=True)
    tour("files mv", "-c tour copy moved")
    tour("files rm", "-c tour moved")
    [artifact] = tour("publish", "-c tour data")
    tour("calls show", artifact["call_id"])
    tour("artifacts list", "-c tour")
    tour("artifacts get", f"-c tour {artifact['id']} artifact")
    with tour.start("forward -c tour 8000 --listen 127.0.0.1:0") as forward:
        assert forward.stdout
        try:
            tour.note("forward", json.loads(forward.stdout.readline()))
        finally:
            forward.terminate()


def _decide(tour: Tour) -> None:
    for command, arguments in [("calls reject", "--reason no"), ("calls cancel", ""), ("calls approve", "--yes")]:
        # The credential makes it pause, until it has been approved once.
        with tour.start(f"run -c tour -- 'cat data; echo {URL_WITH_PASSWORD}'") as run:
            try:
                [call] = until("the call is pending", lambda: tour("calls list", "--pending"))
                tour("calls show", call["id"])
                tour(command, f"{call['id']} {arguments}")
                run.communicate(timeout=PATIENCE)
            finally:
                run.kill()
    tour("sessions reset", "tour --yes")
    tour("sessions show", "tour")
    tour("sessions list")
    tour("sessions reconcile", "--live /dev/null --allow-empty --dry-run")
    tour("sessions delete", "tour")


def _administer(tour: Tour) -> None:
    daemon = tour.daemon
    (daemon.directory / "root.tar").write_bytes(tiny_root())
    image = tour("images import", "tiny root.tar")
    tour("images approve", image["digest"])
    tour("images show", "tiny")
    tour("images list")
    tour("images retire", "tiny")
    made = tour("tokens create", "backend --role runtime --org default --agent default")
    tour("tokens list")
    tour("tokens revoke", made["token"]["id"])
    tour("connections accept", "notes.add --effect create --yes")
    tour("connections list")
    tour("connections show", "notes")
    tour("connections show", "notes.add --test {}")
    tour("policy explain")
    tour("console")
    checks = "approval timeout file-size transfer-in transfer-out user-concurrency org-concurrency network policy"
    tour("verify", " ".join(f"--skip {check}" for check in checks.split()))
    tour("doctor")
    tour("config init")
    tour("config init", "new.toml")
    tour("config check", "new.toml")
    (daemon.directory / "config.toml").write_text(TOUR_CONFIG + "agents.default = {}\n")
    tour("config reload")
    with Client(daemon.addr) as client:
        client.open("reported", agent_report=AgentReport(owner="finance"))
    tour("agents list")
    tour("agents review", "default --yes")
    tour("audit list")
    tour("audit verify")
    tour.note("audit export", json.loads(daemon.cli("audit export").stdout.splitlines()[0]))
    tour("drain")


def check_config(text: str, directory: Path) -> subprocess.CompletedProcess[str]:
    """Runs `config check`, which connects to nothing, beside the files that `every-key.toml` names."""
    if not (directory / "cert.pem").exists():
        (directory / "secret").write_text("user:made-up")
        (directory / "webhook-secret").write_text("whsec_" + base64.b64encode(bytes(32)).decode())
        (directory / "webhook-url").write_text("https://hooks.invalid/")
        request = "req -x509 -newkey ed25519 -nodes -subj /CN=tests -keyout key.pem -out cert.pem"
        subprocess.run(["openssl", *request.split()], cwd=directory, capture_output=True, check=True)
    (directory / "checked.toml").write_text(text)
    return subprocess.run([BINARY, "config", "check", "checked.toml"], cwd=directory, capture_output=True, text=True)


def unused_keys(text: str, directory: Path) -> set[str]:
    """The keys that the binary knows and a configuration lacks. Given an unknown key, it lists a table's real ones."""
    config = tomllib.loads(text)
    used: dict[frozenset[str], set[str]] = {}
    for table in list(_tables(config)):
        table["unknown"] = 0
        probe = "\n".join(f"{key} = {_toml(value)}" for key, value in config.items())
        del table["unknown"]
        expected = check_config(probe, directory).stderr.partition("unknown field `unknown`, expected")[2]
        used.setdefault(frozenset(re.findall(r"`(\w+)`", expected)), set()).update(table)
    assert any(used), "the binary no longer lists the keys that it expects"
    return {key for known, present in used.items() for key in known - present}


def _tables(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield table
    for value in table.values():
        if isinstance(value, dict):
            yield from _tables(value)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {_toml(inner)}' for key, inner in value.items()) + "}"
    return json.dumps(value)
