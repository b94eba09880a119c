"""One slide's answer, with what the table says of the slide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgcidl.dataset.tables.rows import patient_key

OK = "ok"


@dataclass(frozen=True)
class Prediction:
    """One slide's row. A failed slide has a status other than `OK`, and no probabilities.

    `class_set` is empty where none can be promised, and `threshold_call` without a threshold.
    `seen` says whether the model learnt from this "slide" or "patient".
    """

    slide_id: str
    patient_id: str = ""
    site: str = ""
    fold: str = ""
    label: str = ""
    status: str = OK
    message: str = ""
    probabilities: tuple[float, ...] = ()
    class_set: tuple[str, ...] = ()
    threshold_call: str = ""
    seen: str = ""
    unlike: bool | None = None

    @property
    def patient(self) -> str:
        """What the intervals resample."""
        return patient_key(self.patient_id, self.slide_id)

    @property
    def is_uncertain(self) -> bool:
        return len(self.class_set) > 1

    def predicted(self, classes: Sequence[str]) -> str:
        return classes[int(np.argmax(self.probabilities))] if self.probabilities else ""

    def is_wrong(self, classes: Sequence[str]) -> bool:
        return bool(self.label and self.probabilities) and self.predicted(classes) != self.label
