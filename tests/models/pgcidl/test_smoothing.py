import numpy as np
import torch
from models.pgcidl.planted import GRID, SIDE, any_slide, dense_kernel, random_slide

from pgcidl.models.pgcidl.smoothing import (
    Smoother,
    gain_from_layout,
    lesions_lie_together,
    smoothed,
)


@any_slide
def test_smoothing_and_its_transpose_are_those_of_a_dense_gaussian_kernel(seed, tiles):
    values, cells = random_slide(seed, tiles)
    smoother = Smoother(cells, torch.float32)
    kernel = dense_kernel(cells)
    np.testing.assert_allclose(smoother(values), kernel @ values.numpy(), atol=1e-4)
    weights = values[:, 0]
    np.testing.assert_allclose(smoother.transposed(weights), weights.numpy() @ kernel, atol=1e-4)


def test_a_wide_patch_keeps_its_value():
    image = smoothed(torch.full((len(GRID), 1), 3.0), Smoother(GRID, torch.float32))
    np.testing.assert_allclose(image.view(SIDE, SIDE)[2:-2, 2:-2], 3, rtol=1e-5)


def test_only_evidence_that_lies_together_gains_from_its_layout():
    patch = 3.0 * ((GRID - 9).abs().amax(1) <= 1)
    columns = torch.stack([patch, patch[torch.randperm(len(GRID))]], 1)
    together, scattered = gain_from_layout(columns + torch.randn(len(GRID), 1), GRID)
    assert together > 1 > abs(scattered)


def test_lesions_lie_together_only_if_their_slides_gain_clearly_more_than_the_others():
    def gains(lesion, other, count=20):
        return [
            (float(mean + torch.randn(())), has) for mean, has in [(lesion, 1), (other, 0)] * count
        ]

    assert lesions_lie_together(gains(3, 0))
    assert not lesions_lie_together(gains(3, 3))
    assert not lesions_lie_together(gains(30, 0, count=1))
