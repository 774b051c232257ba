"""The Inspect AI provider: Inspect's own self-check, and whole evals."""

import subprocess
import sys

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness import ENABLED, HELPERS
from sandboxd.inspect import SandboxdConfig, SandboxdEnvironment

pytestmark = pytest.mark.anyio

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
PROFILES = """
[profiles]
default = {}
writable = { image = "users", root = "writable" }
"""
RECIPE = 'suite = "bookworm"\npackages = ["adduser"]\n'


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(ENABLED + PROFILES)


@pytest.fixture(scope="module")
def image(daemon):
    (daemon.directory / "users.toml").write_text(RECIPE)
    daemon.cli(f"images approve {daemon.json('images build users.toml')['digest']}")


@pytest.fixture
def profile(request):
    if request.node.originalname not in NEED_ROOT:
        return None
    request.getfixturevalue("image")
    return "writable"


@pytest.fixture
async def sandbox_env(daemon, profile, monkeypatch):
    monkeypatch.setenv("SANDBOXD_ADDR", daemon.addr)
    environments = await SandboxdEnvironment.sample_init("self-check", profile, {})
    yield environments["default"]
    await SandboxdEnvironment.sample_cleanup("self-check", profile, environments, False)


@pytest.mark.parametrize("name", ["default", "writable"])
def test_an_eval_uses_inspects_tools_and_deletes_its_sessions(daemon, image, tmp_path, name):
    env = daemon.env(daemon.token(name, "runtime")) | {"XDG_DATA_HOME": str(tmp_path)}
    script = HELPERS / "inspect_eval.py"
    subprocess.run([sys.executable, script, name], cwd=tmp_path, env=env, check=True)
    calls = [call for call in daemon.json("calls list") if call["principal"] == name]
    assert len({call["conversation"] for call in calls}) == 2
    # The server behind bash_session lasts as long as the profile allows.
    assert {call["command"]["timeout"] for call in calls if (call["result"] or {}).get("background")} == {3600}
    assert daemon.json("sessions list") == []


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
