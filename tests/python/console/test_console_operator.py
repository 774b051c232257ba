"""An operator's console, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from console import CONSOLE, Organization, button, hand_back
from harness import ENABLED
from sandboxd import errors
from sandboxd.v1.session_pb2 import AgentReport

SECTIONS = ["Inbox", "Calls", "Grants", "Sessions", "Network", "Agents", "Policy", "Images", "Audit"]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(f'{ENABLED}move_file = "disabled"', *CONSOLE)


@pytest.fixture
def page(org):
    return org.page("operator")


CUT_OFF = """() => [...document.querySelectorAll("nav a, button, td, dd, h1, .lead code, .inbox code")]
    .filter((it) => it.checkVisibility() && !it.closest(".sheet"))
    .filter((it) => it.getBoundingClientRect().right > innerWidth
        || it.scrollWidth > it.clientWidth + 1 && it.clientWidth
        || it.matches("a code") && it.clientWidth < 150)
    .map((it) => it.outerHTML)"""


def test_every_page_fits_every_width_and_loads_only_from_the_console(org):
    long = "x" * 100
    session = org.open(long, user=long, agent=long, agent_report=AgentReport(owner=long))
    call = session.run(f"getent hosts {long[:60]}.invalid; sleep 100 & echo {long * 3}").call
    pending = hand_back(session.reset)
    page = org.blank_page()
    page.goto("/sign-in")
    page.get_by_label("Token").fill(org.token("operator", long[:60]))
    page.keyboard.press("Enter")
    expect(page.locator("nav a")).to_have_text(SECTIONS)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    paths = [link.get_attribute("href") for link in page.locator("nav a").all()]
    for path in [*paths, f"/calls/{call.id}", f"/calls/{pending.id}", f"/session?org={org.name}&conversation={long}"]:
        assert page.goto(path).ok
        for width in (360, 390, 768, 820, 1024, 1440):
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (path, width)
            assert page.evaluate(CUT_OFF) == [], (path, width)
    assert all(url.startswith(org.url) for url in asked)


def test_sessions_show_their_use_as_it_changes(org, page):
    session = org.open()
    page.goto("/sessions")
    expect(page.locator("[data-label=Processes]")).to_have_text("0 of 512")
    session.run("sleep 100 & sleep 100 &")
    expect(page.locator("[data-label=Processes]")).to_have_text("2 of 512")
    page.get_by_role("link", name="chat").click()
    expect(page.locator("#use")).to_contain_text("2 of 512")
    expect(page.locator("#running")).to_contain_text(re.compile("sleep 100.*background job", re.S))
    button(page, "Cancel").click()
    expect(page.locator("#running")).to_contain_text("Nothing.")
    assert "call.cancelled" in [it["action"] for it in org.daemon.json(f"audit list --org {org.name}")]


def test_sessions_are_sorted_by_what_they_use(org, page):
    org.open("busy").run("while :; do :; done &")
    org.open("large").run("head -c 20M /dev/urandom >data")
    org.open("idle")
    page.goto("/sessions")
    for order, first in (("CPU", "busy"), ("Disk", "large"), ("Last used", "idle")):
        page.get_by_role("link", name=order).click()
        expect(page.locator(".lead a").first).to_have_text(first)
    expect(page.locator("tr", has_text="busy").locator("[data-label=CPU]")).to_have_text(
        re.compile(r"^\s*[1-9]\d*% of")
    )
    org.open("busy").delete()


def test_a_sessions_page_follows_it_to_its_end(org, page, background):
    session = org.open()
    page.goto(f"/session?org={org.name}&conversation=chat")
    background.submit(session.run, "sleep 100")
    expect(page.locator("#latest .tag")).to_have_text("running")
    org.daemon.cli(f"calls cancel {org.daemon.json(f'calls list --org {org.name}')[0]['id']}")
    expect(page.locator("#latest .tag")).to_have_text("cancelled")
    session.delete()
    expect(page.locator("#status")).to_have_text("gone")
    expect(page.locator("#offline")).to_contain_text("the conversation was deleted")
    expect(page.locator("#running")).to_have_count(0)


def test_gauges_show_the_limits_that_are_in_force(start_daemon):
    with Organization(start_daemon("", *CONSOLE)) as org:
        org.open("old")
        raised = 'profiles.default.limits = {memory = "3GiB", disk = "5GiB", processes = 600}'
        (org.daemon.directory / "config.toml").write_text(raised)
        org.daemon.cli("config reload")
        org.open("new")
        old, new = (
            org.visitor("operator").get(f"/session?org={org.name}&conversation={it}").text for it in ("old", "new")
        )
        for before, after in (("2.0 GiB", "3.0 GiB"), ("4.0 GiB", "5.0 GiB"), ("512", "600")):
            assert f"of {before}" in old and f"of {after}" not in old and f"of {after}" in new
        assert "The profile has others now" in old and "The profile has others now" not in new


def test_erased_output_is_not_called_no_output(org, page):
    session = org.open()
    silent, spoken = (session.run(line).call for line in ("true", "echo said"))
    session.delete()
    page.goto(f"/calls/{spoken.id}")
    expect(page.locator("#erased")).to_contain_text("no longer kept")
    page.goto(f"/calls/{silent.id}")
    expect(page.locator("#output.ended")).to_be_empty()


def test_disk_use_does_not_wait_for_writeback(org):
    session, operator = org.open(), org.visitor("operator")
    session.run("head -c 20M /dev/urandom >data")
    assert re.search(r"\b2\d\.\d MiB of 4.0 GiB", operator.get("/sessions").text)
    session.remove("data")
    assert "KiB of 4.0 GiB" in operator.get("/sessions").text


def test_an_operator_acts_for_themselves_whatever_the_agents_table_says(start_daemon, browser):
    table = '{stage_files = "enabled", list_files = "enabled", create_snapshot = "enabled"}'
    with Organization(start_daemon(f"orgs.acme.agents.analyst.functions = {table}", *CONSOLE), browser, "acme") as org:
        session = org.open()
        session.stage({"file": ""})
        session.snapshot("kept")
        page = org.page("operator", "/session?org=acme&conversation=chat")
        page.get_by_text("Reset the workspace").click()
        button(page, "Reset").click()
        expect(page.locator("#latest li").first).to_contain_text(
            re.compile("succeeded.*by operator-1 as an operator", re.S)
        )
        assert not org.open().list_files()
        for action in ("Restore", "Discard it"):
            page.locator("#snapshots summary").click()
            button(page, action).click()
            expect(page.locator("#latest li").first).to_contain_text("kept")
            expect(page.locator("#snapshots [open]")).to_have_count(0)
        expect(page.locator("#snapshots")).to_contain_text("None.")
        assert len(org.open().list_files()) == 1
        own = [it["action"] for it in org.daemon.json("audit list") if it["principal"] == "operator-1"]
        assert {"session.reset", "session.restored", "snapshot.deleted"} <= set(own)

        org.daemon.cli("sessions reset chat", token=org.token("operator"))
        with pytest.raises(errors.FunctionDisabled):
            org.open().reset()


def test_a_delete_is_for_good(org, page):
    org.open()
    page.goto(f"/session?org={org.name}&conversation=chat")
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
    page.get_by_label("pending").check()
    page.locator("[name=period]").select_option("1h")
    page.get_by_role("button", name="Filter").click()
    expect(rows).to_have_count(1)
    rows.locator("[data-row]").click()
    page.get_by_role("button", name="Cancel the call").click()
    expect(page.locator("#status")).to_have_text("cancelled")


def test_calls_are_found_by_how_they_went_by_host_and_by_text(org, page):
    session = org.open()
    lines = ["true", "exit 3", "kill -9 $$", "getent hosts wanted.invalid; true", "echo 100%_Sure"]
    for line in lines:
        session.run(line)
    session.run(["sleep", "100"], timeout=0.2)
    org.client.reject(hand_back(session.reset), "no")
    for query, wanted in {
        "status=went_wrong": ["sleep 100", "kill -9 $$", "exit 3"],
        "status=exited_0": [lines[4], lines[3], "true"],
        "status=rejected&status=exited_non-zero&user=user-17": ["the workspace", "exit 3"],
        "host=Wanted.invalid:443&user=user-17+": [lines[3]],
        "text=0%25_su": [lines[4]],
        "text=eep+100&status=timed_out": ["sleep 100"],
        'text="+OR+"': [],
    }.items():
        assert page.goto(f"/calls?{query}").ok
        assert page.locator(".lead code").all_text_contents() == wanted, query


def test_denials_are_listed_by_host(org, page):
    session = org.open()
    for host in ("once", "twice", "twice"):
        session.run(f"getent hosts {host}.invalid")
    page.goto("/network")
    expect(page.locator(".lead code")).to_have_text(["twice.invalid", "once.invalid"])
    expect(page.locator("[data-label=Calls]")).to_have_text(["2", "1"])
    expect(page.locator("[data-label=Why]").first).to_contain_text("profiles.default.network.allow")
    expect(page.locator("[data-label='Lately by']").first).to_contain_text(
        re.compile("analyst.*getent hosts twice", re.S)
    )
    page.locator("[data-row]").first.click()
    expect(page.locator("#result")).to_contain_text("twice.invalid")


def test_every_denied_host_can_be_reached(org):
    session, operator = org.open(), org.visitor("operator")
    for batch in range(11):
        session.run(f"for n in $(seq 20); do getent hosts h{batch}-$n.invalid; done")
    path, hosts = "/network", set()
    while path:
        text = operator.get(path).text
        hosts |= set(re.findall(r"<code>(h[\d-]+)\.invalid", text))
        path = "".join(re.findall('href="([^"]+)" rel="next"', text))
    assert len(hosts) == 220


def test_a_report_that_changed_back_shows_what_it_was(org, page):
    for purpose in ("Reads", "Deletes", "Reads"):
        org.open(agent_report=AgentReport(owner="finance", purpose=purpose))
    page.goto("/agents")
    expect(page.locator(".card .notice")).to_contain_text("as it was reviewed again")
    expect(page.locator("ins")).to_have_text("Deletes")


def test_policy_and_audit_show_what_shapes_an_organizations_modes(start_daemon, browser):
    config = """commands.deny = ["shred"]
        [orgs.acme]
        teams.staff = ["ada"]
        restrict.profiles.default = ["staff"]
        agents.analyst.commands.allow = ["ls"]
        [orgs.other.commands]
        deny = ["private"]
    """
    ask = 'profiles.default.network.ask = ["@pypi"]'
    with Organization(start_daemon(config, *CONSOLE), browser, "acme") as org:
        (org.daemon.directory / "config.toml").write_text(f'functions.read_file = "confirm"\n{ask}\n{config}')
        org.daemon.cli("config reload")
        page = org.page("operator", "/policy")
        reading = page.locator("tr", has_text="read_file").first.locator("td")
        expect(reading).to_have_text(re.compile(r"confirm\s+functions.read_file, line 1"))
        for rule in ('commands.deny = ["shred"]', 'analyst.commands.allow = ["ls"]', "restrict.profiles.default"):
            expect(page.locator("#rules")).to_contain_text(rule)
        assert "private" not in page.content()
        page.goto("/policy?user=bo")
        expect(reading).to_contain_text('"bo" is in none of its teams')

        page.goto("/audit")
        expect(page.locator("tbody")).to_contain_text("profiles.default.network.ask")
        page.get_by_label("Action").fill("config")
        page.get_by_label("Subject").fill("functions.")
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_text([re.compile("functions.read_file.*the whole host", re.S)])
        assert "private" not in org.visitor("operator").get("/audit").text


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
    page.locator("tr", has_text="call.rejected").get_by_role("link", name="the workspace").click()
    expect(page.locator("#result q")).to_have_text("Not now")
