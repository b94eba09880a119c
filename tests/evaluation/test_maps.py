import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from pgcidl._units import Geometry
from pgcidl.evaluation.maps import measure_overlap, summarise_maps

GEOMETRY = Geometry(80, 80, 10.0, 10)
COORDS = np.argwhere(np.ones((8, 6)))[:, ::-1] * 10  # the two right-hand columns are glass


@given(seed=st.integers(0, 10**6))
def test_scores_equal_those_from_counting_pixels(seed):
    rng = np.random.default_rng(seed)
    drawn, boxes = np.zeros((80, 80), bool), []
    for x, y, width, height in [(0, 0, 10, 10), *rng.integers(1, 40, (3, 4))]:
        drawn[y : y + height, x : x + width] = True
        boxes.append(shapely.box(x, y, x + width, y + height))
    red, scores = rng.random(48) < 0.4, rng.random(48)
    overlap = measure_overlap("p", GEOMETRY, COORDS, red, scores, shapely.union_all(boxes))
    summary = summarise_maps([overlap])

    def dice(tiles):
        painted = np.pad(tiles.reshape(8, 6).repeat(10, 0).repeat(10, 1), ((0, 0), (0, 20)))
        return 2 * (painted & drawn).sum() / (painted.sum() + drawn.sum())

    inside = drawn[:, :60].reshape(8, 10, 6, 10).mean((1, 3)).ravel() >= 0.5
    assert summary["dice"]["value"] == pytest.approx(dice(red))
    assert summary["dice_all_tissue"]["value"] == pytest.approx(dice(np.ones(48, bool)))
    assert summary["tile_auc"]["value"] == pytest.approx(roc_auc_score(inside, scores))


def test_lesions_by_size_and_normal_slides():
    red = np.arange(48) < 12
    small, missed, large = (
        shapely.box(0, 0, 5, 5),
        shapely.box(0, 70, 5, 75),
        shapely.box(20, 0, 60, 40),
    )
    outlines = shapely.union_all([small, missed, large]), shapely.Polygon()
    summary = summarise_maps(
        [measure_overlap("p", GEOMETRY, COORDS, red, red * 1.0, o) for o in outlines]
    )
    found = [(size["n"], size["value"]) for size in summary["lesions_found"].values()]
    assert found == [(2, 0.5), (1, 1), (0, None)]
    assert summary["tumour_on_normal"]["value"] == 0.25


def test_a_baseline_has_a_tile_auc_and_no_dice():
    scores = -np.arange(48.0)
    overlap = measure_overlap("p", GEOMETRY, COORDS, None, scores, shapely.box(0, 0, 60, 20))
    summary = summarise_maps([overlap])
    assert (summary["tile_auc"]["value"], summary["dice"]["value"]) == (1, None)
