"""What an approver needs in order to judge: changes, previews, rehearsals, grants and hosts."""

import re

import pytest
from playwright.sync_api import expect

from console import CONSOLE, CREDENTIAL, PHONE, Organization, button, cut_off_news, file, hand_back, opened, review
from documents import pdf, workbook


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon('profiles.default.network.ask = ["@pypi"]', *CONSOLE)


def test_a_review_shows_what_changed_since_the_last_look_and_keeps_the_reason(session, page):
    session.stage({"job.sh": "echo same\necho old\n", "lib.sh": "echo gone\n"})
    review(page, session.run, "sh job.sh")
    expect(page.locator("#changes")).to_have_count(0)
    page.get_by_label("Reason for rejecting").fill("Half a tho")
    session.stage({"job.sh": "echo same\necho between\n"})
    session.stage({"job.sh": "echo same\necho new\n", "extra": "more\n"})
    session.remove("lib.sh")
    page.get_by_role("link", name="See it as it is now").click()
    for _ in range(2):
        titles = ["changed /workspace/job.sh", "removed /workspace/lib.sh", "added /workspace/extra"]
        expect(page.locator("#changes h3")).to_have_text(titles)
        expect(page.locator("#changes .removed span")).to_have_text(["echo old", "echo gone"])
        expect(page.locator("#changes .added span")).to_have_text(["echo new", "more"])
        expect(page.get_by_label("Reason for rejecting")).to_have_value("Half a tho")
        page.reload()


@pytest.mark.parametrize("line", ["python3 z.py a.csv b.csv c.csv", "cat a.dat b.yaml c.TXT | python3 z.py"])
def test_the_script_is_open_before_its_data(session, page, line):
    session.stage(dict.fromkeys(re.findall(r"\w\.\w+", line), "text"))
    review(page, session.run, line)
    expect(page.locator(".file[open] > summary code")).to_have_text([re.compile(rf"/{it}\.") for it in "zab"])


def test_on_a_phone_wrapped_lines_hang_and_the_network_comes_before_the_files(org, session):
    page = org.page("approver", **PHONE)
    session.stage({f"data/{n:03}": "" for n in range(100)})
    review(page, session.run, f"echo {'word ' * 20}\nls")
    starts = """(line) => {
        const range = new Range();
        range.selectNodeContents(line);
        return [...range.getClientRects()].map((box) => box.left);
    }"""
    wrapped, short = (line.evaluate(starts) for line in page.locator(".command pre").all())
    assert wrapped[0] == short[0] < wrapped[-1]
    assert page.get_by_text("Network", exact=True).bounding_box()["y"] < page.locator("#files").bounding_box()["y"]


def test_tables_and_text_are_read_as_people_save_them_or_name_the_cause(session, page):
    table = "zboží;cena\r\nkonvice;1,5\r\nčaj;12,25\r\n"
    tables = {"plain.csv": table, "marked.csv": table.encode("utf-8-sig"), "wide.csv": table.encode("utf-16")}
    tables["pipes.csv"] = table.replace(";", "|")
    others = {"legacy.csv": table.encode("cp1250"), "bare.txt": table.encode("utf-16-le")}
    others["secret.txt"] = f"token = {CREDENTIAL}\n".encode("utf-16")
    session.stage(tables | others | {"job.sh": b"\xff\xfe\necho runs\n"})
    review(page, session.run, "sh job.sh")
    for name in tables:
        expect(opened(page, name).locator("th, td")).to_have_text(["zboží", "cena", "konvice", "1,5", "čaj", "12,25"])
    expect(opened(page, "legacy.csv")).to_contain_text("such as Windows-1250")
    expect(opened(page, "bare.txt")).to_contain_text("UTF-16 with no byte order mark")
    expect(opened(page, "secret.txt")).to_contain_text("token = ")
    assert CREDENTIAL not in page.content()
    expect(opened(page, "job.sh").locator(".listing span").last).to_have_text("echo runs")


