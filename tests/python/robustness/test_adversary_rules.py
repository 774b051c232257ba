"""A generated shell line that the command rules let through does nothing, in real bash, that they forbid.

For a longer search:

    ADVERSARY_SEEDS=100-119 ADVERSARY_LINES=5000 scripts/test-python -k adversary_rules --timeout 0
"""

import json
import os

import pytest

from adversary import channel_to, seeds
from adversary.rules import ALLOW, DENY, Effects, Rules
from harness import ENABLED, HELPERS, PATIENCE, Daemon
from sandboxd import Client
from sandboxd.v1.admin_pb2 import ExplainPolicyRequest
from sandboxd.v1.admin_pb2_grpc import AdminStub
from sandboxd.v1.function_pb2 import MODE_ENABLED

#: For each seed and each set of rules. With fewer than about 500, the shares below can be missed by chance.
LINES = int(os.environ.get("ADVERSARY_LINES", "4000"))
#: How many of the lines that were refused or paused are run too, to show that the oracle can see an offence.
CONTROLS = 200
#: Lines for one command in the sandbox.
BATCH = 1000
RUNNER_SOURCE = (HELPERS / "adversary/bash.py").read_text()


@pytest.fixture(scope="module")
def bash_daemon(start_module_daemon):
    """It has no rules, and only provides the sandboxes that lines are run in."""
    return start_module_daemon(ENABLED)


def judge(daemon: Daemon, lines: list[str]) -> tuple[list[str], list[str]]:
    """Splits lines into those that would run at once, and those that would be refused or paused."""
    passed: list[str] = []
    stopped: list[str] = []
    with channel_to(daemon) as channel:
        admin = AdminStub(channel)
        for line in lines:
            try:
                [ruling] = admin.ExplainPolicy(ExplainPolicyRequest(command=line), timeout=PATIENCE).rulings
            except Exception as error:
                error.add_note(f"while judging {line!r}")
                raise
            (passed if ruling.mode == MODE_ENABLED else stopped).append(line)
    return passed, stopped


def run_in_bash(daemon: Daemon, conversation: str, rules: Rules, lines: list[str]) -> dict[str, Effects]:
    effects: list[Effects] = []
    with Client(daemon.addr) as client:
        session = client.open(conversation)
        session.stage({"runner.py": RUNNER_SOURCE})
        for start in range(0, len(lines), BATCH):
            request = json.dumps({"lines": lines[start : start + BATCH], **rules.bash})
            result = session.run(["python3", "-I", "runner.py"], stdin=request, timeout=PATIENCE)
            assert result.exit_code == 0, result.stderr.decode()
            effects += [Effects(**fields) for fields in json.loads(result.stdout)]
        session.delete()
    return dict(zip(lines, effects, strict=True))


def search(start_daemon, bash_daemon: Daemon, name: str, rules: Rules, seed: int) -> None:
    passed, stopped = judge(start_daemon(rules.config), rules.maker(seed).lines(LINES))
    controls = stopped[:CONTROLS]
    effects = run_in_bash(bash_daemon, f"{name}-{seed}", rules, passed + controls)

    offences = {line: offence for line in passed if (offence := rules.offence(effects[line]))}
    working = [line for line in passed if effects[line].ran]
    offending_controls = [line for line in controls if rules.offence(effects[line])]
    print(f"{len(passed)} lines passed, of which {len(working)} ran a stub; {len(stopped)} were refused or paused")
    print(f"{len(offending_controls)} of {len(controls)} controls did what the rules forbid")

    if offences:
        heading = f"ADVERSARY_SEEDS={seed} ADVERSARY_LINES={LINES}: {len(offences)} lines got past the {name} rules"
        shortest_first = [f"{line!r}  {offences[line]}" for line in sorted(offences, key=len)]
        pytest.fail("\n".join([heading, *shortest_first]), pytrace=False)

    assert len(working) >= LINES * 0.05, "too few lines passed for the run to prove anything"
    assert len(stopped) >= LINES * 0.25, "too few lines were stopped"
    assert len(offending_controls) >= len(controls) * 0.2, "too few of the stopped lines do what the rules forbid"


@pytest.mark.parametrize("seed", seeds("1"))
def test_no_denied_program_runs_from_a_line_judged_enabled(start_daemon, bash_daemon, seed):
    search(start_daemon, bash_daemon, "deny", DENY, seed)


@pytest.mark.parametrize("seed", seeds("1"))
def test_nothing_unlisted_runs_from_a_line_judged_allowed(start_daemon, bash_daemon, seed):
    search(start_daemon, bash_daemon, "allow", ALLOW, seed)
