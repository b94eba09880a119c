"""Classification metrics for many resamples at once.

`counts` is (R, N): how often each of N slides occurs in each of R resamples. `truth` is (N,) class
indices and `probabilities` is (N, C). Each metric returns (R,), with NaN where it is undefined.
A mean over the classes leaves out any class that a resample has lost.
The ranking metrics are fastest if `counts.T` is contiguous, as they gather whole slides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]
Indices = NDArray[np.int64]
Metric = Callable[[Values, NDArray[Any], Values], Values]

BINS = 10


def binary_auc(counts: Values, positive: NDArray[np.bool_], scores: Values) -> Values:
    """The AUC: the chance that a positive outranks a negative, with a tie counting half."""
    return ratio(*auc_pairs(counts, positive, scores))


def auc_pairs(counts: Values, positive: NDArray[np.bool_], scores: Values) -> Values:
    """The concordant and all pairs of a positive and a negative: (2, R)."""
    positives = _rising(scores, positive)
    negatives = _rising(scores, ~positive)
    first = _running_totals(counts, negatives)
    below = first[np.searchsorted(scores[negatives], scores[positives], "left")]
    below += first[np.searchsorted(scores[negatives], scores[positives], "right")]
    weights = counts.T[positives]
    return np.array([np.einsum("nr,nr->r", weights, below) / 2, weights.sum(0) * first[-1]])


def roc_curve(positive: NDArray[np.bool_], scores: Values) -> list[Values]:
    """The false and the true positive rate at each threshold, from (0, 0) to (1, 1)."""
    thresholds, step_of = np.unique(-scores, return_inverse=True)
    steps = (np.bincount(step_of, side, len(thresholds)) for side in (~positive, positive))
    return [np.r_[0, side.cumsum() / side.sum()] for side in steps]


def _rising(scores: Values, among: NDArray[np.bool_]) -> Indices:
    """The indices of some slides, from the lowest score."""
    indices = np.flatnonzero(among)
    return indices[np.argsort(scores[indices])]


def _running_totals(counts: Values, slides: Indices) -> Values:
    """Row k has the count of the first k of these n slides in each resample: (n + 1, R)."""
    totals = np.zeros((len(slides) + 1, len(counts)))
    np.cumsum(counts.T[slides], axis=0, out=totals[1:])
    return totals


def class_auc(index: int) -> Metric:
    """The AUC of one class against the rest."""
    return lambda counts, truth, scores: binary_auc(counts, truth == index, scores[:, index])


def macro_auc(counts: Values, truth: Indices, probabilities: Values) -> Values:
    return _macro(class_auc, counts, truth, probabilities)


def _macro(
    of_class: Callable[[int], Metric], counts: Values, truth: Indices, probabilities: Values
) -> Values:
    """The mean of a metric over the classes. It is undefined if `truth` lacks one of them."""
    classes = np.unique(truth)
    if len(classes) < probabilities.shape[1]:
        return np.full(len(counts), np.nan)
    return mean_of_defined([of_class(index)(counts, truth, probabilities) for index in classes])


def _unless_one_class(scores: Values, counts: Values, truth: Indices) -> Values:
    """The scores, with NaN for each resample whose slides are all of one class."""
    support = counts @ (truth[:, None] == np.unique(truth))
    return np.where((support > 0).sum(1) > 1, scores, np.nan)


def micro_auc(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """The AUC over all pairs of a slide and a class. It is undefined if only one class occurs."""
    classes = probabilities.shape[1]
    is_class = truth[:, None] == np.arange(classes)
    by_pair = counts.T.repeat(classes, axis=0).T
    auc = binary_auc(by_pair, is_class.ravel(), probabilities.ravel())
    return _unless_one_class(auc, counts, truth)


def accuracy(counts: Values, truth: Indices, probabilities: Values) -> Values:
    return counts @ (probabilities.argmax(1) == truth) / counts.sum(1)


def weighted_f1(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """Each class's F1, weighted by its number of slides."""
    classes = np.arange(probabilities.shape[1])
    actual = truth[:, None] == classes
    predicted = probabilities.argmax(1)[:, None] == classes
    support = counts @ actual
    f1 = ratio(2 * counts @ (actual & predicted), support + counts @ predicted)
    return _unless_one_class(np.nansum(f1 * support, axis=1) / support.sum(1), counts, truth)


