"""A number as the target, predicted in the label's own unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import number_text
from pgcidl.evaluation.calibration import (
    HeldOut,
    LabelledLogits,
    OperatingPoint,
    conformal_bound,
    too_few_slides,
)
from pgcidl.evaluation.intervals import estimate_ratio
from pgcidl.evaluation.metrics import Metric, Values
from pgcidl.evaluation.number_metrics import NUMBER_METRICS
from pgcidl.evaluation.predictions import Answer, Prediction
from pgcidl.settings import TargetSettings
from pgcidl.targets.numeric import Numeric

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

_QUARTERS = "lowest quarter", "second quarter", "third quarter", "highest quarter"


@dataclass(frozen=True, kw_only=True)
class NumberAnswer(Answer):
    """A number and its conformal interval, which is None if calibration had too few slides."""

    prediction: float
    interval: tuple[float, float] | None = None

    error_name = "outside its interval"

    @property
    def values(self) -> tuple[float, ...]:
        return (self.prediction,)

    @property
    def text(self) -> str:
        return number_text(self.prediction)

    def is_wrong(self, label: str) -> bool:
        return bool(self.interval and not self.interval[0] <= float(label) <= self.interval[1])

    def describe(self, note: str = "") -> str:
        ends = " to ".join(map(number_text, self.interval or ()))
        return f"{self.text} ({ends})" if ends else self.text


@dataclass(frozen=True)
class LabelScale:
    """Takes a model's standardised output back to the unit of the training labels."""

    held_out: HeldOut
    error_rate: float

    @cached_property
    def _scale(self) -> tuple[float, float]:
        return _mean_and_spread([slide.label for slide in self.held_out.training])

    @property
    def shift(self) -> float:
        return self._scale[0]

    @property
    def gain(self) -> float:
        return self._scale[1]

    @cached_property
    def reach(self) -> float | None:
        """Half an interval's width: an error that `error_rate` of the held-out slides exceed."""
        errors = [self.gain * abs(s.logits[0] - s.label) for s in self.held_out.slides]
        return conformal_bound(errors, self.error_rate)

    def shortfalls(self) -> list[str]:
        what, count = "give each prediction an interval", len(self.held_out.slides)
        return [too_few_slides(what, self.error_rate, count)] if self.reach is None else []


@dataclass(frozen=True)
class Regression(Numeric):
    """Each label is a number."""

    family = noun = "regression"
    answer_type = NumberAnswer
    metrics: ClassVar[Mapping[str, Metric]] = NUMBER_METRICS
    headlines: ClassVar[dict[str, str]] = {
        "pearson_r": "Pearson r",
        "r2": "R²",
        "mean_absolute_error": "Mean absolute error",
    }
    compared = ("mean_absolute_error", "r2", "pearson_r")
    meaning = (
        "Pearson r says how closely the predictions follow the labels: 0 is chance and 1 is "
        "perfect."
    )
    chance = 0.0

    def __str__(self) -> str:
        return "a number"

    @classmethod
    def from_labels(cls, labels: list[str], settings: TargetSettings, warnings: Warnings) -> Self:
        if len(set(labels)) == 2:
            warnings.add("The labels take only two values. For two classes, drop --regression.")
        return cls()

    def truth(self, label: str) -> float | None:
        return float(label) if label else None

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        numbers = np.array(labels, float)
        return [
            _QUARTERS[n] for n in np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
        ]

    def check_fold(self, title: str, training: Sequence[str], test: Sequence[str] | None) -> None:
        if len(set(training)) < 2:
            raise PgcidlError(
                f"{title} has no two different numbers to train on. Check the label column, add "
                "slides from more patients, or change the split."
            )

    def count(self, labels: Sequence[str]) -> str:
        if not (numbers := [float(label) for label in labels if label]):
            return "none"
        low, median, high = map(number_text, np.quantile(numbers, [0, 0.5, 1]))
        return f"{len(numbers)} numbers from {low} to {high}, with a median of {median}"

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task, squared_errors

        return Task.of_number(in_features, squared_errors)

    def for_loss(self, truths: Sequence[float], training: Sequence[float]) -> list[float]:
        mean, spread = _mean_and_spread(training)
        return [(truth - mean) / spread for truth in truths]

    def remembered(
        self, truths: Sequence[float], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        return [LabelledLogits([], truth) for truth in sorted(truths)]

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> LabelScale:
        return LabelScale(held_out, error_rate)

    def answer(self, logits: Values, calibration: LabelScale) -> NumberAnswer:
        value, reach = float(logits[0]), calibration.reach
        interval = None if reach is None else (value - reach, value + reach)
        return NumberAnswer(prediction=value, interval=interval, logits=self.by_output(logits))

    def plain_values(self, logits: Values, calibration: LabelScale) -> Values:
        return calibration.gain * logits + calibration.shift

    def cells(self, answer: NumberAnswer | None, *, of_patient: bool = False) -> dict[str, object]:
        low, high = (answer and answer.interval) or (None, None)
        return {"prediction": answer and answer.prediction, "low": low, "high": high}

    def read_cells(self, row: Mapping[str, str]) -> NumberAnswer:
        if not math.isfinite(value := float(row["prediction"])):
            raise ValueError(f"the prediction of {row['slide_id']} is {value}")
        interval = (float(row["low"]), float(row["high"])) if row["low"] else None
        return NumberAnswer(prediction=value, interval=interval)

    def joined(self, answers: Sequence[NumberAnswer]) -> NumberAnswer:
        answers = answers if len({answer.prediction for answer in answers}) > 1 else answers[:1]
        intervals = [answer.interval for answer in answers if answer.interval]
        return NumberAnswer(
            prediction=float(np.mean([answer.prediction for answer in answers])),
            interval=tuple(np.mean(intervals, axis=0).tolist()) if intervals else None,
        )

    def residuals(self, truth: Values) -> Values:
        return truth[:, None] - truth.mean()

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        found = [(row, ends) for row in rows if (ends := getattr(row.answer, "interval", None))]
        conformal = {
            "n": len(found),
            "coverage": estimate_ratio([(row.patient, not row.is_wrong, 1) for row, _ in found]),
            "width": estimate_ratio([(row.patient, high - low, 1) for row, (low, high) in found]),
        }
        return {"conformal": conformal}


def _mean_and_spread(labels: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(labels)), float(np.std(labels)) or 1.0
