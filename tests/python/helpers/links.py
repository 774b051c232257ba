"""Links, as a program with no token uses them."""

import http.client
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from harness import HELPERS, PATIENCE
from sandboxd import Session

LINKS = ("--links", "127.0.0.1:0")


@dataclass
class Fetched:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


@contextmanager
def opened(
    url: str, headers: dict[str, str] | None = None, method: str = "GET", body: bytes | None = None, port: int = 0
) -> Iterator[http.client.HTTPResponse]:
    """Whatever the URL's host is, this dials loopback: at `port`, or else at the URL's."""
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection("127.0.0.1", port or parts.port, timeout=PATIENCE)) as connection:
        path = url.partition(parts.netloc)[2]
        connection.request(method, path, body, {"Host": parts.netloc} | (headers or {}))
        with connection.getresponse() as response:
            yield response


def fetch(url: str, headers: dict[str, str] | None = None, **options) -> Fetched:
    with opened(url, headers, **options) as response:
        return Fetched(response.status, response.headers, response.read())


def serve(session: Session) -> None:
    """Starts web_server.py on port 8000, where commands need no approval."""
    session.stage({"web_server.py": HELPERS / "web_server.py"})
    assert next(session.start("python3 web_server.py 2>/dev/null", timeout=600).output()).data == b"ready\n"


@contextmanager
def switched(url: str, port: int = 0) -> Iterator[socket.socket]:
    """A connection to web_server.py that has become a WebSocket, and has been seen to echo."""
    parts = urlsplit(url)
    with socket.create_connection(("127.0.0.1", port or parts.port), PATIENCE) as connection:
        asking = f"GET /switch HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        connection.sendall(asking.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 101")
        connection.sendall(b"ping")
        assert connection.recv(4) == b"PING"
        yield connection
