import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgcidl.compute.sampling import sample_rows


@given(st.lists(st.sampled_from([0, 1e-12, 0.01, 1, 3, 1e6]), min_size=1), st.integers(1, 12))
def test_a_sample_has_the_wanted_size_and_never_a_tile_without_gradient(sizes, draws):
    gradients = torch.tensor(sizes, dtype=torch.float64)[:, None]
    rows, weighted = sample_rows(gradients, draws, np.random.default_rng(0))
    assert len(rows) == len(set(rows)) == min(draws, np.count_nonzero(sizes))
    assert (gradients[rows] > 0).all()
    # In one dimension and of one sign, a sample in proportion to size has no error at all.
    assert float(weighted.sum()) == pytest.approx(sum(sizes))


def test_chances_follow_the_gradients_size_and_a_dominant_tile_is_always_taken():
    gradients, rng = torch.tensor([[100.0], [-1], [2], [3], [-4]]), np.random.default_rng(0)
    taken = np.concatenate([sample_rows(gradients, 2, rng)[0] for _ in range(4000)])
    assert np.bincount(taken) / 4000 == pytest.approx([1, 0.1, 0.2, 0.3, 0.4], abs=0.025)
