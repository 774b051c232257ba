"""Debian's nginx on loopback, with TLS, in front of a console."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import PATIENCE, until

CERTIFY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(directory: Path, port: int, console_port: int) -> Iterator[None]:
    """Its `location` is the manual's. It speaks HTTP/1.1, under which a browser has six connections."""
    subprocess.run(CERTIFY.split(), cwd=directory, check=True, capture_output=True)
    temporary = "".join(f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{
                listen 127.0.0.1:{port} ssl; ssl_certificate cert; ssl_certificate_key key;
                location / {{
                    proxy_pass http://127.0.0.1:{console_port};
                    proxy_http_version 1.1;
                    proxy_set_header Host $http_host;
                }}
            }}
        }}""")
    with subprocess.Popen(["/usr/sbin/nginx", "-p", directory, "-c", "nginx.conf", "-e", "errors"]) as process:
        try:
            until("nginx listens", lambda: is_listening(port))
            yield
        finally:
            process.terminate()
            process.wait(PATIENCE)
