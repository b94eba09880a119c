import numpy as np
import pytest
import shapely

from pgcidl._units import Geometry
from pgcidl.outlines.marks import MaskMarks

FACTORS = np.random.default_rng(0).integers(-1, 3, (10, 15), np.int8).repeat(3, 0).repeat(2, 1)
MASK = MaskMarks(FACTORS, Geometry(100, 100, 1.0, 10))


def test_a_grid_gives_what_its_points_do_also_beyond_the_slide():
    x = np.arange(0.5, 120, 1.7)
    y = np.arange(0.5, 110, 2.3)
    np.testing.assert_array_equal(MASK.on_grid(x, y), MASK.at(x[None], y[:, None]))


def test_the_tumour_has_no_corners_along_straight_or_diagonal_edges():
    factors = np.where(np.tri(50), 0, 2).astype(np.int8)
    tumour = MaskMarks(factors, MASK.slide).tumour
    assert shapely.get_num_coordinates(tumour) <= 7
    assert tumour.area == pytest.approx(4 * np.tri(50).sum(), rel=0.01)