def class_precision(index: int) -> Metric:
    """Average precision: the mean, over the class's slides, of the precision at their score."""

    def metric(counts: Values, truth: Indices, probabilities: Values) -> Values:
        ranks = -probabilities[:, index]
        positives = _rising(ranks, truth == index)
        negatives = _rising(ranks, truth != index)
        hits, false_alarms = (
            _running_totals(counts, side)[np.searchsorted(ranks[side], ranks[positives], "right")]
            for side in (positives, negatives)
        )
        precision = hits / (hits + false_alarms).clip(1)
        weights = counts.T[positives]
        has_negatives = counts @ (truth != index) > 0
        return ratio(np.einsum("nr,nr->r", weights, precision), weights.sum(0) * has_negatives)

    return metric


def average_precision(counts: Values, truth: Indices, probabilities: Values) -> Values:
    return _macro(class_precision, counts, truth, probabilities)


def sensitivity(index: int) -> Metric:
    return lambda counts, truth, scores: _share(counts, scores.argmax(1) == index, truth == index)


def specificity(index: int) -> Metric:
    return lambda counts, truth, scores: _share(counts, scores.argmax(1) != index, truth != index)


def balanced_accuracy(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """The mean sensitivity of the classes that have slides."""
    by_class = [sensitivity(index)(counts, truth, probabilities) for index in np.unique(truth)]
    return _unless_one_class(mean_of_defined(by_class), counts, truth)


def quadratic_kappa(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """Cohen's kappa with quadratic weights: 1 − squared error in grades / that by chance."""
    grades = np.arange(probabilities.shape[1])
    predicted = probabilities.argmax(1)
    actual = counts @ (truth[:, None] == grades)
    given = counts @ (predicted[:, None] == grades)
    by_chance = (actual @ np.square(grades[:, None] - grades) * given).sum(1) / counts.sum(1)
    kappa = 1 - ratio(counts @ np.square(truth - predicted), by_chance)
    return _unless_one_class(kappa, counts, truth)


def mean_absolute_error(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """The mean distance between the predicted and the true grade, in steps."""
    return counts @ np.abs(truth - probabilities.argmax(1)) / counts.sum(1)


def brier(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """The mean squared error over the classes' probabilities; for two classes, of one of them."""
    classes = probabilities.shape[1]
    errors = ((probabilities - np.eye(classes)[truth]) ** 2).sum(1) / (2 if classes == 2 else 1)
    return counts @ errors / counts.sum(1)


def calibration_error(counts: Values, truth: Indices, probabilities: Values) -> Values:
    """The gap between the top probability and the accuracy, averaged over ten equal bins."""
    confidence = probabilities.max(1)
    right = probabilities.argmax(1) == truth
    gaps = np.eye(BINS)[confidence_bins(confidence)] * (confidence - right)[:, None]
    return np.abs(counts @ gaps).sum(1) / counts.sum(1)


def confidence_bins(confidence: Values) -> Indices:
    return np.minimum((confidence * BINS).astype(np.int64), BINS - 1)


def _share(counts: Values, hits: NDArray[np.bool_], among: NDArray[np.bool_]) -> Values:
    return ratio(counts @ (hits & among), counts @ among)


def ratio(numerator: Values, denominator: Values) -> Values:
    undefined = np.full_like(numerator, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=denominator > 0)


def mean_of_defined(scores: ArrayLike) -> Values:
    """The mean over the first axis, of what is not NaN."""
    return ratio(np.nansum(np.asarray(scores), axis=0), (~np.isnan(scores)).sum(0))


def sums_by(groups: Indices, values: NDArray[Any]) -> Values:
    """Add up the rows (N, C) of each group, where groups are numbered from 0: (G, C)."""
    return np.column_stack([np.bincount(groups, column) for column in values.T])


METRICS: dict[str, Metric] = {
    "auc": macro_auc,
    "accuracy": accuracy,
    "weighted_f1": weighted_f1,
    "balanced_accuracy": balanced_accuracy,
    "average_precision": average_precision,
    "auc_micro": micro_auc,
    "brier": brier,
    "calibration_error": calibration_error,
}
GRADE_METRICS: dict[str, Metric] = {
    "quadratic_kappa": quadratic_kappa,
    "mean_absolute_error": mean_absolute_error,
}
# These score the predicted class, which an operating point may have moved from the likeliest.
OF_PREDICTIONS = {
    *("accuracy", "weighted_f1", "balanced_accuracy", "sensitivity", "specificity"),
    *GRADE_METRICS,
}
CLASS_METRICS: dict[str, Callable[[int], Metric]] = {
    "auc": class_auc,
    "average_precision": class_precision,
    "sensitivity": sensitivity,
    "specificity": specificity,
}