def test_a_table_with_no_header_is_split_rightly_or_says_that_it_may_not_be(session, page):
    tables = {
        "names.csv": ("konvice;1,5\nčaj;12,25\n", ["konvice", "1,5", "čaj", "12,25"]),
        "numbers.csv": ("1,5;2,5\n3,25;4,75\n", ["1,5", "2,5", "3,25", "4,75"]),
        "numbers.tsv": ("1,5\t2,5\n3,25\t4\n", ["1,5", "2,5", "3,25", "4"]),
        "quoted.csv": ('a,"x; y, z"\n1,2\n', ["a", "x; y, z", "1", "2"]),
        "dates.csv": ("2026/01/02\n2026/01/03\n", []),
    }
    session.stage({name: text for name, (text, _) in tables.items()} | {"column.csv": "cena\n1,5\n2,25\n"})
    review(page, session.run, "true")
    for name, (_, cells) in tables.items():
        expect(opened(page, name)).to_contain_text("2 lines")
        expect(opened(page, name).locator("th, td")).to_have_text(cells)
    expect(opened(page, "column.csv")).to_contain_text("it may be split wrongly")


def test_no_name_hides_a_script_from_its_review(session, page):
    hidden = {"d.csv": b"\xff\xfe\necho HIDDEN\n\n", "l.png": b"echo HIDDEN\n\0\n", "r.pdf": b"%PDF-1.4\necho HIDDEN\n"}
    session.stage(hidden | {"wide.csv": b"\xff\xfea\0\necho HIDDEN\n\n", "w.xlsx": workbook({"A": {"A1": "cell"}})})
    review(page, session.run, "for it in d.csv l.png r.pdf wide.csv w.xlsx; do sh $it; done")
    for name in hidden:
        expect(opened(page, name)).to_contain_text("echo HIDDEN")
    for name in ("wide.csv", "w.xlsx"):
        expect(opened(page, name)).to_contain_text("a shell can find commands in it")
    expect(opened(page, "w.xlsx").locator("th")).to_have_text("cell")


HAS_INK = """(image) => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data.some((value) => value < 64);
}"""


def test_a_pdf_and_a_workbook_are_seen_before_they_are_published(org, session, page):
    sheets = {"Sales": {"A1": "region", "B1": "&lt;b&gt;total", "A2": CREDENTIAL, "XFD1048576": "far"}}
    files = {
        "report.pdf": pdf(*(f"Page {n}" for n in range(21))),
        "sales.xlsx": workbook(sheets | {"Private": {"A1": "salaries"}}, hidden="Private"),
        "broken.pdf": b"%PDF-1.4 and no more",
        "broken.xlsx": b"PK no more",
    }
    session.stage(files)
    review(page, session.publish, *files)
    pages = opened(page, "report.pdf").locator("img")
    expect(pages).to_have_count(20)
    expect(pages.last).to_have_js_property("naturalWidth", 1400)
    assert pages.last.evaluate(HAS_INK)
    expect(opened(page, "report.pdf")).to_contain_text("Only 20 of 21 pages")
    expect(opened(page, "sales.xlsx").locator("h3")).to_have_text(["Sales", "Private hidden sheet"])
    expect(opened(page, "sales.xlsx").locator("th")).to_have_text(["region", "<b>total", "salaries"])
    expect(opened(page, "sales.xlsx")).to_contain_text("The table is cut")
    assert CREDENTIAL not in page.content()
    for name in ("broken.pdf", "broken.xlsx"):
        expect(opened(page, name)).to_contain_text("It cannot be shown")
    assert not list((org.daemon.directory / "state/spool").iterdir())


def test_a_workbook_that_swells_ends_only_its_own_sandbox(session, page):
    session.stage({"bomb.xlsx": workbook({"A": {"A1": "x" * (300 << 20)}})})
    review(page, session.publish, "bomb.xlsx")
    expect(opened(page, "bomb.xlsx")).to_contain_text(re.compile("takes over 512.0 MiB|took over 20 seconds"))


