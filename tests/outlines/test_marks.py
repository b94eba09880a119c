import numpy as np
import pytest

from pgcidl._units import Geometry
from pgcidl.outlines.contours import traced
from pgcidl.outlines.marks import MaskMarks

FACTORS = np.random.default_rng(0).integers(-1, 3, (10, 15), np.int8).repeat(3, 0).repeat(2, 1)
MASK = MaskMarks(FACTORS, Geometry(100, 100, 1.0, 10))


def test_a_grid_gives_what_its_points_do_also_beyond_the_slide():
    x = np.arange(0.5, 120, 1.7)
    y = np.arange(0.5, 110, 2.3)
    np.testing.assert_array_equal(MASK.on_grid(x, y), MASK.at(x[None], y[:, None]))


def test_dropping_corners_on_straight_edges_keeps_the_area():
    whole = traced(FACTORS == 0, (100 / 30, 100 / 30))
    assert MASK.tumour.symmetric_difference(whole).area == pytest.approx(0, abs=1e-6)
