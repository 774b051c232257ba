"""The Inspect AI provider, beyond Inspect's own checks."""

import subprocess
import sys

import pytest
from inspect_ai.util import SandboxUserUnsupportedError

from sandboxd.inspect import SandboxdConfig, SandboxdEnvironment

# It does not import the provider, which Inspect has to find by its entry point.
EVAL = """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import bash

@solver
def shout():
    async def solve(state, generate):
        state.output = ModelOutput.from_content("none", await bash()("cat word suffix | tr a-z A-Z"))
        return state
    return solve

samples = [Sample("?", target=f"{w.upper()}!", files={"word": w}, setup="echo '!' >suffix") for w in ("one", "two")]
task = Task(samples, solver=shout(), scorer=includes(ignore_case=False), sandbox="sandboxd")
[log] = eval(task, model="mockllm/model", display="none")
assert log.status == "success", log.error
assert log.results.scores[0].metrics["accuracy"].value == 1
"""


def test_an_eval_runs_each_sample_in_a_session_and_deletes_it(daemon, tmp_path):
    env = daemon.env(daemon.token("inspect", "runtime")) | {"XDG_DATA_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", EVAL], cwd=tmp_path, env=env, check=True)
    assert len({call["conversation"] for call in daemon.json("calls list")}) == 2
    assert daemon.json("sessions list") == []


@pytest.mark.anyio
async def test_refusals_are_errors_that_inspect_shows_to_the_model(start_daemon, monkeypatch):
    daemon = start_daemon('[functions]\nrun_command = "disabled"')
    monkeypatch.setenv("SANDBOXD_ADDR", daemon.addr)
    environments = await SandboxdEnvironment.sample_init("task", SandboxdConfig(agent="eval"), {})
    assert [session["agent"] for session in daemon.json("sessions list")] == ["eval"]
    with pytest.raises(PermissionError, match="FUNCTION_DISABLED"):
        await environments["default"].exec(["true"])
    with pytest.raises(SandboxUserUnsupportedError):
        await environments["default"].exec(["true"], user="root")
    await SandboxdEnvironment.sample_cleanup("task", None, environments, False)
