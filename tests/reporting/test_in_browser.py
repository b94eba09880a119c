"""The reports in a browser: alone or linked, on a phone, in print, and for a screen reader."""

import re
import shutil
import zlib

import numpy as np
import pytest
from agreement import assert_outputs_agree
from browsing import chromium, inaccessible, opened
from outcomes import thirty_classes
from playwright.sync_api import expect
from support import rows_of, write_slide, write_table

import pgcidl

PHONE = {"width": 390, "height": 844}
A4 = {"width": 680, "height": 1000}  # within its margins
SHOWN = "#slide-table > tbody:visible > tr:first-child"
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"
CUT_OFF = """[...document.querySelectorAll('table')]
    .some((table) => table.getBoundingClientRect().right > innerWidth + 1)"""
# How far each chart is shrunk. Its letters are 13 px at full size.
CHART_SCALES = """[...document.querySelectorAll('img[src*="svg+xml;"], .plot')].map((image) => {
    const inches = parseFloat(image.style.getPropertyValue('--width'));
    return image.width / (96 * inches || image.naturalWidth);
})"""
BROKEN_WORDS = """() => {
    const broken = [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/--[a-z-]+|[a-z0-9]+/gi)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def targets(fit, outcomes, tmp_path_factory):
    """One target that can be predicted, and one of noise whose name is not safe in a link."""
    rows = [row | {"K/RAS #1": row["KRAS"]} for row in outcomes.rows]
    out = tmp_path_factory.mktemp("targets") / "study"
    return fit(out, rows, label_column=["BRAF", "K/RAS #1"]).out


@pytest.fixture(scope="module")
def comparison(cohort, tmp_path_factory):
    """Scored on two patients."""
    out = tmp_path_factory.mktemp("comparison")
    quick = {"encoder": "tiny", "epochs": 2, "maps": "none", "workers": 1}
    return pgcidl.compare(cohort.slides, cohort.labels, out, models="mean,max", **quick).out


@pytest.fixture(scope="module")
def numbered(survival_run, outcomes, tmp_path_factory):
    """The survival run's report, with numbers for patients and sites, and times with decimals."""
    out = shutil.copytree(survival_run, tmp_path_factory.mktemp("numbered") / "run")
    rows = []
    for row in outcomes.rows:
        patient = int(row["patient_id"][1:])
        months = row["months"] + (0.5, 0.25)[patient % 2]
        site = ("H1", "H10", "07")[patient % 3]
        rows.append(row | {"patient_id": patient, "site": site, "months": months})
    return pgcidl.evaluate(out, write_table(out.with_suffix(".csv"), rows)).report


@pytest.fixture
def report(request, tmp_path, fit, cohort, outcomes):
    out = tmp_path / "study"
    fixture = request.getfixturevalue
    match request.param:
        case "predictions":
            pgcidl.predict(fixture("trained"), cohort.test_slides, out)
        case "number":
            fit(out, label_column="age", regression=True)
        case "thirty classes":
            fit(out, thirty_classes(outcomes.rows), model="mean", folds=2, epochs=2)
        case "number targets":
            fit(out, label_column=["age", "months"], regression=True)
        case name:
            out = fixture(name)
    return shutil.copy(out / "report.html", tmp_path / "mailed.html"), out.name


def column(page, title):
    cell = "td:first-child" if title == "Slide" else f"td[data-title='{title}']"
    return page.locator(f"{SHOWN} > {cell}").all_inner_texts()


def printed_pages(page):
    """The drawing commands of each page of the PDF that has text."""
    streams = re.findall(rb"FlateDecode\s+/Length \d+>> stream\n(.*?)\nendstream", page.pdf(), re.S)
    return [commands for commands in map(zlib.decompress, streams) if b"\nBT\n" in commands]


