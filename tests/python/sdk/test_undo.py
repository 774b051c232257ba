"""Rehearsals, snapshots and forks."""

import asyncio

import pytest

from sandboxd import AsyncClient, errors
from sandboxd.v1 import call_pb2


@pytest.fixture
def daemon(start_daemon):
    return start_daemon('functions = {restore_snapshot = "enabled", delete_snapshot = "enabled"}')


def test_an_approver_keeps_what_a_rehearsal_did_and_can_undo_it(client, session):
    session.stage({"notes": "old\n"})
    line = "echo $RANDOM$RANDOM | tee notes"
    with pytest.raises(errors.ApprovalPending) as raised:
        session.run(line, wait=False)
    call = client.rehearse(raised.value.call)
    assert call.rehearsal.state == call_pb2.REHEARSAL_STATE_COMPLETE
    seen = client.read_rehearsal(call, "stdout")
    assert client.read_rehearsal(call, "diff").endswith(b"-old\n+" + seen)

    name = client.approve(call, snapshot_first=True).decision.snapshot
    assert session.run(line, request_id=raised.value.request_id).stdout == session.read("notes") == seen
    fork = session.fork("fork")
    session.restore(name)
    assert (session.read("notes"), session.generation, fork.read("notes")) == (b"old\n", 2, seen)


def test_snapshots_are_made_listed_forked_and_deleted(daemon):
    async def work():
        async with AsyncClient(daemon.addr) as client:
            session = await client.open("c", user="ada")
            await session.stage({"a": "1"})
            made = [await session.snapshot(), await session.snapshot("named")]
            await session.stage({"a": "2"})
            assert await session.list_snapshots() == made
            fork = await session.fork("fork", snapshot="1")
            assert (await fork.read("a"), fork.info.user) == (b"1", "ada")
            await session.delete_snapshot("named")
            with pytest.raises(errors.NotFound):
                await session.restore("named")

    asyncio.run(work())
