"""Nodes and the database fail, and come back."""

import signal
import threading
from functools import partial

import pytest
from nodes import Sleeper, at_once, conversation, outcome_of, patiently, raised

from console import hand_back
from harness import PATIENCE, until
from sandboxd import errors
from sandboxd.v1 import call_pb2, session_pb2

CONFIG = """
[functions]
run_command = "enabled"
publish_files = "enabled"

[concurrency]
commands_per_org = 1
queue_timeout = "2m"
"""
#: Short enough to wait for, and long enough for a busy machine to renew.
SHORT, LONG = "6s", "10m"


class Work:
    """A conversation with a file, an artifact, a pending call and a running command, which has the only slot."""

    def __init__(self, cluster, owner, door, background):
        self.owner, self.door, self.sleeper, self.first_id = owner, door, Sleeper(), owner.id
        self.session = session = cluster.open_on(owner, door)
        session.stage({"kept": "in the workspace"})
        [self.artifact] = session.publish("kept")
        self.finished = session.run("echo earlier", request_id="earlier").call
        self.pending = hand_back(session.reset)
        self.running = background.submit(self.run_again)
        until("the command runs", self.sleeper.count)

    def run_again(self):
        return self.session.run(self.sleeper.line, request_id="endless")

    def check_interrupted_once(self):
        first = self.running.exception(PATIENCE)
        assert isinstance(first, errors.Interrupted | errors.ProviderError), repr(first)
        again = raised(errors.Interrupted, patiently, self.run_again)
        assert again.started and again.call.outcome == call_pb2.OUTCOME_INTERRUPTED
        calls = self.door.json(f"calls list -c {self.session.info.conversation}")
        assert [call["id"] for call in calls if call["request_id"] == "endless"] == [again.call.id]
        assert self.sleeper.count() == 0
        assert self.session.read_artifact(self.artifact.id) == b"in the workspace"

    def check_moved(self):
        """The owner is lost."""
        reset = raised(errors.WorkspaceReset, patiently, partial(self.session.list_files))
        assert self.sleeper.count() == 0, "the conversation is in two places"
        assert reset.recoverable and self.session.generation == 2
        info = self.door.join(self.session).info
        assert info.node != self.first_id and info.last_reset.cause == session_pb2.RESET_CAUSE_NODE_LOST
        # It needs the slot that the lost command had.
        assert self.session.run("ls -A").stdout == b""
        self.check_interrupted_once()
        assert self.door.client.get_call(self.pending.id).state == call_pb2.CALL_STATE_FINISHED
        raised(errors.AlreadyDecided, self.door.client.approve, self.pending)
        self.check_earlier_is_not_run_again()
        assert self.door.cli("audit export").stdout.count('"node.lost"') == 1
        self.door.cli("audit verify")

    def check_earlier_is_not_run_again(self):
        assert self.session.run("echo earlier", request_id="earlier").call.id == self.finished.id

    def check_kept(self):
        """The owner has returned in time."""
        assert patiently(partial(self.session.read, "kept")) == b"in the workspace"
        self.check_interrupted_once()
        assert self.session.run("cat starts").stdout == b"started\n"
        assert (self.session.generation, self.door.join(self.session).info.node) == (1, self.first_id)
        assert self.session.run("echo earlier", request_id="earlier").stdout == b"earlier\n"
        assert self.door.client.reject(self.pending, "still here").outcome == call_pb2.OUTCOME_REJECTED
        assert '"node.lost"' not in self.door.cli("audit export").stdout

    def check_returned_late(self, cluster):
        until("it is back", lambda: self.owner.starts() == 2)
        cluster.await_whole()
        assert self.owner.workspaces() == []
        assert self.owner.join(self.session).run("ls -A").stdout == b""
        assert cluster.open_on(self.owner, self.door).run("true").ok
        self.check_earlier_is_not_run_again()
        assert self.sleeper.count() == 0


def test_a_killed_node_is_replaced_and_erases_on_a_late_return(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=SHORT)
    owner, door, third = cluster.start()
    bystander = cluster.open_on(third, door)
    work = Work(cluster, owner, door, background)
    queued = background.submit(bystander.run, "true")
    owner.kill()
    until("it is given up", lambda: work.first_id not in door.states())
    live = [it["conversation"] for it in door.json("sessions list") if it["state"] == "live"]
    assert live == [bystander.info.conversation]
    work.check_moved()
    assert queued.result(PATIENCE).ok and bystander.generation == 1
    owner.start()
    work.check_returned_late(cluster)


def test_a_node_cut_off_from_the_database_stops_before_it_is_replaced(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=SHORT)
    owner, door, _ = cluster.start(cable=True)
    work = Work(cluster, owner, door, background)
    owner.cable.unplug()
    until("its lease has ended", lambda: door.states().get(work.first_id) != "serving")
    assert work.sleeper.count() == 0
    work.check_moved()
    assert owner.is_running and owner.starts() == 1
    owner.cable.plug()
    work.check_returned_late(cluster)


