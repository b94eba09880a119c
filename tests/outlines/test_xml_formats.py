import math
from xml.etree import ElementTree

import pytest
from outlines.helpers import asap, imagescope, square
from support import (
    shared_file,
)

from pgcidl.outlines.files import read_shapes


@pytest.mark.parametrize(
    ("content", "area"),
    [
        (asap(("_0", square(0, 10)), ("_1", square(20, 22)), ("_2", square(2, 5))), 95),
        (asap(("Exclusion", square(2, 5)), ("Tumor", square(0, "10,0"))), 91),
        (imagescope(('Type="0"', square(0, 10)), ('Type="1" NegativeROA="1"', square(2, 5))), 91),
        (imagescope(('Type="1"', [(0, 0), (20, 10)])), 200),
        (imagescope(('Type="2"', [(0, 0), (20, 10)]), ('Type="4"', square(0, 99))), 50 * math.pi),
    ],
)
def test_the_tumours_area(lesion, content, area):
    assert lesion(content).area == pytest.approx(area, rel=1e-3)


def test_a_real_imagescope_file_has_the_areas_that_it_states():
    path = shared_file("annotations/imagescope.xml")
    stated = [float(region.get("Area")) for region in ElementTree.parse(path).iter("Region")]
    assert [shape.area.area for shape in read_shapes(path)] == pytest.approx(stated, rel=0.01)
