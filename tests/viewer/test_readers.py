"""Several readers, several tabs, and the keyboard alone."""

import csv
import shutil

import pytest
from browsing import ask, chromium, inaccessible, opened, settle, viewing
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def name(page, reader):
    page.locator("#reader").fill(reader)
    page.locator("#reader").blur()


def saved(page, link):
    expect(page.locator("output")).to_have_text("Saved.")
    return {(own["reader"], own["verdict"], own["comment"]) for own in ask(link, "reviews")[0]}


def comment(page, text):
    page.keyboard.press("c")
    page.keyboard.type(text)
    page.keyboard.press("Escape")


def test_no_review_is_lost_or_put_under_another_name(browser, run):
    with viewing(run) as link, browser.new_page() as page:
        page.goto(f"{link}#slide=s17")
        settle(page)
        page.keyboard.press("r")
        expect(page.locator("output")).to_contain_text("Type your name")
        name(page, "Zoë")
        expect(page.locator("#slides")).to_contain_text("reviewed")
        name(page, "Bo")
        comment(page, "necrosis")
        assert saved(page, link) == {("Zoë", "right", ""), ("Bo", "", "necrosis")}

        ask(link, "slides/0/models/0/review", {"reader": "Other tab", "comment": "kept"})
        ask(link, "slides/0/models/0/review", {"reader": "Other tab", "verdict": "wrong"})
        assert ("Other tab", "wrong", "kept") in saved(page, link)

        (run / "reviews" / "0-cut.json").write_text('{"format": 1, "rea')
        with viewing(run) as later:
            page.goto(f"{later}#slide=s17")
            expect(page.locator("#reader")).to_have_value("Bo")
            expect(page.locator("#notice")).to_contain_text("0-cut.json")
            page.get_by_label("Comment", exact=True).fill("é last")
            with page.expect_download() as download:
                page.get_by_text("Export the reviews").click()
            content = download.value.path().read_text(encoding="utf-8")
    assert content.startswith("\ufeffslide_id")
    assert "é last" in [row["comment"] for row in csv.DictReader(content.splitlines())]


def test_the_keyboard_alone_finds_reads_and_leaves_out_on_a_small_screen(browser, run):
    with viewing(run) as link, opened(browser, link) as page:
        page.set_viewport_size({"width": 1280, "height": 720})
        settle(page)
        page.keyboard.press("/")
        page.keyboard.type("nobody")
        expect(page.get_by_text("No slide matches")).to_be_visible()
        page.locator("#search").fill("p8 s17.tiff")
        page.keyboard.press("Enter")
        expect(page.locator("#title")).to_have_text("s17")
        settle(page)
        whole = page.url
        for key in ("+", "ArrowLeft"):
            page.keyboard.press(key)
        settle(page)
        assert page.url != whole
        page.keyboard.press("t")
        expect(page.get_by_role("tooltip")).to_contain_text("Contribution to tumour")
        page.keyboard.press("d")
        expect(page.locator(".what-if")).to_contain_text("Without")
        assert not inaccessible(page)


def test_a_stopped_server_is_noticed(browser, run):
    with browser.new_page() as page:
        # The first request is held back: a browser need not ask again for a picture that it has.
        held = []
        page.route("**/tiles/**", lambda route: held.append(route))
        with viewing(run) as link, page.expect_request("**/tiles/**"):
            page.goto(link)
        expect(page.locator("#notice")).to_be_hidden()
        held[0].continue_()
        expect(page.locator("#notice")).to_contain_text("does not answer")


def test_attention_is_not_shown_as_evidence_for_a_class(browser, train, tmp_path):
    run = train(tmp_path, model="clam-mb", epochs=1, maps="all").out
    with viewing(run) as link, opened(browser, link) as page:
        settle(page)
        page.locator("#layer").select_option("score_normal")
        expect(page.locator(".legend")).to_contain_text("Attention")
        expect(page.locator(".legend")).not_to_contain_text("against")
        expect(page.locator("body")).not_to_contain_text("Argue most")