def test_a_frozen_nodes_sandboxes_stop_before_it_is_replaced(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=SHORT)
    owner, door, _ = cluster.start()
    work = Work(cluster, owner, door, background)
    owner.signal(signal.SIGSTOP)
    until("its lease has ended", lambda: door.states().get(work.first_id) != "serving")
    assert work.sleeper.count() == 0
    work.check_moved()
    owner.signal(signal.SIGCONT)
    work.check_returned_late(cluster)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_node_that_returns_in_time_keeps_its_workspaces(new_cluster, background, how):
    cluster = new_cluster(CONFIG, lease=LONG)
    owner, door = cluster.start(2)
    work = Work(cluster, owner, door, background)
    owner.stop(how)
    assert raised(errors.ProviderError, work.session.list_files).recoverable
    owner.start()
    work.check_kept()


def test_a_stopped_node_is_awaited_for_the_grace_and_no_longer(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=SHORT, restart_grace="4s")
    owner, door = cluster.start(2)
    work = Work(cluster, owner, door, background)
    assert owner.stop() == 0
    assert {door.client.open(conversation()).info.node for _ in range(4)} == {door.id}
    work.check_moved()
    owner.start()
    work.check_returned_late(cluster)


def test_a_restart_of_the_database_within_the_lease_interrupts_nothing(new_cluster, postgres, background):
    cluster = new_cluster(CONFIG, lease=LONG)
    owner, door, third = cluster.start()
    work = Work(cluster, owner, door, background)
    with postgres.down():
        assert work.sleeper.count() == 1
        # It ends while its end cannot be stored.
        work.sleeper.end()
        result = work.running.result(PATIENCE)
    assert result.signal == signal.SIGKILL
    assert patiently(work.run_again).call.id == result.call.id
    assert patiently(partial(work.session.run, "cat starts")).stdout == b"started\n"
    assert work.session.read_artifact(work.artifact.id) == b"in the workspace"

    # The nodes hear each other again.
    feed = third.client.watch_pending()
    assert patiently(partial(next, feed)).id == work.pending.id
    assert hand_back(work.session.reset).id == next(feed).id
    assert [node.starts() for node in cluster.nodes] == [1, 1, 1]


def test_a_longer_outage_of_the_database_interrupts_commands_and_keeps_workspaces(new_cluster, postgres, background):
    cluster = new_cluster(CONFIG, lease=SHORT)
    owner, door, _ = cluster.start()
    work = Work(cluster, owner, door, background)
    with postgres.down():
        # Each says so once a second, from two thirds of the lease on.
        until("every lease has ended", lambda: all(node.log().count("waiting: ") >= 4 for node in cluster.nodes))
        assert work.sleeper.count() == 0
    until("all are back", lambda: all(node.starts() == 2 for node in cluster.nodes))
    cluster.await_whole()
    work.check_kept()
    assert all(at_once(lambda node=node: node.join(work.session).run("true").ok for node in cluster.nodes))


def test_an_artifact_is_reported_only_once_its_record_is_stored(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=LONG)
    bucket = cluster.bucket_cable()
    [node] = cluster.start(1, cable=True)
    session = node.client.open(conversation())
    session.stage({"data": "whole"})
    publish = partial(session.publish, "data", request_id="late")
    bucket.unplug()
    publishing = background.submit(outcome_of, publish)
    until("it uploads", lambda: any((node.directory / "state/artifacts").iterdir()))
    node.cable.cut()
    bucket.plug()
    # The second attempt, by which time a client has whatever it is going to be told.
    until("its end cannot be stored", lambda: node.log().count("is not stored yet") >= 2)
    node.kill()
    node.cable.plug()
    node.start()
    answer = publishing.result(PATIENCE)
    [artifact] = patiently(publish) if isinstance(answer, errors.SandboxError) else answer
    assert patiently(partial(session.read_artifact, artifact.id)) == b"whole"


#: PostgreSQL's CommandComplete for a commit.
COMMITTED = b"C\0\0\0\x0bCOMMIT\0"


def test_lost_answers_to_commits_repeat_no_denial_and_no_audit_entry(new_cluster):
    cluster = new_cluster(CONFIG, lease=LONG)
    [node] = cluster.start(1, cable=True)
    session = node.client.open(conversation())
    session.stage({"data": "whole"})
    pending, lost = hand_back(session.reset), []

    def loses(answer):
        return COMMITTED in answer and not lost.append(answer)

    node.cable.loses = loses
    denied = session.run("getent hosts refused.test").call
    session.publish("data")
    node.client.reject(pending, "no")
    node.cable.loses = lambda _: False
    assert len(lost) >= 3
    assert cluster.sql(f"SELECT COUNT(*) FROM denials WHERE call_id = '{denied.id}'") == "1"
    for action in ("artifact.published", "call.rejected"):
        assert cluster.sql(f"SELECT COUNT(*) FROM audit WHERE action = '{action}'") == "1"


