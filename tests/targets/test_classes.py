import pytest

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.settings import TargetSettings
from pgcidl.targets.classes import Classes


def choose_classes(labels, wanted, warnings):
    return list(Classes.from_labels(labels, TargetSettings(classes=wanted), warnings).classes)


def test_classes_are_sorted_unless_an_order_is_given():
    assert choose_classes(["b", "C", "a", ""], None, Warnings()) == ["a", "b", "C"]
    assert choose_classes(["b", "C", "a"], ["c", "a"], Warnings()) == ["C", "a"]


@pytest.mark.parametrize(
    ("labels", "wanted", "message"),
    [
        (["a", "a"], None, "at least two classes"),
        (["a", "b"], ["a", "c"], "'c', which no training slide has"),
        (["a", "b"], ["a", "A"], "twice"),
        (["0", "1", "1.0"], None, "seem to be the same"),
        (["normal", "Normal.", "tumour"], None, "seem to be the same"),
        ([f"id{n}" for n in range(101)], None, "the limit is 100"),
    ],
)
def test_labels_that_cannot_be_classes_are_refused(labels, wanted, message):
    with pytest.raises(PgcidlError, match=message):
        choose_classes(labels, wanted, Warnings())


def test_a_label_that_may_mean_missing_is_announced():
    warnings = Warnings()
    assert choose_classes(["a", "N/A"], None, warnings) == ["a", "N/A"]
    assert "'N/A' is taken as a class" in warnings[0]


@pytest.mark.parametrize(
    ("classes", "given", "wanted"),
    [
        (["Normal", "tumour"], None, "Normal"),
        (["0", "1"], None, None),
        (["benign", "normal", "tumour"], None, None),
        (["benign", "normal", "tumour"], "NORMAL", "normal"),
    ],
)
def test_the_normal_class_is_taken_only_where_it_is_clear(classes, given, wanted):
    target = Classes.from_labels(classes, TargetSettings(normal_class=given), Warnings())
    assert target.normal_class == wanted
