"""Pages stay true behind a proxy, across a restart, in many tabs, and in Firefox."""

import signal

import pytest
from playwright.sync_api import expect

from console import CONSOLE, Organization, button, hand_back
from firefox import ENTER, firefox
from nginx import free_port, nginx


@pytest.fixture
def org(start_daemon, browser, tmp_path):
    outer, inner = free_port(), free_port()
    url = f"https://127.0.0.1:{outer}"
    daemon = start_daemon(f'server = {{console = "127.0.0.1:{inner}", console_url = "{url}"}}')
    with nginx(tmp_path, outer, inner), Organization(daemon, browser) as org:
        org.url = url
        yield org
        assert not org.mishaps


@pytest.fixture
def page(org):
    page = org.blank_page(ignore_https_errors=True)
    page.goto(org.daemon.cli("console").stdout.strip())
    button(page, "Sign in").click()
    expect(page.locator("#liveness")).to_have_text("live")
    return page


def tab(page, path):
    other = page.context.new_page()
    other.goto(path)
    return other


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_every_live_page_says_when_it_is_out_of_touch_and_catches_up(org, page, how):
    session = org.open()
    org.client.approve(running := hand_back(session.run, "echo begun; sleep 100"))
    pending = hand_back(org.open("other").run, "echo later")
    paths = (f"/calls/{running.id}", f"/calls/{pending.id}", f"/session?org={org.name}&conversation=chat", "/sessions")
    output, review, of_session, _ = tabs = [tab(page, path) for path in paths]
    expect(output.locator("#output")).to_have_text("begun")

    org.daemon.stop(how)
    for it in (page, *tabs):
        expect(it.locator("#offline")).to_contain_text("Out of touch")
    org.daemon.start()
    for it in (page, *tabs):
        expect(it.locator("#offline")).to_be_hidden()
    expect(output.locator("#status")).to_have_text("interrupted")
    expect(output.locator("#output")).to_have_text("begun")
    expect(of_session.locator("#status")).to_have_text("suspended")

    org.daemon.cli(f"calls reject {pending.id} --reason no")
    expect(review.locator("#status")).to_have_text("rejected")
    expect(page.get_by_text("Nothing waits")).to_be_visible()


def test_many_tabs_leave_the_console_working(org, page):
    session = org.open()
    call = hand_back(session.run, "for n in 1 2 3; do printf 'é%s' $n; sleep 0.7; done")
    inboxes = [tab(page, "/") for _ in range(6)]
    *_, review = [tab(page, f"/calls/{call.id}") for _ in range(7)]
    button(review, "Approve").click()
    expect(review.locator("#status")).to_have_text("exited 0")
    expect(review.locator("#output")).to_have_text("é1é2é3")
    for inbox in inboxes:
        expect(inbox.get_by_text("Nothing waits")).to_be_visible()


def test_firefox_signs_in_follows_the_inbox_and_decides(start_daemon, tmp_path):
    with Organization(start_daemon("", *CONSOLE)) as org, firefox(tmp_path) as tab:
        tab.go(org.link("approver"))
        tab.click("button")
        tab.await_("#liveness", "live")
        call = hand_back(org.open().run, "echo in-firefox")
        tab.await_(".inbox code", "echo in-firefox")
        tab.press(f"j{ENTER}")
        tab.await_("#approve button:enabled")
        tab.press("bad command")
        tab.await_("#typing:not([hidden])")
        assert not org.client.get_call(call.id).HasField("decision")
        tab.click("h1")
        tab.press(f"a{ENTER}")
        tab.await_("#output", "in-firefox")
        tab.await_("#status", "exited 0")
