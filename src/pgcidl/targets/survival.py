"""Survival as the target: a time that ends in an event, or is censored.

A label is the time, with a plus sign if it is censored: 12.5 or 12.5+.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK, counted
from pgcidl.evaluation import survival
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.chance import p_value
from pgcidl.evaluation.metrics import Metric, Values
from pgcidl.evaluation.number_metrics import c_index
from pgcidl.evaluation.predictions import Answer, Prediction
from pgcidl.settings import TargetSettings
from pgcidl.targets.numeric import Numeric

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

Outcome = tuple[float, float]  # the time, and 1 for an event or 0 for censoring
NO_ERRORS_IN_SURVIVAL = "A risk is never simply wrong, so --maps errors has none. Use all or none."
_FEW_EVENTS = 20
_CALIBRATION_GROUPS, _SMALLEST_GROUP = 5, 25
_MAX_LOG_HAZARD = 30


@dataclass(frozen=True, kw_only=True)
class RiskAnswer(Answer):
    """A risk, its group as the `prediction`, and the chance of no event until the horizon."""

    prediction: str
    risk: float
    survival_at_horizon: float

    @classmethod
    def of(cls, risk: float, survival_at_horizon: float, **more: Any) -> Self:
        group = "high" if risk > 0 else "low"
        return cls(prediction=group, risk=risk, survival_at_horizon=survival_at_horizon, **more)

    @property
    def values(self) -> tuple[float, ...]:
        return (self.risk,)

    @property
    def text(self) -> str:
        return f"{self.prediction} risk"

    def describe(self, note: str = "") -> str:
        return f"{self.text} ({self.risk:+.2f})"


@dataclass(frozen=True)
class RiskScale:
    """Puts a model's log hazards in SDs of its `training` patients', from their median.

    So every fold's risks are on one scale, and the cut between the risk groups is 0.
    """

    training: Sequence[LabelledLogits]
    horizon: float

    @cached_property
    def _log_hazards(self) -> Values:
        return np.array([patient.logits[0] for patient in self.training])

    @cached_property
    def gain(self) -> float:
        return 1 / (float(self._log_hazards.std()) or 1.0)

    @cached_property
    def shift(self) -> float:
        return -self.gain * float(np.median(self._log_hazards))

    @cached_property
    def _baseline(self) -> float:
        outcomes = np.array([patient.label for patient in self.training])
        log_hazards = self._log_hazards.clip(-_MAX_LOG_HAZARD, _MAX_LOG_HAZARD)
        return float(survival.cumulative_hazard(outcomes, self.horizon, log_hazards))

    def survival_at_horizon(self, risk: float) -> float:
        log_hazard = min((risk - self.shift) / self.gain, _MAX_LOG_HAZARD)
        return math.exp(-self._baseline * math.exp(log_hazard))

    def shortfalls(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Survival(Numeric):
    """Right-censored times. `horizon` is the time for which a chance of survival is given."""

    horizon: float

    family = noun = "survival"
    answer_type = RiskAnswer
    metrics: ClassVar[Mapping[str, Metric]] = {"c_index": c_index}
    headlines: ClassVar[dict[str, str]] = {"c_index": "C-index"}
    compared = ("c_index",)
    meaning = (
        "The C-index is the share of pairs in which the one with the earlier event has the higher "
        "risk: 0.5 is chance and 1 is perfect."
    )
    options = ("horizon",)

    def __str__(self) -> str:
        return "a time to an event"

    @classmethod
    def from_labels(cls, labels: list[str], settings: TargetSettings, warnings: Warnings) -> Self:
        """Without `--horizon`, take the median time, to two digits."""
        times, events = np.reshape([*map(_outcome, labels)], (-1, 2)).T
        if not events.any():
            raise PgcidlError(
                "No training patient has an event. Check the event column: with --event-column 1 "
                "means that it happened, and with --censored-column that it did not."
            )
        if settings.horizon and settings.horizon > times.max():
            raise PgcidlError(
                f"--horizon {settings.horizon:g} is after the last time, {times.max():g}. Give it "
                "in the unit of the time column."
            )
        return cls(settings.horizon or min(float(f"{np.median(times):.2g}"), float(times.max())))

    def truth(self, label: str) -> Outcome | None:
        return _outcome(label) if label else None

    @classmethod
    def spoken(cls, label: str) -> str:
        time = label.removesuffix(CENSORED_MARK)
        return label and f"{'event' if time == label else 'censored'} at {time}"

    def output_name(self, output: str) -> str:
        return "risk"

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        return ["censored" if label.endswith(CENSORED_MARK) else "event" for label in labels]

    def check_fold(self, title: str, training: Sequence[str], test: Sequence[str] | None) -> None:
        for side, labels in (("train on", training), ("test on", test)):
            if labels is not None and "event" not in self.strata(labels):
                raise PgcidlError(
                    f"{title} has no event to {side}: all its {len(labels)} slides there are "
                    "censored. Use fewer folds, or spread the events over them."
                )

    def count(self, labels: Sequence[str]) -> str:
        strata = self.strata([label for label in labels if label])
        return f"{strata.count('event')} with an event, {strata.count('censored')} censored"

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        yield f"Outcomes of the {level}s: {self.count(labels)}."
        yield f"Chances of survival are for the time {self.horizon:g}; --horizon sets another."

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task, hazard_losses

        return Task.of_number(in_features, hazard_losses)

    def for_loss(self, truths: Sequence[Outcome], training: Sequence[Outcome]) -> list[Outcome]:
        """Put the training patients' cumulative hazard in the place of each time."""
        times, events = np.reshape(truths, (-1, 2)).T
        exposures = survival.cumulative_hazard(np.array(training), times)
        return list(zip(exposures.tolist(), events.tolist(), strict=True))

    def remembered(
        self, truths: Sequence[Outcome], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        return sorted(map(LabelledLogits, logits(), truths), key=lambda patient: patient.label)

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> RiskScale:
        return RiskScale(held_out.training, self.horizon)

    def answer(self, logits: Values, calibration: RiskScale) -> RiskAnswer:
        risk = float(logits[0])
        chance = calibration.survival_at_horizon(risk)
        return RiskAnswer.of(risk, chance, logits=self.by_output(logits))

    def plain_values(self, logits: Values, calibration: RiskScale) -> Values:
        return logits

    def label_cells(self, label: str) -> dict[str, object]:
        time, event = _outcome(label) if label else (None, None)
        return {"time": time, "event": event if event is None else int(event)}

    def cells(self, answer: RiskAnswer | None, *, of_patient: bool = False) -> dict[str, object]:
        return {
            "risk": answer and answer.risk,
            "risk_group": answer and answer.prediction,
            "survival_at_horizon": answer and answer.survival_at_horizon,
        }

    def read_cells(self, row: Mapping[str, str]) -> RiskAnswer:
        if not math.isfinite(risk := float(row["risk"])):
            raise ValueError(f"the risk of {row['slide_id']} is {risk}")
        return RiskAnswer.of(risk, float(row["survival_at_horizon"]))

    def joined(self, answers: Sequence[RiskAnswer]) -> RiskAnswer:
        pairs = [(answer.risk, answer.survival_at_horizon) for answer in answers]
        return RiskAnswer.of(*np.mean(pairs if len(set(pairs)) > 1 else pairs[:1], 0).tolist())

    def residuals(self, truth: Values) -> Values:
        """Each patient's events less those expected by that time."""
        return (truth[:, 1] - survival.cumulative_hazard(truth, truth[:, 0]))[:, None]

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        if not rows:
            return {}
        outcomes, risks = self.arrays(rows)
        is_high = risks[:, 0] > 0
        log_rank = None
        if (statistic := survival.log_rank(outcomes, is_high)) is not None:
            is_better = bool(self.residuals(outcomes)[is_high].sum() > 0)
            log_rank = {
                "statistic": statistic,
                "p": p_value(statistic, is_better=True, cross_validated=False),
                "p_corrected": p_value(
                    statistic, is_better=is_better, cross_validated=cross_validated
                ),
            }
        return {
            "n_events": int(outcomes[:, 1].sum()),
            "risk_groups": {
                name: {"n": int(own.sum()), "n_events": int(outcomes[own, 1].sum())}
                for name, own in (("low", ~is_high), ("high", is_high))
            },
            "log_rank": log_rank,
            "hazard_ratio": survival.hazard_ratio(outcomes, is_high),
            "hazard_ratio_per_sd": survival.hazard_ratio(outcomes, risks[:, 0]),
            "horizon": self.horizon,
            "calibration": self._calibration(rows, outcomes),
        }

    def _calibration(self, rows: Sequence[Prediction], outcomes: Values) -> list[dict[str, Any]]:
        """The predicted and the observed survival at the horizon, in groups of equal size."""
        chances = np.array([vars(row.answer)["survival_at_horizon"] for row in rows])
        count = min(_CALIBRATION_GROUPS, max(1, len(rows) // _SMALLEST_GROUP))
        return [
            {
                "n": len(group),
                "predicted": float(chances[group].mean()),
                "observed": survival.kaplan_meier(outcomes[group]).estimate(self.horizon),
            }
            for group in np.array_split(np.argsort(chances, kind="stable"), count)
        ]

    def doubts(self, rows: Sequence[Prediction]) -> Iterator[str]:
        if (events := self.strata([row.label for row in rows]).count("event")) < _FEW_EVENTS:
            yield f"The scores rest on only {counted(events, 'event')}, so they are rough."


def _outcome(label: str) -> Outcome:
    return float(label.removesuffix(CENSORED_MARK)), float(not label.endswith(CENSORED_MARK))
