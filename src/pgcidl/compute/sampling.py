"""Importance sampling of the tiles that the second pass backpropagates through."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_MIN_DRAWS, _TILES_A_DRAW = 32, 100


def draws_for(tiles: int) -> int:
    """How many tiles to sample. A large slide gets more, as its first pass costs far more."""
    return min(tiles, max(_MIN_DRAWS, tiles // _TILES_A_DRAW))


def sample_rows(
    gradients: Tensor, draws: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Tensor]:
    """Sample at most `draws` rows of ∂L/∂z (N, D), and return their indices and scaled values.

    Each is divided by its probability, so the sum is unbiased. With as many draws as tiles this is
    exact.
    """
    rows, chances = draw_rows(gradients.norm(dim=1), draws, rng)
    return rows, gradients[rows] / chances[:, None]


def draw_rows(
    sizes: Tensor, draws: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Tensor]:
    """Draw at most `draws` rows in proportion to `sizes` (N,). Return them and their probabilities.

    Evenly spaced points on the running total of the probabilities take no tile twice, and spread
    the draws over the slide.
    """
    chances = _chances(sizes.cpu().double().numpy(), draws)
    points_passed = np.floor(np.cumsum(chances) + rng.random())
    rows = np.flatnonzero(np.diff(points_passed, prepend=0))
    return rows, sizes.new_tensor(chances[rows])


def _chances(sizes: NDArray[np.float64], draws: int) -> NDArray[np.float64]:
    """Each row's probability: in proportion to `sizes` but at most 1, with a sum of `draws`."""
    if np.count_nonzero(sizes) <= draws:
        return (sizes > 0).astype(np.float64)
    falling = np.sort(sizes)[::-1]
    # Entry k is the factor that is left for the others if the k largest are taken for certain.
    factors = (draws - np.arange(draws)) / np.cumsum(falling[::-1])[::-1][:draws]
    return np.minimum(1, sizes * factors.max())
