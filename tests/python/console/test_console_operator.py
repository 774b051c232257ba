"""An operator's console, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from console import CONSOLE, hand_back
from harness import ENABLED
from sandboxd import errors
from sandboxd.v1.session_pb2 import AgentReport

SECTIONS = ["Inbox", "Calls", "Sessions", "Network", "Agents", "Policy", "Images", "Audit"]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(f'{ENABLED}move_file = "disabled"', *CONSOLE)


@pytest.fixture
def page(org):
    return org.page("operator")


def test_every_page_fits_a_phone_and_loads_only_from_the_console(org, page):
    long = "x" * 100
    call = org.open(long, user=long, agent=long, agent_report=AgentReport(owner=long)).run(f"echo {long * 3}").call
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/")
    expect(page.locator("nav a")).to_have_text(SECTIONS)
    paths = [link.get_attribute("href") for link in page.locator("nav a").all()]
    for path in [*paths, f"/calls/{call.id}", f"/session?org={org.name}&conversation={long}"]:
        assert page.goto(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert all(url.startswith(org.url) for url in asked)


def test_sessions_show_their_use_as_it_changes(org, page):
    session = org.open()
    page.goto("/sessions")
    expect(page.locator("[data-label=Processes]")).to_have_text("0 of 512")
    session.run("sleep 100 & sleep 100 &")
    expect(page.locator("[data-label=Processes]")).to_have_text("2 of 512")
    page.get_by_role("link", name="chat").click()
    expect(page.locator("#use")).to_contain_text("2 of 512")
    expect(page.locator(".recent")).to_contain_text("sleep 100")


def test_disk_use_does_not_wait_for_writeback(org):
    session, operator = org.open(), org.visitor("operator")
    session.run("head -c 20M /dev/urandom >data")
    assert re.search(r"\b2\d\.\d MiB of 4.0 GiB", operator.get("/sessions").text)
    session.remove("data")
    assert "KiB of 4.0 GiB" in operator.get("/sessions").text


def test_a_reset_goes_through_the_policy_and_a_delete_is_for_good(org, page):
    org.open().stage({"file": ""})
    path = f"/session?org={org.name}&conversation=chat"
    page.goto(path)
    page.get_by_text("Reset the workspace").click()
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#status")).to_have_text("pending")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    org.client.approve(org.client.get_call(page.url.rpartition("/")[2]))
    expect(page.locator("#status")).to_have_text("succeeded")
    assert not org.open().list_files()

    page.goto(path)
    page.get_by_text("Delete the conversation").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No session matches.")).to_be_visible()
    with pytest.raises(errors.SandboxError):
        org.open()


def test_calls_are_filtered_paged_and_cancelled(org, page):
    org.open("other", user="user-4").run("echo other; exit 3")
    session = org.open()
    for _ in range(50):
        session.list_files()
    hand_back(session.reset)
    page.goto("/calls")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older calls").click()
    expect(rows).to_have_count(2)
    page.get_by_label("User").fill("user-4")
    page.keyboard.press("Enter")
    expect(rows).to_contain_text(["exited 3"])
    expect(rows).to_have_count(1)
    rows.locator("[data-row]").click()
    expect(page.locator("#output")).to_have_text("other")

    page.goto("/calls")
    page.get_by_label("Status").select_option("pending")
    page.locator("[name=period]").select_option("1h")
    page.get_by_role("button", name="Filter").click()
    expect(rows).to_have_count(1)
    rows.locator("[data-row]").click()
    page.get_by_role("button", name="Cancel the call").click()
    expect(page.locator("#status")).to_have_text("cancelled")


def test_denials_are_listed_by_host(org, page):
    session = org.open()
    for host in ("once", "twice", "twice"):
        session.run(f"getent hosts {host}.invalid")
    page.goto("/network")
    expect(page.locator(".lead code")).to_have_text(["twice.invalid", "once.invalid"])
    expect(page.locator("[data-label=Calls]")).to_have_text(["2", "1"])
    page.locator("[data-row]").first.click()
    expect(page.locator("#result")).to_contain_text("twice.invalid")


def test_a_changed_agent_is_reviewed_and_the_policy_follows(org, page):
    def report(purpose):
        org.open(agent_report=AgentReport(owner="finance", purpose=purpose))

    def modes(*functions):
        page.goto("/policy")
        column = [it.startswith("analyst") for it in page.locator("thead th").all_text_contents()].index(True)
        return [page.locator("tr", has_text=it).locator(".tag").nth(column - 1).inner_text() for it in functions]

    report("Reads")
    report("<i>Writes</i>")
    assert modes("run_command", "read_file", "move_file") == ["confirm", "enabled", "disabled"]
    page.goto("/agents")
    expect(page.locator("del")).to_have_text("Reads")
    expect(page.locator("ins")).to_have_text("<i>Writes</i>")
    report("Deletes")
    page.get_by_role("button", name="Accept the change").click()
    expect(page.get_by_role("heading", name="That was not done")).to_be_visible()
    page.goto("/agents")
    page.get_by_role("button", name="Accept the change").click()
    expect(page.locator("[data-label=Reviewed]")).to_contain_text("by operator-1")
    assert modes("run_command") == ["enabled"]


def test_images_and_the_audit_log(org, page):
    call = hand_back(org.open().reset)
    org.client.reject(call, "Not now")
    page.goto("/images")
    expect(page.locator("tbody tr")).to_contain_text(re.compile("host.*approved", re.S))
    page.goto("/audit")
    expect(page.locator("tbody")).to_contain_text("console.signed_in")
    page.get_by_role("button", name="Verify the chain").click()
    expect(page.get_by_role("status")).to_contain_text("entries verify")
    page.get_by_role("link", name=call.id).click()
    expect(page.locator("#result q")).to_have_text("Not now")
