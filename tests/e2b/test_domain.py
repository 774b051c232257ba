"""The wildcard names of E2B_DOMAIN, over TLS."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from door import CONFIG, Door
from harness import PATIENCE

NEW_KEY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
CERTIFY = [
    f"{NEW_KEY} -keyout ca.key -out ca -subj /CN=authority -addext keyUsage=keyCertSign",
    f"{NEW_KEY} -keyout key -out cert -subj /CN=test -CA ca -CAkey ca.key -addext basicConstraints=CA:FALSE"
    " -addext subjectAltName=DNS:*.sandboxes.test",
]
PROGRAM = """
import urllib.request
from e2b import Sandbox
with Sandbox.create() as sandbox:
    sandbox.files.write("index.html", "served")
    next(iter(sandbox.commands.run("python3 -u -m http.server -b 127.0.0.1", background=True)))
    print(sandbox.get_host(8000).split(".", 1)[1], urllib.request.urlopen(f"https://{sandbox.get_host(8000)}").read())
"""


def answer_with_loopback(server):
    """A DNS server for which every name has the address 127.0.0.1."""
    with suppress(OSError):
        while (received := server.recvfrom(512))[0]:
            query, asker = received
            question = query[12 : query.index(0, 12) + 5]
            records = [bytes.fromhex("c00c 0001 0001 00000000 0004 7f000001")] * question.endswith(b"\0\1\0\1")
            head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, len(records), 0, 0, 0, 0])
            server.sendto(head + question + b"".join(records), asker)


@pytest.fixture
def names():
    """scripts/test-e2b has this namespace ask 127.0.0.1."""
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        threading.Thread(target=answer_with_loopback, args=(server,), daemon=True).start()
        yield


def test_a_domain_and_a_key_are_enough(names):
    config = f'server = {{e2b = "127.0.0.1:443", tls_cert = "cert", tls_key = "key"}}\n{CONFIG}'
    with tempfile.TemporaryDirectory() as directory:
        for line in CERTIFY:
            subprocess.run(line.split(), cwd=directory, check=True, capture_output=True)
        with closing(Door(Path(directory), config, 443)) as door:
            door.start()
            env = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
            env |= {"E2B_DOMAIN": "sandboxes.test", "E2B_API_KEY": door.key("free"), "SSL_CERT_FILE": f"{directory}/ca"}
            printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True, timeout=PATIENCE)
    assert printed == "sandboxes.test b'served'\n"


def test_it_needs_tls_off_loopback(door):
    started = door.cli("serve --state-dir other --socket other.sock --e2b 0.0.0.0:8084", check=False)
    assert started.returncode != 0 and "server.e2b needs tls_cert" in started.stderr
