"""Inspect AI's own conformance checks. Those for other users need a writable root, and so a built image."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness import ENABLED
from sandboxd.inspect import SandboxdEnvironment

pytestmark = pytest.mark.anyio

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
RECIPE = 'suite = "bookworm"\npackages = ["adduser"]\n'


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(f'{ENABLED}[profiles.default]\n[profiles.writable]\nimage = "users"\nroot = "writable"')


@pytest.fixture(scope="module")
def writable_profile(daemon):
    (daemon.directory / "users.toml").write_text(RECIPE)
    daemon.cli(f"images approve {daemon.json('images build users.toml')['digest']}")
    return "writable"


@pytest.fixture
def profile(request):
    return request.getfixturevalue("writable_profile") if request.node.originalname in NEED_ROOT else None


@pytest.fixture
async def sandbox_env(daemon, profile, monkeypatch):
    monkeypatch.setenv("SANDBOXD_ADDR", daemon.addr)
    environments = await SandboxdEnvironment.sample_init("self-check", profile, {})
    yield environments["default"]
    await SandboxdEnvironment.sample_cleanup("self-check", profile, environments, False)