def test_an_end_that_was_stored_unheard_is_not_stored_again_after_an_outage(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=LONG)
    [node] = cluster.start(1, cable=True)
    session = node.client.open(conversation())

    def loses(answer):
        if is_lost := COMMITTED in answer and cluster.sql("SELECT COUNT(*) FROM denials") != "0":
            node.cable.loses = lambda _: False
            node.cable.cut()
        return is_lost

    node.cable.loses = loses
    running = background.submit(session.run, "getent hosts refused.test")
    until("the daemon takes the end for unstored", lambda: "is not stored yet" in node.log())
    node.cable.plug()
    call = running.result(PATIENCE).call
    # This returns once the call's task is over.
    patiently(partial(node.client.cancel, call))
    assert cluster.sql(f"SELECT COUNT(*) FROM denials WHERE call_id = '{call.id}'") == "1"


def test_a_command_cancelled_without_the_database_frees_its_slot(new_cluster, background):
    cluster = new_cluster(CONFIG, lease=LONG)
    [node] = cluster.start(1, cable=True)
    work = Work(cluster, node, node, background)
    [call] = [node.client.get_call(it["id"]) for it in node.json("calls list") if it["request_id"] == "endless"]
    node.cable.cut()
    cancelling = background.submit(node.client.cancel, call)
    assert isinstance(work.running.exception(PATIENCE), errors.Cancelled)
    node.cable.plug()
    assert cancelling.result(PATIENCE).outcome == call_pb2.OUTCOME_CANCELLED
    unfinished = f"SELECT COUNT(*) FROM tool_calls WHERE id = '{call.id}' AND state <> 'finished'"
    until("its end is stored", lambda: cluster.sql(unfinished) == "0")
    assert patiently(partial(work.session.run, "cat starts")).stdout == b"started\n"


def test_restarts_of_the_database_under_load_run_nothing_twice_and_lose_nothing(new_cluster, postgres, background):
    cluster = new_cluster(CONFIG.replace("commands_per_org = 1", "commands_per_org = 4"), lease=LONG)
    nodes, done, enough = cluster.start(), [], threading.Event()

    def work(session):
        artifacts = []
        while not enough.is_set() and len(artifacts) < 1000:
            turn = len(artifacts)
            assert patiently(partial(session.run, f"echo {turn} >>log", request_id=f"run-{turn}")).ok
            artifacts += patiently(partial(session.publish, "log", request_id=f"publish-{turn}"))
            done.append(turn)
        return artifacts

    def await_progress():
        goal = len(done) + 12
        until("work goes on", lambda: len(done) >= goal or any(worker.done() for worker in workers))

    sessions = [cluster.open_on(owner, door) for owner in nodes for door in nodes[:2]]
    workers = [background.submit(work, session) for session in sessions]
    try:
        for _ in range(2):
            await_progress()
            postgres.stop()
            postgres.start()
        await_progress()
    finally:
        enough.set()
    for session, worker in zip(sessions, workers, strict=True):
        log = b""
        for turn, artifact in enumerate(worker.result(PATIENCE)):
            log += b"%d\n" % turn
            assert session.read_artifact(artifact.id) == log
        assert session.read("log") == log
    unfinished = "SELECT COUNT(*) FROM tool_calls WHERE state <> 'finished'"
    until("no call keeps a slot", lambda: cluster.sql(unfinished) == "0")
    nodes[0].cli("audit verify")


def test_without_the_bucket_or_each_other_nodes_fail_recoverably(new_cluster):
    cluster = new_cluster(CONFIG, lease=LONG)
    bucket, between = cluster.bucket_cable(), cluster.cable_to()
    owner = cluster.add(f"--advertise=127.0.0.1:{between.port}")
    owner.start()
    between.target = owner.port("cluster")
    [door] = cluster.start(1)
    session = cluster.open_on(owner, door)
    session.stage({"data": "whole"})
    [earlier] = session.publish("data")

    bucket.cut()
    publish = partial(session.publish, "data", request_id="later")
    assert raised(errors.PartialPublish, publish).retry == "same_id"
    assert raised(errors.ProviderError, session.read_artifact, earlier.id).recoverable
    assert session.run("true").ok
    bucket.plug()
    assert [session.read_artifact(it.id) for it in (earlier, *publish())] == [b"whole"] * 2

    between.cut()
    run = partial(session.run, "echo once >>log; cat log", request_id="once")
    assert raised(errors.ProviderError, run).recoverable
    assert owner.join(session).run("true").ok
    between.plug()
    assert patiently(run).stdout == b"once\n"


def test_an_artifact_that_expires_while_the_bucket_is_down_is_deleted_later(new_cluster):
    cluster = new_cluster(CONFIG, lease=LONG)
    bucket = cluster.bucket_cable()
    [node] = cluster.start(1)
    session = cluster.open_on(node)
    session.stage({"data": "whole"})
    [artifact] = session.publish("data")

    bucket.cut()
    node.configure(f'{cluster.config()}\n[lifecycle]\nkeep_artifacts = "1s"')
    node.cli("config reload")
    until("the deletion fails", lambda: "the object store failed" in node.log())
    assert artifact.id in cluster.objects.names(cluster.database)
    bucket.plug()
    until("the record goes", lambda: cluster.sql("SELECT count(*) FROM artifacts") == "0")
    assert artifact.id not in cluster.objects.names(cluster.database)
