"""Several readers, several tabs, and the keyboard alone."""

import csv
import shutil

import pytest
from browsing import TABLET, ask, inaccessible, on_screen, opened, settle, sign_in, viewing
from playwright.sync_api import expect
from support import rows_of, write_table

import pgcidl
from pgcidl.formats import REVIEW


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def saved(page, link):
    expect(page.locator("output")).to_have_text("Saved.")
    return {(r["reader"], r["verdict"], r["comment"]) for r in ask(link, "reviews")[0]}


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
        sign_in(page, "Zoë")
        expect(page.locator("#slides")).to_contain_text("reviewed")
        sign_in(page, "Bo")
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


def test_the_form_shows_what_is_stored_for_each_tabs_reader(browser, run):
    with viewing(run) as link, browser.new_context() as context:
        page, other = context.new_page(), context.new_page()
        page.goto(f"{link}#slide=s17")
        sign_in(page, "Ann")
        page.get_by_label("Right").click()
        assert saved(page, link) == {("Ann", "right", "")}
        sign_in(page, "Bo")
        expect(page.get_by_label("No verdict")).to_be_checked()
        expect(page.locator("output")).to_be_empty()
        expect(page.locator("#progress")).to_contain_text("reviewed 0 of 4")
        expect(page.locator("#slides [aria-current]")).to_contain_text("another's review")
        page.get_by_label("Right").click()
        page.get_by_role("button", name="Save").click()
        assert saved(page, link) == {("Ann", "right", ""), ("Bo", "right", "")}

        other.goto(f"{link}#slide=s17")
        expect(other.locator("#reader")).to_have_value("Bo")
        sign_in(other, "ANN")
        expect(other.get_by_label("Right")).to_be_checked()
        other.get_by_label("Wrong").click()
        assert saved(other, link) == {("Ann", "wrong", ""), ("Bo", "right", "")}
        page.reload()
        expect(page.locator("#reader")).to_have_value("Bo")
        page.locator("#which").select_option(label="Not reviewed by you")
        expect(page.locator("#slides li:visible")).to_have_count(3)

        sign_in(page, "病" * 86)
        expect(page.locator("#name-problem")).to_contain_text("258 bytes, and the limit is 255")
        comment(page, "kept")
        expect(page.locator("output")).to_contain_text("Not saved")
        sign_in(page, "病" * 85)
        assert ("病" * 85, "", "kept") in saved(page, link)


def test_stored_reviews_whose_names_differ_in_case_both_stay(browser, run):
    for second, reader in enumerate(("Ann", "ann")):
        review = {"reader": reader, "verdict": "", "comment": f"by {reader}", "slide_id": "s17"}
        time = f"2026-01-01T00:00:0{second}Z"
        REVIEW.write(run / f"reviews/2026-{second}.json", review | {"time": time})
    with viewing(run) as link, opened(browser, f"{link}#slide=s17") as page:
        for typed, edited, listed in (("Ann", "Ann", "ann"), ("ANN", "ann", "Ann")):
            sign_in(page, typed)
            expect(page.get_by_label("Comment", exact=True)).to_have_value(f"by {edited}")
            expect(page.locator("form li")).to_have_text(f"{listed}: by {listed}")
        page.keyboard.press("r")
        assert saved(page, link) == {("Ann", "", "by Ann"), ("ann", "right", "by ann")}
    assert len(rows_of(run / "reviews.csv")) == 2


def test_nothing_of_the_last_slide_stays_while_the_next_one_loads(browser, run):
    with viewing(run) as link, opened(browser, link) as page:
        sign_in(page, "Ann")
        settle(page)
        expect(page.locator(".trust")).to_contain_text("Do not rely on it. The predictions are not")
        page.mouse.move(*on_screen(page, 112, 112))
        expect(page.get_by_role("tooltip")).to_be_visible()
        held = []
        page.route("**/models/0", lambda route: held.append(route), times=1)
        page.keyboard.press("n")
        expect(page.get_by_role("tooltip")).to_be_hidden()
        page.keyboard.press("r")
        expect(page.locator("#title")).to_contain_text("Opening")
        held[0].continue_()
        expect(page.locator("#notice")).to_contain_text("gave no verdict")
        assert ask(link, "reviews") == [[]]
        page.keyboard.press("w")
        assert saved(page, link) == {("Ann", "wrong", "")}
        assert ask(link, "reviews")[0][0]["slide_id"] == page.locator("#title").inner_text()


def test_a_search_puts_exact_matches_first_and_takes_numbers_whole(
    browser, trained, cohort, tmp_path
):
    patients = {"testA_18": "19", "testA_1": "91", "testB_9": "5", "testC_2": "9"}
    rows = [
        {"slide_id": name, "path": str(path), "patient_id": patient, "label": label}
        for (name, patient), path, label in zip(
            patients.items(),
            cohort.test_slides,
            ["tumour", "tumour", "normal", "tumour"],
            strict=True,
        )
    ]
    table = write_table(tmp_path / "table.csv", rows)
    out = pgcidl.predict(trained, cohort.test_slides, tmp_path / "out", labels=table).out
    with viewing(out) as link, opened(browser, link, viewport=TABLET) as page:
        shown = page.locator("#slides li:visible")
        expect(shown).to_have_count(4)
        for query, wanted in (
            ("patient 9", ["testC_2"]),
            ("9", ["testC_2", "testB_9"]),
            ("testa_1", ["testA_1", "testA_18"]),
        ):
            page.locator("#search").fill(query)
            assert [text.split()[0] for text in shown.all_inner_texts()] == wanted
        page.keyboard.press("Enter")
        expect(page.locator("#title")).to_have_text("testA_1")
        expect(page.locator("#origin")).to_have_text("Patient 91")
        page.keyboard.press("n")
        expect(page.locator("#title")).to_have_text("testA_18")
        for keys in (["Escape"], ["/", "9", "Escape"]):
            for key in keys:
                page.keyboard.press(key)
            expect(page.locator("#search")).to_have_value("")
            expect(shown).to_have_count(4)
        assert page.locator(".pane").bounding_box()["width"] == TABLET["width"]
        assert page.evaluate("document.documentElement.scrollWidth") == TABLET["width"]
