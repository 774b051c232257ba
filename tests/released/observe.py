"""Looks at a daemon's state. The recorder asks the release these questions, and the tests ask the present daemon."""

from typing import Any

from released.api import PENDING, Api, Json, Request, call_id

#: The scenario's organization, and the principals that make and decide its calls.
ORG, RUNTIME, APPROVER = "acme", "backend", "desk"
#: Fields that tell of the host or the moment, and wording that no record holds.
NOT_STORED = {"isolation", "server_time", "advice"}


def stored(answer: Any) -> Any:
    """The answer without what is not read from the state."""
    if isinstance(answer, dict):
        return {field: stored(value) for field, value in answer.items() if field not in NOT_STORED}
    return list(map(stored, answer)) if isinstance(answer, list) else answer


def function(rpc: str, conversation: str, **fields: Any) -> Request:
    """The runtime's request for one of the Sandbox service's functions."""
    message = {"session": {"conversation": conversation}, **fields}
    return {"rpc": f"Sandbox.{rpc}", "message": message, "caller": RUNTIME}


def approval(call: str, digest: str) -> Request:
    return {"rpc": "ToolCalls.ApproveToolCall", "message": {"id": call, "digest": digest}, "caller": APPROVER}


def call_ids(api: Api) -> list[str]:
    return [call["id"] for call in api.ask("ToolCalls.ListToolCalls", page_size=1000)["calls"]]


def audit(api: Api) -> list[Json]:
    return list(api.ask("Admin.ListAuditEntries", oldest_first=True, page_size=1000)["entries"])


def files(api: Api, conversation: str) -> Json:
    """What a workspace holds and what it has published, by path. Times are left out, since an approval sets some."""
    session = {"org": ORG, "conversation": conversation}
    found: Json = {}
    for artifact in api.ask("Sandbox.ListArtifacts", session=session)["artifacts"]:
        content = api.ask("Sandbox.ReadArtifact", session=session, id=artifact["id"])["data"]
        described = {field: artifact[field] for field in ("size", "sha256", "media_type", "call_id")}
        found[f"artifact {artifact['path']}"] = described | {"data": content}
    # Only the scenario's imported image has the second folder.
    for folder in ("/workspace", "/opt/tiny"):
        listing = api.send(function("ListFiles", conversation, path=folder, recursive=True))
        if "refusal" in listing:
            found[folder] = listing["refusal"]["reason"]
        for file in listing.get("files", []):
            found[file["path"]] = {field: file[field] for field in ("kind", "mode", "link_target")}
            if file["kind"] == "FILE_KIND_FILE":
                found[file["path"]]["data"] = api.ask("Sandbox.ReadFile", session=session, path=file["path"])["data"]
    return found


def outcome_of_approving(api: Api, request: Request, call: str, digest: str) -> Json:
    """Approves a pending call, and then repeats its request for the result, as a runtime does."""
    decided = api.send(approval(call, digest))
    assert "refusal" not in decided, f"the release's digest was refused: {decided}"
    ended = api.ask("ToolCalls.WatchToolCall", id=call)["call"]
    assert ended["state"] != PENDING, f"the approval was made void: {ended}"
    answer = api.send(request)
    assert call_id(answer) == call
    return {
        "outcome": ended["outcome"],
        "digest": ended["review"]["digest"],
        "approver": ended["decision"]["principal"],
        "exit_code": ended.get("result", {}).get("exit_code"),
        **{field: answer.get(field) for field in ("refusal", "stdout", "stderr", "result_json")},
    }


def new_review(api: Api, conversation: str) -> list[Json]:
    """The files that an approver is shown for a new command which names none."""
    call = api.send(function("RunCommand", conversation, command={"shell": "true"}))["call"]
    assert call["state"] == PENDING
    fields = ("path", "kind", "mode", "sha256", "link_target", "marks")
    return [{field: file[field] for field in fields} for file in call["files"]]