def test_downloads_have_names_and_an_operator_gets_the_artifact(org, session, page):
    name = 'out/zpráva "č"; 1.md'
    session.stage({name: "text"})
    call = review(page, session.publish, name)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert re.fullmatch("zpráva .č.; 1.md", download.value.suggested_filename)
    button(page, "Approve").click()
    expect(page.locator("#result")).to_contain_text("Published")
    expect(page.locator("#result dd a")).to_have_count(0)
    operator = org.page("operator", f"/calls/{call.id}")
    with operator.expect_download() as download:
        operator.locator("#result dd a").click()
    assert download.value.suggested_filename.endswith("1.md") and download.value.path().read_text() == "text"


def test_a_preview_is_only_of_the_review_on_the_page(session, page):
    cut_off_news(page)
    session.stage({"job.sh": "echo old", "lib.sh": "echo old"})
    review(page, session.run, "sh job.sh")
    download = opened(page, "job.sh").get_by_role("link", name="Download").get_attribute("href")
    session.stage({"lib.sh": "echo new"})
    opened(page, "lib.sh")
    expect(file(page, "lib.sh")).to_contain_text("the review has changed")
    assert page.request.get(download).status == 409


def test_a_rehearsal_is_shown_and_exactly_that_is_kept(org, session, page):
    session.stage({"notes": "keep\nold\n", "junk": ""})
    review(page, session.run, "sed -i s/old/new/ notes; rm junk; echo $RANDOM$RANDOM '<b>' | tee n; echo oops >&2")
    page.get_by_label("Take a snapshot first").check()
    button(page, "Rehearse").click()
    card = page.locator("#rehearsal")
    expect(card.locator(".notice")).to_contain_text("Approving keeps exactly this")
    expect(card.locator("dt")).to_have_text(["removed", "created", "changed"])
    seen = card.locator(".stdout span").inner_text()
    expect(card.locator(".removed span")).to_have_text(["old"])
    expect(card.locator(".added span")).to_have_text([seen, "new"])
    expect(card.locator(".stderr span")).to_have_text("oops")
    expect(page.locator("#changes")).to_have_count(0)
    button(page, "Approve and keep").click()
    expect(page.locator("#result")).to_contain_text(re.compile("Snapshot first.*Its rehearsal was kept", re.S))
    assert session.read("n").decode().strip() == seen and len(session.list_snapshots()) == 1

    review(page, session.run, "getent hosts tried.invalid")
    button(page, "Rehearse").click()
    expect(card).to_contain_text(re.compile("FOR REAL.*tried.invalid", re.S))


def test_grants_and_hosts_are_given_listed_and_revoked(org, session, page):
    review(page, session.run, "ls -l")
    page.get_by_label("Grant prefix:ls").check()
    page.get_by_label("A grant lasts").select_option("15m")
    button(page, "Approve, with a grant").click()
    expect(page.locator("#status")).to_have_text("exited 0")
    assert session.run("ls -a", wait=False).exit_code == 0

    review(page, session.request_host, "@pypi", reason="To install")
    expect(page.locator("#request .notice")).to_contain_text("the whole session can reach @pypi")
    page.get_by_label("Open the host for").select_option("4h")
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("succeeded")

    page.get_by_role("link", name="Grants").click()
    expect(page.locator("tbody tr")).to_have_text(
        [re.compile(it, re.S) for it in ("host:@pypi.*[34] h", r"prefix:ls.*1\d min")]
    )
    button(page, "Revoke").last.click()
    expect(page.locator("tbody tr")).to_have_count(1)
    hand_back(session.run, "ls -a")


def test_a_user_has_an_inbox_of_their_own(start_daemon, browser):
    with Organization(start_daemon('orgs.acme.self_approval = ["run_command"]', *CONSOLE), browser, "acme") as org:
        theirs = hand_back(org.open("theirs", user="bo").run, "echo theirs")
        hand_back(org.open("own", user="ada").run, "echo own")
        page = org.blank_page()
        page.goto(org.daemon.cli("console --user ada --org acme").stdout.strip())
        button(page, "Sign in").click()
        expect(page.locator(".heading")).to_contain_text("Your agents' calls")
        page.locator(".inbox a").click()
        button(page, "Approve").click()
        expect(page.locator("#output")).to_have_text("own")
        assert page.goto(f"/calls/{theirs.id}").status == 404
