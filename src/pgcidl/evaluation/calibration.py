"""Probabilities, sets of classes and a threshold, from slides that the model did not train on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.special import softmax

from pgcidl._notices import Notice
from pgcidl.evaluation.intervals import Values
from pgcidl.results.answers import SURE

_TEMPERATURES = np.geomspace(1 / 150, 150, 1001)
_TEMPERATURE_BATCHES = 20  # so that memory stays small with many slides
_COST_OF_SHARPENING = 0.1  # in squared error, for a temperature of 1/e
_ROUNDING = 1e-9  # so that 10 × 0.1 counts as one whole slide


@dataclass(frozen=True)
class LabelledLogits:
    """A bag's logits, and its label as the target has parsed it."""

    logits: list[float]
    label: Any


@dataclass(frozen=True)
class CalibrationSource:
    """Which `slides` calibrated, and whether their hospitals were new to the model as well."""

    slides: Literal["inner folds", "validation slides", "test slides"]
    has_new_sites: bool


@dataclass(frozen=True)
class HeldOut:
    """What a calibration is fitted to: `slides` that the model did not train on.

    `frequencies` are the classes' true shares, if training evened them out. `training` is what the
    target has `remembered` of the training bags.
    """

    slides: Sequence[LabelledLogits]
    frequencies: Sequence[float] | None = None
    training: Sequence[LabelledLogits] = ()


