"""Runs in a sandbox, and takes all it can of one thing. It says when it has hit the limit, and then goes on.

The command's timeout bounds it.
"""

import ctypes
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MiB = 1 << 20
#: One item for each attempt: whether the limit has been hit.
Attempts = Iterator[bool]


def disk() -> Attempts:
    with open("/tmp/all", "ab", buffering=0) as file:
        while True:
            try:
                file.write(bytes(MiB))
            except OSError:
                yield True
                time.sleep(0.01)


def names() -> Attempts:
    """Each is new, and every other one is allowed."""
    server = Path("/etc/resolv.conf").read_text().split("nameserver")[1].split()[0]
    dns = socket.socket(type=socket.SOCK_DGRAM)
    dns.settimeout(1)
    for n in itertools.count():
        name = b"\x3c%060d" % n + (b"\x04wild" if n % 2 else b"\x06denied") + b"\x04test\0"
        dns.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0" + name + b"\0\1\0\1", (server, 53))
        if n >= 20:
            with suppress(TimeoutError):
                dns.recv(512)
        yield n >= 10_000


def connections(port: str) -> Attempts:
    address, held = (socket.gethostbyname("server.test"), int(port)), []
    for n in itertools.count():
        with suppress(OSError):
            held[100:] = [socket.create_connection(address, timeout=1)]
        yield n >= 2000


def output() -> Attempts:
    for n in itertools.count():
        os.write(2, bytes(MiB))
        yield n >= 200


def watches() -> Attempts:
    libc = ctypes.CDLL(None)
    while True:
        if libc.inotify_init() < 0:
            yield True
            time.sleep(0.01)


def sockets() -> Attempts:
    """Fills connections that nobody reads, and stops short of what would get the session killed."""
    server, held = socket.create_server(("127.0.0.1", 0)), []
    while True:
        held.append((client := socket.create_connection(server.getsockname()), server.accept()))
        client.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                client.send(bytes(MiB))
        if len(held) > 64:
            del held[0]
            yield True
            time.sleep(0.01)


def memory() -> Attempts:
    while True:
        with suppress(BlockingIOError):
            if not (child := os.fork()):
                os._exit(len(b"x" * 1024 * MiB))
            yield os.waitpid(child, 0)[1] == signal.SIGKILL
        time.sleep(0.5)


def processes() -> Attempts:
    while True:
        try:
            os.posix_spawn("/bin/sleep", ["sleep", "600"], {})
        except BlockingIOError:
            yield True
            time.sleep(0.01)


if __name__ == "__main__":
    attempts = globals()[sys.argv[1]](*sys.argv[2:])
    any(attempts)
    print("full", flush=True)
    for _ in attempts:
        pass
