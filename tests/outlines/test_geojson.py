import pytest
from outlines.helpers import HOLED, asap, feature, square


@pytest.mark.parametrize(
    ("content", "area"),
    [
        (feature(HOLED), 91),
        ([feature(HOLED, {"name": "TUMOUR", "colorRGB": -1})], 91),
        ({"type": "FeatureCollection", "features": [feature(HOLED, {"names": ["Tumor"]})]}, 91),
        (feature([HOLED, [square(20, 22)]], kind="MultiPolygon"), 95),
        ([feature([square(0, 10)]), feature([square(5, 15)])], 175),
        ([feature(HOLED), feature([square(0, 50)], "Stroma"), feature([1, 1], "x", "Point")], 91),
        (feature([[[0, 0], [10, 10], [10, 0], [0, 10]]]), 50),
        ([], 0),
    ],
)
def test_the_tumours_area(lesion, content, area):
    assert lesion(content).area == pytest.approx(area, rel=1e-3)


def test_only_qupath_counts_from_the_slides_bounds(lesion):
    assert lesion(feature(HOLED), origin=(100, 7)).bounds == (100, 7, 110, 17)
    assert lesion(asap(("_0", square(0, 10))), origin=(100, 7)).bounds == (0, 0, 10, 10)
