"""The OpenAI Agents SDK's own E2B sandbox."""

import asyncio

from agents import OpenAIChatCompletionsModel, RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from openai import AsyncOpenAI

from scripted_model import scripted_model
from task import APPROVED, REJECTED, check_what_the_model_saw, objection

STEPS = [("exec_command", {"cmd": line, "yield_time_ms": 30_000}) for line in (APPROVED, REJECTED)]


async def work(base_url):
    manifest = Manifest(entries={"task.txt": File(content=b"Work it out")})
    session = await E2BSandboxClient().create(manifest=manifest, options=E2BSandboxClientOptions("e2b"))
    async with session:
        model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=base_url, api_key="unused"))
        agent = SandboxAgent(name="worker", model=model, capabilities=[Shell()])
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        result = await Runner.run(agent, "Work", run_config=config)
        return result.final_output, (await session.exec("cat task.txt answer.txt")).stdout


def test_an_agent_finishes_its_task_with_one_command_approved_and_one_rejected(door, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", door.key("watched"))
    requests = []
    with scripted_model({"Work": STEPS}, requests) as base_url, door.approver(objection) as lines:
        assert asyncio.run(work(base_url)) == ("Done: Work", b"Work it out42\n")
    assert {APPROVED, REJECTED} <= set(lines)
    check_what_the_model_saw(requests)
