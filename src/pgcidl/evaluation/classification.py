"""The scores of classes and of grades.

Each statistic takes class indices as `truth`, and `probabilities` (N, C). Those that rank are
fastest if `counts.T` is contiguous, as they gather whole slides.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pgcidl._names import some_of
from pgcidl.evaluation.intervals import (
    Estimate,
    Indices,
    Statistic,
    Values,
    estimate,
    estimate_ratio,
    exact_if_perfect,
    mean_of_defined,
    ratio,
    widen_near_perfect,
)
from pgcidl.evaluation.scores import Metric, Scores, agreed, mean_of_rows, numbered, within_sites
from pgcidl.results.answers import ClassAnswer, Prediction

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


def class_auc(index: int) -> Statistic:
    """The AUC of one class against the rest."""
    return lambda counts, truth, scores: binary_auc(counts, truth == index, scores[:, index])


def macro_auc(counts: Values, truth: Indices, probabilities: Values) -> Values:
    return _macro(class_auc, counts, truth, probabilities)


def _macro(
    of_class: Callable[[int], Statistic], counts: Values, truth: Indices, probabilities: Values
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


def class_precision(index: int) -> Statistic:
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


def sensitivity(index: int) -> Statistic:
    return lambda counts, truth, scores: _share(counts, scores.argmax(1) == index, truth == index)


def specificity(index: int) -> Statistic:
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


@dataclass(frozen=True)
class ClassScores(Scores):
    classes: tuple[str, ...]

    metrics: ClassVar[Mapping[str, Metric]] = {
        "auc": Metric(
            "AUC",
            macro_auc,
            "AUC says how well the slides are ranked: 0.5 is chance and 1 is perfect. It is the "
            "mean over the classes, each against the rest.",
            is_share=True,
        ),
        "accuracy": Metric(
            "Accuracy",
            accuracy,
            "Accuracy is the share that was right, which a common class can flatter.",
            of_calls=True,
            is_share=True,
        ),
        "weighted_f1": Metric(
            "Weighted F1",
            weighted_f1,
            "F1 joins missed cases and false alarms in one score.",
            of_calls=True,
            is_share=True,
        ),
        "balanced_accuracy": Metric(
            "Balanced accuracy",
            balanced_accuracy,
            "Balanced accuracy counts each class equally.",
            of_calls=True,
            is_share=True,
        ),
        "average_precision": Metric(
            "Average precision", average_precision, is_headline=False, is_share=True
        ),
        "auc_micro": Metric("Micro-averaged AUC", micro_auc, is_headline=False, is_share=True),
        "brier": Metric("Brier score", brier, is_headline=False),
        "calibration_error": Metric("Calibration error", calibration_error, is_headline=False),
    }
    main = "auc"
    compared = ("accuracy", "weighted_f1", "auc")

    def arrays(self, rows: Sequence[Prediction], of_calls: bool = False) -> tuple[Indices, Values]:
        truth, probabilities = super().arrays(rows)
        if not of_calls:
            return truth, probabilities
        return truth, np.eye(len(self.classes))[[self.classes.index(r.prediction) for r in rows]]

    def residuals(self, truth: Indices) -> Values:
        """Weighted so that each class counts as it does in the AUC."""
        has_class = truth[:, None] == np.arange(len(self.classes))
        shares = has_class.mean(0)
        return (has_class - shares) / (shares * (1 - shares)).clip(1e-12)

    def within(self, sites: Indices) -> Statistic:
        """It leaves out the classes that share no site with another."""

        def pairs(counts: Values, truth: Indices, values: Values) -> Values:
            by_class = [auc_pairs(counts, truth == n, scores) for n, scores in enumerate(values.T)]
            return np.stack(by_class, axis=1)

        return within_sites(sites, pairs, lambda sums: mean_of_defined(ratio(*sums)))

    def why_undefined(self, rows: Sequence[Prediction]) -> str:
        absent = [name for name in self.classes if all(row.label != name for row in rows)]
        return f"no scored slide is {some_of(absent)}"

    def trials(self, name: str, rows: Sequence[Prediction]) -> int:
        """A perfect accuracy rests on all patients, and other scores on the rarest class's."""
        if name == "accuracy":
            return super().trials(name, rows)
        patients = Counter(label for label, _ in {(row.label, row.patient) for row in rows})
        return min(patients.values(), default=0)

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        pairs = Counter((row.label, row.prediction) for row in rows)
        confusion = [[pairs[label, given] for given in self.classes] for label in self.classes]
        sets = [row for row in rows if row.could_be]
        return {
            **{f"{key}_by_class": self._by_class(key, rows) for key in _BY_CLASS},
            "classes": self.classes,
            "confusion": confusion,
            "conformal": {
                "n": len(sets),
                "coverage": estimate_ratio([(r.patient, r.label in r.could_be, 1) for r in sets]),
                "uncertain": estimate_ratio([(r.patient, r.is_uncertain, 1) for r in sets]),
            },
            "threshold": self._at_threshold(rows),
        }

    def _by_class(self, key: str, rows: Sequence[Prediction]) -> dict[str, Estimate]:
        statistics = {name: _BY_CLASS[key](index) for index, name in enumerate(self.classes)}
        arrays = self.arrays(rows, of_calls=key in ("sensitivity", "specificity"))
        found = estimate(statistics, *arrays, numbered(rows, "patient"))
        for name in self.classes:
            inside = len({row.patient for row in rows if row.label == name})
            outside = len({row.patient for row in rows if row.label != name})
            trials = {"sensitivity": inside, "specificity": outside}.get(key, min(inside, outside))
            found[name] = exact_if_perfect(found[name], trials)
            if key == "auc":  # as the macro AUC, which it equals for two classes
                found[name] = widen_near_perfect(found[name], super().trials(key, rows))
        return found

    def _at_threshold(self, rows: Sequence[Prediction]) -> dict[str, Any] | None:
        """Each class's recall by the calls of `--sensitivity`, if there are any."""
        hits: dict[str, list[tuple[str, float, float]]] = {name: [] for name in self.classes}
        for row in rows:
            if isinstance(row.answer, ClassAnswer) and row.answer.threshold_call:
                hits[row.label].append((row.patient, row.answer.threshold_call == row.label, 1))
        if not any(hits.values()):
            return None
        recall = {name: estimate_ratio(found) for name, found in hits.items()}
        return {"n": sum(map(len, hits.values())), "recall": recall}

    def joined_answer(self, answers: Sequence[ClassAnswer]) -> ClassAnswer:
        """The mean of the probabilities, with all else on which the slides agree."""
        mean = mean_of_rows([answer.values for answer in answers])
        could_be = agreed(answer.conformal_set for answer in answers)
        prediction = agreed(answer.prediction for answer in answers)
        return ClassAnswer.of(
            prediction or self.classes[int(np.argmax(mean))],
            dict(zip(self.classes, mean, strict=True)),
            could_be or (),
            threshold_call=agreed(answer.threshold_call for answer in answers),
        )

    @property
    def patient_rule(self) -> str:
        return "mean of the slides' probabilities"


