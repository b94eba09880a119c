"""Dropout from random bytes."""

import pytest
import torch
from scipy.stats import binomtest

from pgcidl.models.baselines.layers import ByteDropout


@pytest.mark.parametrize("rate", [0.25, 1 - 0.75**2])
def test_each_byte_of_a_draw_drops_at_the_rate_and_the_mean_is_kept(rate):
    torch.manual_seed(0)
    dropout, ones = ByteDropout(rate), torch.ones(20_001, 8)
    found = dropout(ones)
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert all(binomtest(int(n), len(ones), rate).pvalue > 1e-3 for n in (found == 0).sum(0))
    assert dropout(torch.ones(3, 3)).shape == (3, 3)
    assert torch.equal(dropout.eval()(ones), ones)
