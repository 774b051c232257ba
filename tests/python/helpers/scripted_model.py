"""An OpenAI-compatible endpoint on loopback, whose model follows a script."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

#: For each thing that a user says, the tools that the model then calls, one to a turn, with their arguments.
Script = dict[str, list[tuple[str, dict[str, Any]]]]


@contextmanager
def scripted_model(script: Script, requests: list[Any]) -> Iterator[str]:
    """Yields its base URL. It ends by saying "Done", and what the user said. Each request is added to `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            assert self.path == "/v1/chat/completions"
            requests.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"index": 0, "message": reply(request["messages"])}]}).encode())

    def reply(messages: list[Any]) -> dict[str, Any]:
        at = max(at for at, message in enumerate(messages) if message["role"] == "user")
        said, done = messages[at]["content"], sum(message["role"] == "tool" for message in messages[at:])
        if done == len(script[said]):
            return {"role": "assistant", "content": f"Done: {said}"}
        name, arguments = script[said][done]
        call = {
            "id": f"call-{done}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
