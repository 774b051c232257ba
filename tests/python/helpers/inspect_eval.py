"""An eval under the profile in argv. It does not import the provider, which Inspect finds by its entry point."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import bash, bash_session, text_editor

profile = sys.argv[1]


@solver
def shout():
    async def solve(state, generate):
        if state.sample_id == 1:
            # The editor does not trust a read-only root, whose `/` does not belong to the sandbox's root.
            if profile == "writable":
                await text_editor()("create", "/workspace/edited", file_text="by-the-editor")
                assert await bash()("cat edited") == "by-the-editor"
            shell = bash_session()
            seen = await shell("type_submit", "echo sum=$((40 + 2))")
            while "sum=42" not in seen:
                seen += await shell("read")
        state.output = ModelOutput.from_content("none", await bash()("cat word suffix | tr a-z A-Z"))
        return state

    return solve


samples = [Sample("?", target=f"{w.upper()}!", files={"word": w}, setup="echo '!' >suffix") for w in ("one", "two")]
task = Task(samples, solver=shout(), scorer=includes(ignore_case=False), sandbox=("sandboxd", profile))
[log] = eval(task, model="mockllm/model", display="none")
assert log.status == "success", log.error
assert log.results.scores[0].metrics["accuracy"].value == 1
