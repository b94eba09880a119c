"""A bag's origin and statistics. Checking a cohort uses them, so they need no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_SAMPLED_TILES = 256
_VALUES_AT_ONCE = 2**16  # in float64, they stay in the processor's cache


@dataclass(frozen=True)
class Origin:
    """A training bag's patient, and its hospital or "" if that is unknown."""

    patient: str
    site: str = ""


@dataclass(frozen=True)
class BagSummary:
    """A bag's count of tiles, each feature's sum and sum of squares (2, D), and its mean norm."""

    tiles: int
    sums: NDArray[np.float64]
    norm: float

    @classmethod
    def of(cls, features: NDArray[Any]) -> Self:
        tiles, width = features.shape
        sums = np.zeros((2, width))
        norms = 0.0
        step = 1 + _VALUES_AT_ONCE // width
        for start in range(0, tiles, step):
            part = features[start : start + step].astype(np.float64)
            sums[0] += part.sum(0)
            sums[1] += np.square(part, out=part).sum(0)
            norms += float(np.sqrt(part.sum(1)).sum())
        return cls(tiles, sums, norms / tiles)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        tiles = sum(part.tiles for part in parts)
        norm = sum(part.norm * part.tiles for part in parts) / tiles
        return cls(tiles, sum((part.sums for part in parts[1:]), parts[0].sums), norm)


def sampled_rows(tiles: int) -> NDArray[np.int64]:
    return np.linspace(0, tiles - 1, min(tiles, _SAMPLED_TILES)).astype(np.int64)


def moments(sample: NDArray[np.float32 | np.float16]) -> NDArray[np.float64]:
    """The mean and the mean square of each feature: (n, D) -> (2, D)."""
    values = sample.astype(np.float64)
    return np.stack([values.mean(0), np.square(values).mean(0)])


def sampled_moments(features: NDArray[np.float32 | np.float16]) -> NDArray[np.float64]:
    """The `moments` of a whole bag's `sampled_rows`."""
    return moments(features[sampled_rows(len(features))])
