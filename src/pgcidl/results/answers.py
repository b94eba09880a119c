"""A model's calibrated answer, and the row that joins it to what the table says of the slide."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from pgcidl._names import number_text, patient_key

Truth = Any  # a parsed label: a class's index, a number, or an `Outcome`

OK = "ok"
SEEN_SLIDE = "slide"
SEEN_PATIENT = "patient"
SURE = 0.75  # the least probability of a set, and so of an answer that is not uncertain


@dataclass(frozen=True, kw_only=True)
class Answer(ABC):
    """What a model says of one bag. Each kind of target has a subclass.

    The fields are stored in `slide.json` under their own names. `logits` are by output, before
    calibration; an answer that is read from a table has none.
    """

    prediction: str | float
    logits: dict[str, float] = field(default_factory=dict)

    error_name: ClassVar[str] = "misclassified"

    @property
    @abstractmethod
    def values(self) -> tuple[float, ...]:
        """The calibrated value of each output, which the metrics score."""

    @property
    def could_be(self) -> tuple[str, ...]:
        """The labels that cannot be ruled out, where the target can say."""
        return ()

    @property
    def text(self) -> str:
        """The prediction alone, for a table."""
        return str(self.prediction)

    @property
    def confidence(self) -> float:
        """Readers see the slides by rising confidence, and a number or risk from the highest."""
        return -self.values[0]

    @property
    def is_unsure(self) -> bool:
        """Whether its map should look uncertain."""
        return False

    def is_wrong(self, label: str) -> bool:
        return False

    @abstractmethod
    def describe(self, note: str = "") -> str:
        """The answer in a few words, for a title."""


@dataclass(frozen=True, kw_only=True)
class ClassAnswer(Answer):
    """The predicted class and each class's probability, with the conformal set of classes.

    `threshold_call` is the class by the `threshold` for a wanted sensitivity. A value that the
    calibration slides were too few to give is None.
    """

    prediction: str
    probabilities: dict[str, float]
    temperature: float | None = None
    conformal_set: tuple[str, ...] | None = None
    uncertain: bool | None = None
    threshold: float | None = None
    threshold_call: str | None = None
    prediction_threshold: float | None = None  # of two classes, if it is not 0.5

    @classmethod
    def of(
        cls, prediction: str, probabilities: dict[str, float], could_be: Iterable[str], **more: Any
    ) -> Self:
        classes = tuple(could_be)
        return cls(
            prediction=prediction,
            probabilities=probabilities,
            conformal_set=classes or None,
            uncertain=len(classes) > 1 if classes else None,
            **more,
        )

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(self.probabilities.values())

    @property
    def could_be(self) -> tuple[str, ...]:
        return self.conformal_set or ()

    @property
    def confidence(self) -> float:
        return self.probabilities[self.prediction]

    @property
    def is_unsure(self) -> bool:
        """The same as `uncertain`, unless there is no set or an earlier release made it."""
        return bool(self.uncertain) or self.confidence < SURE

    def is_wrong(self, label: str) -> bool:
        return self.prediction != label and label in self.probabilities

    def describe(self, note: str = "") -> str:
        return f"{self.prediction} ({self.confidence:.2f}{note})"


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
class Prediction:
    """One row of `predictions.csv`. A failed slide has a status other than `OK`, and no answer.

    `label` is as the table spells it, and `truth` is None unless that can be scored. `seen` says
    whether the model learnt from this slide or its patient. `unlike` says whether the slide is out
    of distribution, where that is known.
    """

    slide_id: str
    patient_id: str = ""
    site: str = ""
    fold: str = ""
    label: str = ""
    truth: Truth | None = None
    status: str = OK
    message: str = ""
    answer: Answer | None = None
    seen: str = ""
    unlike: bool | None = None

    @property
    def patient(self) -> str:
        return patient_key(self.patient_id, self.slide_id)

    @property
    def prediction(self) -> str:
        return self.answer.text if self.answer else ""

    @property
    def values(self) -> tuple[float, ...]:
        return self.answer.values if self.answer else ()

    @property
    def could_be(self) -> tuple[str, ...]:
        return self.answer.could_be if self.answer else ()

    @property
    def is_uncertain(self) -> bool:
        return len(self.could_be) > 1

    @property
    def is_wrong(self) -> bool:
        return bool(self.label and self.answer and self.answer.is_wrong(self.label))


def grouped(
    rows: Iterable[Prediction], by: Literal["patient", "patient_id", "site", "fold"]
) -> dict[str, list[Prediction]]:
    """The rows that have a value in this column, by that value."""
    groups = defaultdict(list)
    for row in rows:
        if name := getattr(row, by):
            groups[name].append(row)
    return dict(groups)


def with_relatives_seen(rows: Sequence[Prediction]) -> list[Prediction]:
    """Mark all slides of a patient as seen if one of them trained the model."""
    known = {row.patient for row in rows if row.seen}
    return [replace(r, seen=r.seen or SEEN_PATIENT) if r.patient in known else r for r in rows]
