"""A chat's web server, in which each user decides their own agent's calls. See README.md."""

import argparse
import json
import os
import secrets
import shlex
import time
from contextlib import suppress
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from agent import Conversation, Json
from sandboxd import Client, SandboxError, ToolCall, errors
from sandboxd.v1.call_pb2 import FILE_KIND_FILE, Review

PAGES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
MAX_BODY_BYTES = 100_000
TOKEN_SECONDS = 12 * 3600


class User:
    def __init__(self, name: str, runtime: Client, delegator: Client, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError), (folder / "key").open("x") as file:
            file.write(secrets.token_hex(16))
        self.name, self.key = name, (folder / "key").read_text()
        self.conversation = Conversation(runtime, name, folder / "conversation.json")
        self._delegator, self._renew_at = delegator, 0.0

    @property
    def client(self) -> Client:
        """It has the user's own token, which sees and decides their calls and nobody else's."""
        if time.time() >= self._renew_at:
            self._client = Client(token=self._delegator.user_token(self.name, ttl=TOKEN_SECONDS))
            self._renew_at = time.time() + TOKEN_SECONDS / 2
        return self._client

    def state(self) -> Json:
        conversation = self.conversation
        entries = [
            dict(conversation.steps.get(str(at), {}))
            if message["role"] == "tool"
            else {message["role"]: message.get("content")}
            for at, message in enumerate([*conversation.messages, {"role": "tool"}])
        ]
        pending = [card(self.client.get_call(call.id, all_files=False)) for call in self.client.calls(state="pending")]
        return {
            "entries": entries,
            "pending": pending,
            "busy": conversation.busy.locked(),
            "problem": conversation.problem,
        }

    def decide(self, decision: Json) -> None:
        # The digest is the one that the page showed, so what has changed since is not approved.
        call = ToolCall(id=decision["id"], review=Review(digest=decision["digest"]))
        if decision["approve"]:
            self.client.approve(call)
        else:
            self.client.reject(call, "The user said no.")


def card(call: ToolCall) -> Json:
    line = call.command.shell or shlex.join(call.command.argv)
    details = [line, call.path, *(f"{name}: {value}" for name, value in sorted(call.arguments.items()))]
    return {
        "id": call.id,
        "digest": call.review.digest,
        "function": call.function,
        "details": "\n".join(filter(None, details)),
        "files": [{"path": file.path, "readable": file.kind == FILE_KIND_FILE} for file in call.files],
    }


class Handler(BaseHTTPRequestHandler):
    users: tuple[User, ...] = ()

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        cookie = SimpleCookie(self.headers.get("Cookie")).get("chat")
        key = query.get("key") or (cookie.value if cookie else "")
        user = next((user for user in self.users if secrets.compare_digest(user.key.encode(), key.encode())), None)
        try:
            if not user:
                self.answer(401, "Open your sign-in link.")
            elif "key" in query:
                self.answer(303, "", {"Location": "/", "Set-Cookie": f"chat={user.key}; HttpOnly; SameSite=Lax"})
            else:
                self.route(user, url.path, query)
        except SandboxError as error:
            self.answer(404 if isinstance(error, errors.CallNotFound) else 409, str(error))
        except (KeyError, TypeError, ValueError):
            self.answer(400, "The request is malformed.")

    def do_POST(self) -> None:
        # A preview's page is the agent's own work, and must not be able to approve anything.
        if self.headers.get("Origin") == f"http://{self.headers.get('Host')}":
            self.do_GET()
        else:
            self.answer(403, "The request did not come from the chat.")

    def route(self, user: User, path: str, query: dict[str, str]) -> None:
        match self.command, path:
            case "GET", "/" | "/page.js":
                file, kind = PAGES[path]
                self.answer(
                    200, Path(__file__).with_name(file).read_bytes(), {"Content-Type": f"{kind}; charset=utf-8"}
                )
            case "GET", "/state":
                self.answer(200, json.dumps(user.state()))
            case "GET", "/file":
                self.answer(200, user.client.read_review_file(ToolCall(id=query["call"]), query["path"]))
            case "POST", "/say":
                has_begun = user.conversation.go_on(str(self.body()["text"]))
                self.answer(*(200, "") if has_begun else (409, "The agent is still at work."))
            case "POST", "/decide":
                user.decide(self.body())
                self.answer(200, "")
            case _:
                self.answer(404, "There is no such page.")

    def body(self) -> Json:
        size = int(self.headers.get("Content-Length", 0))
        if not 0 <= size <= MAX_BODY_BYTES:
            raise ValueError(size)
        return dict(json.loads(self.rfile.read(size)))

    def answer(self, status: int, body: str | bytes, headers: dict[str, str] | None = None) -> None:
        usual = {
            "Content-Type": "text/plain; charset=utf-8",
            "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        self.send_response(status)
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else body)

    def log_message(self, format: str, *args: object) -> None:
        """A sign-in link must not reach the log."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("users", nargs="+")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--state", type=Path, default=Path("chat-state"))
    options = parser.parse_args()
    for name in ("SANDBOXD_TOKEN_RUNTIME", "SANDBOXD_TOKEN_DELEGATOR", "OPENAI_BASE_URL", "OPENAI_MODEL"):
        if not os.environ.get(name):
            parser.error(f"set {name}")

    runtime, delegator = (Client(token=os.environ[f"SANDBOXD_TOKEN_{role}"]) for role in ("RUNTIME", "DELEGATOR"))
    Handler.users = tuple(User(name, runtime, delegator, options.state / name) for name in options.users)
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server, suppress(KeyboardInterrupt):
        for user in Handler.users:
            user.conversation.go_on()
            print(f"{user.name}: http://127.0.0.1:{server.server_port}/?key={user.key}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
