"""The walk-through of docs/api.md. It needs grpcurl, so pytest collects it only when scripts/test-grpcurl names it."""

import subprocess

from harness import PATIENCE, REPOSITORY


def test_grpcurl_drives_the_main_job_by_reflection_alone(start_daemon):
    daemon = start_daemon()
    script = REPOSITORY / "examples/grpcurl.sh"
    report = subprocess.check_output([script], cwd=REPOSITORY, env=daemon.env(), text=True, timeout=PATIENCE)
    assert report.startswith("# Sales report")
