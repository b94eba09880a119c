import pytest
from support import answer_of

from pgcidl._console import Warnings
from pgcidl.settings import TargetSettings
from pgcidl.targets.classes import Classes, Grades


@pytest.mark.parametrize(
    ("labels", "given", "wanted", "warns"),
    [
        (["G10", "G6", "g9"], None, ("G6", "g9", "G10"), False),
        (["low", "high"], None, ("high", "low"), True),
        (["low", "high"], "low,high", ("low", "high"), False),
        (["1", "2"], "2,1", ("2", "1"), False),
    ],
)
def test_the_order_is_given_or_numeric_or_else_announced(labels, given, wanted, warns):
    warnings = Warnings()
    assert Grades.from_labels(labels, TargetSettings(classes=given), warnings).classes == wanted
    assert ["high < low" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("low", "high", "wanted"), [("G6", "G9", 8.25), ("normal", "G2", 0.75), ("2", "1", 0.75)]
)
def test_the_expected_grade_uses_the_labels_numbers_only_if_they_rise(low, high, wanted):
    cells = Grades((low, high)).cells(answer_of(**{low: 0.25, high: 0.75}))
    assert cells["expected_grade"] == wanted


def test_only_grades_give_the_model_an_order():
    classes = "0", "1", "2"
    assert Grades(classes, "0").task(4).ordinal
    assert not Classes(classes, "0").task(4).ordinal
