"""An approver's console, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from console import CONSOLE, CREDENTIAL, Organization, button, cut_off_news, file, hand_back, opened, png, review
from sandboxd import errors

MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(2)<\\script>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"><script>alert(2)</script></svg>'


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("", *CONSOLE)


def test_sign_in_see_a_call_arrive_read_its_script_approve_and_watch(org, session, background):
    page = org.blank_page()
    page.goto(org.link("approver"))
    button(page, "Sign in").click()
    expect(page.locator("#liveness")).to_have_text("live")
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    page.evaluate("window.isSameLoad = true")

    script = ["echo begun", "until [ -e go ]; do sleep 0.05; done", "echo ended >&2"]
    session.stage({"job.sh": "\n".join(script)})
    run = background.submit(session.run, "sh job.sh", reason="To try it", env={"MODE": "dry"})
    row = page.locator(".inbox a")
    expect(row).to_contain_text(re.compile(r"analyst.*user-17.*sh job\.sh.*\d+ min left", re.S))
    expect(page).to_have_title("(1) Inbox · sandboxd")
    assert page.evaluate("window.isSameLoad")

    row.click()
    expect(page.locator(".command .program")).to_have_text("sh")
    expect(file(page, "job.sh").locator(".listing span")).to_have_text(script)
    expect(file(page, "job.sh").locator(".tag")).to_have_text(["named", "new"])
    for fact in ("To try it unverified", "Directory /workspace", "MODE=dry", "Paused by default", "2.0 GiB memory"):
        expect(page.locator("#call")).to_contain_text(re.compile(r"\s*".join(fact.split())))
    expect(page.locator(".recent")).to_contain_text("stage_files")

    button(page, "Approve").click()
    expect(page.locator("#output")).to_have_text("begun")
    expect(page.locator("#status")).to_have_text("running")
    held = hand_back(session.stage, {"go": ""})
    org.daemon.cli(f"calls approve {held.id} --yes")
    expect(page.locator("#output .stderr")).to_have_text("ended")
    expect(page.locator("#status")).to_have_text("exited 0")
    assert run.result().call.decision.principal == "approver-1"


def test_the_inbox_is_oldest_first_and_drops_what_is_decided(org, session, page):
    first, *_ = [hand_back(session.run, f"echo {n}") for n in range(3)]
    page.goto("/")
    expect(page.locator(".inbox code")).to_have_text(["echo 0", "echo 1", "echo 2"])
    org.client.reject(first, "no")
    expect(page.locator(".inbox code")).to_have_text(["echo 1", "echo 2"])


def test_a_rejection_gives_the_agent_its_reason(session, page):
    review(page, session.run, "touch made", request_id="once")
    page.get_by_label("Reason for rejecting").fill("Nicht heute & später")
    button(page, "Reject").click()
    expect(page.locator("#status")).to_have_text("rejected")
    with pytest.raises(errors.Rejected, match="Nicht heute & später"):
        session.run("touch made", request_id="once")
    assert not session.list_files()


def test_by_keyboard_alone(org, session):
    session.stage({"notes": "read me"})
    calls = [hand_back(session.run, f"echo {word}") for word in ("first", "second")]
    page = org.blank_page()

    def press(*keys):
        page.wait_for_load_state()
        for key in keys:
            page.keyboard.press(key)

    page.goto(org.link("approver"))
    expect(button(page, "Sign in")).to_be_focused()
    press("Enter")
    expect(page).to_have_title("(2) Inbox · sandboxd")
    press("j", "j", "Enter")
    expect(page.locator(".command")).to_have_text("echo second")
    expect(button(page, "Reject")).to_be_enabled()
    press("r", *"a jk", "Enter")
    expect(page.locator(".command")).to_have_text("echo first")
    expect(page.locator("#decided")).to_contain_text("Rejected: echo second")
    assert org.client.get_call(calls[1].id).decision.reason == "a jk"
    expect(button(page, "Approve")).to_be_enabled()
    press("j", "Enter")
    expect(page.locator(".listing span")).to_have_text("read me")
    press("a")
    expect(button(page, "Approve")).to_be_focused()
    assert not org.client.get_call(calls[0].id).HasField("decision")
    press("Enter")
    expect(page.locator("#output")).to_have_text("first")
    press("i")
    expect(page.get_by_text("Nothing waits")).to_be_visible()


def test_an_open_review_says_that_it_has_changed(session, page):
    session.stage({"job.sh": "echo old"})
    review(page, session.run, "sh job.sh")
    session.stage({"job.sh": "echo new"})
    expect(page.get_by_role("alert")).to_contain_text("The review has changed.")
    expect(page.locator(".listing span")).to_have_text("echo old")
    expect(button(page, "Approve")).to_be_disabled()
    page.keyboard.press("a")
    page.keyboard.press("Enter")
    expect(page.locator("#files .listing span")).to_have_text("echo new")


@pytest.mark.parametrize("verdict", ["Approve", "Reject"])
def test_deciding_a_changed_review_decides_nothing(org, session, page, verdict):
    cut_off_news(page)
    session.stage({"job.sh": "echo old"})
    call = review(page, session.run, "sh job.sh")
    session.stage({"job.sh": "echo new"})
    button(page, verdict).click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("The review changed.*You decided nothing"))
    expect(page.locator("#files .listing span")).to_have_text("echo new")
    expect(file(page, "job.sh")).to_contain_text("changed since review")
    expect(page).to_have_url(f"/calls/{call.id}")
    assert not org.client.get_call(call.id).HasField("decision")
    button(page, "Approve").click()
    expect(page.locator("#status")).not_to_have_text("pending")
    assert org.client.get_call(call.id).decision.approved


def test_a_call_that_someone_else_decided_says_so(org, session, page):
    late = page.context.new_page()
    cut_off_news(late)
    call = review(late, session.run, "true")
    page.goto(f"/calls/{call.id}")
    org.daemon.cli(f"calls reject {call.id} --reason no", token=org.token("approver", "night-desk"))
    expect(page.get_by_role("alert")).to_contain_text("no longer waits")
    expect(page.locator("#result")).to_contain_text("by night-desk")
    expect(button(page, "Approve")).to_be_disabled()
    button(late, "Approve").click()
    expect(late.get_by_role("alert")).to_have_text("night-desk had already rejected this call. You decided nothing.")


def test_an_expired_review_says_so(start_daemon, browser):
    with Organization(start_daemon('[approvals]\nexpire_after = "1s"', *CONSOLE), browser) as org:
        session = org.open()
        call = hand_back(session.run, "touch made", request_id="once")
        with pytest.raises(errors.ApprovalExpired):
            session.run("touch made", request_id="once")
        # The form that the review had, since no page is sure to load within its second.
        page = org.page("approver", f"/calls/{call.id}")
        expect(page.locator("#status")).to_have_text("approval expired")
        expect(button(page, "Approve")).to_have_count(0)
        fields = {"csrf": page.locator(".who [name=csrf]").input_value(), "digest": call.review.digest}
        answer = page.request.post(f"/calls/{call.id}/approve", form=fields, headers={"Origin": org.url})
        assert answer.status == 409 and "The review has expired. You decided nothing." in answer.text()
        assert not session.list_files()


def test_markup_stays_text(org, session, page):
    content = MARKUP.replace("\\", "/")
    session.stage({MARKUP: content, "table.csv": f"<b>a</b>,b\n{content[1:]},2"})
    page.goto("/")
    call = hand_back(session.run, ["cat", MARKUP, "table.csv"], reason=content, env={"A": content}, stdin=content)
    expect(page.locator(".inbox code")).to_contain_text("<img src=x onerror=alert(1)>")
    injected = page.locator("main :is(img, script, td b, th b)")
    expect(injected).to_have_count(0)
    page.goto(f"/calls/{call.id}")
    expect(page.locator(".command")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#request q")).to_have_text(content)
    expect(page.locator("#request .listing span")).to_have_text(content)
    expect(opened(page, MARKUP).locator(".listing span")).to_have_text(content)
    expect(opened(page, "table.csv").locator("th")).to_have_text(["<b>a</b>", "b"])
    expect(injected).to_have_count(0)
    button(page, "Approve").click()
    expect(page.locator("#output")).to_contain_text(content)
    expect(injected).to_have_count(0)

    review(page, session.run, "true")
    expect(page.locator("#files")).to_contain_text("2 that were staged before the last approved command are not shown")
    page.get_by_role("link", name="Next files").click()
    expect(opened(page, MARKUP).locator(".listing span")).to_have_text(content)
    expect(injected).to_have_count(0)
    page.goto("/calls")
    expect(injected).to_have_count(0)


def test_html_and_svg_are_text_or_downloads(session, page):
    files = {"page.html": "<script>alert(1)</script>", "drawing.svg": SVG, "disguised.png": SVG}
    session.stage(files)
    review(page, session.publish, *files)
    for name, content in files.items():
        expect(opened(page, name).locator(".listing span")).to_have_text(content)
        link = opened(page, name).get_by_role("link", name="Download")
        headers = page.request.get(link.get_attribute("href")).headers
        assert headers["content-type"] in ("application/octet-stream", "image/png")
        assert "sandbox" in headers["content-security-policy"] and headers["x-content-type-options"] == "nosniff"
        with page.expect_download() as download:
            link.click()
        assert download.value.path().read_text() == content
    expect(page.locator("main :is(img, svg, script, iframe, object)")).to_have_count(0)


def test_a_diff_is_against_the_version_that_was_last_approved(org, session, page):
    for version, decide in (("approved", org.client.approve), ("rejected", lambda call: org.client.reject(call, "no"))):
        session.stage({"job.sh": f"echo same\necho {version}\n"})
        decide(review(page, session.run, "sh job.sh"))
        expect(page.locator("#status")).to_have_text(re.compile("exited 0|rejected"))
    session.stage({"job.sh": "echo same\necho latest\n"})
    review(page, session.run, "sh job.sh")
    expect(page.locator(".diff .removed span")).to_have_text(["echo approved"])
    expect(page.locator(".diff .added span")).to_have_text(["echo latest"])
    expect(page.locator(".preview > .listing span")).to_have_text(["echo same", "echo latest"])


def test_tables_and_images_have_previews(session, page):
    table = 'name,note\nKettle,"a, b"\n'
    tables = {"plain.csv": table, "excel.CSV": "\ufeff" + table.replace("\n", "\r\n")}
    tables["tabs.tsv"] = "name\tnote\nKettle\ta, b\n"
    images = {"chart.png": png([bytes(range(n, n + 90)) for n in range(20)]), "dot.png": png([b"\0\0\0" * 30])}
    session.stage(tables | images | {"blob": b"\0\1\2", "empty": ""})
    review(page, session.run, "true")
    for name in tables:
        expect(opened(page, name).locator("th")).to_have_text([re.compile("^name$"), re.compile("^note$")])
        expect(opened(page, name).locator("td")).to_have_text(["Kettle", "a, b"])
        expect(opened(page, name).locator("table .hidden-char")).to_have_count(0)
    for name in images:
        expect(opened(page, name).locator("img")).to_have_js_property("naturalWidth", 30)
    expect(opened(page, "blob")).to_contain_text("It is not text.")
    expect(opened(page, "empty")).to_contain_text("It is empty.")


def test_previews_and_output_are_bounded_and_say_so(session, page):
    session.stage({"long": "x\n" * 5000, "large": "x" * (1 << 20), "rows.csv": "a,b\n" * 500})
    review(page, session.run, "cat large")
    expect(opened(page, "large")).to_contain_text("Only the first 128.0 KiB")
    expect(opened(page, "long").locator(".listing div")).to_have_count(4000)
    expect(opened(page, "long")).to_contain_text("Only the first 4000 lines")
    expect(opened(page, "rows.csv").locator("tr")).to_have_count(100)
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("exited 0")
    expect(page.locator("#cut")).to_be_visible()
    assert len(page.locator("#output").text_content()) == 256 << 10
    assert len(page.request.get(page.get_by_role("link", name="stdout").get_attribute("href")).body()) == 1 << 20


def test_the_named_script_is_open_among_many_files(session, page):
    session.stage({"z.sh": "echo last", **{f"data/{n:03}": "" for n in range(120)}})
    review(page, session.run, "sh z.sh")
    assert page.locator(".listing span").all_text_contents() == ["echo last"]
    page.get_by_role("link", name="Next files").click()
    expect(page.locator(".file")).to_have_count(21)


def test_hidden_characters_stand_out(session, page):
    session.stage({"job.sh": "echo safe \u202e# x\x1b[2K\rmore"})
    review(page, session.run, "sh job.sh a\u200bb")
    expect(page.locator(".command .hidden-char")).to_have_text(r"\u{200b}")
    expect(page.locator("#request h2")).to_contain_text("hidden characters")
    expect(page.locator(".listing .hidden-char")).to_have_text([r"\u{202e}", r"\u{1b}", r"\r"])


@pytest.mark.parametrize(
    ("script", "hidden"),
    [("\ufeff# no comment; echo runs\n", r"\u{feff}"), ("echo a\necho b \\\r\necho runs\n", r"\r")],
    ids=["bom", "one-crlf"],
)
def test_what_changes_a_shells_reading_of_a_script_is_shown(session, page, script, hidden):
    session.stage({"job.sh": script})
    review(page, session.run, "sh job.sh")
    assert page.locator(".listing .hidden-char").all_text_contents() == [hidden]


def test_credentials_stand_out_and_are_masked(org, session, page):
    call = review(page, session.stage, {"settings": f"token = {CREDENTIAL}\n"})
    expect(page.locator("#request .notice")).to_contain_text("GitHub token")
    expect(page.locator(".listing .credential")).to_be_visible()
    download = page.request.get(f"/calls/{call.id}/file?path=settings").text()
    assert download.startswith("token = *") and CREDENTIAL not in download + page.content()
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("succeeded")
    call = review(page, session.run, "cat settings")
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("exited 0")
    expect(page.locator("#output")).to_contain_text("token = *")
    assert CREDENTIAL not in page.request.get(f"/calls/{call.id}/output").text() + page.content()


def test_publishing_shows_and_releases_the_frozen_copy(org, session, page):
    session.stage({"report.md": "frozen"})
    call = hand_back(session.publish, "report.md")
    session.stage({"report.md": "later"})
    page.goto(f"/calls/{call.id}")
    expect(page.locator(".listing span")).to_have_text("frozen")
    button(page, "Approve").click()
    expect(page.locator("#result")).to_contain_text("Published")
    assert session.read_artifact(page.locator("#result dd small").inner_text()) == b"frozen"


def test_revoking_the_token_signs_an_open_page_out(org):
    page = org.page("approver", "/")
    expect(page.locator("#liveness")).to_have_text("live")
    (token,) = [it for it in org.daemon.json("tokens list") if it["org"] == org.name]
    org.daemon.cli(f"tokens revoke {token['id']}")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_link_to_a_review_leads_there_after_signing_in(org, session):
    page = org.blank_page()
    review(page, session.run, "echo wanted")
    page.get_by_label("Token").fill(org.token("approver"))
    page.keyboard.press("Enter")
    expect(page.locator(".command")).to_have_text("echo wanted")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not page.context.cookies()
