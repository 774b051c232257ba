"""The work that fills a release's state: every function, most outcomes, and some calls that are left pending."""

import hashlib
import io
import json
import signal
import tarfile
from typing import Any

from harness import Daemon, until
from released.api import PENDING, Api, Json, Request, call_id, encode
from released.observe import APPROVER, ORG, RUNTIME, approval, audit, function

#: The credential guard takes this for a password. It is in two parts, so that other scanners do not.
URL_WITH_PASSWORD = "https://user:" + "made-up-password@git.invalid/"

# A review's digest covers the profile, so each limit is written out: a new default must not change it.
LIMITS = """\
command_timeout = "2m"
max_command_timeout = "1h"
memory = "64MiB"
cpus = 1.5
processes = 64
disk = "8MiB"
output = "4KiB"
file_size = "1MiB"
transfer_in = "16MiB"
transfer_out = "16MiB"
files_per_transfer = 100
connections = 8"""

CONFIG = f"""\
# The configuration under which the release wrote its state, and under which the tests open it.

[lifecycle]
expire_after = "100y"
retire_grace = "100y"
keep_tool_calls = "100y"
keep_artifacts = "100y"
keep_audit = "100y"
spare_sandboxes = 0

[approvals]
expire_after = "1h"

[credentials]
in_requests = "confirm"

[commands]
deny = ["shred"]

[profiles.default]
network = {{ allow = ["git.invalid"], deny = ["denied.invalid"], allow_private = ["10.2.0.0/16"] }}
secrets.GIT_TOKEN = {{ file = "git-token", hosts = ["git.invalid"], header = "Authorization" }}

[profiles.default.limits]
{LIMITS}

[profiles.tiny]
image = "tiny"
root = "writable"

[profiles.tiny.limits]
{LIMITS}

[orgs.acme]
connections = ["sandbox", "notes"]
agents.analyst = {{}}
agents.drifter = {{}}
agents.builder.profile = "tiny"

[orgs.acme.agents.careful.functions]
stage_files = "confirm"
move_file = "confirm"
run_command = "confirm"
read_file = "enabled"
list_files = "enabled"
list_artifacts = "enabled"

[functions]
"notes.add" = "confirm"

# An MCP server with one tool, which adds a line to a file.
[connections.notes]
command = ["python3", "-c", '''
import json, sys
results = {{
    "initialize": {{"protocolVersion": "2025-06-18", "capabilities": {{"tools": {{}}}},
                   "serverInfo": {{"name": "notes", "version": "1"}}}},
    "tools/list": {{"tools": [{{"name": "add", "description": "Adds a note.", "inputSchema": {{"type": "object"}}}}]}},
    "tools/call": {{"content": [{{"type": "text", "text": "added"}}]}},
}}
for asked in map(json.loads, sys.stdin):
    if asked["method"] == "tools/call":
        with open("/workspace/notes", "a") as notes:
            print(json.dumps(asked["params"]["arguments"], sort_keys=True), file=notes)
    if "id" in asked:
        result = results.get(asked["method"])
        answer = {{"result": result}} if result else {{"error": {{"code": -32601, "message": "Method not found"}}}}
        print(json.dumps({{"jsonrpc": "2.0", "id": asked["id"], **answer}}), flush=True)
''']
"""