@dataclass(frozen=True)
class GradeScores(ClassScores):
    """With `worst_slide`, a patient has the label and the answer of their highest grade."""

    worst_slide: bool = False

    metrics: ClassVar[Mapping[str, Metric]] = {
        **ClassScores.metrics,
        "quadratic_kappa": Metric("Quadratic kappa", quadratic_kappa, of_calls=True),
        "mean_absolute_error": Metric("Error in grades", mean_absolute_error, of_calls=True),
    }

    def joined_answer(self, answers: Sequence[ClassAnswer]) -> ClassAnswer:
        if not self.worst_slide:
            return super().joined_answer(answers)
        steps = np.arange(len(self.classes))
        return max(answers, key=lambda a: (self.classes.index(a.prediction), steps @ a.values))

    def joined_label(self, slides: Sequence[Prediction]) -> Prediction | None:
        if self.worst_slide and all(slide.truth is not None for slide in slides):
            return max(slides, key=lambda slide: self.classes.index(slide.label), default=None)
        return super().joined_label(slides)

    @property
    def patient_rule(self) -> str:
        if self.worst_slide:
            return "answer for the slide of the highest grade"
        return super().patient_rule


_BY_CLASS: dict[str, Callable[[int], Statistic]] = {
    "auc": class_auc,
    "average_precision": class_precision,
    "sensitivity": sensitivity,
    "specificity": specificity,
}
