"""An agent loop: a model asks for commands and reads their results until it has an answer.

usage: python examples/agent_loop.py CONVERSATION

The model here is a script, so this needs only a daemon, and an approver if commands need one.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sandboxd import Client, SandboxError, Session, errors

FILES = {name: Path(__file__).with_name(name) for name in ("sales.csv", "report.py")}


@dataclass
class Command:
    line: str
    reason: str


#: Given the task and each result so far, asks for a command or gives the answer.
Model = Callable[[list[str]], Command | str]


def solve(session: Session, model: Model, task: str, max_steps: int = 20) -> str:
    session.stage(FILES)
    transcript = [task]
    for _ in range(max_steps):
        step = model(transcript)
        if isinstance(step, str):
            return step
        try:
            seen = session.run(step.line, reason=step.reason, list_changes=True).render(4000)
        except errors.WorkspaceReset as error:
            session.stage(FILES)
            seen = f"{error.render(4000)}\nThe task's files have been staged again."
        except SandboxError as error:
            # A rejection, a limit or an interruption is something for the model to work round.
            seen = error.render(4000)
        transcript.append(f"$ {step.line}\n{seen}")
        print(transcript[-1], file=sys.stderr)
    return f"No answer after {max_steps} steps."


def scripted_model(transcript: list[str]) -> Command | str:
    """Replace this with a call to a real model."""
    if len(transcript) == 1:
        return Command("head -n 3 sales.csv", "See the columns")
    if len(transcript) == 2:
        return Command("python3 report.py sales.csv", "Add up the sales")
    return next((line for line in transcript[-1].splitlines() if "revenue" in line), "I could not make the report.")


def main(conversation: str) -> None:
    with Client() as client:
        session = client.open(conversation)
        try:
            print(solve(session, scripted_model, "What is the revenue in sales.csv?"))
        finally:
            session.delete()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
