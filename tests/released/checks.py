"""The tests of a released state. Each suite subclasses them, with fixtures for its database."""

import copy

from released import observe
from released.api import Api, Json, Request, call_id, encode
from released.formats import Answers

#: For each RPC, a change that gives its request other content.
OTHER_CONTENT: dict[str, Json] = {
    "RunCommand": {"command": {"shell": "echo other >>runs"}},
    "StageFiles": {"parts": [{"path": "other", "data": encode("other")}]},
    "ReadFile": {"offset": 1},
    "ListFiles": {"path": "other"},
    "MoveFile": {"destination": "other"},
    "RemoveFile": {"path": "other"},
    "PublishFiles": {"paths": ["other"]},
    "ListArtifacts": {"page_size": 7},
    "ReadArtifact": {"id": "00000000-0000-7000-8000-000000000000"},
    "ForwardPort": {"port": 1},
    "CallTool": {"arguments_json": '{"text": "other"}'},
}


class StateChecks:
    """`api` reaches a daemon that has just opened a fresh copy of the state, and `answers` are the release's."""

    def test_every_record_is_as_it_was(self, api: Api, answers: Answers) -> None:
        for exchange in answers["records"]:
            assert observe.stored(api.send(exchange["request"])) == exchange["answer"], exchange["request"]

    def test_every_file_and_artifact_is_as_it_was(self, api: Api, answers: Answers) -> None:
        assert_same_files(api, answers)

    def test_the_audit_chain_holds_and_goes_on(self, api: Api, answers: Answers) -> None:
        released = answers["audit"]
        api.ask("Admin.CreateToken", principal="newcomer", role="ROLE_ADMIN")
        entries = observe.audit(api)
        assert entries[: len(released)] == released
        assert len(entries) > len(released)
        verified = api.ask("Admin.VerifyAudit", head=f"{released[-1]['sequence']}:{released[-1]['hash']}")
        assert int(verified["entry_count"]) == len(entries)

    def test_a_repeated_request_gets_its_call_and_runs_nothing(self, api: Api, answers: Answers) -> None:
        calls = observe.call_ids(api)
        for exchange in answers["repeats"]:
            assert observe.stored(api.send(exchange["request"])) == exchange["answer"], exchange["request"]
        assert observe.call_ids(api) == calls
        assert_same_files(api, answers)

    def test_other_content_under_a_request_id_is_refused(self, api: Api, answers: Answers) -> None:
        calls = {
            (call["conversation"], call["request_id"]): call["id"]
            for call in api.ask("ToolCalls.ListToolCalls", page_size=1000)["calls"]
        }
        for exchange in answers["repeats"]:
            message = exchange["request"]["message"]
            first = calls[message["session"]["conversation"], message["request_id"]]
            answer = api.send(with_other_content(exchange["request"]))
            assert answer.get("refusal", {}).get("reason") == "REQUEST_ID_REUSED", (exchange["request"], answer)
            assert call_id(answer) == first

    def test_a_pending_call_runs_on_the_digest_that_the_release_gave(self, api: Api, answers: Answers) -> None:
        for conversation, pending in answers["pending"].items():
            refused = api.send(observe.approval(pending["id"], "0" * len(pending["digest"])))
            assert refused["refusal"]["reason"] == "REVIEW_CHANGED", conversation
            outcome = observe.outcome_of_approving(api, pending["request"], pending["id"], pending["digest"])
            assert outcome == pending["outcome"], conversation
            assert observe.files(api, conversation) == pending["files"], conversation

    def test_a_new_review_lists_the_files_that_the_release_staged(self, api: Api, answers: Answers) -> None:
        for pending in answers["pending"].values():
            observe.outcome_of_approving(api, pending["request"], pending["id"], pending["digest"])
        # A review may gain files and marks, and may change its order.
        for conversation, released in answers["reviews"].items():
            shown = {file["path"]: file for file in observe.new_review(api, conversation)}
            for file in released:
                assert file["path"] in shown, conversation
                marks = [mark for mark in file["marks"] if mark in shown[file["path"]]["marks"]]
                assert shown[file["path"]] | {"marks": marks} == file, conversation


def assert_same_files(api: Api, answers: Answers) -> None:
    for conversation, released in answers["files"].items():
        assert observe.files(api, conversation) == released, conversation


def with_other_content(request: Request) -> Request:
    other = copy.deepcopy(request)
    # A reset has no content of its own, so another function takes its id.
    other["rpc"] = other["rpc"].replace("ResetWorkspace", "ListFiles")
    other["message"] |= OTHER_CONTENT[other["rpc"].removeprefix("Sandbox.")]
    return other
