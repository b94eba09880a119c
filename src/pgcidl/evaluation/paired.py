"""The difference between two models on the same slides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pgcidl.evaluation.chance import error_inflation
from pgcidl.evaluation.intervals import estimate_gap
from pgcidl.evaluation.metrics import Indices, Metric, Values, macro_auc

PERMUTATIONS = 20_000
_AT_ONCE = 200
_TIE = 1e-12


@dataclass(frozen=True)
class Difference:
    """The second model's score less the first's, its 95% interval, and a two-sided p-value."""

    value: float
    ci: list[float] | None
    p: float


def paired_difference(
    metric: Metric,
    truth: Indices,
    first: Values,
    second: Values,
    patients: Indices,
    cross_validated: bool,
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
    return Difference(
        value, ci, _p_value(metric, truth, first, second, patients, value / inflation)
    )


def _p_value(
    metric: Metric, truth: Indices, first: Values, second: Values, patients: Indices, seen: float
) -> float:
    """A paired permutation test, which swaps each patient's two answers at random.

    Unlike the bootstrap, this stays honest with very few patients.
    """
    both = np.concatenate([first, second])
    twice = np.concatenate([truth, truth])
    rng = np.random.default_rng(0)
    as_large = 0
    for _ in range(PERMUTATIONS // _AT_ONCE):
        swapped = rng.integers(2, size=(_AT_ONCE, patients.max() + 1)).T[patients]
        taken = np.vstack([swapped, 1 - swapped], dtype=np.float64).T
        gaps = metric(taken, twice, both) - metric(1 - taken, twice, both)
        as_large += int((np.abs(gaps) >= abs(seen) - _TIE).sum())
    return (as_large + 1) / (PERMUTATIONS + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for multiple comparisons, whatever their dependence (Holm 1979)."""
    from statsmodels.stats.multitest import multipletests  # slow to import

    return multipletests(p_values, method="holm")[1].tolist()
