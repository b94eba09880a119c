"""A number as the target, predicted in the label's own unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl._names import number_text
from pgcidl._notices import Notice, Notices
from pgcidl.evaluation.calibration import (
    HeldOut,
    LabelledLogits,
    OperatingPoint,
    conformal_bound,
    too_few_slides,
)
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.regression import NumberScores, pearson_r
from pgcidl.results.answers import NumberAnswer
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import NUMBER_OUTPUT, Calibrator, Labels, NumberObjective, Target

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

_QUARTERS = "lowest quarter", "second quarter", "third quarter", "highest quarter"


@dataclass(frozen=True)
class Numbers(Labels):
    """Each label is a number."""

    family = "regression"

    def __str__(self) -> str:
        return "a number"

    @classmethod
    def learn(cls, labels: list[str], settings: TargetSettings, notices: Notices) -> Self:
        if len(set(labels)) == 2:
            text = "The labels take only two values. For two classes, drop --regression."
            notices.note("two_numbers", text)
        return cls()

    def target(self) -> Target:
        objective = SquaredError(pearson_r)
        return Target(self, objective, NumberScores(), NumberAnswer, number_name="value")

    def parse(self, label: str) -> float | None:
        return float(label) if label else None

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        numbers = np.array(labels, float)
        quartiles = np.quantile(numbers, [0.25, 0.5, 0.75])
        return [_QUARTERS[index] for index in np.searchsorted(quartiles, numbers)]

    def check_fold(self, title: str, training: Sequence[str], test: Sequence[str] | None) -> None:
        if len(set(training)) < 2:
            raise PgcidlError(
                f"{title} has no two different numbers to train on. Check the label column, add "
                "slides from more patients, or change the split."
            )

    def count(self, labels: Sequence[str]) -> str:
        numbers = [float(label) for label in labels if label]
        if not numbers:
            return "none"
        low, median, high = map(number_text, np.quantile(numbers, [0, 0.5, 1]))
        return f"{len(numbers)} numbers from {low} to {high}, with a median of {median}"

    def cells(
        self, label: str, answer: NumberAnswer | None, of_patient: bool = False
    ) -> dict[str, object]:
        low, high = (answer and answer.interval) or (None, None)
        return {"prediction": answer and answer.prediction, "low": low, "high": high}

    def read_answer(self, row: Mapping[str, str]) -> NumberAnswer:
        value = float(row["prediction"])
        if not math.isfinite(value):
            raise ValueError(f"the prediction of {row['slide_id']} is {value}")
        interval = (float(row["low"]), float(row["high"])) if row["low"] else None
        return NumberAnswer(prediction=value, interval=interval)


class SquaredError(NumberObjective):
    """The objective for numbers, which the model learns standardised."""

    description = "It minimised the squared error of the standardised labels."
    calibrated = "Conformal prediction intervals"

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task, squared_errors

        return Task.of_number(in_features, squared_errors)

    def for_loss(self, truths: Sequence[float], training: Sequence[float]) -> list[float]:
        mean, spread = _mean_and_spread(training)
        return [(truth - mean) / spread for truth in truths]

    def training_logits(
        self, truths: Sequence[float], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        return [LabelledLogits([], truth) for truth in sorted(truths)]

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> LabelScale:
        return LabelScale(held_out, error_rate)


class LabelScale(Calibrator):
    """Takes a model's standardised output back to the unit of the training labels."""

    def __init__(self, held_out: HeldOut, error_rate: float) -> None:
        self._mean, self._spread = _mean_and_spread([bag.label for bag in held_out.training])
        self._error_rate = error_rate
        self._errors = [self._spread * abs(bag.logits[0] - bag.label) for bag in held_out.slides]
        self._half_width = conformal_bound(self._errors, error_rate)

    @property
    def gain(self) -> float:
        return self._spread

    @property
    def shift(self) -> float:
        return self._mean

    def answer(self, logits: Values) -> NumberAnswer:
        value = float(logits[0])
        reach = self._half_width
        interval = None if reach is None else (value - reach, value + reach)
        return NumberAnswer(prediction=value, interval=interval, logits={NUMBER_OUTPUT: value})

    def uncalibrated_values(self, logits: Values) -> Values:
        return self.shifted(logits)

    def shortfalls(self) -> list[Notice]:
        if self._half_width is not None:
            return []
        what = "give each prediction an interval"
        return [too_few_slides(what, self._error_rate, len(self._errors))]


def _mean_and_spread(labels: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(labels)), float(np.std(labels)) or 1.0
