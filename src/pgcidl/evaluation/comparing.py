"""Comparing models on the same slides: their scores' differences, and how far classes part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from pgcidl.evaluation.chance import error_inflation
from pgcidl.evaluation.classification import macro_auc
from pgcidl.evaluation.intervals import Indices, Statistic, Values, estimate_gap

PERMUTATIONS = 20_000
_AT_ONCE = 200
_TIE = 1e-12
MIN_SLIDES = 6


@dataclass(frozen=True)
class Difference:
    """The second model's score less the first's, its 95% interval, and a two-sided p-value."""

    value: float
    ci: list[float] | None
    p: float


def paired_difference(
    metric: Statistic,
    truth: Indices,
    first: Values,
    second: Values,
    patients: Indices,
    cross_validated: bool,
    permutations: int = PERMUTATIONS,
) -> Difference | None:
    """Compare two models by one metric, or return None where it is undefined."""
    gap = estimate_gap(metric, truth, first, second, patients)
    value = gap["value"]
    if value is None:
        return None
    inflation = error_inflation(cross_validated)
    ci = gap["ci"] and [value + (end - value) * inflation for end in gap["ci"]]
    if metric is macro_auc:  # swapped scores must share a scale, and ranks keep each one's AUC
        first = pd.DataFrame(first).rank().to_numpy()
        second = pd.DataFrame(second).rank().to_numpy()
    p = _p_value(metric, truth, first, second, patients, value / inflation, permutations)
    return Difference(value, ci, p)


def _p_value(
    metric: Statistic,
    truth: Indices,
    first: Values,
    second: Values,
    patients: Indices,
    seen: float,
    permutations: int,
) -> float:
    """A paired permutation test, which swaps each patient's two answers at random.

    Unlike the bootstrap, this stays honest with very few patients.
    """
    both = np.concatenate([first, second])
    twice = np.concatenate([truth, truth])
    rng = np.random.default_rng(0)
    as_large = 0
    for _ in range(permutations // _AT_ONCE):
        swapped = rng.integers(2, size=(_AT_ONCE, patients.max() + 1)).T[patients]
        taken = np.vstack([swapped, 1 - swapped], dtype=np.float64).T
        gaps = metric(taken, twice, both) - metric(1 - taken, twice, both)
        as_large += int((np.abs(gaps) >= abs(seen) - _TIE).sum())
    return (as_large + 1) / (permutations + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for multiple comparisons, whatever their dependence (Holm 1979)."""
    from statsmodels.stats.multitest import multipletests  # slow to import

    return multipletests(p_values, method="holm")[1].tolist()


@dataclass(frozen=True)
class Anova:
    f: float
    p: float
    eta_squared: float


def principal_plane(vectors: Values) -> Values:
    """Reduce (N, D) to the first two principal components (N, 2), without any label.

    Libraries differ in the sign of an axis, so each is turned to have its farthest slide positive.
    """
    if not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), 2))
    vectors = np.pad(vectors, [(0, 0), (0, 1)])  # so that vectors of one value fill a plane
    scores, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    plane = scores[:, :2] * sizes[:2]
    return plane * np.sign(plane[np.abs(plane).argmax(0), [0, 1]])


def one_way_anova(values: Values, truth: Indices, patients: Indices) -> Anova | None:
    """One-way ANOVA, or None if undefined. η² is the share of variance between the classes.

    A patient's slides of one class are not independent, so F and p count only their mean.
    """
    units, unit_of = np.unique(patients * (truth.max() + 1) + truth, return_inverse=True)
    means = np.bincount(unit_of, values) / np.bincount(unit_of)
    classes = len(np.unique(truth))
    between, within = _sums_of_squares(means, units % (truth.max() + 1))
    if classes < 2 or not within:
        return None
    freedom = classes - 1, len(units) - classes
    f = (between / freedom[0]) / (within / freedom[1])
    between, within = _sums_of_squares(values, truth)
    return Anova(f, float(fdtrc(*freedom, f)), between / (between + within))


def _sums_of_squares(values: Values, truth: Indices) -> tuple[float, float]:
    """The sums of squares between and within the classes."""
    groups = [values[truth == label] for label in np.unique(truth)]
    between = sum(len(group) * (group.mean() - values.mean()) ** 2 for group in groups)
    within = sum(len(group) * group.var() for group in groups if np.ptp(group))
    return float(between), float(within)
