"""Whether held-out predictions are better than chance."""

import math

import numpy as np
from scipy.special import gammaln, ndtr, ndtri, stdtr

from pgcidl.evaluation.intervals import Estimate, Indices, Values, sums_by

LEVEL = 0.05
Z = float(ndtri(1 - LEVEL / 2))


def error_inflation(cross_validated: bool) -> float:
    """The factor on the standard error of a statistic under chance.

    Cross-validation uses each pair of patients twice: each trains the model that tests the other.
    For a model that is linear in the labels, that doubles the variance.
    """
    return math.sqrt(2) if cross_validated else 1.0


def p_against_chance(
    residuals: Values, values: Values, patients: Indices, cross_validated: bool
) -> float | None:
    """Test whether the ranks of `values` (N, C) rise with the labels' `residuals` (N, C).

    It is a t test of their slope, in which every patient has the same weight. The p is two-sided,
    and 1 for a result that is no better than chance. It is None if all labels are the same.
    """
    if not np.ptp(residuals, axis=0).any():
        return None
    slides = np.bincount(patients)
    weights = 1 / slides[patients]
    labels = residuals - np.average(residuals, axis=0, weights=weights)
    ranks = np.column_stack([_centred_ranks(column, weights) for column in values.T])
    weighted = weights[:, None] * labels
    covariance = float((weighted * ranks).sum())
    freedom = len(slides) - 2
    if covariance <= 0 or freedom < 1:
        return 1.0

    # The variance is that of what the slope leaves over. The ranks' own would put a ceiling on t.
    errors = ranks - labels * covariance / (weighted * labels).sum()
    mean_labels = sums_by(patients, weighted)
    mean_errors = sums_by(patients, weights[:, None] * errors)
    # The pooled variance holds for a rare class. The sandwich also covers labels that vary within
    # a patient, and patients whose few slides make them noisier than the others.
    pooled = ((mean_labels.T @ mean_labels) * (mean_errors.T @ mean_errors)).sum()
    sandwich = len(slides) * np.square(sums_by(patients, weighted * errors).sum(1)).sum()
    error = math.sqrt(max(pooled, sandwich) / freedom) * error_inflation(cross_validated)
    tail = float(stdtr(freedom, -covariance / error)) if error else 0.0
    return min(1.0, 2 * max(tail, _chance_of_one_arrangement(residuals, patients)))


def _centred_ranks(values: Values, weights: Values) -> Values:
    """The weight of the lower values, less that of the higher ones."""
    step_of = np.unique(values, return_inverse=True)[1]
    steps = np.bincount(step_of, weights)
    rising = steps.cumsum()
    return (2 * rising - steps - rising[-1])[step_of]


def _chance_of_one_arrangement(residuals: Values, patients: Indices) -> float:
    """The chance of guessing every patient's label, which no result of a tiny cohort can beat.

    A patient whose labels vary counts as one more guess between two.
    """
    means = sums_by(patients, residuals) / np.bincount(patients)[:, None]
    alike = np.unique(means.round(9), axis=0, return_counts=True)[1]
    varying = np.unique(patients[~np.isclose(residuals, means[patients]).all(1)])
    return math.exp(gammaln(alike + 1).sum() - gammaln(len(means) + 1)) * 0.5 ** len(varying)


def reconcile(score: Estimate, p: float | None, chance: float) -> tuple[Estimate, float | None]:
    """Make a score's interval exclude `chance` exactly when p is under `LEVEL`.

    Where the two disagree, the more cautious one moves the other. The exception is a perfect score
    of 1: no resample moves it, so only the test can say how far above chance it lies.
    """
    value = score["value"]
    if p is None or value is None or score["ci"] is None:
        return score, p
    low, high = score["ci"]
    if value <= chance:
        return Estimate(value=value, ci=[low, max(high, chance)]), 1.0
    if (p < LEVEL) == (low > chance) and low < 1:
        return score, p
    if p < LEVEL and value < 1:
        return score, max(LEVEL, float(2 * ndtr(-Z * (value - chance) / (value - low))))
    worst = 2 * chance - 1
    low = max(worst, value - reach_from_p(value - chance, p))
    return Estimate(value=value, ci=[low if p < LEVEL else min(low, chance), high]), p


def reach_from_p(effect: float, p: float) -> float:
    """Half the width of the 95% interval of a normally distributed effect with this two-sided p."""
    return Z * abs(effect) / -float(ndtri(p / 2)) if p < 1 else math.inf
