import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from pgcidl._units import Geometry
from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, OTHER, TUMOUR
from pgcidl.fine.measurements import Measurements
from pgcidl.inference.fine import measure_tiles

CELL_UM = 8.0
Y_UM, X_UM = (np.mgrid[:400, :500] + 0.5) * CELL_UM


def from_point(x, y):
    return np.hypot(X_UM - x, Y_UM - y)


def drawn(tumour, around=False):
    return np.select([tumour, around & ~tumour], [TUMOUR, MICROENVIRONMENT], OTHER).astype(np.uint8)


@given(st.floats(100, 1200), st.floats(0.3, 1), st.floats(0, math.pi))
def test_a_turned_ellipse_has_its_area_and_its_long_axis(long, ratio, angle):
    x, y = X_UM - 2000, Y_UM - 1600
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    found = Measurements.of_map(drawn(np.hypot(along, across / ratio) < long), CELL_UM)
    assert found.regions == 1
    assert found.largest_region_mm * 1000 == pytest.approx(2 * long, abs=CELL_UM * math.sqrt(2))
    assert found.amounts[0] * 1e6 == pytest.approx(math.pi * long**2 * ratio, abs=long * CELL_UM)
    assert sum(found.amounts) == pytest.approx(4.0 * 3.2)


@given(st.integers(0, 1000))
def test_the_length_is_the_greatest_distance_between_two_corners(seed):
    steps = np.random.default_rng(seed).integers(-1, 2, (60, 2)).cumsum(0) + 70
    factors = np.full((140, 140), OTHER, np.uint8)
    factors[*steps.T] = TUMOUR
    corners = (steps[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]).reshape(-1, 2)
    assert Measurements.of_map(factors, 1000).largest_region_mm == pytest.approx(
        pdist(corners).max()
    )


def test_the_longest_region_need_not_be_the_largest():
    bar = (abs(Y_UM - 2900) < 8) & (X_UM < 3000)
    found = Measurements.of_map(drawn((from_point(1000, 1000) < 600) | bar), CELL_UM)
    assert (found.regions, found.largest_region_mm) == (2, pytest.approx(3, abs=0.008))


def test_a_hole_is_within_the_tumour_and_a_ring_around_it():
    distance = from_point(2000, 1600)
    found = Measurements.of_map(drawn((distance > 400) & (distance < 800), distance < 900), CELL_UM)
    assert found.within[1] / sum(found.within) == pytest.approx(400**2 / 800**2, abs=0.005)
    ring = (900**2 - 800**2) / (1050**2 - 800**2)
    assert found.around[1] / sum(found.around) == pytest.approx(ring, abs=0.01)


def test_glass_is_no_tissue_and_an_unknown_scale_gives_no_length():
    factors = drawn(from_point(1000, 1000) < 500)
    factors[:, 250:] = NOT_ANALYSED
    assert sum(Measurements.of_map(factors, CELL_UM).amounts) == pytest.approx(2.0 * 3.2)
    unscaled = Measurements.of_map(factors, None)
    assert (unscaled.is_scaled, unscaled.regions, unscaled.largest_region_mm) == (False, 1, None)


def test_overlapping_tiles_count_their_area_once():
    geometry = Geometry(width_px=1000, height_px=1000, mpp=2.0, side_px=200)
    coords = np.array([[100, 100], [200, 100], [300, 100]])
    found = measure_tiles(geometry, coords, np.zeros(3, int), 3)
    assert found.amounts == pytest.approx((0.8 * 0.4, 0, 0))
    assert found.largest_region_mm == pytest.approx(math.hypot(0.8, 0.4))


def test_a_patients_areas_add_up_and_their_length_is_the_longest():
    slides = [Measurements.of_map(drawn(from_point(1500, 1500) < r), CELL_UM) for r in (300, 900)]
    total = Measurements.total(slides)
    assert total.amounts[0] == pytest.approx(math.pi * (0.3**2 + 0.9**2), rel=0.01)
    assert (total.regions, total.largest_region_mm) == (2, pytest.approx(1.8, abs=0.012))
    assert not Measurements.total([*slides, Measurements((1, 2, 3), False)]).is_scaled
