"""Rendering keeps to its budget, whatever the output."""

import pytest

from sandboxd import Result
from sandboxd.v1 import call_pb2 as pb


def result(stdout: bytes, stderr: bytes = b"", **fields) -> Result:
    call = pb.ToolCall(outcome=pb.OUTCOME_EXITED, result=pb.CommandResult(exit_code=1, **fields))
    streams = {pb.OUTPUT_STREAM_STDOUT: stdout, pb.OUTPUT_STREAM_STDERR: stderr}
    return Result(call, [pb.Output(stream=stream, data=data) for stream, data in streams.items()])


@pytest.mark.parametrize("unit", [b"line\n", "🚀é".encode(), b"\xff", b"\x1b[31mred\0", b"\xf0\0\x9f"])
def test_no_budget_is_exceeded(unit):
    denials = [pb.Denial(host=f"é{n}.test", port=443, reason=pb.DENIAL_REASON_DENIED) for n in range(64)]
    noisy = result(unit * 300, unit * 20, denials=denials, limits_hit=[pb.LIMIT_DISK, 99])
    for budget in [*range(400), *range(400, 6000, 37)]:
        assert len(noisy.render(budget).encode()) <= budget


def test_what_fits_is_whole():
    text = "Exit code 1.\n[stdout]\nred\n[stderr]\nwhy"
    assert result(b"\x1b[31mred\x1b[0m\n", b"why\n").render() == text
    assert result(b"red", b"why").render(len(text)) == text


def test_a_long_stream_leaves_room_for_a_short_one_and_uses_the_rest():
    text = result(b"first" + b"." * 100_000 + b"last", b"the cause\n").render(1000)
    assert "[stdout]\nfirst" in text and text.endswith("last\n[stderr]\nthe cause") and len(text) > 980


def test_background_jobs_are_named_with_their_deadline_and_their_end():
    server = pb.Process(pid=7, command="serve")
    server.deadline.FromSeconds(86_400)
    ended = pb.EndedJob(call_id="c1", cause="the daemon died", processes=[pb.Process(pid=3, command="watch")])
    assert result(b"", left_running=[server], ended_jobs=[ended]).render().splitlines()[1:] == [
        "Left running until the command's timeout, at 1970-01-02T00:00:00Z: serve (pid 7)",
        "The background job of call c1 has ended, since the daemon died: watch (pid 3)",
    ]
