"""What was released still works: its state on SQLite, its command line and its configuration."""

import tempfile
from pathlib import Path

import pytest
from released import surface
from released.api import connect
from released.checks import StateChecks
from released.formats import FORMATS

from harness import Daemon

pytestmark = pytest.mark.parametrize("kept", FORMATS, ids=str)


class TestState(StateChecks):
    @pytest.fixture
    def answers(self, kept):
        return kept.answers("sqlite")

    @pytest.fixture
    def api(self, kept, answers):
        with tempfile.TemporaryDirectory() as directory:
            daemon = Daemon(Path(directory), kept.config)
            kept.unpack("sqlite", daemon.directory)
            daemon.start()
            try:
                with connect(kept.protos, daemon.addr, answers["secrets"]) as api:
                    yield api
            finally:
                print(f"the end of the daemon's log:\n{daemon.log()[-4000:]}")
                daemon.close()


def test_every_command_and_flag_still_exists(kept):
    assert surface.missing(kept.read("flags.json"), surface.flags()) == {}


def test_every_json_field_still_exists(kept, start_daemon):
    present = surface.json_fields(start_daemon(surface.TOUR_CONFIG))
    assert surface.missing(kept.read("json-fields.json"), present) == {}


def test_every_configuration_key_still_exists(kept, tmp_path):
    config = (kept.folder / "every-key.toml").read_text()
    checked = surface.check_config(config, tmp_path)
    assert checked.returncode == 0, checked.stderr
    # That says something only as long as unknown keys are refused.
    assert "no_such_key" in surface.check_config(f"no_such_key = 1\n{config}", tmp_path).stderr
