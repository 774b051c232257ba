"""The outside world of the secrets tests: HTTPS on 443, HTTP on 80, and a proxy. Each logs what it is sent."""

import base64
import http.server
import select
import socket
import ssl
import threading
import urllib.parse
from pathlib import Path

SECRET = Path("secret").read_text(encoding="utf-8-sig").strip()
ACCEPTED = {f"Bearer {SECRET}", "Basic " + base64.b64encode(f"x:{SECRET}".encode()).decode()}


def log(*words):
    with open("seen", "a") as file:
        print(*words, file=file)


class Site(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        log(self.headers["Host"], self.headers["Authorization"], self.headers["X-Other"])
        if self.headers["Authorization"] in ACCEPTED:
            self.directory = "site"
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Proxy(Site):
    def do_GET(self):
        log("proxy GET", self.path, self.headers["Proxy-Authorization"])
        self.path, self.directory = urllib.parse.urlsplit(self.path).path, "site"
        http.server.SimpleHTTPRequestHandler.do_GET(self)

    def do_CONNECT(self):
        log("proxy CONNECT", self.path, self.headers["Proxy-Authorization"])
        ends = [self.connection, socket.create_connection(("127.0.0.1", 443))]
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while data := (ready := select.select(ends, [], [])[0][0]).recv(65536):
            ends[ready is ends[0]].sendall(data)
        self.close_connection = True


http.server.ThreadingHTTPServer.handle_error = lambda *_: None
servers = [
    http.server.ThreadingHTTPServer(("127.0.0.1", port), kind) for port, kind in [(443, Site), (80, Site), (0, Proxy)]
]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
servers[0].socket = tls.wrap_socket(servers[0].socket, server_side=True, do_handshake_on_connect=False)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
print(servers[2].server_address[1], flush=True)
