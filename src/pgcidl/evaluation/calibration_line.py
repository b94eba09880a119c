"""The calibration slope and intercept: a regression of the labels on what was predicted.

A slope of 1 and an intercept of 0 are ideal. A slope under 1 means that the predictions are too
extreme. "In the large" is the intercept with the slope held at 1.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, stdtrit

from pgcidl.evaluation.chance import LEVEL, error_inflation
from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.intervals import Estimate, Indices, Values, sums_by
from pgcidl.evaluation.operating import Flags
from pgcidl.evaluation.regression import NumberScores
from pgcidl.evaluation.scores import Scoring, numbered
from pgcidl.evaluation.survival import SurvivalScores, hazard_ratio
from pgcidl.results.answers import Prediction

SLOPE = "calibration_slope"
INTERCEPT = "calibration_intercept"
IN_THE_LARGE = "calibration_in_the_large"

_UNDEFINED = Estimate(value=None, ci=None)
_LEAST_PROBABILITY = 1e-15  # so that a probability of 0 or 1 has a logit
_MAX_STEPS = 100
_LEAST_STEP = 1e-9


def calibration_line(
    rows: Sequence[Prediction], scoring: Scoring, positive: int | None
) -> dict[str, Any]:
    """The entries of `metrics.json`. Of more than two classes, each is taken against the rest."""
    scores = scoring.scores
    truth, values = scores.arrays(rows)
    patients = numbered(rows, "patient")
    cross_validated = scoring.cross_validated
    if isinstance(scores, SurvivalScores):
        return {SLOPE: _cox_slope(rows, truth, cross_validated)}
    if isinstance(scores, NumberScores):
        return linear_line(truth, values[:, 0], patients, cross_validated)
    if not isinstance(scores, ClassScores):
        return {}

    def of_class(index: int) -> dict[str, Estimate]:
        sides = np.array([values[:, index], np.delete(values, index, axis=1).sum(1)])
        inside, outside = np.log(sides.clip(_LEAST_PROBABILITY))
        return logistic_line(truth == index, inside - outside, patients, cross_validated)

    if positive is not None:
        return of_class(positive)
    lines = {name: of_class(index) for index, name in enumerate(scores.classes)}
    return {
        f"{key}_by_class": {name: line[key] for name, line in lines.items()}
        for key in (SLOPE, INTERCEPT, IN_THE_LARGE)
    }


def logistic_line(
    is_class: Flags, logits: Values, patients: Indices, cross_validated: bool
) -> dict[str, Estimate]:
    """The slope is undefined where the logits part the classes perfectly, as it has no bound."""
    line = dict.fromkeys((SLOPE, INTERCEPT, IN_THE_LARGE), _UNDEFINED)
    if is_class.all() or not is_class.any():
        return line

    def fitted(design: Values, offsets: Values | float) -> list[Estimate]:
        coefficients = _logistic_fit(design, is_class, offsets)
        chances = expit(design @ coefficients + offsets)
        covariance = _logistic_covariance(design, chances)
        influences = (is_class - chances)[:, None] * design @ covariance
        variances = covariance.diagonal()
        return _with_intervals(coefficients, influences, variances, patients, cross_validated)

    ones = np.ones((len(logits), 1))
    (line[IN_THE_LARGE],) = fitted(ones, logits)
    inside = logits[is_class]
    outside = logits[~is_class]
    if inside.min() < outside.max() and outside.min() < inside.max():
        line[INTERCEPT], line[SLOPE] = fitted(np.c_[ones, logits], 0.0)
    return line


def linear_line(
    truth: Values, predicted: Values, patients: Indices, cross_validated: bool
) -> dict[str, Estimate]:
    """The least-squares line of the labels on the predictions."""
    line = dict.fromkeys((SLOPE, INTERCEPT, IN_THE_LARGE), _UNDEFINED)

    def fitted(design: Values, labels: Values) -> list[Estimate]:
        sizes = np.abs(design).max(0)  # so that labels of any unit keep their precision
        weights = np.linalg.pinv(design / sizes).T / sizes
        coefficients = labels @ weights
        residuals = labels - design @ coefficients
        noise = residuals @ residuals / max(1, len(labels) - len(coefficients))
        influences = residuals[:, None] * weights
        variances = noise * np.square(weights).sum(0)
        return _with_intervals(coefficients, influences, variances, patients, cross_validated)

    ones = np.ones((len(truth), 1))
    (line[IN_THE_LARGE],) = fitted(ones, truth - predicted)
    if np.ptp(predicted):
        line[INTERCEPT], line[SLOPE] = fitted(np.c_[ones, predicted], truth)
    return line


def _cox_slope(rows: Sequence[Prediction], outcomes: Values, cross_validated: bool) -> Estimate:
    """Cox's coefficient of the predicted log cumulative hazard at the horizon.

    That is the model's log hazard plus its baseline's. The risk would not do, as it is rescaled.
    """
    chances = np.array([vars(row.answer)["survival_at_horizon"] for row in rows])
    if chances.min() <= 0 or chances.max() >= 1:
        return _UNDEFINED
    with np.errstate(all="ignore"):  # a steep slope's ratio is beyond the range of floats
        found = hazard_ratio(outcomes, np.log(-np.log(chances)), cross_validated)
        if found["value"] is None or found["ci"] is None:
            return _UNDEFINED
        value, *ci = np.log([found["value"], *found["ci"]]).tolist()
    return Estimate(value=value, ci=ci) if np.isfinite(ci).all() else _UNDEFINED


def _logistic_fit(design: Values, is_class: Flags, offsets: Values | float) -> Values:
    """Maximum likelihood by Newton's method. statsmodels would take a second to import."""

    def loss(coefficients: Values) -> float:
        logits = design @ coefficients + offsets
        return np.logaddexp(0, np.where(is_class, -logits, logits)).sum()

    coefficients: Values = np.zeros(design.shape[1])
    for _ in range(_MAX_STEPS):
        chances = expit(design @ coefficients + offsets)
        step = _logistic_covariance(design, chances) @ design.T @ (is_class - chances)
        before = loss(coefficients)
        while loss(coefficients + step) > before:
            step /= 2
        coefficients += step
        if np.abs(step).max() < _LEAST_STEP:
            break
    return coefficients


def _logistic_covariance(design: Values, chances: Values) -> Values:
    information = design.T * (chances * (1 - chances)) @ design
    return np.linalg.pinv(information).astype(np.float64)


def _with_intervals(
    coefficients: Values,
    influences: Values,
    variances: Values,
    patients: Indices,
    cross_validated: bool,
) -> list[Estimate]:
    """Wald's t intervals, from the larger of the model's own `variances` and the sandwich.

    `influences` (N, coefficients) is how far each row moves them. The sandwich allows for a
    patient's slides being alike, but is too small with a rare class.
    """
    count = int(patients.max()) + 1
    freedom = count - len(coefficients)
    if freedom < 1:
        return [Estimate(value=value, ci=None) for value in coefficients.tolist()]
    sandwich = np.square(sums_by(patients, influences)).sum(0) * count / freedom
    errors = np.sqrt(np.maximum(variances, sandwich)) * error_inflation(cross_validated)
    reaches = stdtrit(freedom, 1 - LEVEL / 2) * errors
    return [
        Estimate(value=value, ci=[value - reach, value + reach])
        for value, reach in zip(coefficients.tolist(), reaches.tolist(), strict=True)
    ]
