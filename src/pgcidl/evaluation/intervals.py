"""95% intervals by a bootstrap over patients."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri, stdtrit

Values = NDArray[np.float64]
Indices = NDArray[np.int64]
# From `counts` (R, N), how often each of N rows occurs in each of R resamples, and the rows' truths
# and values (N, outputs). It returns (R,), with NaN where it is undefined.
Statistic = Callable[[Values, NDArray[Any], Values], Values]

RESAMPLES = 2000
_COUNTS_AT_ONCE = 100_000  # so that a batch of resamples stays in the CPU's cache
_FEWEST_AT_ONCE = 50
_JACKKNIFE_PARTS = 250


class Estimate(TypedDict):
    value: float | None
    ci: list[float] | None


def estimate(
    metrics: Mapping[str, Statistic], truth: Indices, probabilities: Values, patients: Indices
) -> dict[str, Estimate]:
    """Each metric's value and 95% interval. `patients` numbers each slide's patient from 0."""
    if not len(truth):
        return {name: Estimate(value=None, ci=None) for name in metrics}
    total = int(patients.max()) + 1
    resampled: dict[str, list[Values]] = {name: [] for name in metrics}
    batches = math.ceil(RESAMPLES / max(_FEWEST_AT_ONCE, _COUNTS_AT_ONCE // len(truth)))
    for drawn in np.array_split(_resamples(total), batches, axis=1):
        counts = drawn[patients].astype(np.float64).T
        for name, metric in metrics.items():
            resampled[name].append(metric(counts, truth, probabilities))

    parts = min(total, _JACKKNIFE_PARTS)
    without_one = (patients[:, None] % parts != np.arange(parts)).astype(np.float64).T
    estimates = {}
    for name, metric in metrics.items():
        value = float(metric(np.ones((1, len(truth))), truth, probabilities)[0])
        if np.isnan(value) or total == 1:
            estimates[name] = Estimate(value=None if np.isnan(value) else value, ci=None)
        else:
            draws = np.concatenate(resampled[name])
            left_out = metric(without_one, truth, probabilities)
            estimates[name] = Estimate(value=value, ci=_interval(value, draws, left_out, total))
    return estimates


@functools.lru_cache(maxsize=64)
def _resamples(patients: int) -> NDArray[np.uint8]:
    """How often each patient is drawn in each resample: (patients, RESAMPLES).

    The seed is fixed, so that scoring the same predictions again gives the same intervals.
    Drawing takes longer than most metrics, so all that count as many patients share the draws.
    """
    rng = np.random.default_rng(0)
    chances = np.full(patients, 1 / patients)
    drawn = np.empty((patients, RESAMPLES), np.uint8)
    for batch in np.array_split(drawn, RESAMPLES // _FEWEST_AT_ONCE, axis=1):
        batch[:] = rng.multinomial(patients, chances, size=batch.shape[1]).T
    drawn.flags.writeable = False
    return drawn


def estimate_gap(
    metric: Statistic, truth: Indices, first: Values, second: Values, patients: Indices
) -> Estimate:
    """How much higher the `second` values score than the `first`, with a paired interval."""

    def gap(counts: Values, truth: Indices, _: Values) -> Values:
        return metric(counts, truth, second) - metric(counts, truth, first)

    return estimate({"gap": gap}, truth, first, patients)["gap"]


def _interval(value: float, draws: Values, left_out: Values, patients: int) -> list[float] | None:
    """The BCa bootstrap interval (Efron 1987), widened like a t interval (Hesterberg 2015).

    Resamples in which the metric is undefined are left out.
    Plain percentiles cover an AUC of 0.9 in only 90% of studies of 40 patients.
    """
    draws = draws[~np.isnan(draws)]
    left_out = left_out[~np.isnan(left_out)]
    if not len(draws):
        return None
    below = (1 - np.sign((draws - value).round(12)).mean()) / 2
    bias = ndtri(np.clip(below, 1 / RESAMPLES, 1 - 1 / RESAMPLES))
    influence = (left_out.mean() - left_out).round(12) if len(left_out) else left_out
    skew = (influence**3).sum() / (6 * (influence @ influence) ** 1.5) if influence.any() else 0
    ends = bias + stdtrit(patients - 1, [0.025, 0.975]) * np.sqrt(patients / (patients - 1))
    low, high = np.quantile(draws, ndtr(bias + ends / np.maximum(1 - skew * ends, 1e-3)))
    return [min(float(low), value), max(float(high), value)]


def exact_if_perfect(found: Estimate, patients: int) -> Estimate:
    """Give a share of 0 or 1, which no resample changes, Clopper and Pearson's interval."""
    value = found["value"]
    if not patients or value not in (0, 1) or found["ci"] != [value, value]:
        return found
    return Estimate(value=value, ci=exact_interval(value == 1, patients))


def widen_near_perfect(found: Estimate, patients: int) -> Estimate:
    """Let the interval of a share, AUC or C-index allow for kinds of patient that were not met.

    No resample holds them, so a score of 0.999 would otherwise look surer than a perfect one.
    """
    if found["ci"] is None:
        return found
    low, high = found["ci"]
    bound = exact_interval(True, patients)[0]
    return Estimate(value=found["value"], ci=[min(low, bound), max(high, 1 - bound)])


def exact_interval(are_all: bool, count: float) -> list[float]:
    """Clopper and Pearson's interval for a share of all, or else none, of `count` trials."""
    bound = 0.025 ** (1 / count)
    return [bound, 1.0] if are_all else [0.0, 1 - bound]


def estimate_ratio(rows: Sequence[tuple[str, float, float]]) -> Estimate:
    """Σ numerators / Σ denominators, over rows of a patient, a numerator and a denominator."""
    patients = np.unique([row[0] for row in rows], return_inverse=True)[1].astype(np.int64)
    terms = np.array([row[1:] for row in rows], np.float64)

    def ratio(counts: Values, _: Indices, terms: Values) -> Values:
        return counts @ terms[:, 0] / (counts @ terms[:, 1])

    return estimate({"ratio": ratio}, patients, terms, patients)["ratio"]


def ratio(numerator: Values, denominator: Values) -> Values:
    undefined = np.full_like(numerator, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=denominator > 0)


def mean_of_defined(scores: ArrayLike) -> Values:
    """The mean over the first axis, of what is not NaN."""
    return ratio(np.nansum(np.asarray(scores), axis=0), (~np.isnan(scores)).sum(0))


def sums_by(groups: Indices, values: NDArray[Any]) -> Values:
    """Add up the rows (N, C) of each group, where groups are numbered from 0: (G, C)."""
    return np.column_stack([np.bincount(groups, column) for column in values.T])
