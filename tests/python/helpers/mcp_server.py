"""Another MCP server, written on the wire so that it can misbehave."""

import json
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODERN, LEGACY = "2026-07-28", "2025-06-18"
READ_ONLY = {"readOnlyHint": True}
#: Answers a request by itself, in place of a result.
Fault = Callable[["Exchange"], None]


def said(words: str, **more: Any) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": words}], **more}


class Other:
    def __init__(self, version: str) -> None:
        self.version, self.url, self.page_size = version, "", 1000
        self.tools: dict[str, dict[str, Any]] = {}
        self.results: dict[str, Any] = {}
        #: By method.
        self.faults: dict[str, Fault] = {}
        #: Each tools/call that arrived, as a name and arguments.
        self.calls: list[tuple[str, Any]] = []
        self.headers: list[Any] = []
        self.sessions: set[str] = set()
        #: Set to let go of the requests that hang.
        self.released = threading.Event()

    def define(self, name: str, result: Any = None, **definition: Any) -> None:
        """With no `result`, the tool answers with its arguments."""
        self.tools[name] = {
            "name": name,
            "description": f"Does {name}.",
            "inputSchema": {"type": "object"},
        } | definition
        self.results[name] = result

    def answer(self, method: str, params: Any) -> Any:
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "other", "version": "1"}}
        # A promise that the list keeps, which the daemon must not go by.
        kept = {"ttlMs": 3_600_000, "cacheScope": "public"} if self.version == MODERN else {}
        if method == "server/discover" and self.version == MODERN:
            return {"supportedVersions": [MODERN], **about, **kept}
        if method == "initialize" and self.version == LEGACY:
            return {"protocolVersion": LEGACY, **about}
        if method == "tools/list":
            start = int(params.get("cursor") or 0)
            end = start + self.page_size
            more = {"nextCursor": str(end)} if end < len(self.tools) else {}
            return {"tools": list(self.tools.values())[start:end], **more, **kept}
        if method == "tools/call":
            return self.results[params["name"]] or said(json.dumps(params.get("arguments")))
        return None


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()


class Exchange(Quiet):
    other: Other
    request_id: Any

    def send(self, status: int, body: str = "", kind: str = "application/json", **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(body.encode())), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def message(self, **fields: Any) -> str:
        return json.dumps({"jsonrpc": "2.0", "id": self.request_id, **fields})

    def hang(self) -> None:
        self.other.released.wait()

    def do_GET(self) -> None:
        self.send(405)

    def do_DELETE(self) -> None:
        self.other.sessions.discard(self.headers["Mcp-Session-Id"])
        self.send(200)

    def do_POST(self) -> None:
        other, asked = self.other, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.request_id, method, params = asked.get("id"), asked.get("method"), asked.get("params") or {}
        other.headers.append(self.headers)
        if method == "tools/call":
            other.calls.append((params["name"], params.get("arguments")))
        if fault := other.faults.get(method):
            return fault(self)
        if self.request_id is None:
            return self.send(202)
        if (result := other.answer(method, params)) is None:
            return self.send(400, self.message(error={"code": -32601, "message": "Method not found"}))
        if other.version == MODERN:
            return self.send(200, self.message(result={"resultType": "complete", **result}))
        if method == "initialize":
            other.sessions.add(session := uuid.uuid4().hex)
        elif (session := self.headers["Mcp-Session-Id"]) not in other.sessions:
            return self.send(404)
        self.send(200, f"data: {self.message(result=result)}\n\n", "text/event-stream", Mcp_Session_Id=session)


@contextmanager
def listening(handler: type[BaseHTTPRequestHandler]) -> Iterator[int]:
    """Gives a port on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def serving(version: str = MODERN) -> Iterator[Other]:
    other = Other(version)
    with listening(type("Bound", (Exchange,), {"other": other})) as port:
        other.url = f"http://127.0.0.1:{port}/mcp"
        try:
            yield other
        finally:
            other.released.set()
