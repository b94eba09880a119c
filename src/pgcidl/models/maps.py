"""What a model's map shows, and how faithful it is. `evaluate` uses this, so it has no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Masks = NDArray[np.bool_]
# Only evidence argues for a class. Attention sums to 1 over a bag, and suspicion is a probability.
ScoreKind = Literal["evidence", "attention", "attention logit", "suspicion"]
FACTORS = ("tumour", "microenvironment", "background")  # the three groups of tiles
REMOVED = np.linspace(0, 0.9, 10)


@dataclass(frozen=True)
class RemovalCurves:
    """The probability of the heatmap's class, with each share in `REMOVED` of the tiles gone."""

    most_first: list[float]
    least_first: list[float]
    random: list[float]

    @property
    def area(self) -> float:
        """The mean gap between the two orders, from −1 to 1. A meaningless heatmap has 0."""
        return float(np.mean(np.subtract(self.least_first, self.most_first)))


def removal_curves(scores: Values, probabilities_of: Callable[[Masks], Values]) -> RemovalCurves:
    """Remove tiles by their `scores` (N,). `probabilities_of` answers for each mask (M, N)."""
    tiles = len(scores)
    shuffled = np.random.default_rng(0).permutation(tiles)
    # Ties fall at random, so that a flat heatmap gains nothing from the order of the tiles.
    rising = shuffled[np.argsort(scores[shuffled], kind="stable")]
    rank = np.argsort(rising)
    turns = np.stack([tiles - 1 - rank, rank, np.argsort(shuffled)])  # when each tile is removed
    # In a small bag, several shares are the same count. The first count is 0.
    counts, by_share = np.unique((REMOVED * tiles + 1e-9).astype(int), return_inverse=True)
    parts = (turns[:, None] >= counts[1:, None]).reshape(-1, tiles)
    whole, *found = probabilities_of(np.vstack([np.ones(tiles, bool), parts]))
    curves = np.hstack([np.full((3, 1), whole), np.reshape(found, (3, -1))])
    return RemovalCurves(*curves[:, by_share].tolist())
