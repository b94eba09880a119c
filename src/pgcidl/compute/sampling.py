"""Which tiles a second pass takes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_MIN_DRAWS, _TILES_A_DRAW = 32, 100


def draws_for(tiles: int) -> int:
    """Beside the first pass over a large slide, more draws cost little."""
    return min(tiles, max(_MIN_DRAWS, tiles // _TILES_A_DRAW))


def sample_rows(
    gradients: Tensor, draws: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Tensor]:
    """At most `draws` rows of ∂L/∂z (N, D), each divided by its chance, so the sum is unbiased.

    Evenly spaced points on the running total of the chances take no tile twice, and spread the
    draws over the slide. With as many draws as tiles this is exact.
    """
    chances = _chances(gradients.norm(dim=1).cpu().double().numpy(), draws)
    points_passed = np.floor(np.cumsum(chances) + rng.random())
    rows = np.flatnonzero(np.diff(points_passed, prepend=0))
    return rows, gradients[rows] / gradients.new_tensor(chances[rows, None])


def _chances(sizes: NDArray[np.float64], draws: int) -> NDArray[np.float64]:
    """In proportion to `sizes` but never above 1, with a sum of `draws`."""
    if np.count_nonzero(sizes) <= draws:
        return (sizes > 0).astype(np.float64)
    falling = np.sort(sizes)[::-1]
    # Entry k is the factor that is left for the others if the k largest are taken for certain.
    factors = (draws - np.arange(draws)) / np.cumsum(falling[::-1])[::-1][:draws]
    return np.minimum(1, sizes * factors.max())
