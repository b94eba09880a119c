"""What a reader is told: lines on trust, and warnings."""

import warnings

import pytest
from outcomes import thirty_classes
from support import answer_of, json_of, rows_of

import pgcidl
from pgcidl._names import listed
from pgcidl.reporting.story import interval_text, slide_trust
from pgcidl.results.slide import UNLIKE


@pytest.mark.parametrize(
    ("could_be", "chance", "is_unlike", "wanted"),
    [
        (("a",), 0.73, False, "about 3 in 10 such answers are wrong"),
        (("a",), 0.99, False, "it can be wrong"),
        (("a", "b"), 0.99, False, "could be a or b"),
        (("a",), 0.99, True, "Do not rely on it"),
        (None, 0.99, None, "Too few slides"),
    ],
)
def test_no_answer_is_called_certain(could_be, chance, is_unlike, wanted):
    answer = answer_of(could_be, a=chance, b=1 - chance)
    assert wanted in slide_trust(answer, [UNLIKE] if is_unlike else [])


def test_only_few_patients_are_too_few_for_an_interval():
    assert interval_text([0.5, 1], 9) == interval_text([1, 1], 9) == "too few for an interval"
    assert interval_text([0.5, 1], 10) == "0.500 to 1.000"
    assert interval_text([1, 1], 500) == "no spread, no interval"


def test_lists_read_as_sentences():
    assert [listed("abc"[:count]) for count in (1, 2, 3)] == ["a", "a and b", "a, b and c"]


def test_thirty_classes_are_drawn_without_a_librarys_warning(fit, outcomes, tmp_path):
    rows = thirty_classes(outcomes.rows)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = fit(tmp_path / "run", rows, model="mean", folds=2, epochs=1, maps="all")
    assert len(result.metrics["classes"]) == 30
    assert "ROC curves" in result.report.read_text()


def test_a_warning_names_a_few_slides_and_its_file_has_them_all(fit, outcomes, tmp_path):
    listed_rows, others = outcomes.rows[:30], outcomes.rows[30:]
    out = fit(tmp_path / "run", listed_rows, label_column="BRAF", epochs=1).out
    named = {row["name"] for row in rows_of(out / "warnings.csv") if "a row" in row["warning"]}
    assert named == {f"{row['slide_id']}.h5" for row in others}
    page = (out / "report.html").read_text()
    assert 0 < sum(name in page for name in named) < 10


def test_folds_of_unequal_size_give_one_warning_of_too_few_slides(fit, outcomes, tmp_path):
    rows = [row | {"fold": min(row["fold"], 1)} for row in outcomes.rows]
    out = fit(tmp_path / "run", rows, label_column="BRAF", epochs=1, error_rate=0.01).out
    run = json_of(out / "run.json")
    assert len({len(fold["val"]) for fold in run["splits"]}) > 1
    assert sum("too small" in warning for warning in run["warnings"]) == 1


def test_an_external_test_opens_with_its_scores_and_few_slides_with_their_answers(
    trained, cohort, tmp_path
):
    for name, slides, is_first in (
        ("all", cohort.slides, False),
        ("few", cohort.test_slides, True),
    ):
        result = pgcidl.predict(trained, slides, tmp_path / name, labels=cohort.labels, maps="none")
        page = result.report.read_text()
        assert (page.index('id="slides"') < page.index('class="cards"')) == is_first
