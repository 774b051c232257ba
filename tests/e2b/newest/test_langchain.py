"""LangChain's deep agent on langchain-e2b."""

from deepagents import create_deep_agent
from langchain_e2b import E2BSandbox
from langchain_openai import ChatOpenAI

from scripted_model import scripted_model
from task import APPROVED, REJECTED, check_what_the_model_saw, objection

STEPS = [("execute", {"command": line}) for line in (APPROVED, REJECTED)]


def test_an_agent_finishes_its_task_with_one_command_approved_and_one_rejected(door, watched):
    backend, requests = E2BSandbox(sandbox=watched), []
    with scripted_model({"Work": STEPS}, requests) as base_url, door.approver(objection) as lines:
        agent = create_deep_agent(ChatOpenAI(model="scripted", base_url=base_url, api_key="unused"), backend=backend)
        assert agent.invoke({"messages": "Work"})["messages"][-1].content == "Done: Work"
    assert lines == [APPROVED, REJECTED]
    assert backend.download_files(["/home/user/answer.txt"])[0].content == b"42\n"
    check_what_the_model_saw(requests)
