"""The Inspect AI provider: Inspect's own self-check, and whole evals."""

import subprocess
import sys

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness import ENABLED, HELPERS
from sandboxd.inspect import SandboxdConfig, SandboxdEnvironment

pytestmark = pytest.mark.anyio

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user", "test_a_user_may_be_a_number"}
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


async def test_a_user_may_be_a_number(sandbox_env):
    identities = {
        "0:0": (0, "0", "0:0", "root:root"),
        "1000:1000": (1000, "1000", "1000:1000", "sandbox:1000"),
        "65534:65534": (65534, "65534", "65534:65534", "nobody:nogroup"),
        "65534:0": ("65534:0", "nobody:root"),
        "0:65534": ("0:65534",),
    }
    for identity, users in identities.items():
        for user in users:
            result = await sandbox_env.exec(["sh", "-c", 'printf "$(id -u):$(id -g) $0 "; cat', "a b"], "c", user=user)
            assert result.stdout == f"{identity} a b c", (user, result.stderr)
    for user, problem in ((4242, "user 4242"), ("4242:0", "user 4242"), ("65534:4242", "group 4242")):
        result = await sandbox_env.exec(["id"], user=user)
        assert (result.success, result.stdout, result.stderr) == (False, "", f"{problem} does not exist\n")
    await sandbox_env.write_file("/etc/private", "secret", user=0)
    await sandbox_env.exec(["chmod", "600", "/etc/private"], user=0)
    assert await sandbox_env.read_file("/etc/private", user="0") == "secret"
    for user in (1000, 65534):
        with pytest.raises(PermissionError):
            await sandbox_env.read_file("/etc/private", user=user)
    assert (await sandbox_env.connection(user=0)).command.endswith("--root")


@pytest.mark.parametrize("is_known", [True, False], ids=["sandbox", "asked of the sandbox"])
async def test_a_read_only_root_has_only_the_user_that_commands_run_as(sandbox_env, is_known):
    if not is_known:
        # As if it were an image's own user, which the provider has never heard of.
        sandbox_env._session.info.profile.user = "app"
    for user in (1000, "1000", "1000:1000", "sandbox"):
        await sandbox_env.write_file("file", str(user), user=user)
        assert await sandbox_env.read_file("file", user=user) == str(user)
        assert (await sandbox_env.exec(["id", "-u"], user=user)).stdout == "1000\n"
    for user in (0, "0", 4242, "1000:0", "nobody"):
        with pytest.raises(SandboxUserUnsupportedError, match=str(user)):
            await sandbox_env.exec(["true"], user=user)


async def test_write_file_writes_through_a_link(sandbox_env):
    await sandbox_env.exec(["sh", "-c", "echo old >target; ln -s target link"])
    await sandbox_env.write_file("link", "new")
    assert (await sandbox_env.exec(["sh", "-c", "readlink link; cat target"])).stdout == "target\nnew"
