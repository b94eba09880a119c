import numpy as np
import pytest
import shapely

from pgcidl.outlines.shapes import traced


def test_a_rectangle_with_a_hole_keeps_only_its_cut_corners():
    cells = np.zeros((40, 60), bool)
    cells[5:35, 10:50] = True
    cells[15:25, 20:30] = False
    area = traced(cells, (0.3, 7.0))
    assert shapely.get_num_coordinates(area) == 2 * 9
    assert area.area == pytest.approx(cells.sum() * 0.3 * 7.0, rel=1e-3)


def test_the_outline_holds_the_centres_of_the_true_cells_and_no_others():
    cells = np.random.default_rng(0).random((30, 30)) < 0.6
    y, x = 8 * (np.indices(cells.shape) + 0.5)
    area = traced(cells, (8, 8))
    assert area.is_valid
    assert (shapely.contains_xy(area, x, y) == cells).all()
