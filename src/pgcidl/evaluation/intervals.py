"""95% intervals by a percentile bootstrap over patients."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from pgcidl.evaluation.metrics import Indices, Metric, Values

RESAMPLES = 2000
_AT_ONCE = 100


class Estimate(TypedDict):
    value: float | None
    ci: list[float] | None


def estimate(
    metrics: Mapping[str, Metric], truth: Indices, probabilities: Values, patients: Indices
) -> dict[str, Estimate]:
    """`patients` numbers each slide's patient from 0. Resamples with no value are left out."""
    if not len(truth):
        return {name: Estimate(value=None, ci=None) for name in metrics}
    total = int(patients.max()) + 1
    # A fixed seed, so that scoring the same predictions again gives the same intervals.
    rng = np.random.default_rng(0)
    resampled: dict[str, list[Values]] = {name: [] for name in metrics}
    for _ in range(RESAMPLES // _AT_ONCE):
        drawn = rng.multinomial(total, np.full(total, 1 / total), size=_AT_ONCE)
        counts = drawn[:, patients].astype(np.float64)
        for name, metric in metrics.items():
            resampled[name].append(metric(counts, truth, probabilities))

    estimates = {}
    for name, metric in metrics.items():
        value = float(metric(np.ones((1, len(truth))), truth, probabilities)[0])
        if np.isnan(value):
            estimates[name] = Estimate(value=None, ci=None)
        else:
            ci = np.nanpercentile(np.concatenate(resampled[name]), [2.5, 97.5]).tolist()
            estimates[name] = Estimate(value=value, ci=ci if total > 1 else None)
    return estimates


def estimate_ratio(rows: Sequence[tuple[str, float, float]]) -> Estimate:
    """Σ numerators / Σ denominators, over rows of a patient, a numerator and a denominator."""
    patients = np.unique([row[0] for row in rows], return_inverse=True)[1].astype(np.int64)
    terms = np.array([row[1:] for row in rows], np.float64)

    def ratio(counts: Values, _: Indices, terms: Values) -> Values:
        return counts @ terms[:, 0] / (counts @ terms[:, 1])

    return estimate({"ratio": ratio}, patients, terms, patients)["ratio"]
