"""Grants, hosts on request, and users as approvers. Names are only looked up, so nothing is dialled."""

from contextlib import closing

import pytest

from sandboxd import Client, errors
from sandboxd.v1 import call_pb2

CONFIG = """
server.console = "127.0.0.1:0"
profiles.default.network.ask = ["@pypi"]
orgs.default.self_approval = ["run_command", "request_host"]
"""
LOOK_UP = "getent ahostsv4 pypi.org"


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(CONFIG)


def pending(act):
    with pytest.raises(errors.ApprovalPending) as raised:
        act(wait=False)
    return raised.value


def test_a_grant_is_given_listed_named_and_revoked(client, session):
    first = pending(lambda **how: session.run("echo 1", **how)).call
    assert first.review.proposed_grants[0].scope == "prefix:echo"
    [grant] = client.approve(first, grants="prefix:echo", duration=60).decision.grants
    assert grant.expire_time.seconds - grant.create_time.seconds == 60
    assert list(session.run("echo 2", wait=False).call.grants) == client.list_grants(conversation="test") == [grant]
    client.revoke_grant(grant.id)
    pending(lambda **how: session.run("echo 3", **how))


def test_a_result_tells_the_model_how_to_ask_for_a_host(client, session):
    client.approve(pending(lambda **how: session.run("true", **how)).call, grants=["commands"])
    denied = session.run(LOOK_UP)
    assert 'run it again with hosts=["@pypi"]' in denied.render()
    assert "ask the user" in session.run("getent ahostsv4 other.test").render()

    asked = pending(lambda **how: session.run(LOOK_UP, hosts=denied.hosts_to_ask_for, **how))
    assert "the whole session can reach @pypi" in asked.call.review.host_notice
    client.approve(asked.call)
    assert session.run(LOOK_UP, hosts="@pypi", request_id=asked.request_id).ok and not session.run(LOOK_UP).ok

    asked = pending(lambda **how: session.request_host("@pypi", "to install", **how))
    client.approve(asked.call)
    assert session.request_host("@pypi", "to install", request_id=asked.request_id).scope == "host:@pypi"
    assert session.run(LOOK_UP).ok


def test_a_chat_shows_what_waits_and_lets_its_user_decide(daemon):
    tokens = {role: daemon.token(role, role) for role in ("runtime", "delegator")}
    with Client(daemon.addr, token=tokens["runtime"]) as runtime, Client(daemon.addr, token=tokens["delegator"]) as app:
        assert "/sign-in?code=" in app.user_link("ada")
        other, own = (runtime.open(user, user=user) for user in ("bo", "ada"))
        theirs = pending(lambda **how: other.run("true", **how)).call
        mine = pending(lambda **how: own.run("true", **how)).call
        with (
            Client(daemon.addr, token=app.user_token("ada")) as ada,
            closing(runtime.watch_pending(conversation="ada", settled=True)) as waiting,
        ):
            assert next(waiting).id == mine.id
            with pytest.raises(errors.CallNotFound):
                ada.approve(theirs)
            ada.approve(mine)
            settled = next(waiting)
            assert settled.state != call_pb2.CALL_STATE_PENDING and settled.decision.user == "ada"