@dataclass(frozen=True)
class OperatingPoint:
    """What the user asks of the answers: a `sensitivity`, or else a share of `false_alarms`.

    If it `moves_answer`, the threshold decides the prediction. Otherwise it gives a second call.
    """

    sensitivity: float | None = None
    false_alarms: float | None = None
    moves_answer: bool = False


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling, conformal sets and a threshold for a classifier's logits.

    The threshold is on the *margin*: the highest other logit, less that of the `negative` class. A
    model that met all classes equally often comes with their true `frequencies`. Add `shift` to its
    logits before passing them in.
    """

    slides: Sequence[LabelledLogits]
    error_rate: float
    point: OperatingPoint = OperatingPoint()
    negative: int = 0
    frequencies: Sequence[float] | None = None

    gain = 1.0

    @cached_property
    def temperature(self) -> float:
        """Temperature scaling: one divisor for all logits, which changes no prediction."""
        if not self.slides:
            return 1.0
        logits = np.array([slide.logits for slide in self.slides])
        count, classes = logits.shape
        # Laplace's rule: a few slides, all right, must not lead to probabilities of 1.
        targets = np.full(logits.shape, 1 / (count + 2) / (classes - 1))
        targets[range(count), [slide.label for slide in self.slides]] = (count + 1) / (count + 2)
        # Squared error, because under the log loss a few huge logits would flatten all others.
        # Classes are the middle axis, as NumPy is slow along a short last one.
        by_class = np.ascontiguousarray(logits.T)
        prior = np.reshape(self._log_prior, (-1, 1))
        errors = np.concatenate(
            [
                np.square(softmax(by_class / t + prior, axis=1) - targets.T).sum((1, 2))
                for t in np.array_split(_TEMPERATURES[:, None, None], _TEMPERATURE_BATCHES)
            ]
        )
        # One slide near the boundary would otherwise turn the softmax into a step.
        costs = _COST_OF_SHARPENING * np.log(_TEMPERATURES).clip(max=0) ** 2
        return float(_TEMPERATURES[np.argmin(errors + costs)])

    @property
    def shift(self) -> Values | float:
        return self.temperature * self._log_prior

    def probabilities(self, logits: Values) -> Values:
        return softmax(logits / self.temperature, axis=-1)

    def class_set(self, logits: Values) -> list[int] | None:
        """The split-conformal set of classes, or None if the calibration slides are too few.

        It has each class whose logit trails the top one by no more than the true class's did on
        all but `error_rate` of the calibration slides. A model that errs less often than that would
        never be uncertain, so the likeliest classes also join until their probability is `SURE`.
        """
        if self._allowed_gap is None:
            return None
        is_member = logits.max() - logits <= self._allowed_gap
        ranked = np.argsort(-logits)
        totals = self.probabilities(logits)[ranked].cumsum()
        is_member[ranked[: np.searchsorted(totals, SURE) + 1]] = True
        return np.flatnonzero(is_member).tolist()

    def decide(self, logits: Values) -> int:
        """The predicted class: the likeliest, unless the operating point moves it."""
        call = self.call(logits) if self.point.moves_answer else None
        return int(logits.argmax()) if call is None else call

    def call(self, logits: Values) -> int | None:
        """The class by the operating point's threshold, or None without one."""
        if self.least_margin is None:
            return None
        if self._margin(logits) < self.least_margin:
            return self.negative
        return next(int(index) for index in np.argsort(-logits) if index != self.negative)

    @cached_property
    def least_margin(self) -> float | None:
        """The margin from which a slide is called positive, if one is asked for and can be set."""
        if self.point.sensitivity is not None:
            deficits = [-margin for margin in self._margins(of_negatives=False)]
            deficit = conformal_bound(deficits, 1 - self.point.sensitivity)
            return None if deficit is None else -deficit
        margins = self._margins(of_negatives=True)
        if self.point.false_alarms is None or not margins:
            return None
        bound = conformal_bound(margins, self.point.false_alarms)
        return math.nextafter(max(margins) if bound is None else bound, math.inf)

    @property
    def threshold(self) -> float | None:
        """The threshold for the sensitivity, as a calibrated probability of the positive class."""
        return self._least_probability if self.point.sensitivity is not None else None

    @property
    def prediction_threshold(self) -> float | None:
        """The threshold that decides the prediction, if the operating point has moved it."""
        return self._least_probability if self.point.moves_answer else None

    @cached_property
    def _least_probability(self) -> float | None:
        if self.least_margin is None:
            return None
        return float(self.probabilities(np.array([0, self.least_margin]))[1])

    def shortfalls(self) -> Iterator[Notice]:
        """What the calibration slides are too few to give."""
        if not self.slides:
            text = "There are no validation slides, so probabilities are not calibrated."
            yield Notice("not_calibrated", text, about_model=True)
        if self._allowed_gap is None:
            what = "say which predictions are uncertain"
            yield too_few_slides(what, self.error_rate, len(self.slides))
        sensitivity = self.point.sensitivity
        false_alarms = self.point.false_alarms
        positives = sum(slide.label != self.negative for slide in self.slides)
        negatives = len(self.slides) - positives
        if sensitivity is not None and self.least_margin is None:
            text = (
                f"A threshold for a sensitivity of {sensitivity:g} needs "
                f"{_needed(1 - sensitivity)} positive calibration slides, and there are "
                f"{positives}. None is given."
            )
            yield Notice("no_threshold", text, about_model=True)
        if sensitivity is None and false_alarms and negatives < _needed(false_alarms):
            text = (
                f"Holding false alarms to {false_alarms:g} needs {_needed(false_alarms)} normal "
                f"calibration slides, and there are {negatives}. Expect more of them."
            )
            yield Notice("few_normal_slides", text, about_model=True)

    @property
    def _log_prior(self) -> Values | float:
        if self.frequencies is None:
            return 0.0
        return np.log(np.multiply(self.frequencies, len(self.frequencies)))

    @cached_property
    def _shifted(self) -> list[tuple[Values, int]]:
        return [(np.add(slide.logits, self.shift), slide.label) for slide in self.slides]

    @cached_property
    def _allowed_gap(self) -> float | None:
        gaps = [float(logits.max() - logits[label]) for logits, label in self._shifted]
        return conformal_bound(gaps, self.error_rate)

    def _margins(self, of_negatives: bool) -> list[float]:
        wanted = [row for row, label in self._shifted if (label == self.negative) == of_negatives]
        return list(map(self._margin, wanted))

    def _margin(self, logits: Values) -> float:
        return float(np.delete(logits, self.negative).max() - logits[self.negative])


def conformal_bound(values: list[float], error_rate: float) -> float | None:
    """The conformal quantile: a new value exceeds it with a chance of at most `error_rate`."""
    from_top = math.floor((len(values) + 1) * error_rate + _ROUNDING)
    return sorted(values)[-min(from_top, len(values))] if from_top and values else None


def too_few_slides(what: str, error_rate: float, count: int) -> Notice:
    text = (
        f"The cohort is too small to {what}. At an error rate of {error_rate:g}, that needs "
        f"{_needed(error_rate)} calibration slides, and there are {count}."
    )
    return Notice("no_sets", text, "Add slides, or raise --error-rate.", about_model=True)


def _needed(error_rate: float) -> int:
    return max(1, math.ceil((1 - _ROUNDING) / error_rate) - 1)
