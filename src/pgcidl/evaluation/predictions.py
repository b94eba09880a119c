"""A model's calibrated answer, and the row that joins it to what the table says of the slide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from pgcidl._names import patient_key
from pgcidl.evaluation.metrics import Indices

OK = "ok"
SEEN_SLIDE, SEEN_PATIENT = "slide", "patient"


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


@dataclass(frozen=True)
class Prediction:
    """One row of `predictions.csv`. A failed slide has a status other than `OK`, and no answer.

    `seen` says whether the model learnt from this slide or its patient. `unlike` says whether the
    slide is out of distribution, where that is known.
    """

    slide_id: str
    patient_id: str = ""
    site: str = ""
    fold: str = ""
    label: str = ""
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


def patient_numbers(rows: Sequence[Prediction]) -> Indices:
    """Number each row's patient from 0, for the bootstrap."""
    return np.unique([row.patient for row in rows], return_inverse=True)[1].astype(np.int64)
