"""Nothing is decided by a tap or a key that was meant for something else."""

import pytest
from playwright.sync_api import expect

from console import CONSOLE, PHONE, button, cut_off_news, hand_back, review


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("", *CONSOLE)


def undecided(org):
    return len(org.daemon.json(f"calls list --org {org.name} --pending"))


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def stop_the_clock(page):
    """Whatever follows then comes within the same moment, however slow this machine is."""
    page.clock.install(time=0)
    page.clock.pause_at(1)


def test_a_double_tap_on_the_inbox_opens_a_review_and_no_more(org, session):
    calls = [hand_back(session.run, f"echo {n}") for n in range(12)]
    page = org.page("approver", f"/calls/{calls[0].id}", **PHONE)
    places = [centre(button(page, name)) for name in ("Approve", "Reject")]
    stop_the_clock(page)
    for place in places:
        page.goto("/")
        page.touchscreen.tap(*place)
        expect(page.locator(".decide")).to_be_visible()
        page.wait_for_load_state()
        # Tapping on and on never gets there.
        for _ in range(4):
            page.touchscreen.tap(*place)
            page.clock.run_for(500)
        expect(button(page, "Approve")).to_be_disabled()
    assert undecided(org) == 12
    page.clock.resume()
    button(page, "Approve").tap()
    expect(page.locator("#decided")).to_contain_text("Approved")


@pytest.mark.parametrize("following", ["the changed review", "the next call"])
def test_a_second_click_does_not_approve_what_the_first_brought(org, session, page, following):
    cut_off_news(page)
    stop_the_clock(page)
    session.stage({"job.sh": "echo old"})
    review(page, session.run, "sh job.sh")
    if following == "the next call":
        hand_back(session.run, "true")
    else:
        session.stage({"job.sh": "echo new"})
    page.clock.run_for(1000)
    with page.expect_navigation():
        button(page, "Approve").click()
    page.mouse.click(*centre(button(page, "Approve")))
    page.keyboard.press("Enter")
    expect(button(page, "Approve")).to_be_disabled()
    assert undecided(org) == 1


@pytest.mark.parametrize("words", ["bad command", "bad idea\n", "a bad one\n", "at last\n", "wrong\n", "aa\n", "ja\n"])
def test_words_typed_outside_the_field_decide_nothing(org, session, page, words):
    review(page, session.run, "true")
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    expect(button(page, "Approve")).to_be_enabled()
    page.keyboard.type(words)
    expect(page.locator("#typing")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("r")
    expect(page.get_by_label("Reason for rejecting")).to_be_focused()
    assert (sent, undecided(org)) == ([], 1)


@pytest.mark.parametrize("keys", ["ArrowDown Space", "PageDown Space", "Shift+Space", "Backspace Enter"])
def test_only_enter_as_the_next_key_presses_what_a_shortcut_offers(org, session, page, keys):
    review(page, session.run, "true")
    expect(button(page, "Approve")).to_be_enabled()
    for key in ("a", *keys.split()):
        page.keyboard.press(key)
    expect(button(page, "Approve")).not_to_be_focused()
    expect(button(page, "Approve")).to_be_enabled()
    assert undecided(org) == 1


def test_enter_on_an_option_does_not_approve(org, session, page):
    review(page, session.run, "make")
    expect(button(page, "Approve")).to_be_enabled()
    page.get_by_label("Take a snapshot first").press("Enter")
    expect(button(page, "Approve")).to_be_enabled()
    assert undecided(org) == 1


def test_the_next_files_of_a_stale_review_bring_no_live_button(org, session, page):
    cut_off_news(page)
    stop_the_clock(page)
    session.stage({f"data/{n:03}": "" for n in range(120)})
    call = review(page, session.run, "true")
    session.stage({"data/000": "changed"})
    page.get_by_role("link", name="Next files").click()
    expect(page.get_by_role("alert")).to_contain_text("The review has changed.")
    page.wait_for_load_state()
    page.clock.run_for(2000)
    expect(button(page, "Approve")).to_be_disabled()
    expect(page.locator("#approve [name=digest]")).to_have_value(call.review.digest)


def test_twelve_decisions_take_two_keys_and_one_page_each(org, session, page):
    first, *_ = [hand_back(session.run, f"echo {n}") for n in range(12)]
    page.goto(f"/calls/{first.id}")
    for n in range(12):
        expect(page.locator(".command")).to_have_text(f"echo {n}")
        expect(button(page, "Approve")).to_be_enabled()
        page.keyboard.type("a\n")
    expect(page.locator("#output")).to_have_text("11")
    assert undecided(org) == 0


def test_a_double_click_on_sign_in_uses_the_link_once(org):
    page = org.blank_page()
    page.goto(org.link("approver"))
    # The first click has been sent, and the second must not be.
    sent = page.evaluate("""() => {
        const sent = [];
        addEventListener("submit", (event) => sent.push(!event.defaultPrevented));
        for (const _ of [1, 2]) document.querySelector("button").click();
        return sent;
    }""")
    assert sent == [True, False]
    expect(page.get_by_text("Nothing waits")).to_be_visible()


@pytest.mark.parametrize("way", ["token", "link"])
def test_signing_in_again_returns_to_the_review_and_its_reason(org, session, page, way):
    cut_off_news(page)
    page.route("**/status", lambda route: route.abort())
    review(page, session.run, "echo wanted")
    page.get_by_label("Reason for rejecting").fill("Half a tho")
    page.context.clear_cookies()
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was decided")
    if way == "token":
        page.get_by_label("Token").fill(org.token("approver"))
    else:
        page.wait_for_load_state()
        page.goto(org.link("approver"))
    button(page, "Sign in").click()
    expect(page.locator(".command")).to_have_text("echo wanted")
    expect(page.get_by_role("alert")).to_contain_text("You decided nothing")
    expect(page.get_by_label("Reason for rejecting")).to_have_value("Half a tho")
    assert undecided(org) == 1


def test_a_long_reason_arrives_whole_or_says_that_it_is_too_long(org, session, page):
    call = review(page, session.run, "true")
    field = page.get_by_label("Reason for rejecting")
    field.fill("é" * 1001)
    expect(field).to_have_js_property("validationMessage", "A reason is at most 2000 bytes. This has 2 too many.")
    field.fill("é" * 1000)
    button(page, "Reject").click()
    expect(page.locator("#status")).to_have_text("rejected")
    assert org.client.get_call(call.id).decision.reason == "é" * 1000
