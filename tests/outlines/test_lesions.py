import pytest
import shapely
from outlines.helpers import HOLED, asap, feature, square
from support import messages

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.outlines.lesions import all_that_is_drawn, lesions_of
from pgcidl.outlines.shapes import Shape


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([feature(HOLED, "DCIS"), feature([square(20, 30)])], "DCIS"),
        ({"type": "Polygon", "coordinates": HOLED}, "unclassified"),
        (asap(("None", square(0, 10)), ("_2", square(2, 5))), "unclassified"),
    ],
)
def test_an_unknown_class_is_a_question(lesion, content, name):
    with pytest.raises(PgcidlError, match=f"'{name}'. Which classes mean tumour?"):
        lesion(content)
    assert lesion(content, [name.lower()]).area == 91
    with pytest.raises(PgcidlError, match="typo, which no outline has"):
        lesion(content, ["typo"])


def test_other_classes_and_marks_without_an_area_are_reported():
    notices, area = Notices(shown=False), shapely.box(0, 0, 9, 9)
    shapes = [Shape("Tumor", shapely.Polygon()), Shape("Stroma", area), Shape("Exclusion", area)]
    assert lesions_of({"a": shapes}, None, notices)["a"].is_empty
    assert messages(notices) == [
        "These outline classes are not counted as tumour: Stroma.",
        "Tumour marks without an area, such as lines, are left out (1).",
    ]


def test_a_mask_is_every_class_less_what_is_excluded_or_ignored():
    spans = {"Stroma": (0, 10), "DCIS": (10, 20), "Ignore*": (0, 1), "Exclusion": (18, 30)}
    shapes = [Shape(name, shapely.box(left, 0, right, 1)) for name, (left, right) in spans.items()]
    assert all_that_is_drawn(shapes).equals(shapely.box(1, 0, 18, 1))


def test_a_class_that_is_usually_cut_out_can_be_named_as_tumour(lesion):
    assert lesion(asap(("_2", square(2, 5))), ["_2"]).area == 9
