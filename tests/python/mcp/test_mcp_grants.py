"""Asking for hosts, and giving grants, through MCP. Names are only looked up, so nothing is dialled."""

import json

from mcp_client import connect

LOOK_UP = "getent ahostsv4 pypi.org"


def test_a_model_is_told_how_to_ask_and_an_approver_grants_lists_and_revokes(start_daemon):
    daemon = start_daemon('profiles.default.network.ask = ["@pypi"]')
    with (
        connect(daemon, None, "stdio", conversation="c", wait="1s") as model,
        connect(daemon, daemon.token("kim", "approver"), "stdio") as approver,
    ):
        tools = [tool.model_dump(by_alias=True, exclude_none=True) for tool in model.tools().values()]
        assert len(json.dumps(tools)) < 20_000 and not {"list_grants", "revoke_grant"} & set(model.tools())

        def approve(call, **more):
            review = approver.call("get_tool_call", id=call)["review"]
            approver.call("approve_tool_call", id=call, digest=review["digest"], **more)
            return review["review"], model.resume(call).structured_content

        def run(**arguments):
            return model.resume(model.call("run_command", **arguments)["id"]).structured_content

        review, denied = approve(model.pending("run_command", command=LOOK_UP), grants=["prefix:getent"])
        assert "whatever the workspace then holds" in review["proposed_grants"][0]["meaning"]
        assert 'hosts: ["@pypi"]' in denied["next"]

        review, opened = approve(model.pending("run_command", command=LOOK_UP, hosts=["@pypi"]))
        assert "whole session" in review["host_notice"] and opened["exit_code"] == 0
        approve(model.pending("request_host", host="@pypi", reason="To install"), grant_seconds=600)
        granted = run(command=LOOK_UP)
        assert granted["exit_code"] == 0 and granted["grants"][0]["giver"] == "kim"

        host, prefix = approver.call("list_grants")["grants"]
        assert (host["scope"], prefix["scope"]) == ("host:@pypi", "prefix:getent")
        approver.call("revoke_grant", id=host["id"])
        assert run(command=LOOK_UP)["denials"] == ["pypi.org"]
