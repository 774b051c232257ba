"""The agent loop and the approver bot."""

import signal
import subprocess
import sys

import pytest

from agent_loop import Command, solve
from harness import ENABLED, REPOSITORY
from sandboxd import Client, errors


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def bot(daemon):
    env = daemon.env(daemon.token("bot", "approver"))
    with subprocess.Popen([sys.executable, REPOSITORY / "examples/approver_bot.py"], env=env) as bot:
        yield
        bot.send_signal(signal.SIGINT)
    assert bot.returncode == 0


def test_the_agent_answers_with_the_bots_approval(daemon, bot):
    env = daemon.env(daemon.token("agent", "runtime"))
    answer = subprocess.check_output([sys.executable, REPOSITORY / "examples/agent_loop.py", "c"], env=env, text=True)
    assert "revenue 4,996.60" in answer
    assert [call["decision"]["principal"] for call in daemon.json("calls list --function run_command")] == ["bot"] * 2


def test_the_model_reads_the_bots_objections(session, bot):
    steps = iter([Command("ls; id", ""), Command("rm sales.csv", "")])
    transcript = solve(session, lambda seen: next(steps, "\n".join(seen)), "task")
    assert "no shell syntax" in transcript and "Use one of these programs" in transcript
    session.stage({"binary": b"\0"})
    with pytest.raises(errors.Rejected, match="only text files"):
        session.run("ls")


def test_the_agent_stages_again_after_a_reset(start_daemon):
    daemon = start_daemon(ENABLED)

    def model(transcript):
        if len(transcript) == 1:
            daemon.cli("sessions reset test --yes")
        return Command("ls", "") if len(transcript) < 3 else "\n".join(transcript)

    with Client(daemon.addr) as client:
        transcript = solve(client.open("test"), model, "task")
    assert "WORKSPACE_RESET" in transcript and "[stdout]\nreport.py\nsales.csv" in transcript
