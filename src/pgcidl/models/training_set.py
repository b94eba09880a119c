"""What a model takes from its training bags: their statistics, inner folds and class shares.

Checking a cohort uses these too, so they need no PyTorch.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

INNER_FOLDS = 5
FEWEST_SITES = 3  # a model that learnt from one site says little about one that learnt from two
_MOST_OF_A_CLASS = 0.75  # in one fold, or the model without it has too little to learn from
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


def sampled_rows(count: int, most: int = _SAMPLED_TILES) -> NDArray[np.int64]:
    """At most so many of `count` rows, spread evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


def moments(sample: NDArray[np.float32 | np.float16]) -> NDArray[np.float64]:
    """The mean and the mean square of each feature: (n, D) -> (2, D)."""
    values = sample.astype(np.float64)
    return np.stack([values.mean(0), np.square(values).mean(0)])


def sampled_moments(features: NDArray[np.float32 | np.float16]) -> NDArray[np.float64]:
    """The `moments` of a whole bag's `sampled_rows`."""
    return moments(features[sampled_rows(len(features))])


def folds_by_patient(
    origins: Sequence[Origin], classes: Sequence[int], count: int = INNER_FOLDS
) -> list[int]:
    return _assigned([origin.patient for origin in origins], classes, count)


def folds_by_site(origins: Sequence[Origin], classes: Sequence[int]) -> list[int] | None:
    """Folds of whole sites, or None if the sites are too few or one fold has most of a class.

    No patient is divided, and one without a site is assigned alone.
    """
    if len({origin.site for origin in origins} - {""}) < FEWEST_SITES:
        return None
    group_of = {origin.patient: origin.site or origin.patient for origin in origins}
    folds = _assigned([group_of[origin.patient] for origin in origins], classes, INNER_FOLDS)
    totals = Counter(classes)
    counts = Counter(zip(classes, folds, strict=True))
    if any(count > _MOST_OF_A_CLASS * totals[label] for (label, _), count in counts.items()):
        return None
    return folds


def keeps_sites_whole(origins: Sequence[Origin], folds: Sequence[int]) -> bool:
    """Whether every bag's site is known, and no site is in two folds."""
    sites = [origin.site for origin in origins]
    return all(sites) and len(set(zip(sites, folds, strict=True))) == len(set(sites))


def _assigned(groups: Sequence[str], classes: Sequence[int], count: int) -> list[int]:
    """Assign the groups to the folds in turn, class by class and from the largest."""
    labels = defaultdict(list)
    for group, label in zip(groups, classes, strict=True):
        labels[group].append(label)
    order = sorted(labels, key=lambda group: (min(labels[group]), -len(labels[group]), group))
    fold_of = {group: place % count for place, group in enumerate(order)}
    return [fold_of[group] for group in groups]


def real_imbalance(counts: ArrayLike) -> float:
    """The share of the differences between the classes' `counts` that chance does not explain.

    It is James and Stein's factor, 1 − degrees of freedom / χ², or else 0.
    """
    present = np.extract(counts, counts)
    chi_squared = len(present) * present.var() / present.mean()
    return max(0.0, 1 - (len(present) - 1) / chi_squared) if chi_squared else 0.0


def shrunk_shares(counts: ArrayLike) -> NDArray[np.float64]:
    """Each class's share, made more equal as far as chance explains the `counts`.

    Holding a patient out makes their class rarer in training. With small classes, the plain shares
    would therefore count against the true class of every held-out patient.
    """
    shares = np.sign(counts) * np.power(counts, real_imbalance(counts), dtype=float)
    return shares / shares.sum()
