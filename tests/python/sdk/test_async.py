"""What is particular to asyncio. The rest of the client is shared with the blocking one."""

import asyncio
import os
from contextlib import aclosing

import anyio
import grpc
import pytest

from harness import ENABLED
from relay import Relay
from sandboxd import AsyncClient, Client, errors
from sandboxd.v1.tool_calls_pb2 import CancelToolCallRequest
from sandboxd.v1.tool_calls_pb2_grpc import ToolCallsStub

pytestmark = pytest.mark.anyio


async def test_tasks_share_a_session(daemon, tmp_path):
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        await session.run("mkfifo pipe")
        await asyncio.gather(session.run("cat pipe >out"), session.run("echo met >pipe"))
        await session.fetch("out", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "met\n"


async def test_the_blocking_client_works_inside_an_event_loop(daemon):
    with Client(daemon.addr) as client:
        assert client.open("test").run("echo hi").stdout == b"hi\n"


async def test_a_run_waits_for_approval(start_daemon):
    daemon = start_daemon()
    async with AsyncClient(daemon.addr, token=daemon.token("bot", "runtime")) as client:
        run = asyncio.create_task((await client.open("test")).run("true"))
        async with AsyncClient(daemon.addr) as approver, aclosing(approver.watch_pending()) as pending:
            await approver.approve(await anext(pending))
        assert (await run).ok


async def test_cancelling_the_task_cancels_the_command(daemon):
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        started = asyncio.Event()
        run = asyncio.create_task(session.run("echo; sleep 1000", on_output=lambda *_: started.set()))
        await started.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        # anyio cancels every later wait too.
        with anyio.CancelScope() as scope:
            await session.run("echo; sleep 1000", on_output=lambda *_: scope.cancel())
    assert [call["outcome"] for call in daemon.json("calls list")] == ["cancelled"] * 2


async def test_closing_the_client_ends_its_waits_and_not_its_commands(daemon):
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        started = asyncio.Event()
        run = asyncio.create_task(session.run("echo; sleep 1000", on_output=lambda *_: started.set()))
        await started.wait()
    with pytest.raises(errors.Unavailable):
        await run
    assert [call["state"] for call in daemon.json("calls list")] == ["running"]


async def test_a_killed_daemon_interrupts_a_run_and_keeps_the_files(daemon):
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        started = asyncio.Event()
        run = asyncio.create_task(session.run("echo kept >file; echo; sleep 999", on_output=lambda *_: started.set()))
        await started.wait()
        await asyncio.to_thread(daemon.kill)
        await asyncio.to_thread(daemon.start)
        with pytest.raises(errors.Interrupted):
            await run
        assert await session.read("file") == b"kept\n"


async def test_broken_streams_are_resumed(daemon):
    data = os.urandom(12 << 20)
    with Relay(daemon) as relay:
        async with AsyncClient(relay.addr) as client:
            session = await client.open("test")
            relay.cut_after(3 << 20, "up")
            await session.stage({"data": data})
            relay.cut_after(3 << 20, "down")
            assert (await session.run("cat data")).stdout == data
    assert relay.cuts == 2


async def test_an_upload_that_is_refused_midway_has_its_reason(start_daemon, tmp_path):
    daemon = start_daemon(f'{ENABLED}[profiles.default.limits]\nfile_size = "1MiB"')
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        for _ in range(5):
            with pytest.raises(errors.TransferLimit):
                await session.stage({"huge": bytes(32 << 20)})
        with pytest.raises(FileNotFoundError):
            await session.stage({"file": tmp_path / "missing"})


async def test_an_async_callback_is_awaited_or_refused_before_anything_runs(daemon, session):
    seen = []

    async def keep(stream, data):
        await asyncio.sleep(0)
        seen.append((stream, data))

    with pytest.raises(TypeError, match="AsyncClient"):
        session.run("echo lost", on_output=keep)
    assert daemon.json("calls list") == []
    async with AsyncClient(daemon.addr) as client:
        for callback in (keep, lambda *chunk: keep(*chunk)):
            await (await client.open("test")).run("echo kept", on_output=callback)
    assert seen == [("stdout", b"kept\n")] * 2


async def test_a_task_that_is_cancelled_before_its_first_answer_leaves_no_call(daemon):
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("test")
        for milliseconds in range(12):
            for asked in (session.run("sleep 1000"), session.reset()):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(asked, milliseconds / 1000)
    assert {call["outcome"] for call in daemon.json("calls list")} <= {"cancelled"}


async def test_a_request_that_is_cancelled_before_it_arrives_is_refused(daemon, session):
    async with grpc.aio.insecure_channel(daemon.addr, [("grpc.default_authority", "localhost")]) as channel:
        with pytest.raises(grpc.RpcError, match="no call has that request id"):
            await ToolCallsStub(channel).CancelToolCall(CancelToolCallRequest(conversation="test", request_id="late"))
    with pytest.raises(errors.Cancelled, match="before it arrived"):
        session.run("true", request_id="late")


async def test_a_wait_s_timeout_is_for_the_command_alone(session):
    command = session.start("seq 100000")
    assert command.wait(timeout=float("inf")).stdout == command.wait(timeout=0).stdout
