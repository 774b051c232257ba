"""The console, as a browser and as a bare HTTP client see it."""

import http.client
import itertools
import os
import re
import ssl
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from harness import PATIENCE, Daemon
from sandboxd import Client, Session, errors

CONSOLE = ("--console", "127.0.0.1:0")
#: Made up, in the form that the credential guard knows.
CREDENTIAL = "ghp_" + "a1B2c3D4e5F6" * 3

PHONE = {"viewport": {"width": 390, "height": 740}, "has_touch": True, "is_mobile": True}

_organizations = itertools.count()


@contextmanager
def chromium() -> Iterator[Browser]:
    """Debian's, which can resolve no name but loopback's."""
    expect.set_options(timeout=PATIENCE * 1000)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-sync",
        "--no-pings",
        "--no-proxy-server",
        "--host-resolver-rules=MAP *localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        launch = playwright.chromium.launch
        with closing(launch(executable_path="/usr/bin/chromium", args=flags, chromium_sandbox=os.getuid() != 0)) as it:
            yield it


def hand_back(method: Callable[..., object], *arguments: Any, **options: Any) -> Any:
    """The record of a call that waits for approval."""
    with pytest.raises(errors.ApprovalPending) as raised:
        method(*arguments, **options, wait=False)
    return raised.value.call


def review(page: Page, method: Callable[..., object], *arguments: Any, **options: Any) -> Any:
    """Makes a call that waits for approval, and opens its page."""
    call = hand_back(method, *arguments, **options)
    page.goto(f"/calls/{call.id}")
    return call


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name)


def file(page: Page, name: str) -> Locator:
    return page.locator(".file", has=page.locator("summary > code", has_text=f"/workspace/{name}"))


def opened(page: Page, name: str) -> Locator:
    if file(page, name).get_attribute("open") is None:
        file(page, name).locator("> summary").click()
    return file(page, name).locator(".preview")


def cut_off_news(page: Page) -> None:
    """As when a decision is on its way before the page has heard of a change."""
    page.route("**/events?*", lambda route: route.fulfill(status=204))


def png(rows: list[bytes]) -> bytes:
    """Each row has three bytes for a pixel."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


class Organization(ExitStack):
    """A test's own, so that tests can share a daemon."""

    def __init__(self, daemon: Daemon, browser: Browser | None = None, name: str = "") -> None:
        super().__init__()
        self.daemon, self.browser, self.name = daemon, browser, name or f"org-{next(_organizations)}"
        self.url = f"http://127.0.0.1:{daemon.port('console')}"
        self.client = self.enter_context(Client(daemon.addr))
        #: Scripts that failed, dialogs that opened, and whatever the content security policy had to stop.
        self.mishaps: list[str] = []

    def open(self, conversation: str = "chat", **options: Any) -> Session:
        return self.client.open(conversation, org=self.name, **{"user": "user-17", "agent": "analyst"} | options)

    def token(self, role: str, principal: str = "") -> str:
        return self.daemon.token(principal or f"{role}-1", role, None if role == "admin" else self.name)

    def link(self, role: str) -> str:
        return self.daemon.cli(f"console --for {role}-1 --role {role} --org {self.name}").stdout.strip()

    def visitor(self, role: str) -> "Visitor":
        visitor = Visitor(self.url)
        assert visitor.post("/sign-in", token=self.token(role)).status == 303
        return visitor

    def blank_page(self, **options: Any) -> Page:
        assert self.browser
        context = self.enter_context(closing(self.browser.new_context(base_url=self.url, **options)))
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: self.mishaps.append(str(error)))
        page.on("dialog", lambda dialog: (self.mishaps.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and self.mishaps.append(said.text))
        return page

    def page(self, role: str, path: str | None = None, **options: Any) -> Page:
        """Signed in, at `path`."""
        page = self.blank_page(**options)
        name, _, value = self.visitor(role).cookie.partition("=")
        page.context.add_cookies([{"name": name, "value": value, "url": self.url}])
        if path:
            page.goto(path)
        return page


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str


class Visitor:
    """Keeps a cookie, follows no redirect, and sends what headers it is told to."""

    def __init__(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        self.url, self.tls, self.cookie = url, tls, ""

    def get(self, path: str, headers: dict[str, str | None] | None = None) -> Answer:
        return self._ask("GET", path, None, headers or {})

    def post(self, path: str, headers: dict[str, str | None] | None = None, **fields: str) -> Answer:
        usual = {"Origin": self.url, "Content-Type": "application/x-www-form-urlencoded"}
        return self._ask("POST", path, urlencode(fields), usual | (headers or {}))

    def field(self, name: str, path: str) -> str:
        """The value of a form's field in a page."""
        found = re.search(f'name="{name}" value="([^"]*)"', self.get(path).text)
        assert found, f"{path} has no field {name}"
        return found[1]

    def csrf(self) -> str:
        return self.field("csrf", self.get("/").headers["location"] or "/")

    @contextmanager
    def stream(
        self, path: str, method: str = "GET", body: str | None = None, headers: dict[str, str | None] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        address = urlsplit(self.url).netloc
        if self.tls:
            connection = http.client.HTTPSConnection(address, timeout=PATIENCE, context=self.tls)
        else:
            connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        with closing(connection):
            sent = {name: value for name, value in ({"Cookie": self.cookie} | (headers or {})).items() if value}
            connection.request(method, path, body, sent)
            with connection.getresponse() as response:
                yield response

    def _ask(self, method: str, path: str, body: str | None, headers: dict[str, str | None]) -> Answer:
        with self.stream(path, method, body, headers) as response:
            self.cookie = response.headers.get("set-cookie", self.cookie).partition(";")[0]
            is_endless = response.headers["content-type"] == "text/event-stream"
            text = "" if is_endless else response.read().decode(errors="replace")
            return Answer(response.status, response.headers, text)
