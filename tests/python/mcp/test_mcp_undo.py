"""Rehearsals, snapshots and forks through MCP."""

from mcp_client import connect


def test_a_model_undoes_what_an_approver_has_rehearsed_and_kept(start_daemon):
    daemon = start_daemon('functions = {restore_snapshot = "enabled", delete_snapshot = "enabled"}')
    with (
        connect(daemon, None, "stdio", conversation="c", wait="5s") as model,
        connect(daemon, daemon.token("kim", "approver"), "stdio") as approver,
    ):
        model.call("write_file", path="a", content="old\n")
        assert model.call("create_snapshot", name="safe")["snapshots"] == ["safe"]
        call = model.pending("run_command", command="echo new | tee a")
        review = approver.call("rehearse_tool_call", id=call)["review"]
        assert review["rehearsal"]["changes"][0]["kind"] == "changed"
        assert "-old\n+new" in approver.call("read_review_file", id=call, rehearsal_part="diff")["content"]
        approver.call("approve_tool_call", id=call, digest=review["digest"], snapshot_first=True)
        assert model.resume(call).structured_content["stdout"] == "new\n"

        assert model.call("fork_session", name="try")["fork"] == "c.try"
        model.call("restore_snapshot", name="safe")
        assert model.call("read_file", path="a")["content"] == "old\n"
        model.call("delete_snapshot", name="safe")
        assert model.call("list_snapshots")["snapshots"] == [f"before-{call[-8:]}"]
    assert daemon.cli("files get -c c.try a -").stdout == "new\n"
