"""Survival as the target: a time that ends in an event, or is censored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK
from pgcidl._notices import Notices
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.survival import SurvivalScores, c_index, cumulative_hazard
from pgcidl.results.answers import RiskAnswer
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import NUMBER_OUTPUT, Calibrator, Labels, NumberObjective, Target

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

NO_ERRORS_IN_SURVIVAL = "A risk is never simply wrong, so --maps errors has none. Use all or none."
_MAX_LOG_HAZARD = 30


class Outcome(NamedTuple):
    """A patient's time, and 1 if it ended in an `event` or 0 if it was censored."""

    time: float
    event: int

    @classmethod
    def parse(cls, label: str) -> Self:
        """From a table's cell, in which a plus sign marks a censored time: 12.5 or 12.5+."""
        time = label.removesuffix(CENSORED_MARK)
        return cls(float(time), int(time == label))

    @property
    def ending(self) -> str:
        return "event" if self.event else "censored"


@dataclass(frozen=True)
class Outcomes(Labels):
    """Right-censored times. `horizon` is the time for which a chance of survival is given."""

    horizon: float

    family = "survival"
    options = ("horizon",)

    def __str__(self) -> str:
        return "a time to an event"

    @classmethod
    def learn(cls, labels: list[str], settings: TargetSettings, notices: Notices) -> Self:
        """Without `--horizon`, take the median time, to two digits."""
        outcomes = [Outcome.parse(label) for label in labels]
        if not any(outcome.event for outcome in outcomes):
            raise PgcidlError(
                "No training patient has an event. Check the event column: with --event-column 1 "
                "means that it happened, and with --censored-column that it did not."
            )
        times = [outcome.time for outcome in outcomes]
        if settings.horizon and settings.horizon > max(times):
            raise PgcidlError(
                f"--horizon {settings.horizon:g} is after the last time, {max(times):g}. Give it "
                "in the unit of the time column."
            )
        return cls(settings.horizon or min(float(f"{np.median(times):.2g}"), max(times)))

    def target(self) -> Target:
        objective = ProportionalHazards(c_index, self.horizon)
        return Target(self, objective, SurvivalScores(self.horizon), RiskAnswer, number_name="risk")

    def parse(self, label: str) -> Outcome | None:
        return Outcome.parse(label) if label else None

    @classmethod
    def display_label(cls, label: str) -> str:
        if not label:
            return ""
        return f"{Outcome.parse(label).ending} at {label.removesuffix(CENSORED_MARK)}"

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        return [Outcome.parse(label).ending if label else "" for label in labels]

    def check_fold(self, title: str, training: Sequence[str], test: Sequence[str] | None) -> None:
        for side, labels in (("train on", training), ("test on", test)):
            if labels is not None and "event" not in self.strata(labels):
                raise PgcidlError(
                    f"{title} has no event to {side}: all its {len(labels)} slides there are "
                    "censored. Use fewer folds, or spread the events over them."
                )

    def count(self, labels: Sequence[str]) -> str:
        endings = self.strata(labels)
        return f"{endings.count('event')} with an event, {endings.count('censored')} censored"

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        yield f"Outcomes of the {level}s: {self.count(labels)}."
        yield f"Chances of survival are for the time {self.horizon:g}; --horizon sets another."

    def cells(
        self, label: str, answer: RiskAnswer | None, of_patient: bool = False
    ) -> dict[str, object]:
        time, event = self.parse(label) or (None, None)
        return {
            "time": time,
            "event": event,
            "risk": answer and answer.risk,
            "risk_group": answer and answer.prediction,
            "survival_at_horizon": answer and answer.survival_at_horizon,
        }

    def read_answer(self, row: Mapping[str, str]) -> RiskAnswer:
        risk = float(row["risk"])
        if not math.isfinite(risk):
            raise ValueError(f"the risk of {row['slide_id']} is {risk}")
        return RiskAnswer.of(risk, float(row["survival_at_horizon"]))


@dataclass(frozen=True)
class ProportionalHazards(NumberObjective):
    """The likelihood of proportional hazards, on the training patients' Nelson-Aalen hazard."""

    horizon: float

    description = (
        "It maximised a proportional-hazards likelihood with the training patients' Nelson-Aalen "
        "hazard as the baseline. Each model's risks were standardised by its training patients, "
        "whose median divided the low from the high risk group."
    )

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task, hazard_losses

        return Task.of_number(in_features, hazard_losses)

    def for_loss(self, truths: Sequence[Outcome], training: Sequence[Outcome]) -> list[Outcome]:
        """Put the training patients' cumulative hazard in the place of each time."""
        exposures = cumulative_hazard(np.array(training), [truth.time for truth in truths])
        return list(map(Outcome, exposures.tolist(), [truth.event for truth in truths]))

    def training_logits(
        self, truths: Sequence[Outcome], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        return sorted(map(LabelledLogits, logits(), truths), key=lambda patient: patient.label)

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> RiskScale:
        return RiskScale(held_out.training, self.horizon)


class RiskScale(Calibrator):
    """Puts a model's log hazards in SDs of its `training` patients', from their median.

    So every fold's risks are on one scale, and the cut between the risk groups is 0.
    """

    def __init__(self, training: Sequence[LabelledLogits], horizon: float) -> None:
        log_hazards = np.array([patient.logits[0] for patient in training])
        outcomes = np.array([patient.label for patient in training])
        self._spread = float(log_hazards.std()) or 1.0
        self._median = float(np.median(log_hazards))
        bounded = log_hazards.clip(-_MAX_LOG_HAZARD, _MAX_LOG_HAZARD)
        self._baseline = float(cumulative_hazard(outcomes, horizon, bounded))

    @property
    def gain(self) -> float:
        return 1 / self._spread

    @property
    def shift(self) -> float:
        return -self.gain * self._median

    def answer(self, logits: Values) -> RiskAnswer:
        risk = float(logits[0])
        log_hazard = min(risk * self._spread + self._median, _MAX_LOG_HAZARD)
        survival = math.exp(-self._baseline * math.exp(log_hazard))
        return RiskAnswer.of(risk, survival, logits={NUMBER_OUTPUT: risk})
