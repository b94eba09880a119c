"""A heatmap's faithfulness: how the prediction changes as tiles are removed in its order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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


def removal_curves(
    scores: NDArray[np.float64], probability_of: Callable[[NDArray[np.bool_]], float]
) -> RemovalCurves:
    """Remove tiles by their `scores` (N,). `probability_of` runs the model on a mask's tiles."""
    tiles = len(scores)
    shuffled = np.random.default_rng(0).permutation(tiles)
    # Ties fall at random, so that a flat heatmap gains nothing from the order of the tiles.
    rising = shuffled[np.argsort(scores[shuffled], kind="stable")]
    whole = probability_of(np.ones(tiles, bool))

    def curve(order: NDArray[np.int64]) -> list[float]:
        place = np.argsort(order)
        counts = (int(share * tiles + 1e-9) for share in REMOVED)
        return [probability_of(place >= count) if count else whole for count in counts]

    return RemovalCurves(curve(rising[::-1]), curve(rising), curve(shuffled))
