"""Waiting for a decision, handing a pending call back, and deciding."""

import signal
from contextlib import closing

import pytest

from sandboxd import Client, errors

CONFIRMED = ("stage_files", "read_file", "list_files", "move_file", "remove_file", "read_artifact")


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def approver(daemon):
    with Client(daemon.addr, token=daemon.token("alice", "approver")) as approver:
        yield approver


@pytest.fixture
def pending(approver):
    with closing(approver.watch_pending()) as pending:
        yield pending


def hand_back(method, *arguments):
    with pytest.raises(errors.ApprovalPending) as raised:
        method(*arguments, wait=False)
    return raised.value


def test_a_run_waits_while_the_approver_reads_all_of_its_review(session, approver, pending, background):
    session.stage({"script": "cat", **{f"data/{n}": "" for n in range(1100)}})
    run = background.submit(session.run, "sh script", stdin="input")
    call = next(pending)
    assert len(call.files) == call.file_count == 1101
    assert approver.read_review_file(call, "/workspace/script") == b"cat"
    assert approver.read_review_file(call) == b"input"
    approver.approve(call)
    assert run.result().stdout == b"input" and run.result().call.decision.principal == "alice"
    with pytest.raises(errors.AlreadyDecided):
        approver.reject(call, "too late")


def test_a_pending_run_is_handed_back_and_taken_up_by_another_client(daemon, session, approver):
    waiting = hand_back(session.run, "echo done")
    assert waiting.call.id in waiting.render()
    approver.approve(waiting.call)
    with Client(daemon.addr) as later:
        assert later.open("test").run("echo done", request_id=waiting.request_id, wait=False).stdout == b"done\n"


def test_a_rejection_reaches_the_agent(session, approver, pending, background):
    for method in (session.run, session.publish):
        session.stage({"file": ""})
        work = background.submit(method, "file")
        approver.reject(next(pending), "Not today.")
        assert isinstance(work.exception(), errors.Rejected) and "Not today." in work.exception().render()


def test_a_changed_review_comes_again(session, approver, pending):
    hand_back(session.run, "sh script")
    old = next(pending)
    session.stage({"script": "echo new"})
    new = next(pending)
    with pytest.raises(errors.ReviewChanged):
        approver.approve(old)
    assert approver.approve(new).id == old.id


def test_a_runtime_can_cancel_and_cannot_approve(daemon):
    with Client(daemon.addr, token=daemon.token("bot", "runtime")) as runtime:
        session = runtime.open("test")
        waiting = hand_back(session.run, "true")
        with pytest.raises(errors.PermissionDenied):
            runtime.approve(waiting.call)
        runtime.cancel(waiting.call)
        with pytest.raises(errors.Cancelled):
            session.run("true", request_id=waiting.request_id)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_agent_and_approver_wait_through_a_restart(daemon, session, approver, pending, background, how):
    run = background.submit(session.run, "echo first")
    first = next(pending)
    upcoming = background.submit(next, pending)
    daemon.restart(how)
    second = hand_back(session.run, "echo second").call
    assert upcoming.result().id == second.id
    approver.approve(first)
    assert run.result().stdout == b"first\n"


@pytest.mark.parametrize("wait", [True, False])
def test_every_other_function_can_need_approval(start_daemon, background, wait):
    daemon = start_daemon("[functions]\n" + "".join(f'{name} = "confirm"\n' for name in CONFIRMED))
    with Client(daemon.addr, token=daemon.token("bot", "runtime")) as runtime, Client(daemon.addr) as approver:
        session, pending = runtime.open("test"), approver.watch_pending()

        def approved(method, *arguments):
            request_id = None if wait else hand_back(method, *arguments).request_id
            work = background.submit(method, *arguments, request_id=request_id)
            approver.approve(next(pending))
            return work.result()

        approved(session.stage, {"a": "text", "other": ""})
        approved(session.move, "a", "b")
        approved(session.remove, "other")
        assert approved(session.read, "b") == b"text"
        assert [file.path for file in approved(session.list_files)] == ["/workspace/b"]
        [artifact] = approved(session.publish, "b")
        assert approved(session.read_artifact, artifact.id) == b"text"
        approved(session.reset)
        assert session.generation == 2


def test_an_approver_can_leave_out_the_files_that_an_earlier_approval_covered(client, session, background):
    session.stage({f"old/{number}": "" for number in range(150)})
    first = background.submit(session.run, "true")
    call = next(client.watch_pending(all_files=False))
    assert len(call.files) == 150
    client.approve(call)
    first.result()

    session.stage({"new": ""})
    with pytest.raises(errors.ApprovalPending) as pending:
        session.run("cat old/7", wait=False)
    leading = client.get_call(pending.value.call.id, all_files=False).files
    assert [file.path for file in leading] == ["/workspace/old/7", "/workspace/new"]
    assert len(client.get_call(pending.value.call.id).files) == 151


def test_a_large_stdin_leaves_no_removal_to_approve_beside_a_background_job(daemon, client, session, background):
    run = background.submit(session.run, "wc -c; sleep 600 &", stdin=b"x" * (4 << 20))
    client.approve(next(client.watch_pending()))
    assert run.result().call.result.left_running
    assert daemon.json("calls list --pending") == []
