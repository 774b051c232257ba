"""Debian's Firefox, driven through WebDriver BiDi. Playwright needs a patched one."""

import itertools
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

from harness import PATIENCE, until
from nginx import free_port, is_listening

ENTER = "\ue007"
#: It can resolve no name, so it reaches only the address that a test gives it.
PREFERENCES = {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 0}


class Tab:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection, self._ids = connection, itertools.count()
        self._ask("session.new", capabilities={})
        # The first tab leaves the focus in the address bar, where no key presses a page's button.
        self._context = self._ask("browsingContext.create", type="tab")["result"]["context"]

    def go(self, url: str) -> None:
        assert (
            self._ask("browsingContext.navigate", context=self._context, url=url, wait="complete")["type"] == "success"
        )

    def has(self, selector: str, text: str = "") -> bool:
        expression = f"document.querySelector({json.dumps(selector)})?.textContent.includes({json.dumps(text)})"
        answer = self._ask(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=False
        )
        return answer.get("result", {}).get("result", {}).get("value") is True

    def await_(self, selector: str, text: str = "") -> None:
        until(f"{selector} says {text!r}", lambda: self.has(selector, text))

    def click(self, selector: str) -> None:
        locator = {"type": "css", "value": selector}
        element, *_ = self._ask("browsingContext.locateNodes", context=self._context, locator=locator)["result"][
            "nodes"
        ]
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {"type": "element", "element": element}}
        self._perform("pointer", [move, *({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))])

    def press(self, keys: str) -> None:
        self._perform("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def _perform(self, device: str, actions: list[dict[str, Any]]) -> None:
        sources = [{"type": device, "id": device, "actions": actions}]
        self._ask("input.performActions", context=self._context, actions=sources)

    def _ask(self, method: str, **parameters: Any) -> Any:
        number = next(self._ids)
        self._connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (answer := json.loads(self._connection.recv(PATIENCE))).get("id") != number:
            pass
        return answer


@contextmanager
def firefox(profile: Path) -> Iterator[Tab]:
    settings = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(settings))
    port = free_port()
    command = ["firefox-esr", "--headless", "--no-remote", "--profile", str(profile), f"--remote-debugging-port={port}"]
    with subprocess.Popen(command, env={"PATH": os.defpath, "HOME": str(profile)}) as process:
        try:
            until("Firefox listens", lambda: is_listening(port) and (profile / "WebDriverBiDiServer.json").exists())
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, open_timeout=PATIENCE) as connection:
                yield Tab(connection)
        finally:
            process.terminate()
            process.wait(PATIENCE)