def tiny_root(greeting: str = "hello") -> bytes:
    """A tarball of a root with no programs, so that it suits every architecture."""
    texts = {
        "opt/tiny/greeting": greeting,
        "usr/share/tiny": "A root must have /usr or /bin.",
        "var/lib/dpkg/status": "Package: tiny\nStatus: install ok installed\nVersion: 1.0\n",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        folder = tarfile.TarInfo("opt/tiny")
        folder.type, folder.mode = tarfile.DIRTYPE, 0o777
        tar.addfile(folder)
        for path, text in texts.items():
            file = tarfile.TarInfo(path)
            file.size = len(text)
            tar.addfile(file, io.BytesIO(text.encode()))
    return packed.getvalue()


def file(path: str, content: bytes | str, **fields: Any) -> Json:
    return {"path": path, "data": encode(content), **fields}


class Scenario:
    """Commands add a line to the file `runs`, so that a second run of one would show."""

    def __init__(self, daemon: Daemon, api: Api) -> None:
        self.daemon, self.api = daemon, api
        #: Each request that made a call.
        self.requests: list[Request] = []
        #: By conversation.
        self.pending: dict[str, Request] = {}
        #: Those whose files can be read.
        self.conversations: list[str] = []
        #: The whole log, once the work is done.
        self.audit: list[Json] = []

    def play(self) -> None:
        self.make_tokens()
        self.import_images()
        self.accept_tool()
        self.open("main", agent_report={"owner": "finance", "purpose": "Reports", "prompt_digest": "v1"})
        self.use_files()
        self.run_commands()
        self.end_badly()
        self.use_the_rest()
        self.use_other_sessions()
        self.leave_pending()
        self.audit = audit(self.api)

    def make_tokens(self) -> None:
        tokens: list[tuple[str, str, Json]] = [
            (RUNTIME, "RUNTIME", {"org": ORG}),
            (APPROVER, "APPROVER", {"org": ORG}),
            ("ops", "OPERATOR", {"org": ORG}),
            ("root", "ADMIN", {}),
            ("limited", "RUNTIME", {"org": ORG, "agents": ["analyst"]}),
            ("revoked", "APPROVER", {"org": ORG}),
        ]
        for principal, role, fields in tokens:
            made = self.api.ask("Admin.CreateToken", principal=principal, role=f"ROLE_{role}", **fields)
            self.api.secrets[principal] = made["secret"]
        self.api.ask("Admin.RevokeToken", id=made["token"]["id"])

    def import_images(self) -> None:
        whole = {"source": "the tests", "end_of_layer": True, "complete": True}
        layer = tiny_root()
        config = {
            "config": {"Env": ["TINY=1"]},
            "rootfs": {"diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        }
        image = self.api.ask(
            "Admin.ImportImage", name="tiny", config=encode(json.dumps(config)), data=encode(layer), **whole
        )
        self.api.ask("Admin.ApproveImage", digest=image["digest"])
        self.api.ask("Admin.ImportImage", name="unapproved", data=encode(tiny_root("not yet")), **whole)

    def accept_tool(self) -> None:
        [connection] = self.api.ask("Admin.ListConnections", org=ORG)["connections"]
        digest = connection["tools"][0]["definition"]["digest"]
        self.api.ask("Admin.AcceptTool", org=ORG, function="notes.add", digest=digest, effect="create")

    def use_files(self) -> None:
        self.stage(
            "main",
            file("job.sh", "#!/bin/sh\necho job >>runs; cat data/sales.csv\n", mode=0o755),
            file("data/sales.csv", "item,price\ntea,3\n"),
            file("data/bytes é.bin", bytes(range(256)), mode=0o600),
            file("edited", "as staged\n"),
            file("draft", "moved\n"),
            file("trash/old", "removed\n"),
            {"path": "empty", "kind": "FILE_KIND_DIRECTORY", "mode": 0o750},
            {"path": "latest", "kind": "FILE_KIND_SYMLINK", "link_target": "data/sales.csv"},
        )
        self.stage("main", file("remote", URL_WITH_PASSWORD))
        self.finish("SUCCEEDED", "ReadFile", path="data/sales.csv")
        self.finish("SUCCEEDED", "ReadFile", path="data/bytes é.bin", offset=250, length=4)
        page = self.finish("SUCCEEDED", "ListFiles", recursive=True, page_size=3)
        self.finish("SUCCEEDED", "ListFiles", recursive=True, page_token=page["next_page_token"])
        self.finish("SUCCEEDED", "MoveFile", path="draft", destination="final/text", overwrite=True)
        self.finish("SUCCEEDED", "RemoveFile", path="trash", recursive=True)

    def run_commands(self) -> None:
        self.run("EXITED", "echo changed >edited; echo out; printf 'err \\377' >&2; exit 3", list_changes=True)
        self.finish("EXITED", "RunCommand", command={"argv": ["./job.sh", "two words"], "reason": "For the report"})
        self.run("EXITED", 'echo "$A $B $PWD"', env={"A": "1", "B": "é"}, cwd="data", timeout="90.5s")
        self.run("EXITED", "cat", stdin_path="data/sales.csv")
        self.finish("EXITED", "RunCommand", command={"shell": "echo >>runs; cat"}, stdin=encode(b"bytes \0\xff"))
        self.run("EXITED", "stty size", terminal={"rows": 24, "columns": 80})
        self.run("EXITED", "echo interactive", open_stdin=True)
        self.run("EXITED", f"echo {URL_WITH_PASSWORD}")
        self.run("EXITED", "seq 2000")
        self.run("EXITED", "getent hosts denied.invalid")
        # The next call's review lists the process that this one leaves.
        leaving = self.run("EXITED", "sleep 600 &")
        self.run("EXITED", "true")
        self.api.ask("ToolCalls.CancelToolCall", id=call_id(leaving))

    def end_badly(self) -> None:
        self.run("SIGNALED", "kill -TERM $$")
        self.run("TIMED_OUT", "sleep 600", timeout="0.5s")
        self.run("OUT_OF_MEMORY", "exec tail /dev/zero")
        self.run("FAILED", "shred runs")
        self.finish("FAILED", "RunCommand", command={"argv": ["no-such-program"]})
        self.finish("FAILED", "ReadFile", path="missing")

        rejected = self.pause("RunCommand", command={"shell": "echo rejected >>runs"})
        rejection = {"id": rejected["id"], "reason": "Not today"}
        self.api.send({"rpc": "ToolCalls.RejectToolCall", "message": rejection, "caller": APPROVER})
        cancelled = self.pause("RunCommand", command={"shell": "echo cancelled >>runs"})
        self.api.ask("ToolCalls.CancelToolCall", id=cancelled["id"])

        config = (self.daemon.directory / "config.toml").read_text()
        self.reload(config.replace('expire_after = "1h"', 'expire_after = "1s"'))
        expired = self.pause("RunCommand", command={"shell": "echo expired >>runs"})
        until("the approval expires", lambda: self.record(expired)["outcome"] == "OUTCOME_APPROVAL_EXPIRED")
        self.reload(config)

        interrupted = self.pause("RunCommand", command={"shell": "echo interrupted >>runs; touch started; sleep 600"})
        self.api.send(approval(interrupted["id"], interrupted["review"]["digest"]))
        is_started = lambda: "refusal" not in self.api.send(function("ListFiles", "main", path="started"))  # noqa: E731
        until("the command starts", is_started)
        self.daemon.restart(signal.SIGKILL)
        outcomes = [self.record(call)["outcome"] for call in (rejected, cancelled, interrupted)]
        assert outcomes == ["OUTCOME_REJECTED", "OUTCOME_CANCELLED", "OUTCOME_INTERRUPTED"]

    def use_the_rest(self) -> None:
        self.finish("SUCCEEDED", "PublishFiles", paths=["data"])
        self.finish("FAILED", "PublishFiles", paths=["final/text", "missing"])
        page = self.finish("SUCCEEDED", "ListArtifacts", page_size=1)
        self.finish("SUCCEEDED", "ListArtifacts", page_token=page["next_page_token"])
        self.finish("SUCCEEDED", "ReadArtifact", id=page["artifacts"][0]["id"])
        self.finish("SUCCEEDED", "ForwardPort", port=8000, duration="0.2s", open_only=True)
        self.finish("SUCCEEDED", "CallTool", function="notes.add", arguments_json='{"text": "first", "n": 1}')

    def use_other_sessions(self) -> None:
        self.open("reset")
        self.stage("reset", file("lost", "before the reset"))
        self.finish("SUCCEEDED", "ResetWorkspace", "reset")
        self.stage("reset", file("kept", "after the reset"))

        self.open("image", agent="builder")
        self.stage("image", file("/opt/tiny/added", "on the writable root"))
        self.finish("FAILED", "RunCommand", "image", command={"argv": ["no-such-program"], "as_root": True})

        self.open("deleted")
        self.api.send(function("StageFiles", "deleted", parts=[file("left", "outlives it")], complete=True))
        publish = self.api.send(function("PublishFiles", "deleted", paths=["left"]))["call"]
        self.api.send(approval(publish["id"], publish["review"]["digest"]))
        self.api.ask("ToolCalls.WatchToolCall", id=publish["id"])
        self.api.ask("Sandbox.DeleteConversation", org=ORG, conversation="deleted")

        for digest in ("v1", "v2"):
            report = {"owner": "sales", "purpose": "Drifts", "prompt_digest": digest}
            whose = {"org": ORG, "agent": "drifter", "scope": "old", "agent_report": report}
            self.api.ask("Sandbox.OpenSession", conversation="retired", **whose)
        now = self.api.ask("Sandbox.ListSessions")["server_time"]
        reconciled = self.api.ask("Sandbox.Reconcile", org=ORG, scope="old", as_of=now, allow_empty=True, complete=True)
        assert reconciled["retired"] == ["retired"]

    def leave_pending(self) -> None:
        """Each in a conversation of its own, so that approving one changes nothing under another."""
        script = file("bin/job.sh", "echo job >>runs; cat - latest\n", mode=0o755)
        data = file("data", "staged by the release\n")
        link = {"path": "latest", "kind": "FILE_KIND_SYMLINK", "link_target": "data"}
        folder = {"path": "folder", "kind": "FILE_KIND_DIRECTORY", "mode": 0o700}
        upload = [file("new/file", "uploaded\n", mode=0o640), file("data", "replaced\n")]
        calls: list[tuple[str, str, str, Json]] = [
            ("script", "analyst", "RunCommand", {"command": {"shell": "sh bin/job.sh"}, "stdin": encode("stdin\n")}),
            ("masked", "analyst", "RunCommand", {"command": {"shell": f"echo {URL_WITH_PASSWORD} | tee -a runs"}}),
            ("upload", "careful", "StageFiles", {"parts": upload, "complete": True}),
            ("move", "careful", "MoveFile", {"path": "data", "destination": "folder/moved"}),
            ("publish", "analyst", "PublishFiles", {"paths": ["data", "bin"]}),
            ("tool", "analyst", "CallTool", {"function": "notes.add", "arguments_json": '{"text": "second"}'}),
        ]
        for name, agent, rpc, fields in calls:
            conversation = f"pending {name}"
            self.open(conversation, agent=agent)
            self.stage(conversation, script, data, link, folder)
            self.pause(rpc, conversation, **fields)
            self.pending[conversation] = self.requests[-1]

    def open(self, conversation: str, agent: str = "analyst", **fields: Any) -> None:
        self.api.ask("Sandbox.OpenSession", org=ORG, conversation=conversation, user="user-17", agent=agent, **fields)
        self.conversations.append(conversation)

    def stage(self, conversation: str, *parts: Json) -> None:
        self.finish("SUCCEEDED", "StageFiles", conversation, parts=list(parts), complete=True)

    def run(self, outcome: str, line: str, **fields: Any) -> Json:
        return self.finish(outcome, "RunCommand", command={"shell": f"echo ran >>/workspace/runs; {line}", **fields})

    def finish(self, outcome: str, rpc: str, conversation: str = "main", **fields: Any) -> Json:
        """Makes a call, approves it if it pauses, and requires that it ends as `outcome`."""
        answer = self._start(rpc, conversation, fields)
        if answer.get("call", {}).get("state") == PENDING:
            self.api.send(approval(call_id(answer), answer["call"]["review"]["digest"]))
        call = self.api.ask("ToolCalls.WatchToolCall", id=call_id(answer))["call"]
        assert call["outcome"] == f"OUTCOME_{outcome}", call
        return answer

    def pause(self, rpc: str, conversation: str = "main", **fields: Any) -> Json:
        """Makes a call, and returns its pending record."""
        call: Json = self._start(rpc, conversation, fields)["call"]
        assert call["state"] == PENDING, call
        return call

    def record(self, call: Json) -> Json:
        return self.api.ask("ToolCalls.GetToolCall", id=call["id"])

    def reload(self, config: str) -> None:
        (self.daemon.directory / "config.toml").write_text(config)
        self.api.ask("Admin.ReloadConfig")

    def _start(self, rpc: str, conversation: str, fields: Json) -> Json:
        self.requests.append(function(rpc, conversation, request_id=f"request-{len(self.requests) + 1}", **fields))
        return self.api.send(self.requests[-1])
