"""A daemon that serves E2B's SDKs, and its approver."""

import http.client
import json
import re
import shlex
import subprocess
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from harness import PATIENCE, Daemon, until

CONFIG = """
    profiles.small.limits = {memory = "256MiB", output = "64KiB", file_size = "1MiB"}
    profiles.online.network.allow = ["allowed.invalid"]
    profiles.rooted = {image = "tiny", root = "writable"}
    concurrency.commands_per_user = 16
    approvals.edits_while_running = "enabled"
    functions = {run_command = "enabled", run_interactive = "enabled", forward_port = "enabled"}
    orgs.free = {}

    [orgs.watched.agents.default]
    commands = {allow = ["ls"], deny = ["shred"]}
    [orgs.watched.agents.default.functions]
    run_command = "confirm"
    run_interactive = "confirm"
    forward_port = "confirm"
    stage_files = "enabled"
    read_file = "enabled"
    list_files = "enabled"
    remove_file = "enabled"

    [orgs.watched.agents.strict]
    functions = {stage_files = "confirm", read_file = "confirm", forward_port = "disabled"}
"""


class Door(Daemon):
    def __init__(self, directory: Path, config: str = CONFIG, port: int = 8083) -> None:
        super().__init__(directory, config, "--e2b", f"127.0.0.1:{port}")
        self.url, self._port = f"http://127.0.0.1:{port}", port

    def key(self, org: str) -> str:
        return self.cli(f"tokens create program --role runtime --org {org} --e2b").stdout.strip()

    def variables(self, key: str) -> dict[str, str]:
        return {"E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url, "E2B_API_KEY": key}

    def approve_tiny_image(self) -> None:
        """It has a few of the host's programs, with their libraries."""
        programs = ["/bin/bash", "/bin/id", "/bin/sed", "/bin/whoami"]
        libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
        with tarfile.open(self.directory / "tiny.tar", "w", dereference=True) as tar:
            for path in {*programs, *libraries}:
                tar.add(path)
        self.cli(f"images approve {self.json('images import tiny tiny.tar')['digest']}")

    def calls(self, sandbox_id: str, filters: str = "") -> list[Any]:
        return self.json(f"calls list -c {sandbox_id} {filters}")

    def pending(self, sandbox_id: str) -> Any:
        return until("a call is pending", lambda: self.calls(sandbox_id, "--pending"))[0]

    def approve(self, call: Any) -> None:
        self.cli(f"calls approve {call['id']} --digest {call['review']['digest']}", check=False)

    def reject(self, call: Any, reason: str) -> None:
        self.cli(f"calls reject {call['id']} --reason {shlex.quote(reason)}")

    @contextmanager
    def approver(self, objection: Callable[[str], str | None]) -> Iterator[list[str]]:
        """Rejects each command whose line it has an objection to, and approves all else. It yields the lines."""
        lines: list[str] = []
        ended = threading.Event()

        def decide() -> None:
            while not ended.wait(0.05):
                for call in self.json("calls list --pending"):
                    lines.append(line := (call.get("command") or {}).get("shell", ""))
                    self.reject(call, reason) if (reason := objection(line)) else self.approve(call)

        (thread := threading.Thread(target=decide)).start()
        try:
            yield lines
        finally:
            ended.set()
            thread.join()

    @contextmanager
    def opened(
        self, path: str, headers: dict[str, str], body: bytes | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            with connection.getresponse() as response:
                yield response

    def ask(self, path: str, headers: dict[str, str], body: bytes | None = None) -> tuple[int, str]:
        with self.opened(path, headers, body) as response:
            return response.status, response.read().decode(errors="replace")


def inside(sandbox: Any) -> dict[str, str]:
    """The headers of a request to a sandbox."""
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}


def envelope(message: Any) -> bytes:
    text = json.dumps(message).encode()
    return b"\0" + len(text).to_bytes(4) + text
