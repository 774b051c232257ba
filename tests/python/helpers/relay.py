"""A connection to the daemon that breaks on purpose."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from harness import Daemon


class Relay:
    def __init__(self, daemon: Daemon) -> None:
        self.addr = f"unix:{daemon.directory / 'relay'}"
        self.cuts = 0
        self._daemon: Path = daemon.directory / "socket"
        self._allowance: dict[str, int] = {}
        self._listener = socket.create_server(self.addr.removeprefix("unix:"), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut_after(self, size: int, direction: Literal["up", "down"]) -> None:
        """Breaks the connection once, when that many more bytes have gone to the daemon or come from it."""
        self._allowance[direction] = size

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.socket(socket.AF_UNIX) as server:
            server.connect(str(self._daemon))
            up = threading.Thread(target=self._copy, args=(client, server, "up"), daemon=True)
            up.start()
            self._copy(server, client, "down")
            up.join()

    def _copy(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                if direction in self._allowance:
                    self._allowance[direction] -= len(data)
                    if self._allowance[direction] < 0:
                        del self._allowance[direction]
                        self.cuts += 1
                        break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
