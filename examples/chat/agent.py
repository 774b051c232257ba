"""One user's conversation: the model's loop, and its tools. Every step is stored, so a restart goes on from there."""

import codecs
import json
import os
import re
import threading
import urllib.request
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sandboxd import Client, SandboxError, Session

Json = dict[str, Any]

PROMPT = "You work in a Linux workspace. Start a server in the background, with &, and then preview its port."
TOOLS = {
    "run_command": ("Runs a shell line, once the user has approved it.", {"line": "string"}),
    "write_file": ("Writes a text file.", {"path": "string", "content": "string"}),
    "preview": ("Lets the user open a web server that listens in the workspace.", {"port": "integer"}),
    "publish": ("Lets the user download a file.", {"path": "string"}),
}
JSON_TYPES = {str: "string", int: "integer"}
MAX_STEPS = 50
SHOWN_CHARACTERS = 20_000
TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def ask_model(messages: list[Json]) -> Json:
    tools = []
    for name, (description, fields) in TOOLS.items():
        properties = {field: {"type": kind} for field, kind in fields.items()}
        parameters = {"type": "object", "properties": properties, "required": list(fields)}
        tools.append(
            {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        )
    body = {
        "model": os.environ["OPENAI_MODEL"],
        "messages": [{"role": "system", "content": PROMPT}, *messages],
        "tools": tools,
    }
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '')}"}
    url = f"{os.environ['OPENAI_BASE_URL'].rstrip('/')}/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=300) as answer:
        return dict(json.load(answer)["choices"][0]["message"])


class Conversation:
    def __init__(self, runtime: Client, user: str, file: Path) -> None:
        stored: Json = json.loads(file.read_text()) if file.exists() else {"id": str(uuid.uuid4())}
        self.id: str = stored["id"]
        #: What the model sees.
        self.messages: list[Json] = stored.get("messages", [])
        #: What only the user sees of each use of a tool, by the position of its answer: output, a link, a call's id.
        self.steps: dict[str, Json] = stored.get("steps", {})
        self.problem = ""
        self.busy = threading.Lock()
        self._runtime, self._user, self._file = runtime, user, file
        self._save()

    def go_on(self, said: str | None = None) -> bool:
        """Works in the background until the model has answered. Returns false if it is at work already."""
        if not self.busy.acquire(blocking=False):
            return False
        threading.Thread(target=self._work, args=(said,), daemon=True).start()
        return True

    def _work(self, said: str | None) -> None:
        try:
            self.problem = ""
            session = self._runtime.open(self.id, user=self._user, agent="assistant")
            self._use_tools(session)
            if said:
                self._add({"role": "user", "content": said})
            for _ in range(MAX_STEPS):
                if not self.messages or self.messages[-1]["role"] == "assistant":
                    return
                self._add(ask_model(self.messages))
                self._use_tools(session)
            self.problem = f"It has stopped after {MAX_STEPS} steps."
        except (OSError, SandboxError, ValueError, LookupError) as error:
            self.problem = f"It has stopped: {error}"
        finally:
            self.busy.release()

    def _use_tools(self, session: Session) -> None:
        """Answers each of the model's latest tool calls that has no answer yet."""
        at = max((at for at, message in enumerate(self.messages) if message["role"] != "tool"), default=None)
        asked = [] if at is None else (self.messages[at].get("tool_calls") or [])[len(self.messages) - at - 1 :]
        for tool_call in asked:
            # The position is the request's id, so a step that is repeated after a crash does not act twice.
            position = str(len(self.messages))
            tools = Tools(self._runtime, session, position, self.steps.setdefault(position, {}), self._save)
            self._add({"role": "tool", "tool_call_id": tool_call["id"], "content": tools.use(tool_call["function"])})

    def _add(self, message: Json) -> None:
        self.messages.append(message)
        self._save()

    def _save(self) -> None:
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps({"id": self.id, "messages": self.messages, "steps": self.steps}))
        partial.replace(self._file)


class Tools:
    """Each returns text for the model. No link goes to the model, since whoever has one can use it."""

    def __init__(
        self, runtime: Client, session: Session, request_id: str, step: Json, save: Callable[[], None]
    ) -> None:
        self._runtime, self._session, self._request_id = runtime, session, request_id
        self._step, self._save = step, save

    def use(self, function: Json) -> str:
        if function["name"] not in TOOLS:
            return "There is no such tool."
        try:
            arguments = dict(json.loads(function["arguments"]))
            fields = TOOLS[function["name"]][1]
            if {name: JSON_TYPES.get(type(value)) for name, value in arguments.items()} != fields:
                raise TypeError(f"it takes {fields}")
            return str(getattr(self, function["name"])(**arguments))
        except SandboxError as error:
            self._step["error"] = str(error)
            return error.render()
        except (TypeError, ValueError) as error:
            return f"The arguments are wrong: {error}"

    def run_command(self, line: str) -> str:
        if "call_id" in self._step:
            command = self._runtime.attach(self._step["call_id"])
        else:
            command = self._session.start(line, timeout=3600, request_id=self._request_id)
        self._step.update(call_id=command.id, line=line, output="")
        self._save()
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        for chunk in command.output():
            output = self._step["output"] + decoders[chunk.stream].decode(chunk.data)
            self._step["output"] = TERMINAL_ESCAPE.sub("", output)[-SHOWN_CHARACTERS:]
        return command.wait().render()

    def write_file(self, path: str, content: str) -> str:
        self._session.stage({path: content}, request_id=self._request_id)
        return "Written."

    def preview(self, port: int) -> str:
        link = self._session.preview_link(port, request_id=self._request_id)
        self._step.update(label="Open the preview", url=link.url)
        return "The user has a link to it."

    def publish(self, path: str) -> str:
        artifacts = self._session.publish(path, request_id=self._request_id)
        if len(artifacts) != 1:
            return "Publish one file; make an archive of a folder."
        link = self._session.download_link(artifacts[0].id, request_id=f"{self._request_id} link")
        self._step.update(label=f"Download {path}", url=link.url)
        return "The user has a link to it."
