"""A server for a sandbox. It says what it was sent, sends the headers that it is told to, and echoes on a WebSocket."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/garbage":
            self.wfile.write(b"no HTTP\r\n\r\n")
        elif self.path == "/switch":
            self.switch()
        else:
            self.describe()

    do_POST = do_GET

    def describe(self):
        size = len(self.rfile.read(int(self.headers.get("content-length", 0))))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"path": self.path, "headers": headers, "size": size}).encode()
        self.send_response(200)
        for name, value in [*parse_qsl(urlsplit(self.path).query), ("content-length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def switch(self):
        self.wfile.write(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        while data := self.rfile.read1():
            self.wfile.write(data.upper())


ThreadingHTTPServer.request_queue_size = 256
with ThreadingHTTPServer(("127.0.0.1", 8000), Handler) as server:
    print("ready", flush=True)
    server.serve_forever()
