"""Operating points of two classes: what follows from calling a slide positive at a threshold.

A slide is called positive if its probability of the positive class is at least the threshold.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.intervals import (
    Estimate,
    Statistic,
    Values,
    estimate,
    exact_if_perfect,
    ratio,
)
from pgcidl.evaluation.scores import Scores, numbered
from pgcidl.results.answers import ClassAnswer, Prediction
from pgcidl.results.slide import SlideResult

Flags = NDArray[np.bool_]

_EVEN_ODDS = 0.5
_ROUND_THRESHOLDS = np.arange(21) / 20
_ROUNDING = 1e-9


class Call(NamedTuple):
    """A row's class by one rule, and that rule's threshold for its slide."""

    row: Prediction
    name: str
    threshold: float


def positive_index(scores: Scores, normal_class: str | None) -> int | None:
    """Of two classes, the one that is not normal, or else the second. Other targets have none."""
    if not isinstance(scores, ClassScores) or len(scores.classes) != 2:
        return None
    return 0 if normal_class == scores.classes[1] else 1


def operating_table(is_positive: Flags, probabilities: Values) -> dict[str, NDArray[Any]]:
    """The columns of `operating_points.csv`: at each probability that occurs, and at round ones."""
    return at_thresholds(is_positive, probabilities, np.union1d(probabilities, _ROUND_THRESHOLDS))


def at_thresholds(
    is_positive: Flags, probabilities: Values, thresholds: Values
) -> dict[str, NDArray[Any]]:
    """The rates, counts and net benefit at each threshold. What is undefined is NaN.

    The net benefit (Vickers and Elkin 2006) is the share of true positives, less that of false
    positives times the threshold's odds.
    """
    false_negatives = np.searchsorted(np.sort(probabilities[is_positive]), thresholds)
    true_negatives = np.searchsorted(np.sort(probabilities[~is_positive]), thresholds)
    true_positives = is_positive.sum() - false_negatives
    false_positives = (~is_positive).sum() - true_negatives

    def share(right: NDArray[Any], wrong: NDArray[Any]) -> Values:
        return ratio(right.astype(np.float64), right + wrong)

    odds = ratio(thresholds, 1 - thresholds)
    return {
        "threshold": thresholds,
        "sensitivity": share(true_positives, false_negatives),
        "specificity": share(true_negatives, false_positives),
        "ppv": share(true_positives, false_positives),
        "npv": share(true_negatives, false_negatives),
        "true_positives": true_positives,
        "false_positives": false_positives,
        "true_negatives": true_negatives,
        "false_negatives": false_negatives,
        "net_benefit": (true_positives - false_positives * odds) / len(probabilities),
    }


def chosen_points(
    rows: Sequence[Prediction], slides: Mapping[str, SlideResult], positive: str
) -> dict[str, Any]:
    """The scores of the calls in the columns `prediction` and `threshold_call`.

    Their thresholds are the model's. None is ever chosen on these rows.
    """
    predictions = []
    threshold_calls = []
    is_moved = False
    for row in rows:
        stored = slides[row.slide_id].answer  # only a slide's record has its thresholds
        assert isinstance(stored, ClassAnswer) and isinstance(row.answer, ClassAnswer)
        moved = stored.prediction_threshold
        is_moved |= moved is not None
        predictions.append(Call(row, row.prediction, _EVEN_ODDS if moved is None else moved))
        if row.answer.threshold_call and stored.threshold is not None:
            threshold_calls.append(Call(row, row.answer.threshold_call, stored.threshold))
    return {
        "positive_class": positive,
        "is_moved": is_moved,
        "prediction": _point(predictions, positive),
        "threshold_call": _point(threshold_calls, positive) if threshold_calls else None,
    }


def _point(calls: Sequence[Call], positive: str) -> dict[str, Any]:
    rows = [call.row for call in calls]
    is_positive = np.array([row.label == positive for row in rows])
    is_called = np.array([call.name == positive for call in calls])
    thresholds = _thresholds(calls, is_called, positive)
    return {
        "n": len(rows),
        "prevalence": float(is_positive.mean()),
        "threshold": thresholds[0] if len(thresholds) == 1 else None,
        "thresholds": thresholds,
        **_rates(rows, is_positive, is_called),
    }


def _thresholds(calls: Sequence[Call], is_called: Flags, positive: str) -> list[float]:
    """The calls' different thresholds. There is none if they would give other calls.

    That happens where a patient's call joins those of slides that disagree.
    """
    thresholds = np.array([call.threshold for call in calls])
    probabilities = np.array([vars(call.row.answer)["probabilities"][positive] for call in calls])
    margins = np.where(is_called, probabilities - thresholds, thresholds - probabilities)
    return np.unique(thresholds).tolist() if margins.min() > -_ROUNDING else []


def _rates(rows: Sequence[Prediction], is_positive: Flags, is_called: Flags) -> dict[str, Estimate]:
    """Each rate is the share of right calls among some of the rows."""
    is_right = is_positive == is_called
    among = {
        "sensitivity": is_positive,
        "specificity": ~is_positive,
        "ppv": is_called,
        "npv": ~is_called,
    }

    def share_right(chosen: Flags) -> Statistic:
        return lambda counts, *_: ratio(counts @ (is_right & chosen), counts @ chosen)

    patients = numbered(rows, "patient")
    statistics = {name: share_right(chosen) for name, chosen in among.items()}
    found = estimate(statistics, patients, np.empty((len(rows), 0)), patients)
    return {
        name: exact_if_perfect(found[name], len(np.unique(patients[chosen])))
        for name, chosen in among.items()
    }