@pytest.mark.parametrize(
    "report",
    [
        *("trained", "predictions", "survival_run", "number", "thirty classes"),
        *("targets", "number targets", "comparison"),
    ],
    indirect=True,
)
def test_it_opens_with_the_answer_stands_alone_and_fits_a_phone_and_a_sheet(browser, report):
    path, name = report
    with browser.new_page(viewport=PHONE) as page:
        page.goto(path.as_uri(), wait_until="networkidle")
        assert name in page.title()
        assert page.locator(".answer").bounding_box()["y"] < 300
        assert not page.locator("a[href]:not([href^='#'])").count()
        assert page.evaluate(OVERFLOW) <= 0
        assert not page.evaluate(BROKEN_WORDS)
        assert min(page.evaluate(CHART_SCALES)) > 0.75
        assert not inaccessible(page)
        page.set_viewport_size(A4)
        page.emulate_media(media="print")
        assert not page.evaluate(CUT_OFF)


@pytest.mark.parametrize(
    ("study", "run", "other"),
    [("targets", "K/RAS #1", "targets/BRAF"), ("comparison", "max", "mean")],
)
def test_reports_link_to_those_that_are_beside_them(browser, request, tmp_path, study, run, other):
    folder = shutil.copytree(request.getfixturevalue(study), tmp_path / "renamed")
    moved = shutil.move(folder / other, tmp_path / "moved")
    summary = (folder / "report.html").as_uri()
    with browser.new_page() as page:
        page.goto(summary)
        link = page.get_by_role("link", name=run).first
        link.wait_for()
        assert set(page.get_by_role("link").all_inner_texts()) == {run}
        link.click()
        expect(page).to_have_title(re.compile("Training report"))
        page.get_by_role("link", name="Back to the summary").click()
        expect(page).to_have_url(summary)
        page.goto((moved / "report.html").as_uri(), wait_until="networkidle")
        expect(page.get_by_text("Back to the summary")).to_be_hidden()


def test_the_targets_table_counts_the_rare_class(targets, outcomes):
    positive = sum(row["BRAF"] for row in outcomes.rows)
    rarest = min((positive, "1"), (len(outcomes.rows) - positive, "0"))
    row = rows_of(targets / "targets.csv")[0]
    assert (int(row["n_rarest"]), row["rarest_class"]) == rarest
    assert_outputs_agree(targets)


def test_targets_without_labels_show_their_answers(browser, targets, outcomes, tmp_path):
    out = pgcidl.predict(targets, outcomes.bags / "s01a.h5", tmp_path, maps="none").out
    (row,) = rows_of(out / "targets/BRAF/predictions.csv")
    chance = float(row[f"prob_{row['prediction']}"])
    with browser.new_page() as page:
        page.goto((out / "report.html").as_uri())
        braf, noise = page.locator(".answers tbody tr").all_inner_texts()
    assert braf.startswith(f"s01a\t{row['prediction']} ({chance:.2f})")
    assert "Do not rely on it" in noise
    assert "Do not rely on it" not in braf


def test_a_comparison_opens_with_its_main_score_and_no_interval_of_few(browser, comparison):
    with browser.new_page(viewport=PHONE) as page:
        page.goto((comparison / "report.html").as_uri())
        score = page.get_by_role("columnheader", name="AUC", exact=True).bounding_box()
        assert score["x"] + score["width"] < PHONE["width"]
        assert not page.locator(".dense small").count()
        assert "too few for an interval" in page.inner_text("main")
        assert "heatmap" not in page.inner_text("main")
    assert_outputs_agree(comparison)


def test_a_grave_headline_does_not_look_like_a_good_one(browser, targets):
    looks = {}
    with browser.new_page() as page:
        for path in targets.glob("targets/*/report.html"):
            page.goto(path.as_uri())
            lead = page.locator(".answer")
            colour = lead.evaluate("(lead) => getComputedStyle(lead).backgroundColor")
            red, _, blue = map(int, re.findall(r"\d+", colour))
            looks[lead.inner_text().startswith("Do not rely")] = "red" if red > blue else "blue"
            assert "heatmap" not in page.inner_text("main")  # it has no maps
    assert looks == {True: "red", False: "blue"}


