import numpy as np
import pytest

from pgcidl.models.maps import removal_curves

LESION = np.arange(1000) < 200


def share_of_lesion_left(kept):
    return (kept & LESION).sum(1) / LESION.sum()


def test_a_true_heatmap_worked_by_hand():
    curves = removal_curves(LESION * 1.0, share_of_lesion_left)
    assert curves.most_first == [1, 0.5] + [0] * 8
    assert curves.least_first == [1] * 9 + [0.5]
    assert curves.random == pytest.approx(np.linspace(1, 0.1, 10), abs=0.1)
    assert curves.area == pytest.approx(0.8)


def test_a_reversed_heatmap_scores_below_zero_and_a_flat_one_about_zero():
    assert removal_curves(LESION * -1.0, share_of_lesion_left).area == pytest.approx(-0.8)
    assert removal_curves(np.zeros(1000), share_of_lesion_left).area == pytest.approx(0, abs=0.05)


def test_the_last_tile_is_never_removed():
    assert removal_curves(np.ones(1), lambda kept: kept.sum(1)).most_first == [1] * 10
