"""Each kind of report, alone in its folder: on a phone, in print, and for a screen reader."""

import shutil

import pytest
from browsing import chromium, inaccessible
from outcomes import thirty_classes

import pgcidl

ROWS_SHOWN = (
    "[...document.querySelectorAll('#slide-table > tbody')].every((own) => own.offsetHeight)"
)
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"
CUT_OFF = """[...document.querySelectorAll('table')]
    .some((own) => own.getBoundingClientRect().right > innerWidth + 1)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(request, tmp_path, fit, cohort, outcomes):
    out, run = tmp_path / "study", request.getfixturevalue
    match request.param:
        case "classes":
            out = run("trained")
        case "survival":
            out = run("survival_run")
        case "predictions":
            pgcidl.predict(run("trained"), cohort.test_slides, out)
        case "number":
            fit(out, label_column="age", regression=True)
        case "thirty classes":
            fit(out, thirty_classes(outcomes.rows), model="mean", folds=2, epochs=1)
        case "targets":
            fit(out, label_column=["age", "months"], regression=True)
        case "comparison":
            run("no_comparison_figures")
            quick = {"encoder": "tiny", "epochs": 1, "maps": "none", "workers": 1}
            pgcidl.compare(cohort.slides, cohort.labels, out, models="mean,max", **quick)
    return shutil.copy(out / "report.html", tmp_path / "mailed.html"), out.name


@pytest.mark.parametrize(
    "report",
    ["classes", "predictions", "survival", "number", "thirty classes", "targets", "comparison"],
    indirect=True,
)
def test_it_opens_with_the_answer_stands_alone_fits_a_phone_and_prints_whole(browser, report):
    path, name = report
    with browser.new_page(viewport={"width": 390, "height": 844}) as page:
        page.goto(path.as_uri())
        assert name in page.title()
        assert page.locator(".answer").first.bounding_box()["y"] < 300
        assert not page.locator("a:not([href^='#'])").count()
        assert page.evaluate(OVERFLOW) <= 0
        assert not inaccessible(page)
        page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
        page.emulate_media(media="print")
        assert page.evaluate(ROWS_SHOWN) and not page.evaluate(CUT_OFF)
