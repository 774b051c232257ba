"""The chat example in a browser, with a scripted model and a real Vite."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from console import CONSOLE, Organization, button
from harness import REPOSITORY
from nginx import free_port
from sandboxd import Client, errors
from scripted_model import scripted_model

CHAT = REPOSITORY / "examples/chat"
VITE = "node /opt/vite/node_modules/vite/bin/vite.js --port 5173 >vite.log 2>&1 &"
UNTIL_UP = "until curl -so /dev/null localhost:5173; do sleep 0.1; done; echo it is up"


def page_saying(text):
    return {
        "path": "main.js",
        "content": f"document.querySelector('h1').textContent = '{text}'; import.meta.hot.accept()",
    }


SCRIPT = {
    "Build a page": [
        ("write_file", {"path": "index.html", "content": "<h1></h1><script type=module src=/main.js></script>"}),
        ("write_file", page_saying("First")),
        ("run_command", {"line": f"{VITE} {UNTIL_UP}"}),
        ("preview", {"port": 5173}),
    ],
    "Change it": [("write_file", page_saying("Second"))],
    "Write a report": [
        ("run_command", {"line": "echo once | tee -a report.txt; until [ -e go ]; do sleep 0.1; done; echo ended"}),
        ("publish", {"path": "report.txt"}),
    ],
    "Clean up": [("run_command", {"line": ["sh", "-c", "hidden"]}), ("run_command", {"line": "rm -r ~"})],
}
#: What a workspace's page gets when it tries each address in each way, with the user's cookies.
PRY = """async (urls) => {
    const tries = urls.flatMap((url) => [
        fetch(url, {credentials: "include"}).then((it) => it.text()),
        new Promise((resolve, reject) => {
            const socket = new WebSocket(url.replace("http", "ws"), "vite-ping");
            Object.assign(socket, {onopen: () => resolve("a socket"), onerror: reject});
        }),
        new Promise((resolve, reject) => {
            const script = {src: `${url}main.js`, onload: () => resolve("a script"), onerror: reject};
            document.body.append(Object.assign(document.createElement("script"), script));
        }),
        new Promise((resolve) => {
            const frame = Object.assign(document.createElement("iframe"), {src: url, onload: () => resolve(frame)});
            document.body.append(frame);
        }).then((frame) => frame.contentWindow.document.title),
    ]);
    const got = (await Promise.allSettled(tries)).filter((it) => it.status === "fulfilled").map((it) => it.value);
    return [...got, document.cookie, window.opener].filter(Boolean);
}"""


class Chat(Organization):
    def __init__(self, daemon, browser, directory):
        super().__init__(daemon, browser, "chat")
        self.asked_of_model = []
        self._command = [
            sys.executable,
            CHAT / "backend.py",
            "ada",
            "bo",
            "--port",
            str(free_port()),
            "--state",
            directory,
        ]
        self._env = daemon.env() | {
            "SANDBOXD_TOKEN_RUNTIME": self.token("runtime"),
            "SANDBOXD_TOKEN_DELEGATOR": self.token("delegator"),
            "OPENAI_BASE_URL": self.enter_context(scripted_model(SCRIPT, self.asked_of_model)),
            "OPENAI_MODEL": "scripted",
            "no_proxy": "*",
        }
        self._backend = self.enter_context(ExitStack())
        self.start()

    def start(self):
        process = self._backend.enter_context(
            subprocess.Popen(self._command, env=self._env, stdout=subprocess.PIPE, text=True)
        )
        self._backend.callback(process.kill)
        self._links = dict(process.stdout.readline().strip().split(": ") for _ in range(2))

    def kill(self):
        self._backend.close()

    def of(self, user):
        page = self.blank_page()
        page.goto(self._links[user])
        return page


@pytest.fixture
def chat(start_daemon, browser, tmp_path):
    config = (CHAT / "sandboxd.toml").read_text().replace(":8082", ":0").replace('"@npm", "@pypi"', "")
    daemon = start_daemon(f'{config}\nmounts = {{"/opt/vite" = "{REPOSITORY}/target/vite"}}', *CONSOLE)
    with Chat(daemon, browser, tmp_path) as chat:
        yield chat


def say(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def approve(page, *functions):
    for function in functions:
        page.locator("section", has_text=function).get_by_role("button", name="Approve").click()


def preview_of(page):
    say(page, "Build a page")
    approve(page, "run_command", "forward_port")
    expect(page.get_by_role("log")).to_contain_text("echo it is up\nit is up")
    with page.context.expect_page() as opening:
        page.get_by_role("link", name="Open the preview").click()
    expect(opening.value.locator("h1")).to_have_text("First")
    return opening.value


def test_a_page_hot_reloads_outlives_the_backend_and_gets_nothing_of_other_pages(chat):
    ada, bo = chat.of("ada"), chat.of("bo")
    preview, other = preview_of(ada), preview_of(bo)
    preview.evaluate("window.hasNotReloaded = true")
    chat.kill()
    chat.start()
    say(ada, "Change it")
    approve(ada, "stage_files")
    expect(preview.locator("h1")).to_have_text("Second")
    assert preview.evaluate("window.hasNotReloaded")
    expect(other.locator("h1")).to_have_text("First")
    assert preview.url not in json.dumps(chat.asked_of_model) + bo.content() and other.url not in ada.content()

    with Client(chat.daemon.addr, token=chat.token("delegator")) as delegator:
        for user in ("ada", "bo"):
            with (
                Client(chat.daemon.addr, token=delegator.user_token(user)) as own,
                pytest.raises(errors.PermissionDenied),
            ):
                next(own.links())

    # The same browser is now signed in to the console, and has the other preview open, with a cookie.
    console, neighbour = ada.context.new_page(), ada.context.new_page()
    console.goto(chat.link("approver"))
    button(console, "Sign in").click()
    expect(console.get_by_text("Nothing waits")).to_be_visible()
    neighbour.goto(other.url)
    neighbour.evaluate("document.cookie = 'own=1'; document.cookie = 'wide=1; domain=localhost'")
    assert neighbour.evaluate("document.cookie") == "own=1"
    assert preview.evaluate(PRY, [console.url, other.url, ada.url]) == []
    assert "a socket" in preview.evaluate(PRY, [preview.url])
    with preview.expect_request(f"{preview.url}main.js") as request:
        preview.evaluate("fetch('/main.js')")
    assert "cookie" not in request.value.all_headers()


def test_the_backend_is_killed_under_a_pending_call_and_a_running_one_and_carries_on(chat):
    ada = chat.of("ada")
    say(ada, "Write a report")
    expect(ada.locator("section pre")).to_contain_text("tee -a report.txt")
    chat.kill()
    expect(ada.get_by_role("status")).to_contain_text("does not answer")
    chat.start()
    approve(ada, "run_command")
    expect(ada.get_by_role("log")).to_contain_text("echo ended\nonce")
    chat.kill()
    chat.start()
    [call] = chat.client.calls(function="run_command")
    assert call.decision.user == "ada"
    chat.client.approve(chat.client.session(call.conversation, org="chat").start("touch go").call)

    expect(ada.locator("section h3")).to_have_text("publish_files")
    assert ada.request.get(ada.url + ada.locator("section a").get_attribute("href")[1:]).text() == "once\n"
    approve(ada, "publish_files")
    with ada.expect_download() as download:
        ada.get_by_role("link", name="Download report.txt").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("report.txt", "once\n")
    expect(ada.get_by_role("log")).to_contain_text("once\nended")
    expect(ada.get_by_role("log")).to_contain_text("Done: Write a report")


def test_a_user_sees_and_decides_only_their_own_calls(chat):
    ada, bo = chat.of("ada"), chat.of("bo")
    say(ada, "Clean up")
    expect(ada.locator("section pre")).to_have_text("rm -r ~")
    [card] = ada.request.get(f"{ada.url}state").json()["pending"]
    assert bo.request.get(f"{bo.url}state").json()["pending"] == []
    approval = {"data": card | {"approve": True}}
    assert bo.request.post(f"{bo.url}decide", headers={"Origin": bo.url[:-1]}, **approval).status == 404
    assert (
        ada.request.post(f"{ada.url}decide", headers={"Origin": "http://preview.localhost"}, **approval).status == 403
    )
    button(ada, "Reject").click()
    expect(ada.get_by_role("log")).to_contain_text("Done: Clean up")
    assert "The user said no." in chat.asked_of_model[-1]["messages"][-1]["content"]
