"""Runs javascript.mjs, beside an approver who rejects what removes anything."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from harness import PATIENCE, REPOSITORY

TOOLS = REPOSITORY / "target/e2b"


def test_the_javascript_sdk(door, tmp_path):
    script = shutil.copy(Path(__file__).with_name("javascript.mjs"), tmp_path)
    (tmp_path / "node_modules").symlink_to(TOOLS / "javascript/node_modules")
    env = os.environ | {"WATCHED_KEY": door.key("watched")}
    with door.approver(lambda line: "Leave it there" if line.startswith("rm") else None):
        done = subprocess.run(
            [TOOLS / "node/bin/node", script], env=env, capture_output=True, text=True, timeout=2 * PATIENCE
        )
    assert done.returncode == 0 and re.search(r"pass 7$", done.stdout, re.M), done.stdout + done.stderr