def test_a_search_finds_the_patient_or_site_and_still_holds_after_back(browser, numbered):
    with opened(browser, numbered.as_uri()) as page:
        for query, title, wanted in (
            ("1", "Patient", {"1"}),
            ("7", "Patient", {"7"}),
            ("07", "Site", {"07"}),
            ("site 7", "Site", {"07"}),
            ("patient 10", "Slide", {"s10a", "s10b"}),
            ("s0", "Patient", set("0123456789")),
            ("70", "Patient", set()),
            ("h1 high", "Prediction", {"high risk"}),
            (" h1 ", "Site", {"H1"}),
        ):
            page.get_by_role("searchbox").fill(query)
            assert set(column(page, title)) == wanted, query
        page.goto("data:text/html,elsewhere")
        page.go_back()
        expect(page.get_by_role("searchbox")).to_have_value(" h1 ")
        expect(page.locator(f"{SHOWN} > [data-title=Site]")).to_have_text(["H1"] * 22)


def test_times_and_risks_sort_as_numbers(browser, numbered):
    with opened(browser, numbered.as_uri()) as page:
        page.get_by_role("button", name="Show all").click()
        for title in ("Label", "Risk", "Patient"):
            for is_reversed in (False, True):
                page.get_by_role("button", name=title, exact=True).click()
                numbers = [float(text.split()[-1]) for text in column(page, title)]
                assert len(numbers) == 66
                assert numbers == sorted(numbers, reverse=is_reversed)


def test_print_has_the_methods_first_a_few_maps_and_the_slides_that_are_shown(browser, numbered):
    with opened(browser, numbered.as_uri()) as page:
        page.emulate_media(media="print")
        assert page.locator("h2:visible").first.inner_text() == "Methods"
        assert page.locator(SHOWN).count() == 40
        assert page.get_by_alt_text("The slide and its maps").locator("visible=true").count() == 3
        page.add_style_tag(content="#slide-table button { color: #f0f !important }")
        page.add_style_tag(content="#slide-table td button { color: #0ff !important }")
        pages = printed_pages(page)
        assert len(pages) <= 8
        has_rows = [b"0 1 1 rg" in commands for commands in pages]
        assert sum(has_rows) > 1
        assert [b"1 0 1 rg" in commands for commands in pages] == has_rows

        page.emulate_media(media="screen")
        page.get_by_role("searchbox").fill("10")
        page.emulate_media(media="print")
        assert set(column(page, "Slide")) == {"s10a", "s10b"}
        assert "2 of 2 shown for “10”, of 66 in all" in page.inner_text("main")


def test_a_phone_shows_the_overview_panel_by_panel_and_keeps_numbers_whole(browser, numbered):
    with opened(browser, numbered.as_uri()) as page:
        assert page.locator(".open .overview img:visible").count() == 1
        page.set_viewport_size(PHONE)
        panels = [image.bounding_box() for image in page.locator(".open .overview img").all()]
        width = page.locator(".open .overview").bounding_box()["width"]
        assert width > 350
        assert [panel["width"] for panel in panels] == pytest.approx([3 * width] * 3, abs=1)
        assert np.diff([panel["x"] for panel in panels]) == pytest.approx([-width] * 2, abs=1)
        numbers = page.locator(".half td > *")
        assert set(numbers.evaluate_all("(all) => all.map((e) => e.getClientRects().length)")) == {
            1
        }
        assert "age and stage, without the slides" in page.inner_text("main")


def test_a_messages_command_is_code_and_a_users_backticks_stay(browser, trained, cohort, tmp_path):
    glass = tmp_path / "`a&b` c.tiff"
    write_slide(glass, np.full((256, 256, 3), 245, np.uint8))
    result = pgcidl.predict(trained, [glass, cohort.test_slides[0]], tmp_path / "out", maps="none")
    with opened(browser, result.report.as_uri()) as page:
        message = page.locator(".reasons .warning")
        assert message.locator("code").all_inner_texts() == ["inspect --preview"]
        assert "`a&b` c" in message.inner_text()
        assert "`" not in page.inner_text("main").replace("`a&b`", "")
