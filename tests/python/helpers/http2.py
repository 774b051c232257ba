"""Just enough of an HTTP/2 client to leave gRPC requests unfinished, and their answers unread."""

import select
import socket
import struct
import time

from harness import PATIENCE

MiB = 1 << 20


class Http2:
    def __init__(self, connection: socket.socket, token: str = "", window: int = 65535) -> None:
        """`window` is how much the server may send before it must wait."""
        self._connection, self._token, self._received = connection, token, b""
        self._initial, self._windows, self._ended = 65535, {0: 65535}, set[int]()
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(4, 0, 0, struct.pack(">HI", 4, window))
        if window > 65535:
            self._send(8, 0, 0, struct.pack(">I", window - 65535))
        self._receive(PATIENCE)

    def begin(self, path: str, size: int) -> bool:
        """Sends all of a message but its last byte, unless it is refused. False means that the server holds back."""
        stream = self._open(path)
        left = memoryview(struct.pack(">BI", 0, size) + bytes(size - 1))
        while left and stream not in self._ended:
            if not (room := min(len(left), 16384, self._windows[0], self._windows[stream])):
                if not self._receive(2):
                    return False
                continue
            self._send(0, 0, stream, bytes(left[:room]))
            left = left[room:]
            self._windows[0] -= room
            self._windows[stream] -= room
        return True

    def ask(self, path: str, message: bytes) -> None:
        """Sends a small request, and never reads its answer."""
        self._send(0, 1, self._open(path), struct.pack(">BI", 0, len(message)) + message)

    def has_been_refused(self) -> bool:
        return bool(self._ended)

    def is_refused(self) -> bool:
        """Waits until a stream is ended. A connection that closes ends them all."""
        deadline = time.monotonic() + PATIENCE
        while not self._ended and self._receive(max(0, deadline - time.monotonic())):
            pass
        return bool(self._ended) or time.monotonic() < deadline

    def _open(self, path: str) -> int:
        stream = len(self._windows) * 2 - 1
        self._windows[stream] = self._initial
        headers = {":method": "POST", ":scheme": "http", ":path": path, "content-type": "application/grpc"}
        headers |= {"authorization": f"Bearer {self._token}"} if self._token else {}
        literals = (bytes([0, len(k), *k.encode(), len(v), *v.encode()]) for k, v in headers.items())
        self._send(1, 4, stream, b"".join(literals))
        return stream

    def _send(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        self._connection.sendall(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload)

    def _receive(self, patience: float) -> bool:
        if not select.select([self._connection], [], [], patience)[0] or not (data := self._connection.recv(MiB)):
            return False
        self._received += data
        while len(self._received) >= (end := 9 + int.from_bytes(self._received[:3])):
            kind, flags, stream = struct.unpack(">BBI", self._received[3:9])
            payload, self._received = self._received[9:end], self._received[end:]
            if kind == 4 and not flags:
                self._initial = dict(struct.iter_unpack(">HI", payload)).get(4, self._initial)
                self._send(4, 1, 0, b"")
            elif kind == 6 and not flags:
                self._send(6, 1, 0, payload)
            elif kind == 8:
                self._windows[stream] += int.from_bytes(payload)
            elif kind == 3 or (kind == 1 and flags & 1):
                self._ended.add(stream)
        return True
