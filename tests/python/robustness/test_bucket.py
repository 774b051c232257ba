"""Artifacts in a bucket, against a store that has only the simplest calls, and is slow."""

import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler
from typing import ClassVar

import pytest

from harness import BINARY, ENABLED, PATIENCE
from mcp_server import listening

CONFIG = f'{ENABLED}publish_files = "enabled"\n[storage]\nartifacts = "s3://bucket/prefix"'


class Store(BaseHTTPRequestHandler):
    """It has no POST, and so no call that deletes many objects. It sends a byte a second."""

    protocol_version = "HTTP/1.1"
    objects: ClassVar = {}
    downloads = threading.Semaphore(1)

    def answer(self, status, length=0):
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_PUT(self):
        self.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200)

    def do_DELETE(self):
        del self.objects[self.path]
        self.answer(204)

    def do_GET(self):
        if not self.downloads.acquire(blocking=False):
            return self.answer(403)
        self.answer(200, len(self.objects[self.path]))
        for byte in self.objects[self.path]:
            self.wfile.write(bytes([byte]))
            time.sleep(1)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_a_download_may_take_longer_than_30_seconds_and_objects_are_deleted_singly(start_daemon, monkeypatch):
    with listening(Store) as port:
        settings = {"ENDPOINT": f"http://127.0.0.1:{port}", "ALLOW_HTTP": "true", "ACCESS_KEY_ID": "a"}
        for name, value in (settings | {"SECRET_ACCESS_KEY": "b"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        daemon = start_daemon(CONFIG)
        assert Store.objects == {}, "the probe of the start is gone"
        daemon.cli("run -c c -- 'printf %033d 7 >f'")
        daemon.cli("publish -c c f")
        [artifact] = daemon.json("artifacts list -c c")
        assert daemon.cli(f"artifacts get -c c {artifact['id']} -").stdout == f"{7:033}"


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "AWS_ROLE_ARN"),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1:9/"}, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        ({"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": ""}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_METADATA_ENDPOINT": ""}, "set one of"),
    ],
)
def test_half_set_credentials_stop_the_start(tmp_path, variables, missing):
    (tmp_path / "config.toml").write_text(CONFIG)
    # In a network of its own, a daemon that got this wrong could reach nothing.
    serve = ["unshare", "--net", BINARY, "serve", "--config=config.toml", "--state-dir=state", "--socket=socket"]
    done = subprocess.run(
        serve, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode != 0 and missing in done.stderr
