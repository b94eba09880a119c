"""Metrics of a predicted number or risk, for many resamples at once, as in `metrics.py`.

`values` is (N, 1). For a number, `truth` is (N,). For survival it is (N, 2): the time, and 1 for an
event or 0 for censoring.
"""

import numpy as np
from numpy.typing import NDArray

from pgcidl.evaluation.metrics import Indices, Metric, Values, ratio

_COMPARED_AT_ONCE = 256


def pearson_r(counts: Values, truth: Values, values: Values) -> Values:
    return correlation(sums_of_products(counts, truth, values))


def sums_of_products(counts: Values, truth: Values, values: Values) -> Values:
    """The centred sums of truth × value, truth² and value²: (3, R)."""
    predicted = values[:, 0]
    factors = (truth, predicted), (truth, truth), (predicted, predicted)
    return np.array([_centred_sum(counts, first, second) for first, second in factors])


def correlation(sums: Values) -> Values:
    """Pearson's r from `sums_of_products`."""
    return ratio(sums[0], np.sqrt((sums[1] * sums[2]).clip(0))).clip(-1, 1)


def r2(counts: Values, truth: Values, values: Values) -> Values:
    """The share of the labels' variance that is explained. It is negative if the mean is better."""
    errors = counts @ np.square(values[:, 0] - truth)
    return 1 - ratio(errors, _centred_sum(counts, truth, truth))


def mean_absolute_error(counts: Values, truth: Values, values: Values) -> Values:
    return counts @ np.abs(values[:, 0] - truth) / counts.sum(1)


def _centred_sum(counts: Values, first: Values, second: Values) -> Values:
    """The sum of products about the means. It is exactly 0 where either side is constant."""
    first = first - first[0]
    second = second - second[0]
    products = counts @ (first * second)
    centred = products - (counts @ first) * (counts @ second) / counts.sum(1).clip(1)
    return np.where(np.abs(centred) > 1e-12 * np.abs(products), centred, 0)


def c_index(counts: Values, truth: Values, values: Values) -> Values:
    """Harrell's C: of the pairs in which one had the event first, the share that ranks it higher.

    An event comes before a censoring at the same time, and two events at one time are no pair.
    Equal risks count half.
    """
    return ratio(*c_index_pairs(counts, truth, values))


def c_index_pairs(counts: Values, truth: Values, values: Values) -> Values:
    """The concordant and all pairs of `c_index`: (2, R)."""
    order = np.lexsort((-truth[:, 1], truth[:, 0]))
    steps = np.r_[0, np.diff(truth[order], axis=0).any(1).cumsum()]
    return _pairs(counts[:, order], steps, truth[order, 1] > 0, values[order, 0])


def _pairs(counts: Values, steps: Indices, events: NDArray[np.bool_], risks: Values) -> Values:
    """The concordant and all pairs (2, R) among rows in order of time. Tied rows share a step.

    Halving keeps the work at N log N.
    """
    if steps[0] == steps[-1]:
        return np.zeros((2, len(counts)))
    if len(steps) <= _COMPARED_AT_ONCE:
        is_pair = steps[events, None] < steps
        credit = (1 + np.sign(risks[events, None] - risks)) / 2
        tables = is_pair * credit, is_pair.astype(np.float64)
        return np.array([(counts @ table.T * counts[:, events]).sum(1) for table in tables])
    cut = int(np.searchsorted(steps, (steps[0] + steps[-1]) // 2, "right"))
    first = np.flatnonzero(events[:cut])
    later = cut + np.argsort(risks[cut:])
    below = np.pad(counts[:, later].cumsum(1), ((0, 0), (1, 0)))
    lower = np.searchsorted(risks[later], risks[first], "left")
    equal_too = np.searchsorted(risks[later], risks[first], "right")
    concordant = (counts[:, first] * (below[:, lower] + below[:, equal_too])).sum(1) / 2
    halves = (
        _pairs(counts[:, half], steps[half], events[half], risks[half])
        for half in (slice(cut), slice(cut, None))
    )
    return sum(halves, np.array([concordant, counts[:, first].sum(1) * below[:, -1]]))


NUMBER_METRICS: dict[str, Metric] = {
    "pearson_r": pearson_r,
    "r2": r2,
    "mean_absolute_error": mean_absolute_error,
}
