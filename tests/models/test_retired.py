"""The groups of stored `pgcidl-v1` models. The release archives test their predictions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgcidl.models.retired import anchored_factors, anchored_two_means


@given(seed=st.integers(0, 10**6))
def test_the_cut_is_that_of_an_exhaustive_two_means(seed):
    values = np.sort(np.random.default_rng(seed).exponential(size=30))[::-1].copy()
    best = min(range(1, 30), key=lambda n: values[:n].var() * n + values[n:].var() * (30 - n))
    wanted = (values[:best].mean() + values[best:].mean()) / 2
    assert anchored_two_means(values) == pytest.approx(wanted)


@pytest.mark.parametrize("smoothed", [False, True])
def test_normal_tissue_has_no_tumour_group_and_a_slide_of_tumour_is_all_tumour(smoothed):
    scores = torch.randn(100).clamp(max=2.5)
    assert (anchored_factors(scores, is_smoothed=smoothed) > 0).all()
    assert (anchored_factors(scores + 12, is_smoothed=smoothed) == 0).all()


def test_many_raised_tiles_are_tumour_though_none_is_extreme_unless_smoothed():
    scores = torch.tensor([2.5] * 20 + [0.0] * 80)
    assert anchored_factors(scores, is_smoothed=False).tolist() == [0] * 20 + [2] * 80
    assert anchored_factors(scores, is_smoothed=True).tolist() == [1] * 20 + [2] * 80
    assert anchored_factors(scores[18:], is_smoothed=False).tolist() == [1] * 2 + [2] * 80
