"""Probabilities, sets of classes and a threshold, from slides that the model did not train on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from pgcidl.evaluation.metrics import Values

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
class HeldOut:
    """What a calibration is fitted to: `slides` that the model did not train on.

    `frequencies` are the classes' true shares, if training evened them out. `training` is what the
    target has `remembered` of the training bags.
    """

    slides: Sequence[LabelledLogits]
    frequencies: Sequence[float] | None = None
    training: Sequence[LabelledLogits] = ()


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling, conformal sets and a threshold for a classifier's logits.

    `positive` is the class that `sensitivity` refers to. A model that met all classes equally often
    comes with their true `frequencies`. Add `shift` to its logits before passing them in.
    """

    slides: Sequence[LabelledLogits]
    error_rate: float
    sensitivity: float | None = None
    positive: int = 1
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
        errors = np.concatenate(
            [
                np.square(softmax(logits / t + self._log_prior, axis=2) - targets).sum((1, 2))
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
        all but `error_rate` of the calibration slides.
        """
        if self._allowed_gap is None:
            return None
        return np.flatnonzero(logits.max() - logits <= self._allowed_gap).tolist()

    def is_positive(self, logits: Values) -> bool | None:
        """The call at the threshold for the wanted sensitivity, or None without a threshold."""
        if self._allowed_deficit is None:
            return None
        return self._deficit(logits.tolist()) <= self._allowed_deficit

    @property
    def threshold(self) -> float | None:
        """The threshold, as a calibrated probability of the positive class."""
        deficit = self._allowed_deficit
        return None if deficit is None else float(self.probabilities(np.array([deficit, 0]))[1])

    def shortfalls(self) -> list[str]:
        """Warnings about what the calibration slides are too few to give."""
        messages = []
        if not self.slides:
            messages.append("There are no validation slides, so probabilities are not calibrated.")
        if self._allowed_gap is None:
            what = "say which predictions are uncertain"
            messages.append(too_few_slides(what, self.error_rate, len(self.slides)))
        if self.sensitivity is not None and self._allowed_deficit is None:
            messages.append(
                f"A threshold for a sensitivity of {self.sensitivity:g} needs "
                f"{_needed(1 - self.sensitivity)} positive calibration slides, and there are "
                f"{sum(slide.label == self.positive for slide in self.slides)}. None is given."
            )
        return messages

    @property
    def _log_prior(self) -> Values | float:
        if self.frequencies is None:
            return 0.0
        return np.log(np.multiply(self.frequencies, len(self.frequencies)))

    @cached_property
    def _shifted(self) -> list[LabelledLogits]:
        return [LabelledLogits(np.add(s.logits, self.shift).tolist(), s.label) for s in self.slides]

    @cached_property
    def _allowed_gap(self) -> float | None:
        gaps = [max(slide.logits) - slide.logits[slide.label] for slide in self._shifted]
        return conformal_bound(gaps, self.error_rate)

    @cached_property
    def _allowed_deficit(self) -> float | None:
        if self.sensitivity is None:
            return None
        deficits = [self._deficit(s.logits) for s in self._shifted if s.label == self.positive]
        return conformal_bound(deficits, 1 - self.sensitivity)

    def _deficit(self, logits: list[float]) -> float:
        return logits[1 - self.positive] - logits[self.positive]


def conformal_bound(values: list[float], error_rate: float) -> float | None:
    """The conformal quantile: a new value exceeds it with a chance of at most `error_rate`."""
    from_top = math.floor((len(values) + 1) * error_rate + _ROUNDING)
    return sorted(values)[-min(from_top, len(values))] if from_top and values else None


def too_few_slides(what: str, error_rate: float, count: int) -> str:
    return (
        f"The cohort is too small to {what}. At an error rate of {error_rate:g}, that needs "
        f"{_needed(error_rate)} calibration slides, and there are {count}. Add slides, or raise "
        "--error-rate."
    )


def _needed(error_rate: float) -> int:
    return max(1, math.ceil((1 - _ROUNDING) / error_rate) - 1)
